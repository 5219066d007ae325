"""What a run must have for a config field to have an effect."""

import dataclasses
import enum
from collections.abc import Collection, Mapping
from typing import Protocol


class Requirement(Protocol):
    def is_met(self, values: Mapping[str, object], traits: Collection["Requirement"]) -> bool:
        """`values` is the flattened config. `traits` come from the task and the backbone."""

    def __str__(self) -> str: ...


class _Reported:
    def is_met(self, values: Mapping[str, object], traits: Collection[Requirement]) -> bool:
        return self in traits


class Trait(_Reported, enum.Enum):
    """A property of a run that only its registered components know."""

    TRAINABLE = "a head that is trained with the backbone"
    TRAINING = "a recipe that trains"
    RANDOMNESS = "training or random weights"
    BATCHES = "a loss on batches"
    EPISODES = "an episodic loss"
    VALIDATION = "a setting that is chosen on one validation split"
    FEATURE_HEAD = "a head that is fitted to features"
    NAMES = "data.class_names or names.from_labels"
    NETWORK_FIELDS = "a Conv or AttnConv backbone"

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class Uses(_Reported):
    operation: str

    def __str__(self) -> str:
        return f"a backbone with {self.operation}"


@dataclasses.dataclass(frozen=True)
class Equals:
    field: str
    value: object

    def is_met(self, values: Mapping[str, object], traits: Collection[Requirement]) -> bool:
        return values[self.field] == self.value

    def __str__(self) -> str:
        return f"{self.field}={self.value}"


class Differs(Equals):
    def is_met(self, values: Mapping[str, object], traits: Collection[Requirement]) -> bool:
        return not super().is_met(values, traits)

    def __str__(self) -> str:
        return f"{self.field} other than {self.value}"

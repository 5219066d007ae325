"""The interface of a few-shot head."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from jax import Array
from jaxtyping import Float, Int

from ieam_jax.config import few_shot_schema
from ieam_jax.config.options import apply_options
from ieam_jax.errors import UserError
from ieam_jax.registry import Registry
from ieam_jax.weights.backbone import Backbone

Features = Float[Array, "images features"]
Labels = Int[Array, " images"]
Scores = Float[Array, "images ways"]
Fitted = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    """A frozen dataclass of settings, which `head.options` sets and a model stores.

    Both methods are pure, so episodes can be vmapped. Labels count from 0 up to `ways`.
    """

    # Whether fitting takes many passes over the support set, and therefore favors large classes.
    is_iterative: ClassVar[bool] = False
    # Whether its methods are quick, ignore `key`, and also take NumPy arrays.
    is_closed_form: ClassVar[bool] = False
    # What turns its scores into logits, if that is about the same for all data.
    default_scale: ClassVar[float | None] = None
    # Whether `score_together` is its own method, which tests always use.
    is_transductive: ClassVar[bool] = False
    # Whether the features are a flattened map, whose width it takes as the setting `channels`.
    uses_feature_map: ClassVar[bool] = False
    # The settings that a loss's parameters of the same names replace.
    learned_names: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read_fields(cls, config: few_shot_schema.Head) -> dict[str, object]:
        """The settings that have config fields of their own."""
        return {}

    @abc.abstractmethod
    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> Fitted: ...

    @abc.abstractmethod
    def score(self, fitted: Fitted, queries: Features) -> Scores:
        """Logits: the highest names the class."""

    def score_together(self, fitted: Fitted, queries: Features) -> Scores:
        """The scores in a test episode, which may depend on all of its queries."""
        return self.score(fitted, queries)

    def select_learned(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {name: params[name] for name in self.learned_names if name in params}

    def with_learned(self, params: Mapping[str, Any]) -> Self:
        learned = self.select_learned(params)
        return dataclasses.replace(self, **learned) if learned else self


FEW_SHOT_HEADS = Registry[type[Head]]("few-shot head", "ieam_jax.fewshot.heads")


def create_head(config: few_shot_schema.Head, backbone: Backbone | None = None) -> Head:
    head_class = FEW_SHOT_HEADS.get(config.kind)
    fields = head_class.read_fields(config)
    if head_class.uses_feature_map and backbone:
        fields["channels"] = backbone.count_map_channels()
        if fields["channels"] is None:
            raise UserError(
                f"The head {config.kind} needs feature maps, and this run kept pooled features. "
                "Start a run with that head."
            )
    return apply_options(head_class, "head", config.options, **fields)

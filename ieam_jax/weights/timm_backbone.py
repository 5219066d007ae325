"""The interface of a family whose weights are timm checkpoints."""

import abc
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import numpy as np

from ieam_jax.config.schema import Config
from ieam_jax.weights.backbone import DEFAULT_IMAGE_SIZE, Backbone, Normalization, Variables

Shape = tuple[int, ...]


class TimmBackbone[N: nn.Module](Backbone[N]):
    """An architecture is a timm name without its tag."""

    takes_options = False
    # The checkpoint's tensors that features do not pass through: any classifier, and counters.
    # A ConvNeXt's head.norm comes before its classifier.
    ignored_tensors: ClassVar[re.Pattern[str]] = re.compile(
        r"(head(?!\.norm\.)|heads|fc|classifier|pre_logits)\..+|.*\.num_batches_tracked"
    )
    # A tensor name that no other name of the family ends with. It locates a wrapper's prefix.
    marker_tensor: ClassVar[str]

    @classmethod
    @abc.abstractmethod
    def create_network(cls, architecture: str, arguments: Mapping[str, Any] | None = None) -> N:
        """The network that `timm.create_model(architecture, **arguments)` builds."""

    @classmethod
    @abc.abstractmethod
    def get_default_tag(cls, architecture: str) -> str: ...

    @classmethod
    @abc.abstractmethod
    def get_default_normalization(cls, architecture: str) -> Normalization: ...

    @classmethod
    @abc.abstractmethod
    def recognize(cls, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
        """The architecture and arguments of a checkpoint without a config, or None if foreign."""

    @abc.abstractmethod
    def get_architecture(self) -> tuple[str, dict[str, Any]]:
        """The inverse of `create_network`."""

    @abc.abstractmethod
    def list_tensor_shapes(self) -> dict[str, Shape]:
        """Every tensor of timm's version of the network, except the ignored ones."""

    @abc.abstractmethod
    def convert(self, get_tensor: Callable[[str], np.ndarray]) -> Variables:
        """Our variables, from timm's tensors by name. It only moves values."""

    def check_assumptions(self) -> None:
        """Refuses a result of `recognize` that is unlikely to be right."""

    def list_assumptions(self) -> list[str]:
        """What `recognize` assumed, because the tensors' shapes do not determine it."""
        return []

    def resize_variables(self, variables: Variables) -> Variables:
        """Fits variables that were trained at another image size."""
        return variables

    @property
    def default_image_size(self) -> int:
        return DEFAULT_IMAGE_SIZE

    @classmethod
    def create(cls, name: str, config: Config) -> Self:
        return cls.from_name(name)

    @classmethod
    def from_name(cls, name: str) -> Self:
        architecture = parse_architecture(name)
        return cls(cls.create_network(architecture), *cls.get_default_normalization(architecture))


def parse_architecture(name: str) -> str:
    return name.removeprefix("timm/").partition(".")[0]

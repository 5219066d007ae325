"""Zero-shot heads by `head.kind`, one module each. `zsl.gaussian` is one too."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self, cast

import numpy as np
from jax import Array
from jaxtyping import Float

from ieam_jax.config import zero_shot_schema
from ieam_jax.errors import UserError
from ieam_jax.registry import Registry
from ieam_jax.weights.backbone import Backbone, Readout, Variables, select_backbone_variables

Attributes = Float[np.ndarray, "classes attributes"]


@dataclasses.dataclass(frozen=True)
class Head[S](abc.ABC):
    """A frozen dataclass. `settings` is one too, and any further fields are the fitted arrays.

    `scores` gets NumPy or JAX arrays, in its arguments and in `self`.
    """

    settings: S
    readout: Readout

    settings_class: ClassVar[type]
    outputs_name: ClassVar[str] = "features"
    # What turns its scores into logits, if that is about the same for all data.
    default_scale: ClassVar[float | None] = None

    @property
    def score_kind(self) -> str:
        """The kind of score that γ belongs to."""
        return ZERO_SHOT_HEADS.get_name(type(self))

    @property
    def attribute_scaling(self) -> str:
        """What results.json calls `embed_attributes`."""
        return "none"

    def compute_outputs(self, backbone: Backbone, variables: Variables, pixels: Array) -> Array:
        return backbone.compute_features(select_backbone_variables(variables), pixels, self.readout)

    def embed_attributes(self, attributes: Attributes, seen: np.ndarray) -> Attributes:
        """Only the rows whose indices are in `seen` may affect the others."""
        return attributes

    def targets(self, attributes: Attributes, seen: np.ndarray) -> np.ndarray:
        """A row per class, which `scores` compares outputs with."""
        return self.embed_attributes(attributes, seen)

    @abc.abstractmethod
    def scores[A: (np.ndarray, Array)](self, outputs: A, targets: A) -> A:
        """A row per image and a column per target. The highest score names the class."""

    def compute_example_target(self, outputs: np.ndarray) -> np.ndarray:
        """The target of a class that is known only from some images' `outputs`."""
        raise UserError(
            f"A model with {self.score_kind} scores cannot take classes by examples. Give their "
            "attributes with --classes, or use the Gaussian head."
        )

    @classmethod
    def check_adaptable(cls) -> None:
        if cls.embed_for_adaptation is Head.embed_for_adaptation:
            name = ZERO_SHOT_HEADS.get_name(cls)
            raise UserError(
                f"The head {name} cannot adapt to unlabelled images. The recipe frozen can."
            )

    def embed_for_adaptation(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Unit vectors for both, if a target is an estimate of its class's mean output."""
        raise NotImplementedError

    def get_biases(self, targets: np.ndarray) -> np.ndarray:
        """The part of each class's score that a target from images would not have."""
        return np.zeros(len(targets))

    def detect_attributes(self, outputs: Array, seen_embeddings: Array) -> Array:
        """Each image's estimated embedding, less the seen classes' mean. By default, zeros."""
        return outputs[:, :1] * 0 * seen_embeddings[:1]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)[2:]}


@dataclasses.dataclass(frozen=True)
class FeatureHead[S, Summary](Head[S]):
    """A head that is fitted to a frozen backbone's features."""

    # For each setting that the config leaves open, what validation tries besides its default.
    search_space: ClassVar[Mapping[str, Sequence[object]]] = {}
    default_gamma: ClassVar[float] = 0.0  # For data that is too small to validate on.

    @classmethod
    def read_fields(cls, config: zero_shot_schema.Head) -> dict[str, object]:
        """The settings that config fields of their own have fixed."""
        return {}

    @classmethod
    def summarize(cls, features: np.ndarray, labels: np.ndarray, readout: Readout) -> Summary:
        """The work that all settings share. Labels index the seen classes' attributes."""
        return cast(Summary, (features, labels))

    @classmethod
    @abc.abstractmethod
    def fit(
        cls, summary: Summary, seen_attributes: Attributes, settings: S, readout: Readout
    ) -> Self: ...


ZERO_SHOT_HEADS = Registry[type[Head]]("zero-shot head", "ieam_jax.zsl.gaussian", __name__)


def check_variance(centered_seen: np.ndarray) -> None:
    if centered_seen.std() < 1e-9:
        raise UserError("The seen classes all have the same attributes, so none can be learned.")

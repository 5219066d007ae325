"""Class losses by `loss.kind`, one module each."""

import abc
import dataclasses

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ieam_jax.config import zero_shot_schema
from ieam_jax.config.options import apply_options
from ieam_jax.registry import Registry


@dataclasses.dataclass(frozen=True)
class Loss(abc.ABC):
    """A frozen dataclass of settings, which `loss.options` sets."""

    @abc.abstractmethod
    def __call__(
        self,
        predicted: Float[Array, "images attributes"],
        targets: Float[Array, "images attributes"],
        labels: Int[Array, " images"],
        embeddings: Float[np.ndarray, "seen_classes attributes"],
    ) -> Float[Array, " images"]:
        """Each image's loss. `targets` is `embeddings[labels]`.

        Rotated images have rows too, with zeros as their targets and no weight. Their loss must
        be finite. Stages share a compiled step unless the loss reads `embeddings`.
        """


ZERO_SHOT_LOSSES = Registry[type[Loss]]("zero-shot loss", __name__)


def create_loss(config: zero_shot_schema.Loss) -> Loss:
    return apply_options(ZERO_SHOT_LOSSES.get(config.kind), "loss", config.options)

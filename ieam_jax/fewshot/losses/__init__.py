"""Losses on the base classes by `loss.kind`, one module each."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int

from ieam_jax.config import few_shot_schema
from ieam_jax.config.options import apply_options
from ieam_jax.fewshot.heads.base import Head
from ieam_jax.registry import Registry

Params = dict[str, Array]
Metrics = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Loss(abc.ABC):
    """A frozen dataclass of settings, which `loss.options` sets."""

    def init_params(self, key: Array, feature_count: int, class_count: int) -> Params:
        """The loss's own parameters, which `optimizer.classifier` trains."""
        return {}

    @abc.abstractmethod
    def __call__(
        self,
        params: Params,
        features: Float[Array, "images features"],
        labels: Int[Array, " images"],
    ) -> tuple[Float[Array, ""], Metrics]:
        """The mean loss over the images, and metrics to log."""


@dataclasses.dataclass(frozen=True)
class EpisodicLoss(abc.ABC):
    """The same for one episode per step, which each device sees in full."""

    # Whether an image's features keep the axes of the backbone's map.
    uses_feature_map: ClassVar[bool] = False

    def init_params(self, key: Array, feature_count: int, class_count: int) -> Params:
        return {}

    @abc.abstractmethod
    def __call__(
        self,
        params: Params,
        support: Float[Array, "ways shots features"],
        queries: Float[Array, "ways queries features"],
    ) -> tuple[Float[Array, ""], Metrics]: ...


FEW_SHOT_LOSSES = Registry[type[Loss] | type[EpisodicLoss]]("few-shot loss", __name__)


def create_loss(config: few_shot_schema.Loss) -> Loss | EpisodicLoss:
    return apply_options(FEW_SHOT_LOSSES.get(config.kind), "loss", config.options)


def compute_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Metrics]:
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return loss, {"accuracy": 100 * jnp.mean(logits.argmax(axis=1) == labels)}


def compute_episode_loss(
    head: Head, support: Array, queries: Array, scale: Array | float = 1.0
) -> tuple[Array, Metrics]:
    """The cross-entropy of a head's scores, times `scale`."""
    ways, shots = support.shape[:2]
    classes = jnp.arange(ways)
    fitted = head.fit(
        jax.random.key(0), support.reshape(ways * shots, -1), classes.repeat(shots), ways
    )
    logits = head.score(fitted, queries.reshape(ways * queries.shape[1], -1))
    return compute_cross_entropy(scale * logits, classes.repeat(queries.shape[1]))

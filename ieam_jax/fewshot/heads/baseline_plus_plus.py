"""Baseline++'s adaptation (Chen et al.)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Int

from ieam_jax.config import few_shot_schema
from ieam_jax.fewshot import cosine
from ieam_jax.fewshot.episodes import sample_distinct
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Head, Labels, Scores
from ieam_jax.fewshot.linalg import project_to_span
from ieam_jax.utils.vectors import l2_normalize, matmul


@FEW_SHOT_HEADS.register("baseline++")
@dataclasses.dataclass(frozen=True)
class BaselinePlusPlus(Head):
    """Trains a fresh cosine classifier by PyTorch's SGD, with Chen et al.'s settings."""

    epochs: int = 100
    smoothing: float = 0.1
    batch_size: int = 4
    rate: float = 0.01
    momentum: float = 0.9
    dampening: float = 0.9
    l2: float = 1e-3
    is_iterative = True

    @classmethod
    def read_fields(cls, config: few_shot_schema.Head) -> dict[str, object]:
        return {"epochs": config.epochs, "smoothing": config.smoothing}

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> cosine.Params:
        start_key, order_key = jax.random.split(key)
        orders = sample_distinct(
            jax.random.bits(order_key, (self.epochs, len(support))), len(support)
        )
        return self.adapt(
            cosine.init_params(start_key, support.shape[1], ways), support, labels, orders
        )

    def score(self, fitted: cosine.Params, queries: Features) -> Scores:
        return cosine.compute_logits(fitted, queries)

    def adapt(
        self,
        start: cosine.Params,
        support: Features,
        labels: Labels,
        orders: Int[Array, "epochs images"],
    ) -> cosine.Params:
        """Trains from `start`, and takes each epoch's batches in the given order."""
        count, ways = len(support), len(start["lengths"])
        coordinates, basis = project_to_span(
            jnp.concatenate([l2_normalize(support), start["directions"]])
        )
        targets = optax.smooth_labels(jax.nn.one_hot(labels, ways), self.smoothing)
        # An epoch's last batch is padded with rows that have no weight.
        padding = -count % self.batch_size
        batches = jnp.pad(orders, [(0, 0), (0, padding)], constant_values=-1)

        def compute_loss(params: cosine.Params, batch: Array) -> Array:
            logits = cosine.compute_logits(params, coordinates[batch])
            return optax.softmax_cross_entropy(logits, targets[batch]).mean(where=batch >= 0)

        def step(state: Any, batch: Array) -> tuple[Any, None]:
            params, velocity, gradient_weight = state
            velocity = jax.tree.map(
                lambda v, gradient, p: (
                    self.momentum * v + gradient_weight * (gradient + self.l2 * p)
                ),
                velocity,
                jax.grad(compute_loss)(params, batch),
                params,
            )
            params = jax.tree.map(lambda p, v: p - self.rate * v, params, velocity)
            return (params, velocity, 1 - self.dampening), None

        params = start | {"directions": coordinates[count:]}
        # The first step is not dampened.
        state: Any = params, jax.tree.map(jnp.zeros_like, params), 1.0
        (params, *_), _ = lax.scan(step, state, batches.reshape(-1, self.batch_size))
        return params | {"directions": matmul(params["directions"], basis)}

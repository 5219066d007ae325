"""Logistic regression."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ieam_jax.config import few_shot_schema
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Fitted, Head, Labels, Scores
from ieam_jax.fewshot.linalg import project_to_span
from ieam_jax.utils.vectors import l2_normalize, matmul


@FEW_SHOT_HEADS.register("logistic")
@dataclasses.dataclass(frozen=True)
class Logistic(Head):
    """Minimizes the summed cross-entropy plus l2 / 2 · |weights|², on features of unit length."""

    l2: float = 1.0
    is_iterative = True

    @classmethod
    def read_fields(cls, config: few_shot_schema.Head) -> dict[str, object]:
        return {"l2": config.logistic_l2}

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> Fitted:
        center = l2_normalize(support).mean(axis=0)
        inputs, basis = project_to_span(l2_normalize(support) - center)

        def compute_loss(params: tuple[Array, Array]) -> Array:
            weights, bias = params
            losses = optax.softmax_cross_entropy_with_integer_labels(
                matmul(inputs, weights) + bias, labels
            )
            return losses.sum() + self.l2 / 2 * jnp.square(weights).sum()

        # The curvature lies between about l2 and `lipschitz_constant`, which fixes Nesterov's
        # momentum, and the number of steps that shrink the error by e**-12.
        lipschitz_constant = len(support) / 2 + self.l2
        root = math.sqrt(lipschitz_constant / min(self.l2, 0.1))
        descent = optax.sgd(1 / lipschitz_constant, (root - 1) / (root + 1), nesterov=True)

        def step(_: int, state: Any) -> Any:
            updates, momentum = descent.update(jax.grad(compute_loss)(state[0]), state[1])
            return optax.apply_updates(state[0], updates), momentum

        start = jnp.zeros((len(basis), ways)), jnp.zeros(ways)
        (weights, bias), _ = lax.fori_loop(
            0, math.ceil(12 * root), step, (start, descent.init(start))
        )
        weights = matmul(basis.T, weights)
        return {"weights": weights, "bias": bias - matmul(center, weights)}

    def score(self, fitted: Fitted, queries: Features) -> Scores:
        return matmul(l2_normalize(queries), fitted["weights"]) + fitted["bias"]

"""α-TIM (Veilleux et al.): transductive information maximization for unbalanced queries."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pydantic
from jax import Array, lax

from ieam_jax.errors import UserError
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Fitted, Head, Labels, Scores
from ieam_jax.utils.vectors import compute_class_means, l2_normalize, matmul


@FEW_SHOT_HEADS.register("alpha_tim")
@dataclasses.dataclass(frozen=True)
class AlphaTIM(Head):
    """Without adaptation, it takes the nearest mean of the features at unit length.

    Attributes:
        alpha: of Tsallis's entropy. None is 2 for one shot, and otherwise 7.
    """

    alpha: float | None = None
    temperature: pydantic.PositiveFloat = 7.5
    rate: pydantic.PositiveFloat = 1e-4
    steps: pydantic.PositiveInt = 1000

    is_transductive = True

    def __post_init__(self) -> None:
        if self.alpha is not None and not self.alpha > 1:
            raise UserError(f"head.options.alpha must be above 1, not {self.alpha}.")

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> Fitted:
        units = l2_normalize(support)
        means = compute_class_means(units, labels, ways)[0]
        return {"means": means, "support": units, "labels": labels}

    def score(self, fitted: Fitted, queries: Features) -> Scores:
        return self._compute_logits(fitted["means"], l2_normalize(queries))

    def score_together(self, fitted: Fitted, queries: Features) -> Scores:
        means, labels, units = fitted["means"], fitted["labels"], l2_normalize(queries)
        alpha = self.alpha or (2.0 if len(labels) == len(means) else 7.0)
        inputs, adam = jnp.concatenate([fitted["support"], units]), optax.adam(self.rate)

        def compute_entropy(probabilities: Array) -> Array:
            return (1 - (probabilities**alpha).sum(axis=-1)) / (alpha - 1)

        def compute_loss(weights: Array) -> Array:
            support, unlabelled = jnp.split(self._compute_logits(weights, inputs), [len(labels)])
            probabilities = jax.nn.softmax(unlabelled)
            return (
                optax.softmax_cross_entropy_with_integer_labels(support, labels).mean()
                - compute_entropy(probabilities.mean(axis=0))
                + compute_entropy(probabilities).mean()
            )

        def step(_: int, state: Any) -> Any:
            updates, moments = adam.update(jax.grad(compute_loss)(state[0]), state[1])
            return state[0] + updates, moments

        weights, _ = lax.fori_loop(0, self.steps, step, (means, adam.init(means)))
        return self._compute_logits(weights, units)

    def _compute_logits(self, weights: Array, units: Features) -> Scores:
        """-τ·|x - w|², less the term that all classes share."""
        return self.temperature * (2 * matmul(units, weights.T) - jnp.square(weights).sum(axis=1))

"""Feature map reconstruction (Wertheimer et al.)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Fitted, Head, Labels, Scores
from ieam_jax.utils.vectors import matmul

_MAX_UNSCALED_CHANNELS = 64


@FEW_SHOT_HEADS.register("frn")
@dataclasses.dataclass(frozen=True)
class FRN(Head):
    """Scores a class by how well ridge regression on its support rebuilds a query's feature map.

    Every class must have equally many support images.

    Attributes:
        alpha: the logarithm of the penalty's factor.
        beta: the logarithm of the reconstruction's factor.
    """

    channels: int = 64
    alpha: float = 0.0
    beta: float = 0.0

    is_iterative = True  # That gives it a balanced support.
    uses_feature_map = True
    learned_names = ("alpha", "beta")

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> Fitted:
        rows = self._scale(support[jnp.argsort(labels)]).reshape(ways, -1, self.channels)
        count = rows.shape[1]
        penalty = count / self.channels * jnp.exp(self.alpha) + 1e-6

        def solve(gram: Array, right: Array) -> Array:
            factor = jax.scipy.linalg.cho_factor(gram + penalty * jnp.eye(gram.shape[-1]))
            return jnp.exp(self.beta) * jax.scipy.linalg.cho_solve(factor, right)

        # (SᵀS + λI)⁻¹ SᵀS equals Sᵀ (SSᵀ + λI)⁻¹ S, whose two factors may be smaller.
        if 2 * count < self.channels:
            return {"left": rows.mT, "right": solve(matmul(rows, rows.mT), rows)}
        if count < self.channels:
            return {"right": matmul(rows.mT, solve(matmul(rows, rows.mT), rows))}
        return {"right": solve(gram := matmul(rows.mT, rows), gram)}

    def score(self, fitted: Fitted, queries: Features) -> Scores:
        rows = self._scale(queries).reshape(-1, self.channels)

        def measure_errors(factors: Fitted) -> Float[Array, " queries"]:
            codes = matmul(rows, factors["left"]) if "left" in factors else rows
            squares = jnp.square(matmul(codes, factors["right"]) - rows).sum(axis=1)
            return squares.reshape(-1, queries.shape[1] // self.channels).mean(axis=1)

        return -jax.vmap(measure_errors, out_axes=1)(fitted)

    def _scale(self, features: Features) -> Features:
        """A wide network's distances would otherwise saturate the softmax."""
        return (
            features * self.channels**-0.5 if self.channels > _MAX_UNSCALED_CHANNELS else features
        )

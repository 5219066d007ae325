"""Nearest class mean, by cosine after whitening, with a correction for each class's size."""

import dataclasses
from typing import Any

from jax import Array

from ieam_jax.errors import UserError
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Fitted, Head, Labels, Scores
from ieam_jax.utils.vectors import compute_class_means, l2_normalize, matmul

_MIN_SIGNAL = 0.05  # As a fraction of the noise. It bounds the correction when classes overlap.


@FEW_SHOT_HEADS.register("whitened")
@dataclasses.dataclass(frozen=True)
class Whitened(Head):
    """docs/few-shot.md has the formulas.

    Attributes:
        prior_count: the degrees of freedom at which the within-class covariance has half the
            weight, beside a multiple of the identity.
    """

    prior_count: float = 200.0

    is_closed_form = True
    default_scale = 20.0

    def __post_init__(self) -> None:
        if not self.prior_count > 0:
            raise UserError(f"head.options.prior_count must be above 0, not {self.prior_count}.")

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> Fitted:
        xp: Any = support.__array_namespace__()
        units = l2_normalize(support, "float32")
        means, sizes = compute_class_means(units, labels, ways)
        residuals, freedom = units - means[labels], max(len(units) - ways, 1)
        # The covariance is I + weight · RᵀR up to a factor, for the residuals R.
        total = xp.square(residuals).sum() + 1e-6
        weight = freedom / self.prior_count * units.shape[1] / total
        # Two means would be centered to opposites, so the center shifts toward the origin. It does
        # so by less if all features are alike, or their differences would vanish in the cosines.
        center = means.mean(axis=0)
        radius = xp.sqrt(xp.square(units - center).sum(axis=1).mean())
        center = center * (1 - xp.minimum(2 * radius, 1) / (ways + 1))
        fitted = {"center": center, "axes": _fit_axes(residuals, weight)}
        means = _whiten(fitted, means - fitted["center"])
        squares = xp.square(_whiten(fitted, residuals)).sum(axis=1)
        # Whitening shrinks the images that it was fitted to more than it does new ones.
        leverages = weight * squares * (sizes / xp.maximum(sizes - 1, 1))[labels, 0]
        noise = (squares / xp.sqrt(xp.maximum(1 - leverages, 1e-2))).sum() / freedom
        signal = (xp.square(means).sum(axis=1, keepdims=True) - noise / sizes).mean()
        factors = 1 + noise / sizes / (xp.maximum(signal, _MIN_SIGNAL * noise) + 1e-12)
        return fitted | {"targets": l2_normalize(means, "float32") * factors / factors.mean()}

    def score(self, fitted: Fitted, queries: Features) -> Scores:
        return matmul(self.embed(fitted, queries), fitted["targets"].T)

    def embed(self, fitted: Fitted, queries: Features) -> Features:
        centered = l2_normalize(queries, "float32") - fitted["center"]
        return l2_normalize(_whiten(fitted, centered), "float32")


def _fit_axes(residuals: Features, weight: Array) -> Array:
    """B such that I - BᵀB = (I + weight · RᵀR)^(-1/2), from the smaller Gram matrix of R."""
    xp: Any = residuals.__array_namespace__()
    is_wide = len(residuals) < residuals.shape[1]
    side = residuals if is_wide else residuals.T
    values, vectors = xp.linalg.eigh(matmul(side, side.T))
    values = xp.maximum(values, 0)[:, None]
    axes = matmul(vectors.T, residuals) if is_wide else vectors.T * xp.sqrt(values)
    variances = 1 + weight * values
    return axes * xp.sqrt(weight / (variances + xp.sqrt(variances)))


def _whiten(fitted: Fitted, rows: Features) -> Features:
    return rows - matmul(matmul(rows, fitted["axes"].T), fitted["axes"])

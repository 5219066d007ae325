"""Nearest class mean, by Euclidean distance."""

import dataclasses

from jax import Array

from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Fitted, Head, Labels, Scores
from ieam_jax.utils.vectors import compute_class_means, matmul


@FEW_SHOT_HEADS.register("prototypes")
@dataclasses.dataclass(frozen=True)
class Prototypes(Head):
    """Scores a class by the squared distance to its mean (Snell et al.)."""

    is_closed_form = True

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> Fitted:
        means, _ = compute_class_means(support, labels, ways)
        return {"centre": means.mean(axis=0), "means": means - means.mean(axis=0)}

    def score(self, fitted: Fitted, queries: Features) -> Scores:
        # -|q - p|² less |q|², which all classes share. Centering keeps the two terms small.
        means = fitted["means"]
        return 2 * matmul(queries - fitted["centre"], means.T) - (means * means).sum(axis=1)

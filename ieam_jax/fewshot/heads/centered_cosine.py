"""Nearest class mean, by cosine."""

from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Features, Fitted, Scores
from ieam_jax.fewshot.heads.prototypes import Prototypes
from ieam_jax.utils.vectors import l2_normalize, matmul


@FEW_SHOT_HEADS.register("cosine")
class CentredCosine(Prototypes):
    """Scores a class by the cosine to its mean, after centering on the mean of all class means."""

    def score(self, fitted: Fitted, queries: Features) -> Scores:
        return matmul(l2_normalize(queries - fitted["centre"]), l2_normalize(fitted["means"]).T)

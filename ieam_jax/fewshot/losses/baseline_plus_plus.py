"""Baseline++ (Chen et al.): cross-entropy of a cosine classifier over all base classes."""

from jax import Array

from ieam_jax.fewshot import cosine
from ieam_jax.fewshot.losses import (
    FEW_SHOT_LOSSES,
    Loss,
    Metrics,
    Params,
    compute_cross_entropy,
)


@FEW_SHOT_LOSSES.register("baseline++")
class CosineClassifierLoss(Loss):
    def init_params(self, key: Array, feature_count: int, class_count: int) -> Params:
        return cosine.init_params(key, feature_count, class_count)

    def __call__(self, params: Params, features: Array, labels: Array) -> tuple[Array, Metrics]:
        return compute_cross_entropy(cosine.compute_logits(params, features), labels)

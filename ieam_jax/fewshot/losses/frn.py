"""The loss of feature map reconstruction networks (Wertheimer et al.)."""

import jax.numpy as jnp
from jax import Array

from ieam_jax.fewshot.heads.frn import FRN
from ieam_jax.fewshot.losses import (
    FEW_SHOT_LOSSES,
    EpisodicLoss,
    Metrics,
    Params,
    compute_episode_loss,
)


@FEW_SHOT_LOSSES.register("frn")
class ReconstructionLoss(EpisodicLoss):
    uses_feature_map = True

    def init_params(self, key: Array, feature_count: int, class_count: int) -> Params:
        return {"alpha": jnp.zeros(()), "beta": jnp.zeros(()), "gamma": jnp.ones(())}

    def __call__(self, params: Params, support: Array, queries: Array) -> tuple[Array, Metrics]:
        head = FRN(support.shape[-1]).with_learned(params)
        return compute_episode_loss(head, support, queries, params["gamma"])

"""The prototypical loss (Snell et al.)."""

from jax import Array

from ieam_jax.fewshot.heads.prototypes import Prototypes
from ieam_jax.fewshot.losses import (
    FEW_SHOT_LOSSES,
    EpisodicLoss,
    Metrics,
    Params,
    compute_episode_loss,
)


@FEW_SHOT_LOSSES.register("prototypical")
class PrototypicalLoss(EpisodicLoss):
    def __call__(self, params: Params, support: Array, queries: Array) -> tuple[Array, Metrics]:
        return compute_episode_loss(Prototypes(), support, queries)

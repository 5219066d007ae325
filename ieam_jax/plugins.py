"""What a config file needs to register a backbone, a head, a loss or a data set."""

from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.records import prepare as prepare_records
from ieam_jax.data.splits import FewShotSplits, ZeroShotSplits
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS
from ieam_jax.fewshot.heads.base import Head as FewShotHead
from ieam_jax.fewshot.losses import FEW_SHOT_LOSSES, EpisodicLoss
from ieam_jax.fewshot.losses import Loss as FewShotLoss
from ieam_jax.utils.vectors import l2_normalize
from ieam_jax.weights.backbone import BACKBONES, Backbone, Cost
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS
from ieam_jax.zsl.heads import FeatureHead as ZeroShotHead
from ieam_jax.zsl.losses import ZERO_SHOT_LOSSES
from ieam_jax.zsl.losses import Loss as ZeroShotLoss

__all__ = [
    "BACKBONES",
    "FEW_SHOT_DATASETS",
    "FEW_SHOT_HEADS",
    "FEW_SHOT_LOSSES",
    "ZERO_SHOT_DATASETS",
    "ZERO_SHOT_HEADS",
    "ZERO_SHOT_LOSSES",
    "Backbone",
    "Cost",
    "Dataset",
    "DatasetRequest",
    "EpisodicLoss",
    "FewShotHead",
    "FewShotLoss",
    "FewShotSplits",
    "ZeroShotHead",
    "ZeroShotLoss",
    "ZeroShotSplits",
    "l2_normalize",
    "prepare_records",
]

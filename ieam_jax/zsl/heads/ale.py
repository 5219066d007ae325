"""Attribute label embedding (Akata et al.): a weighted ranking loss, minimized by SGD."""

import dataclasses

import numpy as np
import pydantic

from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, Attributes
from ieam_jax.zsl.heads.bilinear import BilinearHead

_BATCH_SIZE = 64
_SEARCH_SPACE = {"rate": (1.0, 10.0), "epochs": (3, 30)}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Stopping early is the only regularization."""

    rate: pydantic.PositiveFloat = 3.0
    epochs: pydantic.PositiveInt = 10


def compute_score_gradients(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of each row's loss: (1 + 1/2 + … + 1/r) / r times its r violations of a margin of 1."""
    rows = np.arange(len(labels))
    is_violated = scores + 1 > scores[rows, labels, None]
    is_violated[rows, labels] = False
    ranks = np.arange(1, scores.shape[1] + 1)
    counts = is_violated.sum(axis=1)
    gradients = is_violated.astype(scores.dtype)
    gradients[rows, labels] = -counts
    weights = (np.cumsum(1 / ranks) / ranks).astype(scores.dtype)
    return gradients * weights[counts - 1, None]


@ZERO_SHOT_HEADS.register("ale")
class ALE(BilinearHead[Settings]):
    settings_class = Settings
    search_space = _SEARCH_SPACE

    @classmethod
    def solve(
        cls, features: np.ndarray, labels: np.ndarray, attributes: Attributes, settings: Settings
    ) -> np.ndarray:
        rng, attributes = np.random.default_rng(0), attributes.astype(np.float32)
        weights = np.zeros((features.shape[1], attributes.shape[1]), np.float32)
        for _ in range(settings.epochs):
            order = rng.permutation(len(labels))
            for rows in np.array_split(order, -(-len(order) // _BATCH_SIZE)):
                inputs = features[rows]
                gradients = compute_score_gradients(inputs @ weights @ attributes.T, labels[rows])
                weights -= inputs.T @ (settings.rate / len(rows) * gradients @ attributes)
        return weights

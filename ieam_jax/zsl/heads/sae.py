"""The semantic autoencoder (Kodirov et al.), which classifies in the attributes' space."""

import dataclasses

import numpy as np
import pydantic

from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, Attributes
from ieam_jax.zsl.heads.bilinear import BilinearHead

_SEARCH_SPACE = {"encoder_weight": (0.1, 10.0, 100.0, 1e4, 1e6)}


@dataclasses.dataclass(frozen=True)
class Settings:
    encoder_weight: pydantic.PositiveFloat = 1.0


@ZERO_SHOT_HEADS.register("sae")
class SAE(BilinearHead[Settings]):
    """W minimizes |X - S Wᵀ|² + λ |X W - S|², where S has each image's class's attributes."""

    settings_class = Settings
    search_space = _SEARCH_SPACE

    @classmethod
    def solve(
        cls, features: np.ndarray, labels: np.ndarray, attributes: Attributes, settings: Settings
    ) -> np.ndarray:
        # Sylvester's equation λ XᵀX W + W SᵀS = (1 + λ) XᵀS is diagonal in the two eigenbases.
        weight, inputs, targets = (
            settings.encoder_weight,
            features.astype(float),
            attributes[labels],
        )
        (left_values, left), (right_values, right) = (
            np.linalg.eigh(x.T @ x) for x in (inputs, targets)
        )
        sums = weight * left_values[:, None] + right_values
        rotated = left.T @ (inputs.T @ targets) @ right
        return (1 + weight) * left @ (rotated / np.maximum(sums, 1e-12 * sums.max())) @ right.T

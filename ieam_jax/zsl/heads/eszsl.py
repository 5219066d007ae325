"""An embarrassingly simple approach to zero-shot learning (Romera-Paredes and Torr)."""

import dataclasses

import numpy as np
import pydantic

from ieam_jax.utils.vectors import compute_class_means
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, Attributes
from ieam_jax.zsl.heads.bilinear import BilinearHead

_PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0)
_SEARCH_SPACE = {"feature_penalty": _PENALTIES, "attribute_penalty": _PENALTIES}


@dataclasses.dataclass(frozen=True)
class Settings:
    feature_penalty: pydantic.PositiveFloat = 1.0
    attribute_penalty: pydantic.PositiveFloat = 0.1


@ZERO_SHOT_HEADS.register("eszsl")
class ESZSL(BilinearHead[Settings]):
    """W = (XᵀX + γI)⁻¹ XᵀY A (AᵀA + λI)⁻¹, for one-hot labels Y."""

    settings_class = Settings
    search_space = _SEARCH_SPACE

    @classmethod
    def solve(
        cls, features: np.ndarray, labels: np.ndarray, attributes: Attributes, settings: Settings
    ) -> np.ndarray:
        def solve_ridge(rows: np.ndarray, penalty: float, right: np.ndarray) -> np.ndarray:
            return np.linalg.solve(rows.T @ rows + penalty * np.eye(rows.shape[1]), right)

        means, sizes = compute_class_means(features, labels, len(attributes))
        left = solve_ridge(features, settings.feature_penalty, (means * sizes).T)
        return left @ solve_ridge(attributes, settings.attribute_penalty, attributes.T).T

"""What the classic baselines share: a matrix that makes features and attributes compatible."""

import abc
import dataclasses
from typing import Self

import numpy as np
from jax import Array
from jaxtyping import Float

from ieam_jax.utils.vectors import l2_normalize
from ieam_jax.weights.backbone import Readout
from ieam_jax.zsl.heads import Attributes, FeatureHead, check_variance

Labelled = tuple[Float[np.ndarray, "images features"], np.ndarray]


@dataclasses.dataclass(frozen=True)
class BilinearHead[S](FeatureHead[S, Labelled]):
    """Features and attributes have unit length. A score is the cosine of x·W and a class's.

    That ranks an image's classes as x·W·a does, and gives γ one scale for all images.
    """

    weights: Float[np.ndarray, "features attributes"]

    attribute_scaling = "unit_norm"

    @classmethod
    @abc.abstractmethod
    def solve(
        cls, features: np.ndarray, labels: np.ndarray, attributes: Attributes, settings: S
    ) -> np.ndarray:
        """W. Labels index the seen classes' `attributes`."""

    @classmethod
    def summarize(cls, features: np.ndarray, labels: np.ndarray, readout: Readout) -> Labelled:
        return l2_normalize(features, np.float32), labels

    @classmethod
    def fit(
        cls, summary: Labelled, seen_attributes: Attributes, settings: S, readout: Readout
    ) -> Self:
        check_variance(seen_attributes - seen_attributes.mean(axis=0))
        return cls(settings, readout, cls.solve(*summary, l2_normalize(seen_attributes), settings))

    def embed_attributes(self, attributes: Attributes, seen: np.ndarray) -> Attributes:
        return l2_normalize(attributes)

    def scores[A: (np.ndarray, Array)](self, outputs: A, targets: A) -> A:
        return l2_normalize(outputs @ self.weights) @ targets.T

    def detect_attributes(self, outputs: Array, seen_embeddings: Array) -> Array:
        predicted = l2_normalize(outputs @ self.weights)
        return predicted - seen_embeddings.mean(axis=0)

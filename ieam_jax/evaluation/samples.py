"""Labelled features, in an order that no name of a class or a file affects."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from ieam_jax.data.near_duplicates import find_near_duplicates, group_pairs
from ieam_jax.utils.neighbors import sort_by_content


@dataclasses.dataclass(frozen=True)
class Sample:
    """Classes are numbered in the order of their first images, and groups class by class.

    Attributes:
        groups: near-duplicates share one.
        indices: each image's index in the input.
        classes: each class's label in the input.
        duplicate_pairs: the near-duplicates by their features, also across classes.
    """

    features: Float[np.ndarray, "images features"]
    labels: Int[np.ndarray, " images"]
    groups: Int[np.ndarray, " images"]
    indices: Int[np.ndarray, " images"]
    classes: Int[np.ndarray, " classes"]
    duplicate_pairs: Int[np.ndarray, "pairs 2"]

    @property
    def group_counts(self) -> Int[np.ndarray, " classes"]:
        return np.bincount(self.labels[np.unique(self.groups, return_index=True)[1]])

    @property
    def is_scorable(self) -> np.ndarray:
        """Whether each image's class has another group to learn from."""
        return self.group_counts[self.labels] > 1


def create_sample(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
) -> Sample:
    """`groups` are those known in advance. Near-duplicates by their features join them."""
    indices = sort_by_content(features)
    features = features[indices]
    classes, labels = _renumber(labels[indices])
    pairs = find_near_duplicates(features, labels)
    groups = group_pairs(pairs, labels, None if groups is None else groups[indices])
    groups = np.unique(labels * len(labels) + _renumber(groups)[1], return_inverse=True)[1]
    return Sample(features, labels, groups, indices, classes, pairs)


def _renumber(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in the order of their first occurrence, and indices into them."""
    distinct, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return distinct[order], np.argsort(order)[inverse]

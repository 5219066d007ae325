"""Whether an image belongs to none of a model's classes."""

import numpy as np
from jax import Array
from jaxtyping import Float

from ieam_jax.utils.neighbors import find_neighbors
from ieam_jax.utils.vectors import compute_class_means, l2_normalize

REJECTED_FRACTION = 0.05  # Of known images.
_TAIL_SCALE = 0.7  # Of an exponential lower tail, in standard deviations.


def compute_references(
    outputs: np.ndarray, labels: np.ndarray
) -> Float[np.ndarray, "classes width"]:
    """Each class's direction. The labels must count from 0 without a gap."""
    units = l2_normalize(outputs, np.float32)
    return l2_normalize(compute_class_means(units, labels, labels.max() + 1)[0], np.float32)


def measure_familiarity[A: (np.ndarray, Array)](references: A, outputs: A) -> A:
    """The cosine to the nearest reference.

    A head's scores would not do: centering removes what all of its classes have in common, which is
    just what an unrelated image lacks.
    """
    return (l2_normalize(outputs, np.float32) @ references.T).max(axis=1)


def choose_threshold(familiarity: np.ndarray) -> float:
    """The familiarity that a new known image falls below with `REJECTED_FRACTION`'s probability."""
    # A new image is as likely to fall into any of the n + 1 gaps. With few values, even the lowest
    # gap is too likely, so the threshold lies in the tail below them.
    excess = max(1 / (len(familiarity) + 1) / REJECTED_FRACTION, 1)
    quantile = np.quantile(familiarity, REJECTED_FRACTION, method="weibull")
    return float(quantile - _TAIL_SCALE * familiarity.std() * np.log(excess))


def bound_threshold(references: np.ndarray) -> float:
    """For one image per class: another image of a class is nearer than the other classes are."""
    return choose_threshold(1 - find_neighbors(references, 1)[1][:, 0])

"""Groups of images that show the same shot: saved again, resized, or taken in a burst."""

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from ieam_jax.utils.neighbors import find_neighbors, sort_by_content
from ieam_jax.utils.vectors import l2_normalize

# Distinct images of a class are rarely closer than this fraction of a reference distance.
_MAX_RELATIVE_DISTANCE = 0.22
# In a large, dense class they are. There, a duplicate is also much closer than a further neighbor.
_NEIGHBOR_COUNT, _MAX_NEIGHBOR_RATIO = 32, 0.4
_REFERENCE_QUANTILE = 0.75  # Above the median, since many pairs may be duplicates.


def find_near_duplicates(
    vectors: Float[np.ndarray, "images width"],
    labels: Int[np.ndarray, " images"],
    copy_ratio: float = 0.0,
) -> Int[np.ndarray, "pairs 2"]:
    """Pairs of indices, within and across classes. The order of the images has no effect.

    Args:
        vectors: thumbnails or features, which are compared by cosine.
        copy_ratio: a pair within this fraction of the reference distance over all classes is a
            duplicate, even if the images of each class are all that close.
    """
    order = sort_by_content(vectors)
    units, labels = l2_normalize(vectors[order], np.float32), labels[order]
    max_distance = max(
        _MAX_RELATIVE_DISTANCE * _measure_reference_distance(units, labels),
        copy_ratio * _measure_reference_distance(units, np.zeros_like(labels)),
    )
    neighbors, distances = find_neighbors(units, _NEIGHBOR_COUNT)
    is_close = distances < max_distance
    if len(units) > _NEIGHBOR_COUNT:
        is_close &= distances <= _MAX_NEIGHBOR_RATIO * distances[:, -1:] + 1e-6
    rows, columns = np.nonzero(is_close)
    pairs: np.ndarray = np.column_stack([rows, neighbors[rows, columns]])
    pairs = np.sort(order[pairs], axis=1)
    return np.unique(pairs, axis=0)


def group_pairs(
    pairs: Int[np.ndarray, "pairs 2"], labels: np.ndarray, groups: np.ndarray | None = None
) -> Int[np.ndarray, " images"]:
    """A group for each image, which joins any earlier `groups` by the pairs within a class."""
    count = len(labels)
    if groups is not None:
        _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
        earlier_pairs: np.ndarray = np.column_stack([np.arange(count), first[inverse]])
        pairs = np.vstack([pairs, earlier_pairs])
    left_labels, right_labels = labels[pairs.T]
    pairs = pairs[left_labels == right_labels]
    graph = scipy.sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _measure_reference_distance(units: np.ndarray, labels: np.ndarray) -> float:
    """Between images with the same label, from a few pairs for each of at most 4,096 images."""
    units, labels = units[:4096], labels[:4096]
    order = np.argsort(labels, kind="stable")
    units, labels = units[order], labels[order]
    distances = np.concatenate(
        [
            1 - np.vecdot(units[offset:], units[:-offset])[labels[offset:] == labels[:-offset]]
            for offset in range(1, 5)
        ]
    )
    return float(np.quantile(distances, _REFERENCE_QUANTILE)) if len(distances) else 0.0

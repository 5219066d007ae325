"""Nearest neighbors by cosine, in time that is nearly linear in the number of vectors."""

import hashlib
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

_MAX_EXACT_COUNT = 8192
_TREE_COUNT, _MAX_LEAF_SIZE = 3, 512
_BLOCK_SIZE = 1024


def sort_by_content(rows: np.ndarray) -> Int[np.ndarray, " rows"]:
    """A pseudorandom order that depends on each row's values alone, and not on its index."""
    keys = b"".join(hashlib.sha1(row).digest()[:8] for row in np.ascontiguousarray(rows))
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


def find_neighbors(
    vectors: Float[np.ndarray, "rows width"], count: int
) -> tuple[Int[np.ndarray, "rows count"], Float[np.ndarray, "rows count"]]:
    """Each unit vector's nearest others and their cosine distances, nearest first.

    Above `_MAX_EXACT_COUNT` vectors, only those that share a leaf of a random projection tree are
    compared. That finds very close pairs reliably, and overestimates the other distances.
    """
    vectors, count = vectors.astype(np.float32, copy=False), min(count, len(vectors) - 1)
    rows, rng = np.arange(len(vectors)), np.random.default_rng(0)
    tree_count = 1 if len(rows) <= _MAX_EXACT_COUNT else _TREE_COUNT
    indices = np.zeros((len(rows), tree_count, count), np.int32)
    distances = np.zeros(indices.shape, np.float32)
    for tree in range(tree_count):
        for leaf in [rows] if tree_count == 1 else _split_into_leaves(vectors, rows, rng):
            members = vectors[leaf]
            for start in range(0, len(leaf), _BLOCK_SIZE):
                block = slice(start, start + _BLOCK_SIZE)
                all_distances = 1 - members[block] @ members.T
                np.fill_diagonal(all_distances[:, block], np.inf)
                nearest = np.argpartition(all_distances, count - 1, axis=1)[:, :count]
                indices[leaf[block], tree] = leaf[nearest]
                distances[leaf[block], tree] = np.take_along_axis(all_distances, nearest, axis=1)
    return _merge_trees(indices.reshape(len(rows), -1), distances.reshape(len(rows), -1), count)


def _split_into_leaves(
    vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    if len(rows) <= _MAX_LEAF_SIZE:
        yield rows
        return
    first, second = vectors[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(vectors[rows] @ (first - second))], 2):
        yield from _split_into_leaves(vectors, half, rng)


def _merge_trees(
    indices: np.ndarray, distances: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    def reorder(order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.take_along_axis(indices, order, 1), np.take_along_axis(distances, order, 1)

    indices, distances = reorder(np.argsort(indices, axis=1))
    distances[:, 1:][indices[:, 1:] == indices[:, :-1]] = np.inf
    return reorder(np.argsort(distances, axis=1)[:, :count])

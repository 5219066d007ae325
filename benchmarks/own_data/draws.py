"""Data sets such as users bring, and fresh images of the same classes."""

import dataclasses

import numpy as np

from benchmarks.own_data.pools import COPIED_CLASS_COUNT, COPIED_IMAGE_COUNT, Pool

KINDS = ("balanced", "long-tailed", "duplicates")


@dataclasses.dataclass(frozen=True)
class Draw:
    """`train` and `fresh` index the pool. Labels index `classes`, whose last ones may be unseen."""

    classes: np.ndarray
    train: np.ndarray
    train_labels: np.ndarray
    fresh: np.ndarray
    fresh_labels: np.ndarray


def draw_few_shot(pool: Pool, kind: str, rng: np.random.Generator) -> Draw:
    """2 to 12 classes, with at most 20 images each. Most of a class's images stay fresh."""
    max_size = min(int(0.4 * np.bincount(pool.labels).min()), 20)
    available = COPIED_CLASS_COUNT if kind == "duplicates" else pool.labels.max() + 1
    classes = _draw_classes(available, rng.integers(2 + (kind == "long-tailed"), 13), rng)
    if kind == "long-tailed":
        sizes = np.geomspace(max_size, rng.choice([1, 2]), len(classes)).round().astype(int)
    elif kind == "balanced":
        sizes = np.full(len(classes), min(rng.choice([2, 3, 5, 10, 20]), max_size))
    else:
        sizes = np.full(len(classes), rng.integers(3, COPIED_IMAGE_COUNT + 1))
    return _draw_images(pool, classes, sizes, rng, has_copies=kind == "duplicates")


def draw_zero_shot(pool: Pool, kind: str, rng: np.random.Generator) -> Draw:
    """3 to 15 seen and 1 to 5 unseen classes."""
    seen_count = rng.integers(3, 16)
    count = seen_count + rng.integers(1, min(seen_count // 2, 5) + 1)
    classes = _draw_classes(pool.labels.max() + 1, count, rng)
    sizes = np.full(seen_count, rng.choice([3, 5, 10, 15]))
    if kind == "long-tailed":
        sizes = np.geomspace(15, 2, seen_count).round().astype(int)
    return _draw_images(pool, classes, np.pad(sizes, (0, count - seen_count)), rng)


def _draw_classes(available: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """In half of the draws they are nearly adjacent: related species, or one alphabet."""
    window = available if rng.random() < 0.5 else min(count + 2, available)
    return rng.integers(available - window + 1) + rng.permutation(window)[:count]


def _draw_images(
    pool: Pool,
    classes: np.ndarray,
    sizes: np.ndarray,
    rng: np.random.Generator,
    *,
    has_copies: bool = False,
) -> Draw:
    is_original = pool.originals == np.arange(len(pool.labels))
    train, fresh = [], []
    for label, size in zip(classes, sizes, strict=True):
        members = np.flatnonzero((pool.labels == label) & is_original)
        chosen = rng.permutation(members[: COPIED_IMAGE_COUNT if has_copies else None])[:size]
        fresh.append(np.setdiff1d(members, chosen))
        if has_copies:
            copies = np.flatnonzero(np.isin(pool.originals, chosen) & ~is_original)
            chosen = np.concatenate([chosen, copies[rng.random(len(copies)) < 0.75]])
        train.append(chosen)

    def join(parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))

    return Draw(classes, *join(train), *join(fresh))

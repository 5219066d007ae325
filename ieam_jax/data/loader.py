"""Grain pipelines from a data set to uint8 batches.

A training stream is endless, and its batch number n depends on the seed and n alone. The step
count is therefore all that a resumed run needs to continue the stream.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import grain
import jax
import numpy as np

from ieam_jax.data.image_sources import ImageSource

MAX_CACHED_BYTES = 2**31
THREADS = min(max(os.cpu_count() or 1, 2), 12)  # More threads than cores decode more slowly.
_READ_AHEAD = grain.ReadOptions(num_threads=THREADS, prefetch_buffer_size=THREADS)


def sample_shuffled(split: np.ndarray, seed: int) -> grain.MapDataset:
    """Every image once per epoch, in a new order each time."""
    return grain.MapDataset.source(split.tolist()).shuffle(seed).repeat()


def sample_balanced(split: np.ndarray, labels: np.ndarray, seed: int) -> grain.MapDataset:
    """Rounds of one image per class, with classes and images in shuffled order."""
    classes = np.unique(labels[split])
    order_seed, *seeds = np.random.SeedSequence(seed).generate_state(len(classes) + 1).tolist()
    streams = [
        sample_shuffled(split[labels[split] == label], class_seed)
        for label, class_seed in zip(classes, seeds, strict=True)
    ]
    class_order = sample_shuffled(np.arange(len(classes)), order_seed)
    return class_order.map_with_index(lambda index, n: streams[n][index // len(classes)])


def sample_with_replacement(split: np.ndarray, labels: np.ndarray, seed: int) -> grain.MapDataset:
    """Independent draws of a class, and then of one of its images."""
    members = [split[labels[split] == label] for label in np.unique(labels[split])]

    def draw_image(_: object, rng: np.random.Generator) -> int:
        return int(rng.choice(members[rng.integers(len(members))]))

    return grain.MapDataset.range(1).repeat().random_map(draw_image, seed=seed)


class BatchDecoder:
    """Decodes batches. With `cache`, an image is decoded only once, up to `MAX_CACHED_BYTES`."""

    def __init__(self, preprocess_fn: Callable[[Any], Any], *, cache: bool) -> None:
        self._preprocess_fn, self._max_bytes = preprocess_fn, MAX_CACHED_BYTES * cache
        self._cache: dict[str, Any] = {}

    def __call__(self, source: ImageSource, indices: np.ndarray) -> Any:
        examples = [self._decode_image(source, index) for index in indices]
        return jax.tree.map(lambda *rows: np.stack(rows), *examples)

    def _decode_image(self, source: ImageSource, index: int) -> Any:
        digest = source.get_digest(index)
        if (example := self._cache.get(digest)) is None:
            example = self._preprocess_fn(source.read_image(index))
            example_bytes = sum(x.nbytes for x in jax.tree.leaves(example))
            if (len(self._cache) + 1) * example_bytes < self._max_bytes:
                self._cache[digest] = example
        return example


def batch_in_order(
    dataset: ImageSource, split: np.ndarray, decode: BatchDecoder, batch_size: int
) -> grain.MapDataset:
    """A split's images, once each. The last batch may be short."""
    batches = grain.MapDataset.source(split.tolist()).batch(batch_size)
    return batches.map(functools.partial(decode, dataset))


@contextlib.contextmanager
def prefetch(batches: grain.MapDataset) -> Iterator[Iterator[Any]]:
    """Iterates in order, while threads read and decode the next batches."""
    with contextlib.closing(iter(batches.to_iter_dataset(_READ_AHEAD))) as iterator:
        yield iterator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ieam_jax.data import loader

seeds = st.integers(0, 2**32 - 1)


def read_range(stream, start, stop):
    with loader.prefetch(stream[start:stop]) as iterator:
        return list(iterator)


@settings(max_examples=10)
@given(st.integers(1, 40), seeds)
def test_each_epoch_has_every_image_once_and_resumes_anywhere(size, seed):
    split = 3 * np.arange(size)
    sampled = read_range(loader.sample_shuffled(split, seed), 0, 3 * size)
    assert (np.sort(np.reshape(sampled, (3, size))) == split).all()
    assert (
        read_range(loader.sample_shuffled(split, seed), size + 1, 3 * size) == sampled[size + 1 :]
    )


def test_order_depends_on_seed_and_epoch():
    first, second = np.reshape(
        read_range(loader.sample_shuffled(np.arange(50), 0), 0, 100), (2, 50)
    ).tolist()
    assert first != second
    assert first != read_range(loader.sample_shuffled(np.arange(50), 1), 0, 50)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), seeds)
@pytest.mark.slow
def test_balanced_samples_classes_equally_and_images_evenly(sizes, seed):
    labels = np.repeat(np.arange(len(sizes) + 1), [2, *sizes])
    split = np.flatnonzero(labels > 0)
    stream = loader.sample_balanced(split, labels, seed)
    sampled = [stream[index] for index in range(12 * len(sizes))]
    assert np.bincount(labels[sampled]).tolist() == [0] + [12] * len(sizes)
    counts = np.bincount(sampled, minlength=len(labels))
    assert all(np.ptp(counts[labels == label]) <= 1 for label in labels)


def test_images_are_decoded_once_up_to_the_cache_limit(monkeypatch):
    class Source:
        get_digest = read_image = int

    def preprocess(index):
        decoded.append(index)
        return np.full(10, index, np.uint8)

    monkeypatch.setattr(loader, "MAX_CACHED_BYTES", 35)
    decode, decoded = loader.BatchDecoder(preprocess, cache=True), []
    for _ in range(2):
        assert decode(Source, np.arange(5))[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert decoded == [0, 1, 2, 3, 4, 3, 4]

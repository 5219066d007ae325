import collections

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from ieam_jax.errors import UserError
from ieam_jax.fewshot.episodes import EpisodeShape, sample_distinct, sample_episode

sample_many = jax.jit(
    jax.vmap(sample_episode, (0, None, None, None, None)), static_argnums=(2, 3, 4)
)


def split_keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


@settings(max_examples=30)
@given(
    sizes=st.dictionaries(st.integers(0, 10**6), st.integers(5, 12), min_size=3, max_size=6),
    shape=st.sampled_from([(3, 1, 4), (2, 3, 2)]),
    seed=st.integers(0, 1000),
)
def test_episodes_are_valid_for_classes_of_any_size_and_order(sizes, shape, seed):
    labels = np.repeat(list(sizes), list(sizes.values()))
    labels = np.random.default_rng(seed).permutation(np.r_[labels, [-1] * (80 - len(labels))])
    ways, shots, queries = shape
    support, query = sample_many(split_keys(20, seed), labels, *shape)
    assert (support.shape, query.shape) == ((20, ways, shots), (20, ways, queries))
    for episode in np.concatenate([support, query], axis=2):
        assert len(np.unique(episode)) == episode.size
        assert (labels[episode] == labels[episode[:, :1]]).all()
        assert len(set(labels[episode[:, 0]]) & set(sizes)) == ways


def test_classes_are_drawn_evenly_whatever_their_size_and_images_evenly_within_them():
    labels = np.repeat([7, 2, 4], [2, 3, 20])
    for samples in sample_many(split_keys(6000), labels, 2, 1, 1):
        expected = samples.size / 3 / np.bincount(labels)[labels]
        assert scipy.stats.chisquare(np.bincount(samples.ravel()), expected).pvalue > 0.01


def test_every_ordered_draw_is_equally_likely():
    samples = np.asarray(sample_distinct(jax.random.bits(jax.random.key(0), (12_000, 3)), 5))
    counts = collections.Counter(map(tuple, samples))
    assert len(counts) == 5 * 4 * 3
    assert all(len(set(draw)) == 3 for draw in counts)
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


def test_impossible_request_names_its_cause():
    labels = np.repeat([0, 1, 2], [9, 4, 9])
    with pytest.raises(UserError, match="Class 1 has 4 images, and an episode takes 5"):
        sample_episode(jax.random.key(0), labels, 2, 2, 3)
    with pytest.raises(UserError, match="Class wren has 4"):
        EpisodeShape(2, 2, 3).check(labels, ["crow", "wren", "tern"])
    with pytest.raises(UserError, match="4-way episode cannot be drawn from 3 classes"):
        sample_episode(jax.random.key(0), labels, 4, 1, 1)

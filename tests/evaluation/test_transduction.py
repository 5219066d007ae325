import jax
import numpy as np
import pytest
import scipy.special

from ieam_jax.evaluation import transduction
from ieam_jax.evaluation.transduction import adapt_scores
from ieam_jax.fewshot import heads
from ieam_jax.fewshot.episodes import EpisodeShape
from ieam_jax.fewshot.evaluation import episode_accuracies
from ieam_jax.fewshot.transduction import Transductive
from ieam_jax.utils.vectors import l2_normalize
from tests.helpers import draw_clusters

RNG = np.random.default_rng(0)
EMBEDDINGS, ANCHORS = l2_normalize(RNG.normal(size=(12, 5))), RNG.normal(size=(3, 5))
SCORES, PENALTIES = EMBEDDINGS @ l2_normalize(ANCHORS).T, np.array([0, 0.1, 0.2])
IS_KNOWN = np.arange(12) < 9


def adapt(rows):
    return adapt_scores(SCORES[rows], EMBEDDINGS[rows], ANCHORS, 20, IS_KNOWN[rows], PENALTIES)


def test_step_matches_the_literal_formula(monkeypatch):
    monkeypatch.setattr(transduction, "_STEP_COUNT", 1)
    monkeypatch.setattr(transduction, "_estimate_prior_count", lambda _: 4)
    assignments = scipy.special.softmax(20 * SCORES, axis=1) * IS_KNOWN[:, None]
    expected = SCORES.copy()
    for image, label in np.ndindex(SCORES.shape):
        weights, anchor = assignments[:, label] * (np.arange(12) != image), ANCHORS[label]
        cosine = EMBEDDINGS[image] @ l2_normalize(anchor + weights @ EMBEDDINGS)
        share = weights.sum() / (weights.sum() + np.linalg.norm(anchor))
        expected[image, label] += (cosine - SCORES[image, label] - share * PENALTIES[label]) * 0.75
        expected[image, label] += np.log(1 + weights.sum() / 4) / 20
    np.testing.assert_allclose(adapt(slice(None)), expected, atol=1e-9)


def test_lone_image_keeps_its_scores():
    np.testing.assert_allclose(adapt(slice(1)), SCORES[:1], atol=1e-9)


def test_unknown_images_influence_no_other():
    np.testing.assert_allclose(adapt(slice(None))[:9], adapt(slice(9)), atol=1e-9)


def test_prior_count_follows_the_dirichlet_concentration():
    rng = np.random.default_rng(0)
    counts = rng.multinomial(50_000, rng.dirichlet(np.full(500, 3.0)))
    assert transduction._estimate_prior_count(counts) == pytest.approx(2 + 100 * 3**2, rel=0.3)
    assert transduction._estimate_prior_count(np.full(5, 15.0)) > 1e5


def test_jax_matches_numpy():
    actual = jax.jit(adapt_scores)(SCORES, EMBEDDINGS, ANCHORS, 20, IS_KNOWN, PENALTIES)
    np.testing.assert_allclose(actual, adapt(slice(None)), atol=1e-4)


def test_episodes_gain_with_a_head_of_another_scale():
    arguments = *draw_clusters([40] * 6, noise=1.6), EpisodeShape(5, 1, 15), 30
    head = heads.Prototypes()
    before, after = (episode_accuracies(x, *arguments).mean() for x in (head, Transductive(head)))
    assert after > before + 1

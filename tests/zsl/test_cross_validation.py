"""Zero-shot folds, and their estimate against the accuracy on fresh samples."""

import numpy as np
import pytest

from ieam_jax.evaluation.samples import create_sample
from ieam_jax.weights.backbone import DEFAULT_READOUT
from ieam_jax.zsl.cross_validation import cross_validate
from ieam_jax.zsl.fitting import HeadFitter, LabelledFeatures
from ieam_jax.zsl.folds import Folds
from ieam_jax.zsl.gaussian import GaussianHead, Settings
from tests.helpers import draw_described_clusters

FITTER = HeadFitter(GaussianHead, DEFAULT_READOUT, Settings(prior_classes=25), {}, None)
NAMES = [f"class {n:02}" for n in range(64)]


def create_data(sizes, noise=1.0):
    return LabelledFeatures(*draw_described_clusters(sizes, noise), NAMES[: len(sizes)])


@pytest.mark.parametrize("sizes", [[4, 3, 1, 0], [6] * 13 + [0] * 5])
def test_folds_hide_each_class_and_never_split_a_group(sizes):
    data = create_data(sizes)
    sample = create_sample(
        data.features, data.labels, np.arange(sum(sizes)) // 2 * 64 + data.labels
    )
    hidden, scored = set(), set()
    for fold in Folds(sample, data.attributes, GaussianHead, DEFAULT_READOUT)._folds:
        assert not set(sample.groups[fold.train]) & set(sample.groups[fold.held_out])
        assert set(sample.labels[fold.train]) == set(fold.seen) and not {*fold.seen} & {
            *fold.unseen
        }
        assert len(fold.unseen) >= sizes.count(0)
        hidden |= set(sample.labels[fold.held_out]) & set(fold.unseen)
        scored |= set(fold.held_out[np.isin(sample.labels[fold.held_out], fold.seen)])
    assert (hidden, scored) == (set(sample.labels), set(np.flatnonzero(sample.is_scorable)))


def test_estimate_and_gamma_hold_on_fresh_samples():
    data = create_data([8] * 40 + [0] * 10)
    fitter, validation = cross_validate(FITTER, data)
    classes, gamma = fitter.fit(data, np.arange(40, 50))
    features, labels, _ = draw_described_clusters([40] * 50, seed=1)
    actual, best = (classes.validate(features, labels, x)["harmonic"] for x in (gamma, None))
    low, high = validation.summary["interval"]
    assert low < actual < high < low + 30 and actual > best - 3

    scores = classes.adapt(features, gamma, np.arange(50), np.ones(2000, bool))
    assert np.mean(scores.argmax(1) == labels) > np.mean(
        classes.score(features, gamma).argmax(1) == labels
    )


def test_order_of_classes_and_images_changes_nothing():
    data, rng = create_data([5, 7] * 6 + [0] * 3, 2), np.random.default_rng(0)
    classes, order = rng.permutation(15), rng.permutation(72)
    names, labels = [NAMES[x] for x in classes], np.argsort(classes)[data.labels[order]]
    shuffled = LabelledFeatures(data.features[order], labels, data.attributes[classes], names)
    (first, expected), (second, actual) = (cross_validate(FITTER, x) for x in (data, shuffled))
    assert (first.gamma, expected.summary) == (second.gamma, actual.summary)


def test_two_seen_classes_give_only_the_seen_accuracy():
    summary = cross_validate(FITTER, create_data([2, 2, 0], 0.3))[1].summary
    assert (summary["harmonic"], summary["unseen"], summary["seen"]) == (None, None, 100)


def test_adaptation_does_not_count_the_crowding_penalty_twice():
    data = create_data([8] * 40 + [0] * 10)
    classes, _ = FITTER.fit(data, np.arange(40, 50))
    features, _, _ = draw_described_clusters([10] * 50, seed=1)
    arguments = np.arange(50), np.ones(500, bool)
    expected = classes.adapt(features, 0.03, *arguments)
    classes.targets[40:, -1] -= 0.06  # With a γ that is higher by as much, it is the same model.
    actual = classes.adapt(features, 0.09, *arguments)
    np.testing.assert_allclose(actual + 0.06, expected, atol=1e-4)

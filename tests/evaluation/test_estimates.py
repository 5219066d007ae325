"""Estimates, calibration and unknown detection, against hand-worked and simulated cases."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from ieam_jax.evaluation import estimates
from ieam_jax.evaluation.calibration import fit_parameters
from ieam_jax.evaluation.estimates import Recalls
from ieam_jax.evaluation.held_out import FoldModel
from ieam_jax.evaluation.unknown import REJECTED_FRACTION, choose_threshold


def test_recall_counts_a_group_once():
    labels, groups = np.array([0, 0, 0, 0, 2]), np.array([0, 0, 0, 1, 2])
    recalls = Recalls.measure(labels, np.array([1, 1, 1, 0, 1]), groups, 3)
    assert recalls.describe("abc") == {"a": 50, "b": None, "c": 100}
    assert recalls.group_counts.tolist() == [2, 0, 1]


def test_interval_of_equal_classes_is_jeffreys():
    summary = estimates.summarize_accuracy(Recalls(np.array([0.9, 0.7]), np.array([10, 10])))
    assert summary["balanced_accuracy"] == pytest.approx(80)
    expected = 100 * scipy.stats.beta(16.5, 4.5).ppf([0.025, 0.975])
    assert summary["interval"] == pytest.approx(expected, abs=0.6)


def test_interval_covers_the_accuracy_of_unequal_classes():
    rng, sizes, recalls = np.random.default_rng(0), np.array([20, 9, 4, 2]), np.full(4, 0.75)
    draws = (Recalls(rng.binomial(sizes, recalls) / sizes, sizes) for _ in range(300))
    intervals = np.array([estimates.summarize_accuracy(x)["interval"] for x in draws])
    assert 0.9 < np.mean((intervals[:, 0] <= 75) & (intervals[:, 1] >= 75)) < 0.99


def test_unscored_class_widens_the_interval():
    widths = [
        np.ptp(estimates.summarize_accuracy(Recalls(np.full(3, 0.8), np.array(x)))["interval"])
        for x in ([10, 10, 10], [10, 10, 0])
    ]
    assert widths[1] > 1.5 * widths[0]


def test_harmonic_interval_is_wider_for_fewer_unseen_classes():
    counts = np.full(8, 50)
    seen, unseen = Recalls(np.full(8, 0.9), counts), Recalls(np.tile([0.3, 0.9], 4), counts)
    summaries = [estimates.summarize_harmonic(seen, unseen, count) for count in (None, 20, 1)]
    assert [x["harmonic"] for x in summaries] == pytest.approx([72] * 3)
    assert (np.diff([np.ptp(x["interval"]) for x in summaries]) > 5).all()


def test_calibration_recovers_each_sides_temperature():
    rng = np.random.default_rng(0)
    scores, indices = rng.normal(size=(4000, 4)), np.arange(4000)
    scales = np.where(scores.argmax(axis=1) < 2, 3.0, 1.0)
    cumulative = scipy.special.softmax(scales[:, None] * scores, axis=1).cumsum(axis=1)
    labels = (cumulative < rng.random((4000, 1))).sum(axis=1)
    model = FoldModel(lambda x: x, np.arange(4), np.eye(4), unseen=[2, 3])
    parameters = fit_parameters(model.predict(scores, indices, labels, 4), indices)
    assert parameters[:2] == pytest.approx((3, 1), rel=0.3)


@pytest.mark.parametrize("count", [4, 12, 200])
def test_threshold_rejects_few_known_images(count):
    samples = np.random.default_rng(0).normal(size=(500, count))
    rejected = scipy.stats.norm.cdf(list(map(choose_threshold, samples))).mean()
    assert REJECTED_FRACTION / 2 < rejected < 2 * REJECTED_FRACTION

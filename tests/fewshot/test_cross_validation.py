"""The whitened head, and its estimate against the accuracy on fresh samples."""

import jax
import numpy as np
import pytest
import scipy.linalg

from ieam_jax import FewShotClassifier
from ieam_jax.fewshot import heads
from ieam_jax.fewshot.cross_validation import cross_validate
from ieam_jax.tools.audit import audit_features
from ieam_jax.utils.vectors import l2_normalize
from tests.helpers import draw_clusters

HEAD, NAMES = heads.Whitened(), list("abcdefghijkl")


def measure_recalls(head, features, labels, noise):
    class_count = labels.max() + 1
    queries, expected = draw_clusters([200] * class_count, noise, seed=999)
    predictions = head.score(head.fit(None, features, labels, class_count), queries).argmax(axis=1)
    return 100 * np.bincount(expected, predictions == expected) / 200


@pytest.mark.parametrize("sizes", [(9, 4, 1), (30, 20, 2)])  # Fewer images than features, and more.
def test_whitened_head_matches_the_literal_formula(sizes):
    features, labels = draw_clusters(sizes)
    queries, units = draw_clusters([2] * 3, seed=1)[0], l2_normalize(features)
    means = np.stack([units[labels == label].mean(axis=0) for label in range(3)])
    residuals, freedom = units - means[labels], len(labels) - 3
    within, share = residuals.T @ residuals / freedom, freedom / (freedom + 200)
    covariance = share * within + (1 - share) * np.trace(within) / 32 * np.eye(32)
    whitening, center = np.linalg.inv(scipy.linalg.sqrtm(covariance)), means.sum(axis=0) / 4
    left, right = (l2_normalize((x - center) @ whitening) for x in (l2_normalize(queries), means))
    fitted = HEAD.fit(None, features, labels, 3)
    factors = np.linalg.norm(fitted["targets"], axis=1)
    np.testing.assert_allclose(HEAD.score(fitted, queries), left @ right.T * factors, atol=1e-4)
    # The factors are proportional to 1 + c / size, with one c > 0.
    slopes = np.diff(factors) / np.diff(1 / np.array(sizes))
    assert slopes[0] == pytest.approx(slopes[1], rel=1e-2) and slopes[0] > 0
    compiled = jax.jit(lambda x, y: HEAD.score(HEAD.fit(None, x, y, 3), queries))
    np.testing.assert_allclose(compiled(features, labels), HEAD.score(fitted, queries), atol=1e-4)


def test_whitened_head_narrows_the_gap_between_small_and_large_classes():
    draws = [draw_clusters([20] * 3 + [1] * 3, 1.5, seed) for seed in range(10)]
    whitened, cosine = (
        np.mean([measure_recalls(head, *x, 1.5) for x in draws], axis=0).reshape(2, 3).mean(axis=1)
        for head in (HEAD, heads.CentredCosine())
    )
    assert abs(np.diff(whitened)) < abs(np.diff(cosine)) / 2


@pytest.mark.parametrize("sizes", [(5,) * 5, (12, 8, 6, 4, 3, 2, 1)])
def test_estimate_predicts_the_accuracy_on_fresh_samples(sizes):
    errors, is_covered = [], []
    for seed in range(30):
        features, labels = draw_clusters(sizes, 2, seed)
        summary = cross_validate(HEAD, features, labels, NAMES).summary
        actual = measure_recalls(HEAD, features, labels, 2).mean()
        errors.append(summary["balanced_accuracy"] - actual)
        is_covered.append(summary["interval"][0] <= actual <= summary["interval"][1])
    assert abs(np.mean(errors)) < 5 and np.mean(is_covered) >= 0.85


def test_probabilities_stay_confident_if_all_features_are_alike():
    features, labels = draw_clusters([3] * 3, 0.3)
    model = FewShotClassifier().fit(features + 100, labels)
    assert model.predict_proba(draw_clusters([9] * 3, 0.3, seed=1)[0] + 100).max(1).min() > 0.9


def test_duplicates_of_randomly_labelled_images_score_chance():
    rng = np.random.default_rng(0)
    features = np.repeat(rng.normal(size=(50, 256)), 3, axis=0) + rng.normal(0, 0.1, (150, 256))
    summary = cross_validate(HEAD, features, np.arange(150) // 30, NAMES).summary
    assert summary["group_counts"] == dict.fromkeys("abcde", 10)
    assert summary["interval"][0] < 20 < summary["interval"][1] < 45


def test_order_of_classes_and_images_changes_nothing():
    features, labels = draw_clusters([30, 25, 4, 1], 2.5)
    order, classes = np.random.default_rng(0).permutation(60), np.array([2, 0, 3, 1])
    names = [NAMES[x] for x in np.argsort(classes)]
    actual = cross_validate(HEAD, features[order], classes[labels[order]], names)
    expected = cross_validate(HEAD, features, labels, NAMES)
    assert (actual.summary, actual.parameters) == (expected.summary, expected.parameters)
    assert actual.summary["per_class"]["d"] is None


def test_smallest_data_has_an_estimate():
    low, high = cross_validate(HEAD, *draw_clusters([2, 2], 0.5), NAMES).summary["interval"]
    assert low < 60 and high == 100
    assert cross_validate(HEAD, *draw_clusters([1, 1]), NAMES) is None


def test_audit_ranks_swapped_labels_and_outliers_before_duplicates():
    features, labels = draw_clusters([20] * 5, 0.7)
    features[20:40] = draw_clusters([20] * 5, 1.5)[0][20:40]  # A varied class has no outliers.
    labels[[3, 50]], features[70], features[91] = (4, 0), -features[70], features[90]
    findings = audit_features(features, labels, np.zeros((0, 2), int))
    described = [(x.index, x.issue, x.suggested_label, x.other) for x in findings]
    assert set(described[:3]) == {
        (3, "label_error", 0, None),
        (50, "label_error", 2, None),
        (70, "outlier", None, None),
    }
    assert sum(x.issue == "outlier" for x in findings) == 1
    assert described[-1] == (91, "duplicate", None, 90)

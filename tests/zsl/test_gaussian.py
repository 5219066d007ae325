import jax
import numpy as np
import pytest

from ieam_jax.weights.backbone import DEFAULT_READOUT
from ieam_jax.zsl import frozen, gaussian
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.gaussian import GaussianHead, Settings, Statistics
from tests.helpers import relative_error

SEEN, UNSEEN = np.arange(30), np.arange(30, 36)


def l2_normalize(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def generate_features(attributes, images=8):
    rng = np.random.default_rng(1)
    means = l2_normalize(
        (attributes - attributes.mean(0)) @ rng.normal(size=(attributes.shape[1], 24))
    )
    labels = np.arange(len(attributes)).repeat(images)
    return 3 + means[labels] + rng.normal(0, 0.08, (len(labels), 24)), labels


def fit_classes(features, labels, attributes, settings):
    actual = Statistics.of(features[labels < 30], labels[labels < 30], 1)
    head = GaussianHead.fit(actual, attributes[SEEN], settings, DEFAULT_READOUT)
    return Classes(attributes, SEEN, UNSEEN, head)


@pytest.mark.parametrize("settings", [Settings(), Settings(1, 0.1, 0.3, 0.2, 0.1)])
def test_against_a_regression_for_each_class_left_out(settings):
    attributes = np.random.default_rng(0).normal(size=(36, 10))
    features, labels = generate_features(attributes)
    x = l2_normalize(features - features[labels < 30].mean(axis=0))
    means = np.array([x[labels == label].mean(axis=0) for label in SEEN])
    roots = np.sign(attributes) * np.abs(attributes) ** 0.5
    embedded = l2_normalize(roots - roots[SEEN].mean(axis=0))
    kernel = np.exp(settings.sharpness * (embedded @ embedded.T - 1))

    def predict(label, known):
        gram = kernel[np.ix_(known, known)] + settings.ridge * np.eye(len(known))
        return kernel[label, known] @ np.linalg.solve(gram, means[known])

    residuals = np.array([means[n] - predict(n, np.delete(SEEN, n)) for n in SEEN])
    within = x[labels < 30] - means[labels[labels < 30]]
    covariance = within.T @ within / len(within) + residuals.T @ residuals / 30
    covariance += settings.shrinkage * np.trace(covariance) / 24 * np.eye(24)
    whiten = np.linalg.cholesky(np.linalg.inv(covariance))
    targets = np.vstack([means, *(predict(label, SEEN) for label in UNSEEN)]) @ whiten
    lengths = np.linalg.norm(targets, axis=1)
    expected = (
        l2_normalize(x @ whiten)
        @ l2_normalize(targets).T
        * (lengths[:30].mean() / lengths) ** settings.evenness
    )
    for label in UNSEEN:
        nearest = sorted(l2_normalize(targets[SEEN]) @ l2_normalize(targets[label]))[-5:]
        expected[:, label] -= settings.crowding * np.mean(nearest)
    expected[:, SEEN] -= 0.1
    actual = fit_classes(features, labels, attributes, settings).score(features, 0.1)
    assert relative_error(actual, expected) < 1e-8


@pytest.mark.parametrize("kind", ["binary", "signed", "another unit"])
def test_ten_attributes_of_any_kind_find_unseen_classes(kind):
    rng = np.random.default_rng(2)
    attributes = rng.normal(size=(36, 10))
    attributes = attributes if kind == "signed" else (attributes > 0) * 1.0
    features, labels = generate_features(attributes)
    if kind == "another unit":
        attributes = np.column_stack([attributes, rng.uniform(0, 1e6, 36)])
    classes = fit_classes(features, labels, attributes, Settings())
    assert classes.validate(features, labels, 0)["zsl"] > 90


def test_evidence_lists_attributes_of_the_predicted_class():
    attributes = (np.random.default_rng(2).normal(size=(36, 10)) > 0) * 1.0
    features, labels = generate_features(attributes)
    classifier = AttributeClassifier(
        None, {}, fit_classes(features, labels, attributes, Settings()), [], [], 0
    )
    padded = jax.jit(classifier.find_evidence)(classifier.head_state, features, labels)
    evidence = [row[row >= 0] for row in np.asarray(padded)]
    assert np.mean([attributes[x, y].all() for x, y in zip(labels, evidence, strict=True)]) > 0.95
    assert np.mean([len(x) > 0 for x in evidence]) > 0.95


def test_validation_changes_a_setting_only_for_a_gain():
    def validate(settings):
        return {"harmonic": (settings.ridge == 0.1) - abs(settings.shrinkage - 1)}

    chosen, metrics = frozen.search_settings(validate, Settings(), GaussianHead.search_space)
    assert (chosen, metrics) == (Settings(ridge=0.1), {"harmonic": 1})


def test_landmark_regression_approximates_the_exact_one(monkeypatch):
    attributes = np.random.default_rng(0).normal(size=(36, 4))
    features, labels = generate_features(attributes)
    expected = fit_classes(features, labels, attributes, Settings()).score(features)
    monkeypatch.setattr(gaussian, "_MAX_EXACT_CLASSES", 0)
    monkeypatch.setattr(gaussian, "_BLOCK_SIZE", 4)
    for landmark_count, tolerance in (30, 1e-5), (15, 0.05):
        monkeypatch.setattr(gaussian, "_LANDMARK_COUNT", landmark_count)
        classes = fit_classes(features, labels, attributes, Settings())
        assert classes.head.coefficients.any(axis=1).sum() == landmark_count
        assert relative_error(classes.score(features), expected) < tolerance

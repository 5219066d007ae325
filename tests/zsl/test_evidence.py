"""The attributes that an image shows, against hand-worked cases and a literal regression."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ieam_jax.weights.backbone import DEFAULT_READOUT
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.evidence import regress_attributes, rescale_attributes, select_evidence
from ieam_jax.zsl.gaussian import GaussianHead, Settings
from tests.helpers import relative_error

# Each of the first five attributes is 1 in one seen class and -1 in the other, so its threshold is
# 0.5. Both classes share the last.
SEEN_EMBEDDINGS = np.array([[1, 1, 1, -1, -1, 7], [-1, -1, -1, 1, 1, 7]], np.float32)


@pytest.mark.parametrize(
    ("detected", "contrasts", "expected"),
    [
        pytest.param([1, 3, 2, 4, 0, 0], [4, 3, 2, 1, 1, 0], [3, 1, 2], id="ordered by image"),
        pytest.param([0.6, 0.4, -1, 0, 0, 0], [1, 1, 1, 1, 1, 0], [0, -1, -1], id="image lacks"),
        pytest.param([1, 2, 3, 0, 0, 0], [0.6, 0.4, -1, 1, 1, 0], [0, -1, -1], id="class lacks"),
        pytest.param([0, 0, 0, 0, 0, 9], [0, 0, 0, 0, 0, 9], [-1, -1, -1], id="undetectable"),
    ],
)
def test_select_evidence(detected, contrasts, expected):
    rows = np.array([[detected], [contrasts]], np.float32)
    assert jax.jit(select_evidence)(*rows, SEEN_EMBEDDINGS).tolist() == [expected]


def test_select_evidence_with_fewer_than_three_attributes():
    detected = np.array([[1, 2]], np.float32)
    assert jax.jit(select_evidence)(detected, detected, SEEN_EMBEDDINGS[:, :2]).tolist() == [[1, 0]]


@pytest.mark.parametrize(("class_count", "width"), [(3, 5), (6, 4)])
def test_regression_matches_least_squares_on_images(class_count, width):
    rng = np.random.default_rng(0)
    means, embeddings = (
        rng.normal(2, size=(class_count, width)),
        rng.normal(1, size=(class_count, 3)),
    )
    queries = rng.normal(2, size=(4, width))
    # The corners of a cube have exactly unit covariance.
    offsets = np.array(list(itertools.product((-1, 1), repeat=width)))
    images = (means[:, None] + offsets).reshape(-1, width) - means.mean(axis=0)
    targets = np.repeat(embeddings - embeddings.mean(axis=0), len(offsets), axis=0)
    weights = np.linalg.lstsq(images, targets)[0]
    slope = np.polyfit(targets.ravel(), (images @ weights).ravel(), 1)[0]
    expected = (queries - means.mean(axis=0)) @ weights / slope
    assert relative_error(jax.jit(regress_attributes)(queries, means, embeddings), expected) < 1e-4


@pytest.mark.parametrize(("is_centered", "expected"), [(True, [1.2, 1.6]), (False, [0, 2])])
def test_rescale_attributes(is_centered, expected):
    # The mean lies along the first axis, and both classes are at a distance of 2 from it.
    embeddings, predicted = jnp.array([[5.0, 2], [5, -2]]), jnp.array([[30.0, 40]])
    actual = rescale_attributes(predicted, embeddings, is_centered=is_centered)
    np.testing.assert_allclose(actual, [expected], atol=1e-5)


def test_images_of_one_class_list_only_the_attributes_that_they_show():
    rng, attributes = (
        np.random.default_rng(0),
        np.array(list(itertools.product((0, 1.0), repeat=4))),
    )
    mixing, seen, labels = rng.normal(size=(4, 16)), np.arange(15), np.arange(300) % 15
    features = attributes[labels] @ mixing + rng.normal(0, 0.1, (300, 16))
    summary = GaussianHead.summarize(features, labels, DEFAULT_READOUT)
    head = GaussianHead.fit(summary, attributes[seen], Settings(), DEFAULT_READOUT)
    classes = Classes(attributes, seen, np.array([15]), head)
    classifier = AttributeClassifier(None, {}, classes, [*"abcdefghijklmnop"], [*"wxyz"], 0)
    shown = np.array([[1, 0, 0, 0], [0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]])
    columns = np.full(4, 0b1100)  # The class with the first two attributes.
    evidence = jax.jit(classifier.find_evidence)(classifier.head_state, shown @ mixing, columns)
    assert [set(row) - {-1} for row in evidence.tolist()] == [{0}, {1}, {0, 1}, set()]

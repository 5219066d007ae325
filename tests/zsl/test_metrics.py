import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ieam_jax.weights.backbone import DEFAULT_READOUT
from ieam_jax.zsl.heads.attributes import AttributeHead, Settings
from ieam_jax.zsl.metrics import SeenUnseenCurve


def create_head(score, scaling):
    return AttributeHead(Settings(score, scaling), DEFAULT_READOUT)


def compute_literal_metrics(table, labels, is_seen, gamma):
    predictions = (table - gamma * is_seen).argmax(axis=1)
    seen, unseen = (
        100
        * np.mean(
            [np.mean(predictions[labels == c] == c) for c in set(labels) if is_seen[c] == side]
        )
        for side in (True, False)
    )
    return seen, unseen, 2 * seen * unseen / (seen + unseen) if seen + unseen else 0


def test_hand_worked_case():
    table = np.array(
        [
            [0.9, 0.0, 0.1],  # Class 0: right while γ < 0.8.
            [0.5, 0.0, 0.3],  # Class 0: right while γ < 0.2.
            [0.1, 0.6, 0.0],  # Class 0: never right.
            [0.0, 0.7, 0.1],  # Class 1: right while γ < 0.6.
            [0.5, 0.0, 0.1],  # The unseen class: right once γ > 0.4.
        ]
    )
    curve = SeenUnseenCurve(table, np.array([0, 0, 0, 1, 2]), np.array([True, True, False]))
    assert curve.best_gamma() == pytest.approx(0.5)
    assert curve.metrics(0.5) == pytest.approx(
        {"seen": 200 / 3, "unseen": 100, "harmonic": 80, "zsl": 100, "ausuc": 200 / 3}
    )
    assert curve.metrics(0)["seen"] == pytest.approx(250 / 3)
    assert curve.metrics(0)["harmonic"] == 0


@given(st.integers(0, 10_000), st.integers(2, 7), st.floats(-3, 3))
def test_curve_equals_calibrated_stacking(seed, classes, gamma):
    rng = np.random.default_rng(seed)
    is_seen = rng.permutation(np.arange(classes) < rng.integers(1, classes))
    labels = np.concatenate([np.arange(classes), rng.integers(classes, size=20)])
    table = rng.normal(size=(len(labels), classes)) + np.eye(classes)[labels]
    curve = SeenUnseenCurve(table, labels, is_seen)

    actual = curve.metrics(gamma)
    expected = compute_literal_metrics(table, labels, is_seen, gamma)
    assert [actual[name] for name in ("seen", "unseen", "harmonic")] == pytest.approx(expected)
    assert actual["zsl"] == pytest.approx(compute_literal_metrics(table, labels, is_seen, 1e6)[1])
    assert (
        compute_literal_metrics(table, labels, is_seen, curve.best_gamma())[2] >= expected[2] - 1e-9
    )
    seen, unseen, _ = np.transpose(
        [compute_literal_metrics(table, labels, is_seen, g) for g in curve.gammas]
    )
    assert actual["ausuc"] == pytest.approx(np.sum(seen[1:] * np.diff(unseen)) / 100)


def test_centred_embeddings_are_standard_on_the_seen_classes_alone():
    attributes = np.random.default_rng(0).uniform(0, 100, (6, 9))
    seen = np.array([0, 2, 3, 5])
    embeddings = create_head("cosine", "centred").embed_attributes(attributes, seen)
    np.testing.assert_allclose(embeddings[seen].mean(axis=0), 0, atol=1e-12)
    assert embeddings[seen].var() == pytest.approx(1)
    attributes[[1, 4]] = 7
    assert (
        create_head("cosine", "centred").embed_attributes(attributes, seen)[seen]
        == embeddings[seen]
    ).all()


def test_scores_by_hand():
    embeddings = create_head("cosine", "unit_norm").embed_attributes(
        np.array([[3, 4], [0, 2]]), np.array([0])
    )
    np.testing.assert_allclose(embeddings, [[0.6, 0.8], [0, 1]])
    predicted = np.array([[5.0, 0], [0, 0]])
    cosines = create_head("cosine", "unit_norm").scores(predicted, embeddings)
    np.testing.assert_allclose(cosines, [[0.6, 0], [0, 0]])
    odds = np.exp(3)
    softmax = create_head("softmax", "unit_norm").scores(predicted, embeddings)
    np.testing.assert_allclose(softmax, [[odds / (odds + 1), 1 / (odds + 1)], [0.5, 0.5]])

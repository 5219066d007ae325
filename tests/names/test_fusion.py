"""Weighing names against a model's scores, on made-up features."""

import numpy as np
import pytest

from ieam_jax.evaluation.calibration import Parameters
from ieam_jax.fewshot.cross_validation import cross_validate
from ieam_jax.fewshot.fitting import fit_head
from ieam_jax.fewshot.heads import Whitened
from ieam_jax.names import examples as example_module
from ieam_jax.names.examples import Examples, ExampleSelection
from ieam_jax.names.fusion import fit_fusion
from ieam_jax.names.reliability import NameCheck, Trust
from ieam_jax.utils.vectors import compute_softmax, l2_normalize
from tests.helpers import draw_clusters

CLASS_COUNT = 12
TEXTS = l2_normalize(np.random.default_rng(1).normal(size=(2 * CLASS_COUNT, 16)))


def draw_images(count, seed):
    features, labels = draw_clusters([count] * CLASS_COUNT, noise=1.6, seed=seed)
    noise = np.random.default_rng(seed + 99).normal(0, 0.25, (len(labels), 16))
    return features, l2_normalize(TEXTS[labels] + noise), labels


def measure_gain(texts, shots, seed):
    """In points of accuracy on new images."""
    head, (features, embeddings, labels) = Whitened(), draw_images(shots, seed)
    validation = cross_validate(head, features, labels, list("abcdefghijkl"))
    parameters = validation.parameters if validation else Parameters(20, 20, 0)
    examples = Examples([], labels, embeddings, validation and validation.held_out)
    fusion = fit_fusion(12 * texts, examples, parameters, np.zeros(CLASS_COUNT, bool))
    queries, embeddings, truths = draw_images(50, seed + 50)
    scores = head.score(fit_head(head, features, labels, CLASS_COUNT), queries)
    ratios = fusion.trust.compute_log_ratios(compute_softmax(12 * embeddings @ texts.T))
    before, after = (x.argmax(axis=1) == truths for x in (scores, scores + fusion.weights * ratios))
    return 100 * (after.mean() - before.mean())


@pytest.mark.parametrize("shots", [1, 4])
def test_right_names_gain_and_others_cost_under_a_point(shots):
    def measure_mean_gain(texts):
        return np.mean([measure_gain(texts, shots, seed) for seed in range(4)])

    right, meaningless = TEXTS[:CLASS_COUNT], TEXTS[CLASS_COUNT:]
    assert measure_mean_gain(right) > 15
    assert measure_mean_gain(meaningless) > -1
    assert measure_mean_gain(np.roll(right, 1, axis=0)) > -1
    assert measure_mean_gain(right[[1, 0, 3, 2, *range(4, CLASS_COUNT)]]) > 3


def test_log_ratio_of_a_hand_worked_case():
    trust = Trust(np.array([0.5, 0, 1]), np.array([0.2, 0.3, 0.5]))
    ratios = trust.compute_log_ratios(np.array([0.6, 0.3, 0.1]))
    np.testing.assert_allclose(np.exp(ratios), [2, 1, 0.2])


def test_held_out_example_does_not_vouch_for_its_name():
    check = NameCheck(np.array([0, 0, 1]), np.array([1, 0, 0.5]), 0.5, np.ones(2), np.zeros(2))
    np.testing.assert_allclose(check.trust.reliabilities, [3 / 6, 2.5 / 5])
    is_unseen = np.array([[False, False], [False, False], [True, False]])
    trust = check.hold_out(np.array([0, 1, 1]), np.array([[0, 1]] * 3), is_unseen)
    np.testing.assert_allclose(trust.reliabilities, [[2 / 5, 0.5], [3 / 5, 0.5], [0.5, 0.5]])


def test_selection_is_bounded_and_ignores_order(monkeypatch):
    monkeypatch.setattr(example_module, "_MAX_IMAGES", 6)
    indices, labels = np.arange(20) + 100, np.arange(20) // 10
    groups, digests = np.arange(20) // 2, np.array([f"{99 - x}" for x in range(20)])
    for order in np.arange(20), np.random.default_rng(0).permutation(20):
        arguments = (x[order] for x in (indices, labels, groups, digests))
        selected = ExampleSelection.create(*arguments, None).indices
        assert selected.tolist() == [105, 107, 109, 115, 117, 119]

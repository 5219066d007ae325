"""Each head against its plain definition."""

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.special

from ieam_jax.errors import UserError
from ieam_jax.fewshot import cosine, evaluation, heads
from ieam_jax.fewshot.episodes import EpisodeShape
from ieam_jax.fewshot.fitting import check_support_size
from tests.helpers import relative_error

KEY = jax.random.key(0)


def generate_clusters(sizes, width=40, spread=1.0):
    """Features like a network's: positive, and with much in common."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    centers = rng.normal(2, 1, (len(sizes), width))
    return np.maximum(rng.normal(centers[labels], spread), 0).astype(np.float32), labels


def l2_normalize(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_probabilities(head, support, labels, queries):
    scores = jax.jit(lambda: head.score(head.fit(KEY, support, labels, 3), queries))()
    return scipy.special.softmax(np.asarray(scores, float), axis=1)


def test_prototypes():
    features, labels = generate_clusters([4, 6, 9], spread=0.3)
    support, queries = features[:12] / 4, features[12:] / 4
    means = np.stack([support[labels[:12] == label].mean(axis=0) for label in range(3)])
    expected = scipy.special.softmax(-np.square(queries[:, None] - means).sum(axis=2), axis=1)
    actual = compute_probabilities(heads.Prototypes(), support, labels[:12], queries)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("l2", "width"), [(1, 40), (0.001, 40), (100, 4)])
def test_logistic_regression_reaches_the_optimum(l2, width):
    features, labels = generate_clusters([4, 6, 9], width)
    rows = np.c_[l2_normalize(features.astype(float)), np.ones(19)]

    def loss(flat):
        weights = flat.reshape(-1, 3)
        logs = scipy.special.log_softmax(rows[:12] @ weights, axis=1)
        return -logs[range(12), labels[:12]].sum() + l2 / 2 * np.square(weights[:-1]).sum()

    best = scipy.optimize.minimize(loss, np.zeros(3 * width + 3), jac="3-point", tol=1e-9).x
    expected = scipy.special.softmax(rows[12:] @ best.reshape(-1, 3), axis=1)
    actual = compute_probabilities(heads.Logistic(l2), features[:12], labels[:12], features[12:])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def adapt_classifier(sizes, width):
    support, labels = generate_clusters(sizes, width)
    support[1] = support[0]  # The support set need not be independent.
    start = jax.device_get(cosine.init_params(KEY, width, len(sizes)))
    orders = np.random.default_rng(0).random((100, len(labels))).argsort()
    inputs = start, support, labels, orders
    return inputs, jax.jit(heads.BaselinePlusPlus().adapt)(*inputs)


@pytest.mark.parametrize(("sizes", "width"), [([1] * 5, 200), ([2, 5, 4], 6)])
def test_baseline_equals_a_plain_loop(sizes, width):
    (start, support, labels, orders), actual = adapt_classifier(sizes, width)
    w, g = start["directions"].astype(float), start["lengths"].astype(float)
    x, targets = l2_normalize(support), 0.9 * np.eye(len(g))[labels] + 0.1 / len(g)
    velocities = None
    for order in orders:
        for batch in np.split(order, range(4, len(order), 4)):
            cosines = x[batch] @ l2_normalize(w).T
            errors = (scipy.special.softmax(2 * g * cosines, axis=1) - targets[batch]) / len(batch)
            dg = 2 * (errors * cosines).sum(axis=0)
            dw = 2 * g[:, None] * errors.T @ x[batch] - (g * dg)[:, None] * l2_normalize(w)
            steps = [dw / np.linalg.norm(w, axis=1, keepdims=True) + 1e-3 * w, dg + 1e-3 * g]
            if velocities:
                steps = [0.9 * v + 0.1 * step for v, step in zip(velocities, steps, strict=True)]
            velocities, w, g = steps, w - 0.01 * steps[0], g - 0.01 * steps[1]
    assert (
        relative_error(actual["directions"] - start["directions"], w - start["directions"]) < 1e-4
    )
    assert relative_error(actual["lengths"] - start["lengths"], g - start["lengths"]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("shots", [1, 5])
def test_baseline_equals_a_pytorch_loop(shots):
    torch = pytest.importorskip("torch")
    from benchmarks import fewshot_peer

    (start, *episode), actual = adapt_classifier([shots] * 5, 1600)
    classifier = fewshot_peer.CosineClassifier(1600, 5)
    classifier.load_state_dict({name: torch.tensor(x) for name, x in start.items()})
    fewshot_peer.adapt(classifier, *map(torch.tensor, episode))
    for name, expected in classifier.state_dict().items():
        assert relative_error(actual[name] - start[name], expected.numpy() - start[name]) < 1e-3


def test_classifier_starts_as_pytorchs_does():
    start = cosine.init_params(KEY, 1600, 5)
    assert np.abs(start["directions"]).max() == pytest.approx(1 / 40, rel=1e-2)
    np.testing.assert_allclose(start["lengths"], 3**-0.5, rtol=0.05)


@pytest.mark.parametrize("head", [heads.BaselinePlusPlus(), heads.Prototypes(), heads.Logistic()])
def test_accuracy_is_high_on_clusters_and_chance_on_noise(head):
    features, labels = generate_clusters([9, 12, 10, 14], spread=0.3)
    shape = EpisodeShape(3, 2, 5)
    assert evaluation.episode_accuracies(head, features, labels, shape, 50).mean() > 95
    noise = np.random.default_rng(0).standard_normal(features.shape)
    assert 25 < evaluation.episode_accuracies(head, noise, labels, shape, 50).mean() < 42


def test_episodes_do_not_depend_on_how_many_run_at_once(monkeypatch):
    inputs = (
        heads.Prototypes(),
        *generate_clusters([9, 12, 10, 14], spread=3),
        EpisodeShape(3, 2, 5),
    )
    complete = evaluation.episode_accuracies(*inputs, 50)
    monkeypatch.setattr(evaluation, "_MAX_GROUP_VALUES_ON_CPU", 4000)
    np.testing.assert_array_equal(evaluation.episode_accuracies(*inputs, 13), complete[:13])
    assert (evaluation.episode_accuracies(*inputs, 13, seed=1) != complete[:13]).any()


def test_feature_and_label_counts_must_match():
    features, labels = generate_clusters([9, 12, 10, 14])
    with pytest.raises(ValueError, match="15 features and 45 labels"):
        evaluation.episode_accuracies(
            heads.Prototypes(), features[:15], labels, EpisodeShape(3, 2, 5), 9
        )


def test_interval_by_hand():
    assert evaluation.summarize_accuracies(np.array([40, 60, 40, 60])) == {
        "accuracy": 50,
        "ci95": 9.8,
    }


def test_only_iterative_heads_limit_the_class_count():
    labels = np.arange(20_000)
    check_support_size(heads.CentredCosine(), labels)
    check_support_size(heads.Logistic(), labels[:1000].repeat(50))
    with pytest.raises(UserError, match="400,000,000 logits for 20,000 classes"):
        check_support_size(heads.Logistic(), labels)

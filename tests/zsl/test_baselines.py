"""ESZSL, SAE and ALE minimize their published objectives."""

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.optimize

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.zsl.heads import ale, eszsl, sae
from tests.helpers import draw_described_clusters, load_config, relative_error, run_command

FEATURES, LABELS, ATTRIBUTES = draw_described_clusters([3, 4, 5, 6, 7, 8, 9])


def test_eszsl_is_stationary():
    weights = eszsl.ESZSL.solve(FEATURES, LABELS, ATTRIBUTES, eszsl.Settings(2.0, 0.5))

    def compute_loss(flat):
        left = FEATURES @ (matrix := flat.reshape(weights.shape))
        terms = left @ ATTRIBUTES.T - np.eye(7)[LABELS], matrix @ ATTRIBUTES.T, left, matrix
        return np.dot([1, 2, 0.5, 2 * 0.5], [np.square(x).sum() for x in terms])

    assert np.abs(scipy.optimize.approx_fprime(weights.ravel(), compute_loss)).max() < 1e-3


def test_sae_solves_sylvesters_equation():
    x, s = FEATURES.astype(float).T, ATTRIBUTES[LABELS].T
    expected = scipy.linalg.solve_sylvester(s @ s.T, 3 * x @ x.T, 4 * s @ x.T)
    actual = sae.SAE.solve(FEATURES, LABELS, ATTRIBUTES, sae.Settings(3.0))
    assert relative_error(actual, expected.T) < 1e-6


def test_ale_gradient_is_that_of_the_ranking_loss():
    def compute_loss(scores, label):
        hinges = np.delete(1 + scores - scores[label], label).clip(0)
        rank = np.count_nonzero(hinges)
        return sum(1 / (n + 1) for n in range(rank)) / max(rank, 1) * hinges.sum()

    scores = np.random.default_rng(0).normal(0, 2, (len(LABELS), 7))
    pairs = zip(scores, LABELS, strict=True)
    expected = [
        scipy.optimize.approx_fprime(row, compute_loss, 1e-7, label) for row, label in pairs
    ]
    np.testing.assert_allclose(ale.compute_score_gradients(scores, LABELS), expected, atol=1e-5)


@pytest.mark.parametrize("head_class", [eszsl.ESZSL, sae.SAE, ale.ALE])
def test_unseen_classes_are_recognized(head_class):
    features, labels, attributes = draw_described_clusters([10] * 40, noise=0.3)
    features, attributes = features - features.mean(axis=0), attributes - 0.5
    summary = head_class.summarize(features[:350], labels[:350], None)
    head = head_class.fit(summary, attributes[:35], head_class.settings_class(), None)
    scores = head.scores(features[350:], head.targets(attributes[35:], None))
    assert np.mean(35 + scores.argmax(axis=1) == labels[350:]) > 0.9


@pytest.mark.slow
def test_heads_run_on_xlsa17s_features_without_images(toy, tmp_path, capsys):
    path, rng = toy.tables / "res101.mat", np.random.default_rng(0)
    listing = {name: scipy.io.loadmat(path)[name] for name in ("image_files", "labels")}
    features = rng.normal(toy.attributes[toy.labels], 1) @ rng.normal(size=(5, 16))
    scipy.io.savemat(path, listing | {"features": features.T})
    fields = {"data.splits": toy.splits, "features.source": "xlsa17"}
    for kind in "eszsl", "sae", "ale":
        config = load_config("cub:frozen", fields | {"head.kind": kind})
        results = ieam_jax.train(config, tmp_path / "runs" / kind)
        assert ieam_jax.evaluate(tmp_path / "runs" / kind)["test"] == results["test"]
    assert run_command("table", tmp_path / "runs", "--format", "csv") == 0
    table = capsys.readouterr().out
    assert "res101.mat" in table and "63.8,12.6,21.0" in table and "calibration" in table

    scipy.io.savemat(path, listing | {"features": features})
    with pytest.raises(UserError, match="a column for each of its 80 images"):
        ieam_jax.train(config, tmp_path / "transposed")

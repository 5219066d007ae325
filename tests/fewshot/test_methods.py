"""FRN, α-TIM and unbalanced queries, against their literal formulas."""

import jax
import numpy as np
import pytest

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.fewshot import evaluation
from ieam_jax.fewshot.episodes import EpisodeShape, select_unbalanced_queries
from ieam_jax.fewshot.heads import Prototypes
from ieam_jax.fewshot.heads.alpha_tim import AlphaTIM
from ieam_jax.fewshot.heads.base import create_head
from ieam_jax.fewshot.heads.frn import FRN
from ieam_jax.training.loop import History
from ieam_jax.weights.backbone import BACKBONES
from ieam_jax.weights.initial import create_backbone
from tests.helpers import draw_clusters, load_config, relative_error, train

KEY = jax.random.key(0)


@pytest.mark.parametrize(("channels", "shots"), [(4, 2), (8, 2), (80, 1)])
def test_frn(channels, shots):
    rng, labels = np.random.default_rng(0), np.tile([2, 0, 1], shots)
    support, queries = (rng.normal(size=(n, 3, channels)) for n in (len(labels), 4))
    scale, expected = channels**-0.5 if channels > 64 else 1, np.zeros((4, 3))
    for label, index in np.ndindex(3, 4):
        rows, query = scale * np.vstack(support[labels == label]), scale * queries[index]
        penalty = len(rows) / channels * np.exp(0.3) + 1e-6
        hat = np.linalg.inv(rows.T @ rows + penalty * np.eye(channels)) @ rows.T @ rows
        expected[index, label] = -np.square(np.exp(-0.2) * query @ hat - query).sum() / 3
    head, flat = FRN(channels, 0.3, -0.2), (x.reshape(len(x), -1) for x in (support, queries))
    actual = jax.jit(lambda x, y: head.score(head.fit(KEY, x, labels, 3), y))(*flat)
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("shots", "alpha"), [(1, 2), (3, 7)])
def test_alpha_tim(shots, alpha):
    torch = pytest.importorskip("torch")
    (support, labels), (queries, _) = draw_clusters([shots] * 3), draw_clusters([9, 2, 4], seed=1)
    x, y = (torch.nn.functional.normalize(torch.tensor(rows)) for rows in (support, queries))
    weights = x.reshape(3, shots, -1).mean(dim=1).requires_grad_()
    adam = torch.optim.Adam([weights], 1e-3)

    def compute_probabilities(rows):
        return (-7.5 * (rows[:, None] - weights).square().sum(dim=2)).softmax(dim=1)

    def compute_entropy(probabilities):
        return (1 - probabilities.pow(alpha).sum(dim=-1)) / (alpha - 1)

    for _ in range(50):
        adam.zero_grad()
        loss = -compute_probabilities(x)[range(len(x)), labels].log().mean()
        unlabelled = compute_probabilities(y)
        (loss - compute_entropy(unlabelled.mean(0)) + compute_entropy(unlabelled).mean()).backward()
        adam.step()
    head = AlphaTIM(rate=1e-3, steps=50)
    actual = jax.nn.softmax(
        jax.jit(head.score_together)(head.fit(KEY, support, labels, 3), queries)
    )
    np.testing.assert_allclose(actual, compute_probabilities(y).detach(), atol=1e-4)


@pytest.mark.slow
def test_unbalanced_queries_follow_the_dirichlet():
    pool, keys = jax.numpy.arange(5 * 75).reshape(5, 75), jax.random.split(KEY, 2000)
    draw = jax.jit(jax.vmap(lambda key: select_unbalanced_queries(key, pool, 75, 2.0)))
    queries, labels = map(np.array, draw(keys))
    assert (queries // 75 == labels).all() and (np.diff(queries) > 0).all()
    shares = (labels[..., None] == np.arange(5)).mean(axis=1)
    np.testing.assert_allclose(shares.mean(axis=0), 0.2, atol=0.01)
    np.testing.assert_allclose(shares.var(axis=0), 0.2 * 0.8 / 11, rtol=0.12)
    arguments = Prototypes(), *draw_clusters([8] * 4, noise=0.1), EpisodeShape(3, 2, 5), 20
    assert evaluation.episode_accuracies(*arguments, concentration=0.5).min() == 100


@pytest.mark.slow
def test_resnet12_has_the_published_size():
    backbone = create_backbone(load_config("cub_fewshot:frn", {"model.backbone": "resnet12"}))
    assert isinstance(backbone, BACKBONES.get("resnet12"))
    assert (
        sum(x.size for x in jax.tree.leaves(backbone.get_variable_shapes()["params"])) == 12_424_320
    )
    assert backbone.count_map_channels() == 640


@pytest.mark.slow
def test_frn_run_keeps_what_its_head_learned(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(History, "get_best_step", lambda self, *_: max(self.validations))
    fields = {"loss__kind": "frn", "head__kind": "frn", "model__pretrained": False}
    config = toy.few_shot(model__backbone="vit_demo_patch8_16", train__epochs=1, **fields)
    results = train(config, tmp_path / "run")
    predictor = ieam_jax.load(tmp_path / "run")
    assert results["chosen"]["steps"] > 0 and predictor.classifier.head.beta != 0
    assert ieam_jax.evaluate(tmp_path / "run")["test"] == results["test"]
    assert predictor.predict(toy.images / toy.paths[30])[0].label in predictor.class_names
    changes = {"head.kind": "alpha_tim", "head.options.steps": 5, "test.concentration": 2}
    assert ieam_jax.evaluate(tmp_path / "run", changes)["transductive"]


def test_frn_refuses_pooled_features():
    backbone = create_backbone(load_config("cub_fewshot", {"model.backbone": "vit_demo_patch8_16"}))
    with pytest.raises(UserError, match="needs feature maps"):
        create_head(load_config("cub_fewshot:frn").head, backbone)

"""Names in runs, commands and estimators. A class's made-up text embedding is its color's."""

import csv
import itertools
import json
import shutil
import types

import jax
import numpy as np
import pytest
from PIL import Image

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.models.towers import ImageTower
from ieam_jax.names import prompts
from ieam_jax.names.classifier import TextSettings
from ieam_jax.runs import names as run_names
from ieam_jax.runs.encoding import Encoder
from ieam_jax.runs.preparation import resolve_backbone
from ieam_jax.utils.vectors import l2_normalize
from tests.helpers import UserData, run_command, train

pytestmark = pytest.mark.slow

TOWER = ImageTower(16, 1, 2, 16, 16, False, "gelu", 1e-6, patch_size=8, image_size=8)


@pytest.fixture
def own(tmp_path, monkeypatch):
    own = UserData(tmp_path, classes=4, images=0, unseen=3)
    # Layer norms confuse other colors. The seen ones differ in every channel.
    corners = sorted(itertools.product((30, 230), repeat=3), key=lambda x: x.count(30) % 2)
    own.colors = dict(zip(own.colors, corners, strict=False))
    own.write(own.source, own.seen, 4)
    own.write_table(own.table, own.colors)
    variables = TOWER.init(jax.random.key(0), np.zeros((1, 8, 8, 3)), train=False)
    variables = jax.tree.map(lambda x: np.array(x * (10 if x.ndim == 2 else 1)), variables)
    checkpoint = types.SimpleNamespace(
        image_tower=TOWER,
        layout=types.SimpleNamespace(normalization=((0.5,) * 3, (0.5,) * 3)),
        load_variables=lambda _: variables,
        read_logit_scale=lambda: 300.0,
    )
    pixels = np.array([*own.colors.values(), (128, 128, 128)])[:, None, None] / 127.5 - 1
    embeddings = TOWER.apply(variables, np.tile(pixels, (1, 8, 8, 1)), train=False)
    *targets, neutral = l2_normalize(np.array(embeddings), np.float32)
    by_name = dict(zip(own.colors, targets, strict=True))

    def embed_classes(_, classes, __):
        return np.stack([by_name[text or name] for name, text in classes.items()]), neutral[None]

    monkeypatch.setattr(TextSettings, "open_checkpoint", lambda _: checkpoint)
    monkeypatch.setattr(prompts, "embed_classes", embed_classes)
    own.new = own.write(tmp_path / "new", own.colors, 1, seed=50)
    own.names = tmp_path / "classes.txt"
    own.names.write_text(own.unseen[-1])
    return own


def list_labels(predictor, own, **options):
    return [x.label for x in predictor.predict(own.new, **options)]


def test_few_shot_run_takes_a_class_with_only_a_name(own, tmp_path):
    config = own.config("custom_fewshot", data__class_names=own.names)
    results = train(config, run := tmp_path / "run")
    assert results["names"]["added_classes"] == own.unseen[-1:]
    assert results["names"]["doubted_classes"] == []
    assert results["cross_validation"]["balanced_accuracy"] == 100
    predictions = ieam_jax.load(run).predict(own.new)
    assert (predictions[-1].label, predictions[-1].is_unknown) == (own.unseen[-1], False)
    assert [x.label for x in predictions[:4]] == own.seen

    own.names.write_text(f"{own.seen[0]}\t{own.seen[1]}\n{own.seen[1]}\t{own.seen[0]}")
    swapped = train(config, run)["names"]  # The file has changed, so the run starts again.
    assert (swapped["added_classes"], swapped["doubted_classes"]) == ([], own.seen[:2])
    assert "names" not in train(own.config("custom_fewshot"), run)


@pytest.mark.parametrize("fields", [{}, {"features__zoom": True}], ids=str)
def test_all_three_kinds_of_evidence(own, tmp_path, fields):
    import onnxruntime

    described, shown, named = own.unseen
    own.write_table(own.table, [*own.seen, described])
    config = own.config(data__class_names=own.names, **fields)
    results = ieam_jax.train(config, run := tmp_path / "run")
    assert results["names"]["checked_count"] == 4
    assert "have only a name" in (run / "report.html").read_text()
    support = own.write(tmp_path / "support", [shown], 2)
    flags = "--workdir", run, "--support", support, "--output"
    assert run_command("extend", *flags, tmp_path / "model") == 0
    predictor = ieam_jax.load(tmp_path / "model")
    assert list_labels(predictor, own) == list_labels(predictor, own, adapt=True) == [*own.colors]
    predictions = predictor.predict(own.new)
    assert predictions[-1].label == named and not predictions[-1].attributes

    assert run_command("export", *flags, tmp_path / "export") == 0
    description = json.loads((tmp_path / "export" / "export.json").read_text())
    size = description["preprocessing"]["resize"]
    pixels = np.stack([Image.open(x.path).resize(size, Image.BICUBIC) for x in predictions])
    session = onnxruntime.InferenceSession(tmp_path / "export" / "classifier.onnx")
    probabilities, _, is_unknown = session.run(None, {"images": pixels})
    assert [description["labels"][x] for x in probabilities.argmax(axis=1)] == [*own.colors]
    expected = [x.probability for x in predictions]
    np.testing.assert_allclose(probabilities.max(axis=1), expected, atol=1e-3)
    assert is_unknown.tolist() == [x.is_unknown for x in predictions]


def test_predict_checks_names_on_the_images_of_the_run(own, tmp_path, capsys):
    train(own.config("custom_fewshot"), run := tmp_path / "run")

    def predict(*flags):
        capsys.readouterr()
        assert run_command("predict", "--workdir", run, "--class-names", own.names, *flags) == 0
        output, log = capsys.readouterr()
        labels = [row["label"] for row in csv.DictReader(output.splitlines())]
        assert [*labels[:4], labels[-1]] == [*own.seen, own.unseen[-1]]
        return log

    assert "4 of 4 class names fit" in predict(own.new)
    shutil.rmtree(own.source)
    assert "cannot be checked" in predict(own.new)
    only = ieam_jax.load(run).with_class_names(["Kind 00", own.unseen[0]], only=True)
    assert only.class_names == [own.seen[0], own.unseen[0]]
    with pytest.raises(UserError, match="has names already"):
        only.with_class_names(own.names, "other/model")


def test_names_alone_take_examples(own, monkeypatch):
    config = own.config("custom_fewshot")
    encoder = Encoder(*resolve_backbone(config))
    monkeypatch.setattr(run_names.Encoder, "from_spec", lambda *_: encoder)
    predictor = ieam_jax.from_class_names(own.unseen).with_support(own.source)
    assert list_labels(predictor, own) == [*own.colors]


@pytest.mark.parametrize("spec", ["custom", "custom_fewshot"])
def test_users_test_split_is_scored_with_names(own, tmp_path, spec):
    for split, seed in ("train", 0), ("test", 20):
        own.write(tmp_path / "split" / split, own.seen, 4, seed)
    config = own.config(spec, data__source=tmp_path / "split", names__from_labels=True)
    results = ieam_jax.train(config, run := tmp_path / "run")
    if results["test"] is None:
        assert results["user_test"]["balanced_accuracy"] == 100
    else:
        assert json.loads((run / "measured" / "model.json").read_text())["task"] == "joint"
        assert ieam_jax.evaluate(run)["test"] == results["test"]


def test_estimator_takes_names(own, tmp_path):
    overrides = {"model.pretrained": False, "model.image_size": 16, "train.precision": "fp32"}
    paths, new = (sorted(x.rglob("*.jpg")) for x in (own.source, own.new))
    labels = [path.parent.name for path in paths]
    estimator = ieam_jax.FewShotClassifier(
        "vit_demo_patch8_16", class_names=own.unseen, overrides=overrides
    )
    assert estimator.fit(paths, labels).predict(new).tolist() == [*own.colors]
    estimator.save(tmp_path / "model")
    loaded = ieam_jax.FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(new), estimator.predict_proba(new), atol=1e-3)
    with pytest.raises(UserError, match="matrix of numbers"):
        estimator.fit(np.eye(len(labels)), labels)

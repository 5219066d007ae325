import csv
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import ieam_jax
from ieam_jax.errors import UserError
from tests.helpers import (
    ToyCub,
    UserData,
    read_stdout,
    relative_error,
    run_command,
    start_python,
    train,
)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    own = UserData(tmp_path_factory.mktemp("own"), classes=18, unseen=4)
    own.write_table(own.table, own.seen + own.unseen[:1])
    own.new = own.write(own.directory / "new", own.unseen[1:], 3, seed=100)
    own.support = own.write(own.directory / "support", own.unseen[1:], 2, seed=200)
    own.zero, own.few = own.directory / "zero", own.directory / "few"
    train(own.config("custom:best", model__image_size=16), own.zero)
    train(own.config("custom_fewshot", head__kind="logistic"), own.few)
    return own


def compute_accuracy(predictions):
    return np.mean([f"/{x.label}/" in x.path for x in predictions])


@pytest.mark.parametrize(
    "recipe", ["paper", pytest.param("released", marks=pytest.mark.slow), "frozen"]
)
@pytest.mark.slow
def test_labels_are_those_of_the_evaluation(tmp_path, recipe):
    toy = ToyCub(tmp_path)
    results = train(toy.config(recipe, train__epochs=1), tmp_path / "run")
    predictor = ieam_jax.load(shutil.move(tmp_path / "run" / "model", tmp_path / "alone"))
    if recipe != "frozen":
        with pytest.raises(UserError, match="cannot adapt"):
            predictor.predict(toy.images, adapt=True)
    for side in "seen", "unseen":
        indices = toy.split_indices[f"test_{side}"]
        actual = predictor(toy.images / toy.paths[n] for n in indices)
        truth = [toy.class_names[label] for label in toy.labels[indices]]
        fraction = np.mean([x.label == name for x, name in zip(actual, truth, strict=True)])
        assert 100 * fraction == pytest.approx(results["test"][side])
    assert run_command("export", "--workdir", tmp_path / "alone", "--output", tmp_path / "out") == 0
    exported = jax.export.deserialize(
        bytearray((tmp_path / "out/classifier.jaxexport").read_bytes())
    )
    pixels = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    expected = [[dict(x.top)[y] for y in predictor.class_names] for x in predictor(pixels, 8)]
    assert relative_error(exported.call(pixels), expected) < 1e-3


@pytest.mark.parametrize("run", ["zero", "few"])
def test_prediction_is_independent_of_batch_and_input_type(own, run):
    predictor = ieam_jax.load(getattr(own, run))
    together = predictor.predict(own.source)
    assert len(together) == 90
    for actual in together[::22]:
        with Image.open(actual.path) as image:
            alone = predictor.predict([actual.path, image, np.asarray(image)])
        assert [(x.top, x.attributes) for x in alone] == [(actual.top, actual.attributes)] * 3
        (lone,) = predictor.predict(actual.path)
        assert dict(lone.top) == pytest.approx(dict(actual.top), abs=1e-4)


def test_lone_image_is_not_padded(own):
    predictor, sizes = ieam_jax.load(own.zero), []
    run = predictor._inference.apply
    predictor._inference.apply = lambda variables, x: sizes.append(len(x)) or run(variables, x)
    for count in 1, 65:
        assert len(predictor.predict(np.zeros((count, 8, 8, 3), np.uint8))) == count
    assert sizes == [1, 64, 64]


def test_classes_by_attributes_in_any_order_of_columns(own, tmp_path):
    rows = [[name, *own.colors[name][::-1]] for name in own.seen[:1] + own.unseen[1:]]
    table = tmp_path / "more.csv"
    table.write_text(
        "\n".join(",".join(map(str, x)) for x in [["", "Blue", "green", "red"], *rows])
    )
    before = ieam_jax.load(own.zero)
    after = before.with_classes(table)
    assert after.class_names == before.class_names + own.unseen[1:]
    assert compute_accuracy(before.with_classes(table, only=True).predict(own.new)) == 1
    old, new = (dict(predictor(own.new, 99)[0].top) for predictor in (before, after))
    assert old == pytest.approx({name: new[name] for name in old}, abs=1e-6)

    table.write_text(table.read_text().replace(own.seen[0], own.seen[1]))
    with pytest.raises(UserError, match="changes the attributes of kind_01"):
        before.with_classes(table)
    with pytest.raises(UserError, match="knows no attributes"):
        ieam_jax.load(own.few).with_classes(table)


@pytest.mark.parametrize("run", ["zero", "few"])
def test_classes_by_examples(own, run):
    before = ieam_jax.load(getattr(own, run))
    after, only = before.with_support(own.support), before.with_support(own.support, only=True)
    assert (after.class_names, only.class_names) == (
        before.class_names + own.unseen[1:],
        own.unseen[1:],
    )
    assert (compute_accuracy(before(own.new)), compute_accuracy(only(own.new))) == (0, 1)
    assert min(compute_accuracy(after(own.new)), compute_accuracy(after(own.source))) > 0.8


def test_command_keeps_names_and_survives_a_bad_file(own, tmp_path, capsys):
    support = shutil.copytree(own.support, tmp_path / "support")
    (support / own.unseen[1]).rename(support / "=猫, 1")
    (tmp_path / "bad.jpg").write_text("no image")
    flags = "predict", "--workdir", own.zero, "--support", support, own.new, tmp_path / "bad.jpg"
    for name in "out.csv", "out.JSONL":
        assert run_command(*flags, "--output", tmp_path / name) == 1
        assert "bad.jpg (its format is unknown)" in capsys.readouterr().err
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    lines = list(map(json.loads, (tmp_path / "out.JSONL").read_text().splitlines()))
    assert " ".join(header) == (
        "path label score label_2 score_2 label_3 score_3 attributes probability is_unknown"
    )
    assert (
        [row[0] for row in rows]
        == [line["path"] for line in lines]
        == sorted(map(str, own.new.glob("*/*")))
    )
    assert (rows[0][1], lines[0]["label"]) == ("'=猫, 1", "=猫, 1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.jpg"], "no such file or directory: missing.jpg"),
        (["--output", "labels.txt"], "must end in"),
        (["--only"], "needs --classes, --support or"),
        (["--top-k", "0"], "at least 1"),
    ],
)
def test_invalid_predict_arguments(own, capsys, flags, message):
    assert run_command("predict", "--workdir", own.few, own.new, *flags) == 1
    assert message in capsys.readouterr().err


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("run", ["zero", "few"])
def test_extended_model_is_saved_and_scored(own, tmp_path, run, capsys):
    workdir, extended = getattr(own, run), tmp_path / "extended"
    flags = "extend", "--workdir", workdir, "--support", own.support, "--output", extended
    assert (run_command(*flags), run_command(*flags)) == (0, 1)
    expected = ieam_jax.load(workdir).with_support(own.support).predict(own.new)
    assert ieam_jax.load(extended).predict(own.new) == expected
    scores = ieam_jax.evaluate(extended, images=own.new)
    assert scores["balanced_accuracy"] == pytest.approx(100 * compute_accuracy(expected))
    for source, message in (own.new, "correctly"), (own.support, "learned from all images"):
        run_command("evaluate", "--workdir", extended, "--images", source)
        assert message in "".join(capsys.readouterr())


def test_described_class_later_takes_photographs(own, tmp_path):
    name, before = own.unseen[0], ieam_jax.load(own.zero)
    photos = own.write(tmp_path / "photos", own.unseen[1:2], 8, seed=300)  # Unlike its attributes.
    after = before.with_support({name: photos})
    assert after.class_names == before.class_names
    assert {x.label for x in after(own.new / own.unseen[1])} == {name}
    assert {x.label for x in before(own.new / own.unseen[1])} != {name}


def test_unknown_images_are_rejected_and_adaptation_keeps_the_rest(own, tmp_path):
    flags = "predict", "--workdir", own.few, "--reject-unknown", own.new, own.source, "--output"
    assert run_command(*flags, tmp_path / "plain.csv") == 0
    assert run_command(*flags, tmp_path / "adapted.csv", "--adapt") == 0
    plain, adapted = (read_table(tmp_path / f"{name}.csv") for name in ("plain", "adapted"))
    assert {(x["label"], x["is_unknown"]) for x in plain[:9]} == {("", "true")}
    assert np.mean([f"/{x['label']}/" in x["path"] for x in plain[9:]]) > 0.9
    assert [x["label"] for x in adapted] == [x["label"] for x in plain]
    assert [x["score"] for x in adapted] != [x["score"] for x in plain]


def test_embed_and_audit(own, tmp_path):
    source = shutil.copytree(own.source, tmp_path / "source")
    moved = (source / own.seen[0] / "0.jpg").rename(source / own.seen[1] / "moved.jpg")
    (broken := source / own.seen[2] / "broken.jpg").write_text("no image")
    fields = {"backbone": "vit_demo_patch8_16", "pretrained": False, "image_size": 16}
    flags = [f"--config.model.{name}={value}" for name, value in fields.items()]
    assert run_command("audit", source, *flags, "--output", tmp_path / "audit.csv") == 0
    rows = [
        (x["path"], x["issue"], x["suggested_label"]) for x in read_table(tmp_path / "audit.csv")
    ]
    assert rows[0] == (str(broken), "unreadable", "")
    assert (str(moved), "label_error", own.seen[0]) in rows[1:3]

    flags = "embed", "--workdir", own.few, own.source, broken, "--output", tmp_path / "out.npz"
    assert run_command(*flags) == 1
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["paths"].tolist() == sorted(map(str, own.source.glob("*/*")))
        expected = ieam_jax.load(own.few).classifier.features
        np.testing.assert_allclose(np.sort(arrays["features"], 0), np.sort(expected, 0), atol=1e-4)


def test_streaming_has_bounded_read_ahead(own):
    taken = []
    endless = (taken.append(n) or np.zeros((8, 8, 3), np.uint8) for n in range(10**9))
    stream = ieam_jax.load(own.few).stream(endless)
    for _ in range(1000):
        next(stream)
    assert len(taken) < 2000


WITHOUT_THE_PACKAGE = """
import json, sys, jax, numpy as np
from pathlib import Path
from PIL import Image
directory, *paths = map(Path, sys.argv[1:])
about = json.loads((directory / "export.json").read_text())
model = jax.export.deserialize(bytearray((directory / "classifier.jaxexport").read_bytes()))
how = about["preprocessing"]
pixels = np.stack([
    Image.open(path).resize(how["resize"], Image.Resampling[how["resample"]]).crop(how["crop"])
    for path in paths
])
scores = np.concatenate([model.call(pixels[:1]), model.call(pixels[1:])])
assert "ieam_jax" not in sys.modules
print(json.dumps([[about["labels"][row.argmax()], float(row.max())] for row in scores]))
"""


@pytest.mark.parametrize("run", ["zero", "few"])
@pytest.mark.slow
def test_export_runs_without_the_package(own, tmp_path, run):
    flags = "export", "--workdir", getattr(own, run), "--support", own.support, "--output"
    (tmp_path / "export.json").write_text('{"mine": 1}')
    assert run_command(*flags, tmp_path) == 1
    (tmp_path / "export.json").unlink()
    assert (run_command(*flags, tmp_path), run_command(*flags, own.source)) == (0, 1)
    expected = ieam_jax.load(getattr(own, run)).with_support(own.support).predict(own.new)
    actual = json.loads(
        read_stdout(start_python("-c", WITHOUT_THE_PACKAGE, tmp_path, *(x.path for x in expected)))
    )
    assert actual == [[x.label, pytest.approx(x.score, abs=1e-3)] for x in expected]

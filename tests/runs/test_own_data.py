"""Whole runs on a user's directory."""

import csv
import json
import shutil

import numpy as np
import pytest
import scipy.stats

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.evaluation.summaries import describe_results
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.zsl import frozen
from ieam_jax.zsl.classes import Classes
from tests.helpers import UserData, assert_same, encode_jpeg, read_metrics, run_command, train


def compute_accuracy(predictor, own, names):
    directory = own.write(own.directory / "new" / names[0], names, 3, seed=100)
    actual = predictor.predict(directory)
    return sum(f"/{x.label}/" in x.path.removeprefix(str(directory)) for x in actual) / len(actual)


def test_zero_shot_measures_itself_and_then_learns_from_everything(tmp_path, monkeypatch):
    own, run = UserData(tmp_path, classes=20, images=6, unseen=4), tmp_path / "run"
    results = ieam_jax.train(own.config(), run)
    assert results["test"]["harmonic"] > 60
    assert ieam_jax.evaluate(run)["test"] == results["test"]
    adapt = Classes.adapt
    monkeypatch.setattr(Classes, "adapt", lambda *arguments: -adapt(*arguments))
    adapted = ieam_jax.evaluate(run, {"head.transductive": True})
    assert (results["transductive"], adapted["transductive"]) == (False, True)
    assert adapted["test"]["harmonic"] == 0  # The negated scores were used.
    measured, final = (load_classifier(run / name).classes for name in ("measured", "model"))
    assert [len(x) for x in (measured.seen, measured.unseen, final.seen, final.unseen)] == [
        16,
        4,
        20,
        4,
    ]
    predictor = ieam_jax.load(run)
    assert compute_accuracy(predictor, own, own.seen) > 0.8
    assert compute_accuracy(predictor, own, own.unseen) > 0.5
    assert "were set aside" in (run / "report.html").read_text()


def test_small_data_set_is_refitted_when_its_files_change(tmp_path, capsys):
    own, run = UserData(tmp_path), tmp_path / "run"
    results = ieam_jax.train(own.config(), run)
    assert results["test"] is None
    assert (
        "10 classes with at least 5 distinct images each, and there are 5" in results["unmeasured"]
    )
    assert results["unmeasured"] in (run / "report.html").read_text()
    # γ gives some images to unseen classes, and never a whole seen class, which is a fifth.
    assert compute_accuracy(ieam_jax.load(run), own, own.seen) > 0.8
    assert run_command("table", run) == 0
    with pytest.raises(UserError, match="no test images"):
        ieam_jax.evaluate(run)

    own.write(own.source, own.unseen[:1], 5)
    assert train(own.config(), run)["data"]["counts"]["images"] == 30
    assert "The data has changed" in capsys.readouterr().err
    assert len(load_classifier(run / "model").classes.seen) == 6
    own.table.write_text(own.table.read_text().replace("red", "crimson"))
    train(own.config(), run)
    assert load_classifier(run / "model").attribute_names[0] == "crimson"

    other = shutil.copytree(own.source, tmp_path / "other")
    (other / "kind_00" / "0.jpg").write_bytes(encode_jpeg(0))
    with pytest.raises(UserError, match="holds a different run"):
        train(own.config(data__source=other), run)


@pytest.mark.parametrize(("images", "measured"), [(1, False), (10, True)])
@pytest.mark.slow
def test_few_shot_from_one_image_on(tmp_path, images, measured):
    own = UserData(tmp_path, classes=6, images=images)
    if measured:
        own.write(own.source, own.unseen[:1], 1)
    results = ieam_jax.train(own.config("custom_fewshot"), tmp_path / "run")
    assert results["test"]["1"]["accuracy"] > 90 if measured else results["test"] is None
    known = own.seen + own.unseen[:measured]
    assert compute_accuracy(ieam_jax.load(tmp_path / "run"), own, known) > 0.8


@pytest.mark.parametrize(
    ("spec", "classes", "fields", "stages"),
    [
        ("custom:paper", 10, {}, {"select", "final", "all"}),
        ("custom:released", 5, {}, {"all", "holdout"}),
        ("custom_fewshot:paper", 5, {}, {"base", "holdout"}),
        (
            "custom_fewshot:paper",
            8,
            {"test__ways": 2, "test__shots": 1, "test__queries": 2},
            {"base", "all", "holdout"},
        ),
    ],
)
@pytest.mark.slow
def test_training_recipe_fine_tunes(tmp_path, spec, classes, fields, stages):
    own, run = UserData(tmp_path, classes, images=7), tmp_path / "run"
    fields = {"train__epochs": 1, "train__batch_size": 8, "select__length": False} | fields
    config = own.config(spec, **fields)
    results = train(config, run)
    assert (results["test"] is None) == (len(stages) == 2)
    assert results["cross_validation"]["method"] == "holdout"
    assert {entry["stage"] for entry in read_metrics(run)} == stages
    assert set(own.seen) <= set(ieam_jax.load(run).class_names)
    own.write(own.source, own.seen[:1], 1, seed=50)
    with pytest.raises(UserError, match=r"the contents of data\.source"):
        train(config, run)


@pytest.mark.slow
def test_names_are_exact_in_json_and_escaped_in_csv_and_html(tmp_path):
    names = ["雪鸮, 白色", "007", "NA", "=1+1", "<b onclick=x>ёж"]
    own = UserData(tmp_path, images=1, unseen=0)
    with own.table.open("w", encoding="utf-8", newline="") as file:
        rows = [[new, *own.colors[old]] for old, new in zip(own.seen, names, strict=True)]
        csv.writer(file).writerows([["class", "@red", "green", "blue"], *rows])
    for old, new in zip(own.seen, names, strict=True):
        (own.source / old).rename(own.source / new)
    run, expected = tmp_path / "run", sorted(names)
    ieam_jax.train(own.config(), run)
    assert [actual.label for actual in ieam_jax.load(run).predict(own.source)] == expected
    for name in "labels.jsonl", "labels.csv":
        assert (
            run_command("predict", "--workdir", run, "--output", tmp_path / name, own.source) == 0
        )
    with (tmp_path / "labels.jsonl").open(encoding="utf-8") as lines:
        assert [json.loads(line)["label"] for line in lines] == expected
    with (tmp_path / "labels.csv").open(encoding="utf-8") as lines:
        cells = list(csv.reader(lines))[1:]
    assert [row[1] for row in cells] == [name.replace("=1", "'=1") for name in expected]
    assert not any(cell.startswith(("=", "@")) for row in cells for cell in row)
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "&lt;b onclick=x&gt;ёж" in page
    assert "<b onclick" not in page


@pytest.mark.slow
def test_files_that_change_during_a_run_mislead_neither_report_nor_evaluate(tmp_path, monkeypatch):
    own, run = UserData(tmp_path, classes=10), tmp_path / "run"
    test = frozen.FrozenExperiment.test

    def add_images_and_test(*arguments):
        own.write(own.source, own.seen, 4, seed=100)
        return test(*arguments)

    monkeypatch.setattr(frozen.FrozenExperiment, "test", add_images_and_test)
    ieam_jax.train(own.config(), run)
    assert (run / "report.html").exists()
    monkeypatch.setattr(frozen.FrozenExperiment, "fit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ieam_jax.train(own.config(), run)
    with pytest.raises(UserError, match="no results yet"):
        ieam_jax.evaluate(run)


def write_split(own):
    """Replaces the source by training, validation and test directories."""
    shutil.rmtree(own.source)
    for index, name in enumerate(["train", "valid", "test"]):
        own.write(own.source / name, own.seen, 6 if name == "train" else 2, seed=10 * index)


@pytest.mark.parametrize("recipe", ["frozen", pytest.param("paper", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_few_shot_run_is_tested_on_the_users_split(tmp_path, recipe):
    own, run = UserData(tmp_path, classes=3), tmp_path / "run"
    write_split(own)
    mislabelled = own.source / "test" / own.seen[0] / "20.jpg"
    mislabelled.rename(own.source / "test" / own.seen[1] / "other.jpg")
    fields = {"train__epochs": 1} if recipe == "paper" else {}
    results = ieam_jax.train(own.config(f"custom_fewshot:{recipe}", **fields), run)
    lower = scipy.stats.binomtest(5, 6).proportion_ci(method="wilson").low
    expected = {"accuracy": 100 * 5 / 6, "ci95": 100 * (5 / 6 - lower)}
    assert results["test"] == {"all": pytest.approx(expected, abs=0.01)}
    assert ieam_jax.evaluate(run, {"head.kind": "prototypes"})["test"] == results["test"]
    final = load_classifier(run / "model")
    assert (final.class_names, len(final.features)) == (own.seen, 3 * (6 + 2))
    assert "Worst classes" in (run / "report.html").read_text()


@pytest.mark.slow
def test_zero_shot_run_never_learns_from_the_users_test_split(tmp_path):
    own = UserData(tmp_path, classes=12)
    write_split(own)
    before = train(own.config(), tmp_path / "before")
    for index, path in enumerate(sorted((own.source / "test").rglob("*.jpg"))):
        path.write_bytes(encode_jpeg(128, seed=index))
    after = train(own.config(), tmp_path / "after")
    assert after["test"]["seen"] < before["test"]["seen"]
    heads = (load_classifier(tmp_path / x / "model").classes.head for x in ("before", "after"))
    assert_same(*(head.arrays for head in heads))


def test_zero_shot_run_scores_a_test_split_of_few_classes(tmp_path):
    own = UserData(tmp_path, classes=3, unseen=0)
    write_split(own)
    (own.source / "test" / own.seen[0] / "20.jpg").rename(
        own.source / "test" / own.seen[1] / "x.jpg"
    )
    results = train(own.config(), tmp_path / "run")
    assert results["test"] is None
    # The moved image has the noise of 20.jpg, so the two count as one, which is half right.
    assert results["user_test"]["balanced_accuracy"] == pytest.approx(100 * (1 + 3 / 4 + 1) / 3)
    assert "On your test split" in describe_results(results)[-1]


def test_benchmark_takes_another_attribute_table(toy, tmp_path):
    values = np.random.default_rng(0).normal(size=(8, 3))
    rows = [
        ",".join([name, *map(str, row)]) for name, row in zip(toy.class_names, values, strict=True)
    ]
    (tmp_path / "table.csv").write_text("\n".join(["class,a,b,c", *rows[::-1]]))
    dataset = prepare_dataset(toy.config("frozen", data__attributes=tmp_path / "table.csv"))
    np.testing.assert_array_equal(dataset.splits.attributes, values)
    assert dataset.attribute_names == ["a", "b", "c"]

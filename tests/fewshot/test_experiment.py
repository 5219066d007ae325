"""Whole few-shot runs at toy size."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

import ieam_jax
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import UserError
from ieam_jax.fewshot import evaluation
from ieam_jax.main import main
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.training.interrupts import Interrupted
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import (
    ToyCub,
    assert_same,
    encode_jpeg,
    open_few_shot_dataset,
    read_metrics,
    read_stdout,
    relative_error,
    start_python,
    train,
)


def read_variables(run):
    return load_classifier(run / "model").variables


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("few")
    toy = ToyCub(directory)
    config = toy.few_shot(select__length=False, train__epochs=1)
    return toy, directory / "run", train(config, directory / "run")


def test_classes_split_by_their_index_in_sorted_order(toy):
    splits = open_few_shot_dataset("cub", str(toy.source)).splits
    parts = splits.base, splits.val, splits.novel
    numbers = [sorted({int(splits.images[n][:3]) for n in part}) for part in parts]
    assert numbers == [[1, 3, 5, 7], [2, 6], [4, 8]]


def test_missing_class_does_not_shift_the_others(toy):
    shutil.rmtree(toy.images / "002.Bird_2")
    with pytest.raises(UserError, match="lacks the class directories 002,"):
        open_few_shot_dataset("cub", str(toy.source))


@pytest.mark.slow
def test_cub_has_the_published_counts(real_data):
    splits = open_few_shot_dataset("cub", str(real_data / "cub-box-crops")).splits
    assert (len(splits.base), len(splits.val), len(splits.novel)) == (5885, 2950, 2953)


def test_run_directory_contents(finished):
    _, run, results = finished
    assert json.loads((run / "results.json").read_text()) == results
    assert list(results["test"]["1"]) == ["accuracy", "ci95"]
    assert results["test"]["1"]["accuracy"] > 70  # Chance is 50.
    assert results["chosen"] == {"epochs": 1, "steps": 3}
    assert load_classifier(run / "model").class_names == ["004.Bird_4", "008.Bird_8"]


@pytest.mark.slow
def test_best_epoch_is_kept_across_stops_and_whatever_the_novel_images(
    finished, tmp_path, monkeypatch
):
    toy = ToyCub(tmp_path)
    for index in (*range(30, 40), *range(70, 80)):
        toy.write_image(index, encode_jpeg([0, 0, 0], index))
    # Validations come at steps 0, 3 and 4, and in the longer run at 6 and 9. Then comes the test.
    scores, summary = [10, 60, 90, None, "stop", 60, 20], evaluation.summarize_accuracies

    def summarize_scripted(accuracies):
        score = scores.pop(0) if scores else None
        if score == "stop":
            os.kill(os.getpid(), signal.SIGINT)
        return summary(accuracies) | ({"accuracy": score} if score else {})

    monkeypatch.setattr(evaluation, "summarize_accuracies", summarize_scripted)
    run = tmp_path / "run"
    assert train(toy.few_shot(train__steps=4), run)["chosen"]["steps"] == 4
    with pytest.raises(Interrupted, match="saved step 6"):
        train(toy.few_shot(), run)
    results = train(toy.few_shot(), run)
    assert (results["chosen"]["steps"], results["validation"]["accuracy"]) == (3, 60)
    assert_same(read_variables(run), read_variables(finished[1]))
    assert [x["step"] for x in read_metrics(run) if x["split"] == "train"] == list(range(1, 10))
    assert [path.name for path in (run / "checkpoints" / "base-best").iterdir()] == ["3"]


def test_evaluate_changes_the_head_and_the_episodes_without_the_data(finished, tmp_path, capsys):
    _, original, results = finished
    run = shutil.copytree(original, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert ieam_jax.evaluate(run)["test"] == results["test"]
    flags = ["evaluate", "--workdir", str(run), "--config.head.kind=logistic"]
    assert main([*flags, "--config.test.shots=3,2"]) == 0
    assert re.fullmatch(
        r"2-shot [\d.]+ ± [\d.]+\n3-shot [\d.]+ ± [\d.]+\n", capsys.readouterr().out
    )
    with pytest.raises(UserError, match=r"Class 004\.Bird_4 has 10 images"):
        ieam_jax.evaluate(run, {"test.shots": (1, 7)})
    with pytest.raises(UserError, match="3-way episode cannot be drawn from 2"):
        ieam_jax.evaluate(run, {"test.ways": 3})
    with pytest.raises(UserError, match=r"cannot change network\.pooling, only .*head\.kind"):
        ieam_jax.evaluate(run, {"network.pooling": "lp"})


def test_small_class_is_named_before_training(toy, tmp_path):
    for path in toy.paths[10:16]:
        (toy.images / path).unlink()
    with pytest.raises(UserError, match=r"Class 002\.Bird_2 has 4 images"):
        train(toy.few_shot(), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_directory_of_the_other_task_is_refused(finished):
    toy, run, _ = finished
    with pytest.raises(UserError, match="holds a few_shot run"):
        train(toy.config(), run)


def test_pretrained_vit_gives_its_own_features(toy, tmp_path):
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_demo_patch8_16"))
    path = reference.save_checkpoint(tmp_path, tensors, '{"architecture": "vit_demo_patch8_16"}')
    config = toy.few_shot(model__backbone=path, train__epochs=0)
    assert train(config, tmp_path / "run")["chosen"]["steps"] == 0
    dataset = prepare_dataset(config)
    pixels = Preprocessor("center_crop", 16)(dataset.read_image(dataset.splits.novel[13]))
    expected = reference.vit_features(tensors, pixels / 127.5 - 1, heads=2)
    assert relative_error(load_classifier(tmp_path / "run" / "model").features[13], expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"loss__kind": "prototypical", "train__precision": "bf16"},
        {"model__backbone": "vit_demo_patch8_16", "train__micro_batch": 4},
    ],
)
def test_other_ways_to_train_lower_the_loss(toy, tmp_path, fields):
    config = toy.few_shot(model__pretrained=False, train__epochs=15, augment__jitter=0, **fields)
    train(config, tmp_path / "run")
    losses = [entry["loss"] for entry in read_metrics(tmp_path / "run") if "loss" in entry]
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:3])


@pytest.mark.slow
@pytest.mark.optimized
def test_demo_learns(tmp_path):
    read_stdout(
        start_python("-m", "ieam_jax.main", "--config", "demo_fewshot", "--workdir", tmp_path)
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["test"]["1"]["accuracy"] > 75
    assert results["validation"]["accuracy"] > read_metrics(tmp_path)[0]["accuracy"] + 2

"""The report page and the attention figure, of whole runs at toy size."""

import base64
import functools
import re

import numpy as np
import pytest
from PIL import Image

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.main import main
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.storage.arrays import load_arrays
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.tools.report import attention, zero_shot
from ieam_jax.tools.report.confusions import list_worst_classes
from tests.helpers import ToyCub, UserData


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    toy = ToyCub(directory)
    toy.class_names[7] = "<script>$x^$"
    toy.write_splits()
    config = toy.config(rotation__sources="seen+unseen", train__epochs=1)
    return toy, RunDirectory(directory / "run"), ieam_jax.train(config, directory / "run")


def read_report(directory):
    """Checks that the page needs no other file, and returns its text and its pictures."""
    text = directory.report.read_text(encoding="utf-8")
    urls = re.findall(r'(?:src|href)="([^"]*)"', text)
    assert all(url.startswith("data:image/") for url in urls)
    return text, [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_zero_shot_page(finished):
    _, directory, results = finished
    text, images = read_report(directory)
    assert len(images) == 4 + 1 + 8 + 1  # Training, seen against unseen, samples, attention.
    assert f"H<b>{results['test']['harmonic']:.1f}</b>" in text
    assert f"γ = {results['chosen']['gamma']:.3g}".encode() in images[4]
    assert "Transductive" in text
    assert "data, backbone, length" in text
    assert "&lt;script&gt;$x^$" in text
    assert "<script" not in text


def test_report_predictions_match_the_results(finished):
    _, directory, results = finished
    classifier, dataset = (
        load_classifier(directory.model),
        prepare_dataset(directory.read_config()[0]),
    )
    worst = zero_shot.create_sections(
        classifier, dataset, load_arrays(directory.predictions)["attributes"], adapt=False
    )
    for side in ("seen", "unseen"):
        accuracies = [row["accuracy"] for row in worst["worst"] if row["side"] == side]
        assert np.mean(accuracies) == pytest.approx(results["test"][side])


def test_confusions_by_hand(finished):
    classifier = load_classifier(finished[1].model)
    labels, predictions = np.array([[0, 0, 6, 6, 6, 6], [0, 0, 6, 1, 2, 2]])
    worst, best = list_worst_classes(
        labels, predictions, functools.partial(zero_shot._describe_class, classifier)
    )
    assert (worst["side"], worst["accuracy"], best["mistakes"]) == ("unseen", 25, [])
    names = classifier.class_names
    assert [(x["name"], x["percent"]) for x in worst["mistakes"]] == [
        (names[2], 50),
        (names[1], 25),
    ]


def test_attention_command(finished, tmp_path):
    toy, directory, _ = finished
    birds, output = [toy.images / path for path in toy.paths[2:4]], tmp_path / "new" / "figure.png"
    flags = ["--workdir", directory.path] * 2 + ["--output", output, *birds]
    assert main(["attention", *map(str, flags)]) == 0
    assert Image.open(output).width > 2 * Image.open(output).height  # Five columns, two rows.
    with pytest.raises(UserError, match=r"not readable images: .*results\.json"):
        attention.draw_attention([directory.path], [directory.results], output)
    with pytest.raises(UserError, match="would overwrite the input"):
        attention.draw_attention([directory.path], birds, birds[1])


@pytest.mark.parametrize(
    ("backbone", "figures"), [pytest.param("attnconv4", 1, marks=pytest.mark.slow), ("conv4", 0)]
)
def test_few_shot_page_without_training(toy, tmp_path, backbone, figures):
    results = ieam_jax.train(
        toy.few_shot(model__backbone=backbone, train__epochs=0), tmp_path / "x"
    )
    text, images = read_report(RunDirectory(tmp_path / "x"))
    assert len(images) == 1 + 2 * (1 + 4) + figures
    assert f"1-shot<b>{results['test']['1']['accuracy']:.1f}</b>" in text
    if not figures:
        output = tmp_path / "figure.png"
        with pytest.raises(UserError, match="no attention to draw"):
            attention.draw_attention([tmp_path / "x"], [], output, kind="attention")
        attention.draw_attention([tmp_path / "x"], [], output)
        assert Image.open(output).height > 2 * Image.open(output).width  # Two columns, four rows.


@pytest.mark.slow
@pytest.mark.usefixtures("small_resnets")
@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ("custom:paper", {"train__epochs": 1}),
        ("custom_fewshot", {"model__backbone": "resnet18", "model__image_size": 32}),
    ],
    ids=["paper", "resnet"],
)
def test_other_models_have_support_maps(tmp_path, spec, fields):
    ieam_jax.train(UserData(tmp_path).config(spec, **fields), tmp_path / "run")
    text, _ = read_report(RunDirectory(tmp_path / "run"))
    assert text.count('alt="What supports kind') == 6
    assert "too few to be scored" not in text  # A class that the holdout hid has enough images.

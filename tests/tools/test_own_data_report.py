"""The report of a user's data, from whole runs at toy size."""

import csv
import html
import re

import pytest

import ieam_jax
from tests.helpers import UserData, encode_jpeg, run_command

RED, GREEN, BLUE = (230, 30, 30), (30, 230, 30), (30, 30, 230)


def write_class(directory, colors, first_seed):
    directory.mkdir(parents=True)
    for index, color in enumerate(colors):
        (directory / f"{index}.jpg").write_bytes(encode_jpeg(color, first_seed + index))


def read_sections(run):
    """Each section's HTML, by its title."""
    parts = re.split(r"<h[12].*?>(.*?)</h[12]>", (run / "report.html").read_text(encoding="utf-8"))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<.*?>", " ", markup)).split())


def test_few_shot_report_finds_a_wrong_label_and_a_class_of_one_image(tmp_path):
    own, run = UserData(tmp_path, classes=0), tmp_path / "run"
    write_class(own.source / "<x-red>", [RED] * 6, 0)
    write_class(own.source / "green", [GREEN] * 6 + [RED], 10)
    write_class(own.source / "blue", [BLUE], 20)
    estimate = ieam_jax.train(own.config("custom_fewshot"), run)["cross_validation"]
    sections = read_sections(run)
    texts = {title: extract_text(markup) for title, markup in sections.items()}
    assert not any("<x-" in markup for markup in sections.values())
    opening = texts["Your model: 3 classes, 14 images"]
    assert opening.startswith(f"Expect {estimate['balanced_accuracy']:.1f}%")
    assert texts["Which classes need more images"].endswith(
        "blue has 1 image, too few to be scored. green has 7 images, 86% correct."
    )
    assert texts["Accuracy per class"].endswith(
        "green 7 images 1 taken for <x-red> 86% <x-red> 6 images 100%"
    )
    assert re.search("green (1 6|6 1)", texts["Confusion matrix"])
    assert re.search(
        r"1 of 13 images wrong.* Your label: green Model: <x-red> .* green/6\.jpg$",
        texts["The worst mistakes"],
    )
    assert sections["What the model looks at"].count("<img") == 2 * 6
    assert "✓" not in texts["What the model looks at"]  # They are training images.


def test_report_without_an_estimate_lists_the_classes(tmp_path):
    own, run = UserData(tmp_path, classes=3, images=1), tmp_path / "run"
    ieam_jax.train(own.config("custom_fewshot"), run)
    sections = read_sections(run)
    assert "cannot be estimated" in sections["Your model: 3 classes, 3 images"]
    assert extract_text(sections["Classes"]) == "kind 00 1 image kind 01 1 image kind 02 1 image"
    assert "Confusion matrix" not in sections


@pytest.mark.slow
def test_test_split_is_reported_separately(tmp_path):
    own, run = UserData(tmp_path, classes=0), tmp_path / "run"
    write_class(own.source / "train/red", [RED] * 3, 0)
    write_class(own.source / "train/green", [GREEN] * 3, 10)
    write_class(own.source / "test/red", [RED, RED], 20)
    write_class(own.source / "test/green", [GREEN, RED], 30)
    ieam_jax.train(own.config("custom_fewshot"), run)
    texts = {title: extract_text(markup) for title, markup in read_sections(run).items()}
    assert "labels 75.0% of them" in texts["Your model: 2 classes, 10 images"]
    assert texts["The worst mistakes"] == "The model got none of the 6 images wrong."
    assert texts["Mistakes in the test"] == "Your label: green Model: red test/green/1.jpg"
    assert sorted(re.findall("[✓✗]", texts["What the model looks at"])) == [*"✓✓✓✗"]


@pytest.fixture(scope="module")
def zero_shot_run(tmp_path_factory):
    own = UserData(tmp_path_factory.mktemp("zero_shot"), classes=8, images=3)
    return own, own.directory / "run", ieam_jax.train(own.config(), own.directory / "run")


def test_zero_shot_report_counts_each_image_once(zero_shot_run):
    own, run, results = zero_shot_run
    sections, estimate = read_sections(run), results["cross_validation"]
    assert "table: <b>kind 08, kind 09</b>" in sections["Which classes need more images"]
    assert sum(map(int, re.findall(r'\)">(\d+)', sections["Confusion matrix"]))) == 8 * 3
    rows = re.findall(
        r"kind (\d+) 3 images .*?(\d+)% (\d+)%", extract_text(sections["Accuracy per class"])
    )
    assert {f"kind_{number}": [int(x) for x in percents] for number, *percents in rows} == {
        name: [round(estimate[key][name]) for key in ("per_class", "per_class_unseen")]
        for name in own.seen
    }


def test_predict_writes_a_gallery_in_the_order_of_the_probabilities(zero_shot_run, tmp_path):
    own, run, _ = zero_shot_run
    for name in "labels.csv", "labels.html":
        output = tmp_path / name
        assert run_command("predict", "--workdir", run, "--output", output, own.source) == 0
    with (tmp_path / "labels.csv").open(encoding="utf-8") as lines:
        probabilities = {row["path"]: float(row["probability"]) for row in csv.DictReader(lines)}
    paths = re.findall(r'class="file">(.*?)<', output.read_text(encoding="utf-8"))
    assert [probabilities[path] for path in paths] == sorted(probabilities.values())

"""Directories that released versions wrote. They are never regenerated: a format adds its own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ieam_jax
from ieam_jax.config.validation import replace_values
from ieam_jax.data.records import Records
from ieam_jax.errors import UserError
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.tools.report import page
from ieam_jax.utils import files
from tests.helpers import ROOT, run_command, train

STORED = ROOT / "tests" / "stored" / "format_1"
RUNS = ["zero_shot", "zero_shot_frozen", "few_shot"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("version", [1, 2])
def test_run_opens_and_predicts_what_it_did(stored, version, name, capsys):
    """Format 2 holds the same runs, so one file has the predictions of both."""
    run = STORED.with_name(f"format_{version}") / name
    expected = json.loads((STORED / "predicted.json").read_text())[name]
    actual = ieam_jax.load(run).predict("photos", top_k=1)
    assert [x.label for x in actual] == [label for label, _ in expected]
    np.testing.assert_allclose([x.score for x in actual], [x for _, x in expected], atol=1e-4)
    assert run_command("table", run) == 0
    assert "custom" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("version", "name"),
    [(3, "zero_shot_frozen"), (3, "few_shot"), (3, "class_names"), (4, "joint")],
)
def test_calibrated_run_predicts_what_it_did(version, name):
    directory = STORED.with_name(f"format_{version}")
    expected = json.loads((directory / "predicted.json").read_text())[name]
    actual = ieam_jax.load(directory / name).predict(STORED / "photos")
    assert [
        [x.label, pytest.approx(x.probability, abs=1e-3), x.is_unknown] for x in actual
    ] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero_shot", "few_shot"])
def test_stored_run_resumes_from_its_checkpoint(stored, name, capsys):
    config = RunDirectory(name).read_config()[0]
    changes = {"data.source": "photos", "model.backbone": "backbone/model.safetensors"}
    changes |= {"data.attributes": "table.csv"} if name == "zero_shot" else {}
    config = replace_values(config, changes | {"train.steps": 3})
    assert train(config, name)["chosen"]["steps"] == 3
    assert "stage at step 2" in capsys.readouterr().err


def test_prepared_data_opens():
    records = Records(STORED / "prepared")
    for index, name in enumerate(records.digests):
        assert records[index] == (STORED / "photos" / name).read_bytes()
    assert len(records.digests) == 6


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("few_shot/model/model.json", lambda: ieam_jax.load("few_shot")),
        ("zero_shot/model/model.json", lambda: ieam_jax.load("zero_shot")),
        ("zero_shot/config.json", lambda: ieam_jax.evaluate("zero_shot")),
        ("zero_shot/results.json", lambda: RunDirectory("zero_shot").read_results()),
        ("prepared/index.json", lambda: Records(RunDirectory("prepared").path)),
    ],
)
def test_newer_format_is_refused(stored, file, read):
    RunDirectory(file).path.write_text('{"format": 99}')
    with pytest.raises(UserError, match=r"has format 99.* Upgrade"):
        read()


def test_released_run_keeps_its_reader_and_its_default_directory(stored, monkeypatch, capsys):
    """Its original command, after a file was added that only the current reader would take."""
    fields = {
        "data.source": str(Path("photos").resolve()),
        "data.attributes": str(Path("table.csv").resolve()),
        "model.backbone": str(Path("backbone/model.safetensors").resolve()),
        "model.image_size": 8,
        "train.precision": "fp32",
    }
    digest = files.digest_json(fields | {"data.name": "custom"})[:6]
    run = shutil.copytree("zero_shot_frozen", Path("runs", f"custom-frozen-model-{digest}"))
    Image.new("RGB", (8, 8)).save("photos/kind_00/new.ppm")
    monkeypatch.setattr(page, "write_report", lambda *_: None)
    flags = ["--config", "custom", *(f"--config.{name}={x}" for name, x in fields.items())]
    assert run_command(*flags) == 0
    assert "This run has finished" in capsys.readouterr().err
    assert list(Path("runs").iterdir()) == [run]
    assert ieam_jax.load(run).classifier.preprocessor.reader_version == 1
    assert run_command(*flags, "--workdir", "new") == 0
    assert RunDirectory("new").read_results()["data"]["counts"]["images"] == 7
    assert ieam_jax.load("new").classifier.preprocessor.reader_version == 2

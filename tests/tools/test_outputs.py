"""A command replaces only its own earlier output."""

import shutil
from pathlib import Path

import pytest

from ieam_jax.tools.outputs import is_own_figure, save_figure
from tests.helpers import ROOT, run_command


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "stored"))


PREDICT = "predict --workdir zero_shot_frozen photos"
ATTENTION = "attention --workdir zero_shot photos/kind_00/0.jpg"


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((PREDICT, f"output.{extension}") for extension in ("csv", "tsv", "jsonl")),
        *(("table few_shot", f"output.{extension}") for extension in ("csv", "md", "tex")),
        (ATTENTION, "output.png"),
    ],
)
def test_only_own_output_is_replaced_without_force(capsys, arguments, name):
    path, arguments = Path(name), [*arguments.split(), "--output", name]
    path.write_text("My notes.\n")
    assert run_command(*arguments) == 1
    assert "--force" in capsys.readouterr().err
    assert path.read_text() == "My notes.\n"
    assert run_command(*arguments, "--force") == 0
    assert run_command(*arguments) == 0


@pytest.mark.parametrize("extension", ["jpg", "pdf", "png", "svg"])
def test_own_figures_are_recognized_by_content(extension):
    from matplotlib.figure import Figure

    own, other = Path(f"own.{extension}"), Path(f"other.{extension}")
    save_figure(Figure((1, 1)), own, dpi=10)
    Figure((1, 1)).savefig(other)
    assert (is_own_figure(own), is_own_figure(other)) == (True, False)


def test_edited_output_is_not_replaced():
    assert run_command("table", "few_shot", "--output", "table.md") == 0
    Path("table.md").write_text(Path("table.md").read_text() + "\nMy conclusions.\n")
    assert run_command("table", "few_shot", "--output", "table.md") == 1
    Path("labels.csv").write_text("path,label,score,checked\na.jpg,x,1,yes\nb.jpg,y,2,no\n")
    assert run_command(*PREDICT.split(), "--output", "labels.csv") == 1
    assert run_command(*PREDICT.split(), "--output", "labels.csv", "--force") == 0


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (PREDICT, "table.csv"),
        ("predict --workdir few_shot/model photos", "table.csv"),
        ("table few_shot", "table.csv"),
        ("table few_shot --format csv", "few_shot/config.json"),
        (ATTENTION, "photos/kind_00/0.jpg"),
    ],
)
def test_inputs_and_attribute_tables_are_never_replaced(capsys, arguments, name):
    content = Path(name).read_bytes()
    assert run_command(*arguments.split(), "--output", name, "--force") == 1
    assert "would overwrite the" in capsys.readouterr().err
    assert Path(name).read_bytes() == content


def test_export_never_replaces_the_weights_that_the_run_started_from(capsys):
    config = Path("few_shot/config.json")
    config.write_text(config.read_text().replace("backbone/model", "exported/timm/model"))
    assert run_command("export", "--workdir", "few_shot", "--output", "exported", "--force") == 1
    assert "would overwrite the input" in capsys.readouterr().err

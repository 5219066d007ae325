import csv
import io
import itertools

import pytest

from ieam_jax.main import main
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.tools.tables import markup, rows
from ieam_jax.utils import files
from tests.helpers import load_config

TINY = {"model.backbone": "vit_tiny_patch16_224", "train.epochs": "3", "data.source": "/x/crops"}


@pytest.fixture
def finish(tmp_path):
    """Writes what a finished run leaves for a table."""
    numbers = itertools.count()

    def write(spec, fields, figure=50, images="a"):
        config, directory = load_config(spec, fields), RunDirectory(tmp_path / str(next(numbers)))
        family = "convnet" if config.task == "few_shot" else "vit"
        test = {"5": {"accuracy": figure, "ci95": 1}}
        if config.task == "zero_shot":
            test = dict.fromkeys(["seen", "unseen", "zsl", "ausuc"], 10) | {"harmonic": figure}
        directory.path.mkdir()
        directory.write_config(config, {"data.source": images})
        results = {
            "format": 1,
            "test": test,
            "length_limit": config.length_limit,
            "data": {"official": "data.source" not in fields},
            "attribute_scaling": getattr(config.model, "attribute_scaling", None),
            "backbone_family": family,
            "transductive": "unseen" in fields.get("rotation.sources", ""),
        }
        files.write_json(directory.results, results)
        return directory

    return write


def table(directory):
    return [rows.create_row(group) for group in rows.collect_runs([directory, directory])]


def test_seeds_are_averaged_beside_the_published_row(finish, tmp_path):
    for seed, figure in enumerate([60, 62, 67]):
        finish("cub:released", {"seed": str(seed), "train.micro_batch": str(2**seed)}, figure)
    finish("cub:released", {"seed": "1"}, 62)
    unfinished = finish("cub:released", {"seed": "9"})
    unfinished.results.rename(unfinished.metrics)
    (row,) = table(tmp_path)
    assert (row["seeds"], row["H"]) == (3, (63, pytest.approx(13**0.5)))
    assert [row[f"published {name}"] for name in "SUH"] == ["73.8", "68.6", "71.1"]
    assert (row["settings"], row["differs from the paper in"]) == ("score.gamma=0.9", "")


def test_different_runs_get_separate_marked_rows(finish, tmp_path):
    finish("cub", TINY)
    finish("cub", TINY | {"seed": "1"}, images="b")
    finish("cub", TINY | {"seed": "2", "train.epochs": "4"})
    finish("sun", {"rotation.sources": "pascal+unseen"})
    finish("cub_fewshot", {"network.pooling": "lp"})
    few, first, second, longer, sun = table(tmp_path)
    assert first == second
    assert (first["data"], longer["settings"]) == ("cub (crops)", "train.epochs=4")
    assert first["differs from the paper in"] == "data, backbone, length"
    assert (sun["rotation"], sun["published H"]) == ("pascal+unseen (transductive)", "52.4")
    assert (few["published 5-shot"], "published 1-shot" in few) == ("78.50 ± 0.67", False)


def test_command_selects_the_format_by_file_extension(finish, tmp_path, capsys):
    finish("awa2", {"rotation.sources": "none"}, 61.234)
    assert main(["table", str(tmp_path)]) == 0
    assert "| 61.2 | 10.0 | 10.0 | 65.8 |" in capsys.readouterr().out
    assert main(["table", str(tmp_path), "--output", str(tmp_path / "t.CSV")]) == 0
    (row,) = csv.DictReader(io.StringIO((tmp_path / "t.CSV").read_text()))
    assert (row["H"], row["H deviation"], row["published H"]) == ("61.234", "", "65.8")


def test_users_text_stays_text():
    row = {"data": "=1|<b>_a_b\\&\n%", "H": (1.26, 0.5)}
    assert markup.format_markdown([row]).splitlines()[2] == r"| =1\|\<b\>\_a_b\\\& % | 1.3 ± 0.5 |"
    assert markup.format_latex([row]).splitlines()[4] == (
        r"=1\textbar{}\textless{}b\textgreater{}\_a\_b\textbackslash{}\& \% & 1.3 $\pm$ 0.5 \\"
    )
    assert next(csv.DictReader(io.StringIO(markup.format_csv([row]))))["data"][:2] == "'="

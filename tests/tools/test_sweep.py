import os
import signal

import pytest

from ieam_jax.config.loading import list_shipped
from ieam_jax.errors import UserError
from ieam_jax.main import main
from ieam_jax.models.convnet import ConvNet
from ieam_jax.tools import sweep
from ieam_jax.tools.report import page
from ieam_jax.tools.tables import published, rows
from ieam_jax.training import metric_writer
from ieam_jax.weights.families import convnet, vit_architectures
from tests.helpers import ToyCub, write_images

ONE_STAGE = {"select__length": False, "score__gamma": 0, "train__steps": 2}


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda directory, _: directory.report.touch())


def test_grid_is_every_combination_in_order(tmp_path):
    (tmp_path / "mine.py").write_text(list_shipped()["sun"].read_text())
    (tmp_path / "grid.toml").write_text(
        '\ufeffseed = [0, 1]\r\n[[grid]]\r\nconfig = "mine.py:released"\r\n'
        "data.flip = [true, false]\n"
        '[[grid]]\nconfig = "cub_fewshot"\nseed = 7\n"test.shots" = [[1, 2]]'
    )
    *zero_shot, last = (job.config for job in sweep.list_jobs(str(tmp_path / "grid.toml")))
    assert [(x.seed, x.data.flip) for x in zero_shot] == [(0, 1), (0, 0), (1, 1), (1, 0)]
    assert (zero_shot[0].recipe, last.seed, last.test.shots) == ("released", 7, (1, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("config = cub", "not TOML"),
        ("seed = 1", "needs a config"),
        ('config = "cub"\nsed = 1', "Did you mean seed"),
        ('config = "cub"\nseed = []', "empty list"),
        ('[grid]\nconfig = "cub"', "double brackets"),
        ('config = "cub"\ntrain.epochs = [1, 2]', "differ in length alone"),
        (f'config = "cub"\nseed = {[*range(101)]}\nloss.weight = {[*range(101)]}', "10,000 runs"),
    ],
    ids=range(7),
)
def test_invalid_file(tmp_path, text, message):
    (tmp_path / "grid.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        sweep.list_jobs(str(tmp_path / "grid.toml"))


def test_shipped_sweeps_cover_every_published_figure():
    actual = []
    for name in list_shipped("sweeps/*.toml"):
        for job in sweep.list_jobs(name):
            backbone = job.config.model.backbone
            family = "convnet" if "conv" in backbone else "vit" if "vit" in backbone else "resnet"
            figures = published.get_figures(job.config, family).values()
            assert published.has_published_backbone(job.config, family) or not figures
            actual += figures
    assert len(actual) == (11 * 3 * 3 + 1) + (10 + 4) + 2 * (3 * 3 * 3)


def test_sweep_continues_after_a_failure_and_resumes(
    toy, tmp_path, no_reports, monkeypatch, capsys
):
    (tmp_path / "grid.toml").write_text('config = "cub"\nmodel.image_size = [4, 16]')
    fields = toy.overrides(**ONE_STAGE)
    flags = [f"--config.{name}={x}" for name, x in fields.items() if name != "model.image_size"]
    command = ["sweep", str(tmp_path / "grid.toml"), "--workdir", str(tmp_path / "runs"), *flags]

    def states():
        capsys.readouterr()
        assert main([*command, "--dry-run"]) == 0
        return [line.split("\t")[:2] for line in capsys.readouterr().out.splitlines()]

    assert states() == [["0", "new"], ["1", "new"]]
    with monkeypatch.context() as patch:
        patch.setattr(
            metric_writer.MetricWriter, "write", lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        )
        assert main(command) == 128 + signal.SIGTERM
    assert states() == [["0", "new"], ["1", "started"]]
    assert main(command) == 1
    error = capsys.readouterr().err
    assert "Resuming the final stage at step 1" in error
    assert "1 of 2 runs failed" in error
    assert "cub model.image_size=4: model.image_size is 4" in error
    assert main([*command, "--index", "1"]) == 0
    printed = capsys.readouterr()
    assert "Run directory" not in printed.err
    assert "| vit_demo_patch8_16 |" in printed.out


@pytest.mark.slow
@pytest.mark.usefixtures("no_reports", "small_resnets")
@pytest.mark.parametrize("data", ["cub", "sun"])
def test_every_zero_shot_row_runs(tmp_path, monkeypatch, data):
    monkeypatch.setitem(vit_architectures.SIZES, "large", (16, 1, 2, 16))
    voc = write_images(tmp_path / "voc", ["JPEGImages/a.jpg"])
    fields = ToyCub(tmp_path, data).overrides(**ONE_STAGE, rotation__pascal=voc)
    del fields["model.backbone"]
    for name in ("zero_shot_table2", "zero_shot_table3"):
        sweep.run_jobs(sweep.list_jobs(name, tmp_path / "runs", fields, data))
    table = [rows.create_row(group) for group in rows.collect_runs([tmp_path / "runs"])]
    assert len(table) == 12
    assert sum("transductive" in row["rotation"] for row in table) == 4


@pytest.mark.slow
@pytest.mark.usefixtures("no_reports")
def test_every_few_shot_row_runs(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(convnet, "ConvNet", lambda _, *rest, **fields: ConvNet(1, *rest, **fields))
    fields = {"data.source": str(toy.source), "model.image_size": "16", "train.steps": "1"}
    fields |= {
        "select.length": "False",
        "test.ways": "2",
        "test.queries": "2",
        "test.episodes": "2",
    }
    sweep.run_jobs(sweep.list_jobs("few_shot_tables", tmp_path / "runs", fields))
    assert len(rows.collect_runs([tmp_path / "runs"])) == 11

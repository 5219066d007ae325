import json
import re
import signal
import time
from pathlib import Path

import pytest

from ieam_jax.cli import parser
from ieam_jax.data.downloads import Download
from ieam_jax.main import main
from ieam_jax.runs.naming import get_default_path
from ieam_jax.training.checkpoints import get_latest_step
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import ROOT, load_config, read_metrics, read_stdout, start_python

RESULT = r"S (\d+\.\d)  U (\d+\.\d)  H (\d+\.\d)"


@pytest.mark.slow
def test_train_then_evaluate_in_the_default_directory(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(toy.flags()) == 0
    trained = capsys.readouterr()
    assert re.search(r"<\d\d:\d\d.* loss \d\.\d+, [\d,.]+ images/s", trained.err)
    (run,) = Path("runs").iterdir()
    harmonic = json.loads((run / "results.json").read_text())["test"]["harmonic"]
    assert re.match(RESULT, trained.out)[3] == f"{harmonic:.1f}"
    as_default = toy.flags(train__strategy="shard_map")
    for flags in (["--workdir", str(run)], as_default):
        assert main(["evaluate", *flags]) == 0
        assert capsys.readouterr().out == trained.out


def test_evaluate_finds_the_run_that_most_flags_fit(tmp_path, monkeypatch, capsys):
    def directory(overrides):
        path = get_default_path(load_config("cub_fewshot", overrides))
        path.mkdir(parents=True)
        return path.name

    monkeypatch.chdir(tmp_path)
    command = "evaluate --config cub_fewshot --config.head.kind=logistic --config.test.ways=9"
    for overrides, message in [
        ({}, ""),
        ({"head.kind": "logistic"}, ""),
        ({"test.ways": "9"}, "fit"),
    ]:
        name = directory(overrides)
        assert main(command.split()) == 1
        error = capsys.readouterr().err
        assert name in error
        assert (message or "holds no run") in error


def test_prepare_and_port_work_alone(toy, tmp_path, capsys):
    assert main(["prepare", *toy.flags()]) == 0
    assert Path(capsys.readouterr().out.strip(), "dataset_info.json").exists()
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_tiny_patch16_32"))
    path = reference.save_checkpoint(tmp_path, tensors)
    for arguments in ([path], ["--config", "cub", "--config.model.backbone", path]):
        assert main(["port", *arguments]) == 0
        assert Path(capsys.readouterr().out.strip(), "weights.safetensors").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--config birds", "one of awa2, cifar_fs, cub, cub_fewshot, custom, custom_fewshot"),
        ("--config cub:frozn", "The recipes are paper, released"),
        ("--config cub --config.train.batchsize=8", "Did you mean train.batch_size"),
        ("--config cub --config.train.batch_size=20", "Use 16 or 24"),
        ("--config cub --config.train.micro_batch=5", "must divide"),
        ("--config cub --config.model.backbone=swin_base", "in none of the supported families"),
        ("--config cub --config.model.backbone=resnet26", "Did you mean resnet"),
        ("--config cub --config.rotation.sources=pascal --config.rotation.pascal=x", "not exist"),
        ("--config cub_fewshot --config.data.name=sun", "only cifar_fs, cub, custom, demo,"),
        ("--config cub --config.model.image_size=8", "needs at least 16"),
        ("--config cub --config.model.backbone=conv4", "is a few-shot backbone"),
        ("--config cub_fewshot --config.model.backbone=atnconv4", "Did you mean attnconv4"),
        ("--config cub_fewshot:released", "The recipes are paper, frozen,"),
        ("--config cub_fewshot --config.network.kernel_size=4", "one of 1, 3, 5"),
        ("--config cub_fewshot --config.train.micro_batch=4", "would change the result"),
        ("--config cub_fewshot --config.test.shots=1;5", "integers with commas"),
        ("--config cub_fewshot --config.test.shots=0,1", "must be positive integers"),
        ("--config cub --config.fast.kept_patches=0.5", "it needs fast.on=True"),
        ("--config cub_fewshot --config.fast.on=True", "are for ViTs"),
        ("--config cub_fewshot --config.train.remat=True", "does not support train.remat"),
        ("--config cub --config.model.backbone=swin_tiny", "in none of the supported families"),
        ("--config custom_fewshot --config.train.steps=5", "it needs a recipe that trains"),
        ("--config cub --host-index 1", "need --coordinator"),
        ("--config cub --coordinator 127.0.0.1", "takes auto or ADDRESS:PORT"),
        ("--config cub --coordinator 127.0.0.1:1 --host-count 2 --host-index 2", "0 to N - 1"),
        ("scale --config cub:frozen", "Use the recipe paper"),
        ("scale --config cub --strategies ddp", "one of pmap, shard_map, fsdp"),
        ("scale --config cub --devices 0", "must be 1 to"),
        ("--config cub --workdir gs://bucket/run", "Mount the bucket"),
        ("port attnconv6", "no weights to port"),
        ("--config cub --config.data.source=nowhere", "nowhere, which does not exist"),
        ("--config cub --config.seed", "needs a value"),
        ("table nowhere", "nowhere is not a directory"),
        ("table .", "no finished run"),
        ("table . --output x.doc", "give a --format"),
        ("table . --config.seed=1", "takes no --config.FIELD"),
        ("attention --workdir x", "holds no run"),
        ("attention --workdir x --output a.gif", "must end in"),
        ("attention --workdir x bird.jpg", "bird.jpg"),
        ("sweep table9", "one of few_shot_tables, zero_shot_baselines"),
        ("sweep zero_shot_table2 --index 12", "must be 0 to 11"),
        ("sweep zero_shot_table2 --data cubs", "no runs on cubs"),
        ("evaluat --workdir x", "Did you mean evaluate"),
        ("evaluate --workdir x", "holds no run"),
    ],
)
def test_user_error_gives_one_line_before_any_work(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Download, "fetch")
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert message in error
    assert ("Did you mean" in error) == ("Did you mean" in message)
    assert len(error.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [[], *([name] for name in parser._create_parser()[1])])
def test_help_has_an_example(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    assert re.search(r"example:\s+ieam-jax", capsys.readouterr().out)


def test_command_line_starts_without_jax():
    script = "import sys, ieam_jax.main; print('jax' in sys.modules)"
    assert read_stdout(start_python("-c", script)).strip() == "False"


@pytest.mark.slow
def test_killed_run_resumes_on_another_device_count_and_strategy(toy, tmp_path):
    run = tmp_path / "run"
    fields = {"train__batch_size": 32, "train__epochs": 40, "train__checkpoint_minutes": 0.002}
    command = ["-m", "ieam_jax.main", *toy.flags(**fields), "--workdir"]
    process = start_python(*command, run, "--config.train.strategy=fsdp", devices=4)
    while not get_latest_step(run / "checkpoints/select"):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    process.send_signal(signal.SIGKILL)
    process.communicate()

    resumed, complete = start_python(*command, run), start_python(*command, tmp_path / "whole")
    assert "Resuming the select stage" in resumed.communicate()[1]
    read_stdout(complete)
    assert resumed.returncode == 0
    for actual, expected in zip(
        read_metrics(run)[:30], read_metrics(tmp_path / "whole")[:30], strict=True
    ):
        assert actual["step"] == expected["step"]
        assert actual.get("loss", 0) == pytest.approx(expected.get("loss", 0), rel=1e-2)


@pytest.mark.slow
@pytest.mark.optimized
def test_demo_learns_without_tensorflow_or_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))
    script = (
        "import sys, ieam_jax.main; assert ieam_jax.main.main(sys.argv[1:]) == 0; "
        "assert not {'tensorflow', 'torch'} & set(sys.modules)"
    )
    config = f"{ROOT}/configs/demo.py"
    printed = read_stdout(start_python("-c", script, "--config", config, "--workdir", tmp_path))
    assert float(re.match(RESULT, printed)[3]) >= 50
    counts = json.loads((tmp_path / "results.json").read_text())["data"]["counts"]
    assert (counts["seen_classes"], counts["unseen_classes"]) == (48, 12)
    # One train step serves both stages, and one inference serves validation and the test.
    assert len(list(tmp_path.glob("cache/compiled/*/jit_run-*-cache"))) in (1, 2)

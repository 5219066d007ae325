"""The config files in docs/extending.md."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest

import ieam_jax
from ieam_jax import plugins
from ieam_jax.errors import UserError
from ieam_jax.fewshot.heads.centered_cosine import CentredCosine
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.zsl.losses import create_loss
from tests.helpers import ROOT, encode_jpeg, load_config, run_command, start_python

EXAMPLES = {
    re.search(r'register\("(\w+)"', code)[1]: code
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
}
SHORT_ZERO_SHOT = "train.steps=2 select.length=False score.gamma=0"
SHORT_FEW_SHOT = (
    "train.steps=2 select.length=False model.image_size=16 test.shots=1 test.episodes=9"
)
# For each example: the fields of a short run.
RUNS = {
    "patch_mlp": SHORT_ZERO_SHOT,
    "soft_neighbors": SHORT_FEW_SHOT,
    "ridge": "",
    "huber": SHORT_ZERO_SHOT,
    "linear": f"{SHORT_FEW_SHOT} head.kind=cosine",
    "colors": f"{SHORT_FEW_SHOT} head.kind=cosine",
}


def save_example(directory, name):
    (directory / "mine.py").write_text(EXAMPLES[name])
    return directory / "mine.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_trains_evaluates_and_predicts(tmp_path, capsys, name):
    flags = "--config", save_example(tmp_path, name), "--workdir", tmp_path / "run"
    assert run_command(*flags, *(f"--config.{field}" for field in RUNS[name].split())) == 0
    results = capsys.readouterr().out
    assert run_command("evaluate", *flags) == 0
    assert capsys.readouterr().out == results
    (tmp_path / "photo.jpg").write_bytes(encode_jpeg(100))
    assert run_command("predict", *flags, tmp_path / "photo.jpg") == 0
    label = capsys.readouterr().out.splitlines()[1].split(",")[1]
    model = json.loads((tmp_path / "run/model/model.json").read_text())
    assert label in model["class_names"]
    if name == "soft_neighbors":
        assert model["head"] == {"kind": name, "settings": {"temperature": 0.05}}
    if name == "patch_mlp":
        assert model["backbone"]["network"] == {"width": 48, "image_size": 32}
        # A new process knows the backbone only from --config.
        predict = "-m", "ieam_jax.main", "predict", tmp_path / "photo.jpg"
        without, with_config = start_python(*predict, *flags[2:]), start_python(*predict, *flags)
        assert "no backbone family 'patch_mlp'" in without.communicate()[1]
        assert f",{label}," in with_config.communicate()[0]


def test_options_reach_the_loss_and_are_checked(tmp_path):
    path = str(save_example(tmp_path, "huber"))

    def compute_loss(**options):
        config = load_config(path, {f"loss.options.{name}": x for name, x in options.items()})
        return create_loss(config.loss)(np.full((1, 1), 4.0), np.zeros((1, 1)), None, None).item()

    assert (compute_loss(), compute_loss(delta=2)) == (0.5 * (4 - 0.25), 2 * (4 - 1))
    with pytest.raises(UserError, match=r"no loss\.options\.delt\. The options here are: delta"):
        compute_loss(delt=2)
    with pytest.raises(UserError, match=r"loss\.options\.delta is 'large'"):
        compute_loss(delta="large")


def test_built_in_names_cannot_be_replaced():
    with pytest.raises(UserError, match="'cosine' is built in"):
        plugins.FEW_SHOT_HEADS.register("cosine")(type("Mine", (), {}))


@pytest.mark.parametrize("name", ["payload", "payload.Head", "./payload.py"])
def test_loading_imports_nothing_that_a_model_names(tmp_path, monkeypatch, name):
    model = shutil.copytree(ROOT / "tests/stored/format_1/few_shot/model", tmp_path / "model")
    (tmp_path / "payload.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    text = (model / "model.json").read_text()
    for value in ("cosine", "vit"):
        (model / "model.json").write_text(text.replace(f'"{value}"', f'"{name}"'))
        with pytest.raises(UserError, match="give that file as --config"):
            ieam_jax.load(model)


def test_new_head_setting_keeps_stored_models_working(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Extended(CentredCosine):
        added: float = 1.0

    monkeypatch.setitem(plugins.FEW_SHOT_HEADS._components, "cosine", Extended)
    assert load_classifier(ROOT / "tests/stored/format_1/few_shot/model").head == Extended()

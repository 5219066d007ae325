"""Run names, fingerprints and cache keys. The expected values are those of release 0.1."""

import dataclasses
import hashlib
import json
import os
import signal
from pathlib import Path

import jax
import numpy as np
import PIL
import pytest

from ieam_jax import config as configs
from ieam_jax.config import history, recipes
from ieam_jax.config.fields import flatten
from ieam_jax.config.history import DefaultChange
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.inference.feature_cache import compute_cache_key
from ieam_jax.models.vit import ViT
from ieam_jax.runs.naming import get_default_path
from ieam_jax.tools.report import page
from ieam_jax.training.metric_writer import MetricWriter
from ieam_jax.utils import files
from ieam_jax.weights.backbone import DEFAULT_READOUT
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.weights.initial import create_backbone, prepare_weights
from tests.helpers import (
    ROOT,
    UserData,
    assert_same,
    create_timm_backbone,
    load_config,
    read_params,
    run_command,
)

NAMES = [
    ("cub", {}, "cub-paper-vit_large_patch16_224-44136f"),
    ("cub:released", {}, "cub-released-vit_large_patch16_224-44136f"),
    ("cub:released", {"train.batch_size": "32"}, "cub-released-vit_large_patch16_224-eb7a71"),
    ("cub:best", {"head.ridge": "1"}, "cub-best-vit_small_patch14_dinov2-85e733"),
    ("demo:released", {}, "demo-released-vit_demo_patch8_32-5b8a3f"),
    (
        "sun",
        {"rotation.sources": "Seen,pascal", "train.epochs": "3"},
        "sun-paper-vit_large_patch16_224-7fe767",
    ),
    (
        "custom",
        {"data.source": "/photos", "data.attributes": "/table.csv"},
        "custom-frozen-vit_small_patch14_dinov2-4d7101",
    ),
    (
        "custom_fewshot",
        {"data.source": "/photos", "train.steps": "5", "optimizer.backbone.rate": "1"},
        "custom_fewshot-frozen-vit_small_patch14_dinov2-98c4fd",
    ),
    (
        "custom_fewshot:paper",
        {"test.shots": "1,2"},
        "custom_fewshot-paper-vit_small_patch14_dinov2-aeac3e",
    ),
    ("demo_fewshot", {"train.strategy": "fsdp"}, "demo_fewshot-paper-attnconv4-9f3891"),
]
DEFAULTS_DIGEST = "7b18541f9130a2b6"
FINGERPRINTS = {
    "attnconv6": "a05aa9f21ee43939",
    "resnet18": "020979fad12cbf7a",
    "vit_small_patch14_dinov2": "89baebb6b5a58bed",
}


@pytest.mark.parametrize(("spec", "overrides", "expected"), NAMES)
def test_command_keeps_its_default_directory(spec, overrides, expected):
    assert get_default_path(load_config(spec, overrides)).name == expected


def test_every_changed_default_is_in_the_history():
    released_fields = {
        task: flatten(
            json.loads((ROOT / f"tests/stored/format_1/{task}/config.json").read_text())["config"]
        )
        for task in recipes.RECIPES
    }
    values = []
    for name in (
        "awa2",
        "cub",
        "cub_fewshot",
        "custom",
        "custom_fewshot",
        "demo",
        "demo_fewshot",
        "sun",
    ):
        for recipe in ("paper", "frozen", "released", "best")[: 2 if "fewshot" in name else 4]:
            reverted = history.revert_defaults(flatten(configs.load(f"{name}:{recipe}")), 1)
            values.append({field: reverted[field] for field in released_fields[reverted["task"]]})
    assert files.digest_json(values) == DEFAULTS_DIGEST


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_backbone_keeps_its_fingerprint(name):
    config = load_config("cub_fewshot", {"model.backbone": name, "model.pretrained": False})
    assert prepare_weights(config, create_backbone(config)).fingerprint == FINGERPRINTS[name]


def test_new_fields_change_no_fingerprint():
    class ExtendedViT(ViT):
        added: int = 1

    @dataclasses.dataclass(frozen=True)
    class ExtendedSplits(FewShotSplits):
        added: int = 1

    sizes, names = (8, 1, 2, 8, 4), ["a/1", "b/1"]
    assert ViTBackbone(ExtendedViT(*sizes)).to_dict() == ViTBackbone(ViT(*sizes)).to_dict()
    assert ViTBackbone(ViT(*sizes, fp8=True)).to_dict() != ViTBackbone(ViT(*sizes)).to_dict()
    expected = FewShotSplits.from_names(names).compute_fingerprint()
    assert ExtendedSplits.from_names(names).compute_fingerprint() == expected


def test_feature_cache_keeps_its_key():
    backbone = dataclasses.replace(create_timm_backbone("resnet18"), decoding_version=1)
    kernel = np.ones(2, np.float32)
    expected = [
        {"['params']['kernel']": hashlib.sha256(kernel).hexdigest()},
        backbone.to_dict(),
        {"blocks": 1, "patches": False},
        ["centre", PIL.__version__],
        ["fp32", "cpu", jax.__version__],
    ]
    arguments = {"params": {"kernel": kernel}}, Preprocessor("center_crop", 224), DEFAULT_READOUT
    assert compute_cache_key(backbone, *arguments) == files.digest_json(expected)
    newer = dataclasses.replace(backbone, decoding_version=2)
    assert compute_cache_key(newer, *arguments) != files.digest_json(expected)


@pytest.mark.slow
def test_interrupted_run_resumes_with_its_defaults_after_they_change(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "write_report", lambda *_: None)
    own = UserData(tmp_path)
    fields = {
        "data.source": own.source,
        "data.attributes": own.table,
        "model.backbone": "vit_demo_patch8_16",
        "model.pretrained": False,
        "model.image_size": 16,
        "train.batch_size": 8,
        "train.steps": 4,
    }
    flags = ["--config", "custom:paper", *(f"--config.{name}={x}" for name, x in fields.items())]
    assert run_command(*flags, "--workdir", "uninterrupted") == 0
    write = MetricWriter.write

    def write_and_interrupt(self, split, step, *values):
        write(self, split, step, *values)
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(MetricWriter, "write", write_and_interrupt)
        assert run_command(*flags) == 128 + signal.SIGTERM

    change = DefaultChange(
        history.get_current_version() + 1, "data.flip", True, {"recipe": "paper"}
    )
    monkeypatch.setattr(history, "CHANGES", [*history.CHANGES, change])
    monkeypatch.setitem(recipes.RECIPES["zero_shot"], "paper", {"data.flip": False})
    assert load_config("custom:paper").data.flip is False
    capsys.readouterr()
    assert run_command(*flags) == 0
    log, (run,) = capsys.readouterr().err, Path("runs").iterdir()
    assert "data.flip=True" in log
    assert "Resuming the all stage at step 2" in log
    assert_same(read_params(run), read_params(tmp_path / "uninterrupted"))
    assert run_command(*flags, "--workdir", run, "--config.data.flip=False") == 1
    assert "data.flip: True there, False here" in capsys.readouterr().err

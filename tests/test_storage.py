"""Damage is detected, and written files follow the umask."""

import os

import numpy as np
import pytest

from ieam_jax.errors import UserError
from ieam_jax.storage.arrays import load_arrays, save_arrays
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.weights import pretrained
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import ROOT, assert_same, zero_bytes


def test_damaged_model_is_refused(tmp_path):
    load_classifier(ROOT / "tests/stored/format_1/zero_shot_frozen/model").save(tmp_path)
    zero_bytes(tmp_path / "weights.safetensors")
    with pytest.raises(UserError, match=r"weights\.safetensors is damaged \(its checksum"):
        load_classifier(tmp_path)


@pytest.mark.parametrize("name", ["weights.safetensors", "backbone.json"])
def test_damaged_ported_weights_are_rebuilt(tmp_path, capsys, name):
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_demo_patch8_16"))
    path = reference.save_checkpoint(tmp_path, tensors, '{"architecture": "vit_demo_patch8_16"}')
    expected = pretrained.load(path, 16)[1]
    zero_bytes(pretrained.port(path).directory / name)
    assert_same(pretrained.load(path, 16)[1], expected)
    assert "ported again" in capsys.readouterr().err


def test_saved_model_follows_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        load_classifier(ROOT / "tests/stored/format_1/few_shot/model").save(tmp_path)
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o640] * 2


def test_scalar_keeps_its_shape(tmp_path):
    save_arrays(tmp_path / "arrays", {"scalar": np.float32(2)})
    assert load_arrays(tmp_path / "arrays")["scalar"].shape == ()

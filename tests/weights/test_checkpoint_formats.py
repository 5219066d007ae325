"""Prefixes, classifiers, configs and grids of local checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest

from ieam_jax.config.validation import is_weights_file
from ieam_jax.errors import UserError
from ieam_jax.weights import pretrained
from ieam_jax.weights.families.resnet import ResNetBackbone
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.weights.timm_checkpoint import inspect_checkpoint, read_checkpoint
from tests import reference
from tests.helpers import assert_same

ARCHITECTURE = "vit_demo_patch8_32"
TENSORS = reference.random_tensors(ViTBackbone.create_network(ARCHITECTURE))
EXTRA = np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))


def save_vit(directory, tensors=TENSORS, **config):
    config_json = json.dumps({"architecture": ARCHITECTURE} | config)
    return reference.save_checkpoint(directory, tensors, config_json)


def add_prefix(prefix, tensors=TENSORS):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "tensors",
    [
        add_prefix("module."),
        add_prefix("_orig_mod.module.model.backbone.") | {"_orig_mod.module.probe.bias": EXTRA},
        add_prefix("0.") | {"1.weight": EXTRA},
        add_prefix("backbone.") | {"backbone.head.1.bias": EXTRA, "norm.bias": EXTRA},
        TENSORS | {"head.fc.0.weight": EXTRA, "classifier.bias": EXTRA},
        {name.replace(".attn", "._orig_mod.attn"): x for name, x in TENSORS.items()},
    ],
)
def test_wrappers_and_classifiers_do_not_change_the_weights(tmp_path, tensors):
    expected = pretrained.port(save_vit(tmp_path / "plain")).fingerprint
    assert pretrained.port(save_vit(tmp_path, tensors)).fingerprint == expected


def test_tensors_outside_the_prefix_are_listed(tmp_path):
    path = Path(save_vit(tmp_path, add_prefix("model.") | {"prompt": EXTRA}))
    assert read_checkpoint(path).notes == ["Ignoring tensors outside the backbone: prompt."]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (add_prefix("model.", TENSORS | {"fc_norm.bias": EXTRA}), "unexpected: fc_norm.bias"),
        (add_prefix("model.", TENSORS | {"blocks.0.head.a": EXTRA}), "unexpected: blocks.0.head"),
        (add_prefix("student.") | add_prefix("teacher."), "'student.', 'teacher.'"),
        (TENSORS | add_prefix("_orig_mod."), "with and without a wrapper"),
    ],
)
def test_unknown_and_ambiguous_tensors_are_refused(tmp_path, tensors, message):
    with pytest.raises(UserError, match=message):
        pretrained.port(save_vit(tmp_path, tensors))


def test_default_and_training_arguments_do_not_change_the_fingerprint(tmp_path):
    arguments = {
        **{"img_size": [32, 32], "patch_size": [8, 8], "global_pool": "token", "in_chans": 3},
        **{"attn_drop_rate": 0.1, "drop_path_rate": 0.1, "pretrained_cfg": {}, "act_layer": None},
    }
    path = save_vit(tmp_path, model_args=arguments, global_pool="token", num_features=64)
    assert pretrained.port(path) == pretrained.port(save_vit(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_args": {"global_pool": "avg"}}, r"global_pool='avg' \(expected 'token'\)"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"act_layer": "quick_gelu"}}, "act_layer='quick_gelu'"),
        ({"model_args": {"future_option": 1}}, "future_option=1"),
        ({"model_args": {"patch_size": [8, 4]}}, r"patch_size=\[8, 4\] must be square"),
        ({"model_args": {"img_size": [32]}}, "img_size must be a positive number"),
        ({"model_args": [1]}, "model_args in .* must be a JSON object"),
    ],
)
def test_an_unsupported_argument_is_named(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        pretrained.port(save_vit(tmp_path, **config))


@pytest.mark.parametrize(("name", "value"), [("output_stride", 16), ("global_pool", "max")])
def test_an_unsupported_resnet_argument_is_named(name, value):
    with pytest.raises(UserError, match=f"{name}={value!r}"):
        ResNetBackbone.create_network("resnet18", {name: value})


def test_a_config_in_the_older_format_gives_its_statistics(tmp_path):
    assert inspect_checkpoint(Path(save_vit(tmp_path, mean=[0, 1, 0]))).mean == (0, 1, 0)


@pytest.mark.parametrize(
    "config",
    [
        {"model_args": {"img_size": [16, 64]}},
        {"pretrained_cfg": {"fixed_input_size": True, "input_size": [3, 16, 64]}},
    ],
)
def test_a_non_square_grid_has_its_own_cache_entry(tmp_path, config):
    square = pretrained.port(save_vit(tmp_path))
    wide = pretrained.port(save_vit(tmp_path, **config))
    assert wide.fingerprint != square.fingerprint
    assert "position_grid" not in square.backbone.to_dict()["network"]
    # At 64 pixels, only the rows are resampled, and the first and last are mirror images.
    rows = TENSORS["pos_embed"][0, 1:].reshape(2, 8, 64)
    positions = wide.load_variables(64)["params"]["positions"]
    np.testing.assert_allclose(positions[0] + positions[-1], rows.sum(axis=0), atol=1e-6)


def test_without_a_config_only_a_standard_grid_is_assumed(tmp_path):
    def save_without_config(image_size):
        vit = ViTBackbone.create_network("vit_tiny_patch16_224", {"img_size": image_size})
        shapes = ViTBackbone(vit).list_tensor_shapes()
        tensors = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
        return Path(reference.save_checkpoint(tmp_path, tensors))

    assert "a 14 x 14 grid" in read_checkpoint(save_without_config(224)).notes[0]
    with pytest.raises(UserError, match=r"pos_embed has 17 tokens.*config\.json"):
        read_checkpoint(save_without_config([32, 128]))


def test_a_directory_gives_its_safetensors_file_and_never_a_pickle(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\x03\x04 a pickle")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(UserError, match="safe_serialization=True"):
            pretrained.port(str(path))
    expected = pretrained.load(save_vit(tmp_path), 32)[1]
    assert_same(pretrained.load(str(tmp_path), 32)[1], expected)


def test_paths_are_distinguished_from_names():
    paths = ["./vit", "timm/", "pytorch_model.bin"]
    names = ["timm/resnet18.a1_in1k", "hf-hub:owner/name@refs/pr/1", "hf_hub:owner/name.pt"]
    assert list(filter(is_weights_file, paths + names)) == paths


def test_reader_version_1_reads_checkpoints_as_stored_runs_did(tmp_path):
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_tiny_patch16_64"))
    bare = Path(reference.save_checkpoint(tmp_path / "bare", tensors))
    assert inspect_checkpoint(bare, reader_version=1).network.grid == (4, 4)
    flat = Path(save_vit(tmp_path / "flat", mean=[0.1] * 3))
    assert inspect_checkpoint(flat).mean == (0.1,) * 3
    assert inspect_checkpoint(flat, reader_version=1).mean == (0.5,) * 3

import json
import select
import socket
from pathlib import Path

import huggingface_hub.constants
import jax.numpy as jnp
import numpy as np
import pytest

from ieam_jax import config as configs
from ieam_jax.config.validation import validate_config
from ieam_jax.errors import UserError
from ieam_jax.weights import pretrained
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.weights.timm_checkpoint import inspect_checkpoint
from tests import reference
from tests.helpers import assert_same

CONFIG_JSON = json.dumps(
    {
        "architecture": "vit_demo_patch8_16",
        "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 1.0]},
    }
)
VIT = ViTBackbone.create_network("vit_demo_patch8_16")


@pytest.fixture
def tensors():
    return reference.random_tensors(VIT)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))


def test_file_gives_its_weights_and_its_own_normalisation(tmp_path, tensors):
    classifier = {"head.weight": np.ones((9, 64), np.float32), "head.bias": np.ones(9, np.float32)}
    path = reference.save_checkpoint(tmp_path, tensors | classifier, CONFIG_JSON)
    backbone, variables = pretrained.load(path, image_size=16)
    assert_same(variables, ViTBackbone(VIT).convert(tensors.__getitem__))
    pixel = backbone.normalise(np.array([255, 51, 0], np.uint8))
    np.testing.assert_allclose(pixel, [1.8, 0, -0.3], atol=1e-6)
    assert pretrained.load(path, image_size=40)[1]["params"]["positions"].shape == (5, 5, 64)


def test_linked_file_keeps_the_config_beside_the_link(tmp_path, tensors):
    link = Path(reference.save_checkpoint(tmp_path, tensors, CONFIG_JSON))
    (tmp_path / "blobs").mkdir()
    link.symlink_to(link.rename(tmp_path / "blobs" / "0a1b"))
    name = validate_config(configs.load("cub", {"model.backbone": str(link)})).model.backbone
    pixel = inspect_checkpoint(Path(name)).normalise(np.array([255, 51, 0], np.uint8))
    np.testing.assert_allclose(pixel, [1.8, 0, -0.3], atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision_files_become_fp32(tmp_path, tensors, dtype):
    halved = {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    params = pretrained.load(reference.save_checkpoint(tmp_path, halved, CONFIG_JSON), 16)[1][
        "params"
    ]
    assert params["final_norm"]["scale"].dtype == np.float32
    assert_same(params["final_norm"]["scale"], halved["norm.weight"].astype(np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.norm2.bias": None}, "missing: blocks.1.norm2.bias"),
        ({"dist_token": (1, 1, 64)}, "unexpected: dist_token"),
        (
            {"blocks.0.attn.qkv.bias": (64,)},
            r"blocks.0.attn.qkv.bias is \(64,\) and should be \(192,",
        ),
    ],
)
def test_invalid_tensor_is_named(tmp_path, tensors, change, message):
    for name, shape in change.items():
        tensors.pop(name, None)
        if shape:
            tensors[name] = np.zeros(shape, np.float32)
    with pytest.raises(UserError, match=message):
        pretrained.port(reference.save_checkpoint(tmp_path, tensors, CONFIG_JSON))


def test_bare_file_is_recognised_and_a_lost_block_is_noticed(tmp_path):
    vit = ViTBackbone.create_network("vit_tiny_patch16_32")
    tensors = reference.random_tensors(vit)
    assert inspect_checkpoint(Path(reference.save_checkpoint(tmp_path, tensors))).network == vit
    shortened = {name: x for name, x in tensors.items() if not name.startswith("blocks.11.")}
    with pytest.raises(UserError, match=r"missing: blocks\.11\."):
        pretrained.port(reference.save_checkpoint(tmp_path, shortened))


def test_cache_notices_new_weights_and_a_new_config(tmp_path, tensors):
    first = pretrained.port(reference.save_checkpoint(tmp_path, tensors, CONFIG_JSON))
    assert (
        pretrained.port(reference.save_checkpoint(tmp_path / "copy", tensors, CONFIG_JSON)) == first
    )
    other_mean = pretrained.port(
        reference.save_checkpoint(tmp_path, tensors, CONFIG_JSON.replace("0.1", "0"))
    )
    tensors["norm.bias"] += 1
    other_weights = pretrained.port(reference.save_checkpoint(tmp_path, tensors, CONFIG_JSON))
    assert len({ported.fingerprint for ported in (first, other_mean, other_weights)}) == 3


def test_name_is_downloaded_once(tmp_path, tensors, monkeypatch):
    directory = Path(reference.save_checkpoint(tmp_path, tensors, CONFIG_JSON)).parent
    requests = []

    def download(repository, name):
        requests.append(repository)
        return directory / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    ported = pretrained.port("vit_demo_patch8_16.some_tag")
    assert pretrained.port("timm/vit_demo_patch8_16.some_tag") == ported
    assert ported.backbone.mean == (0.1, 0.2, 0.3)
    assert requests == ["timm/vit_demo_patch8_16.some_tag"] * 2  # Its config and its weights.


def test_failed_download_says_what_to_fetch(monkeypatch):
    def download(*_):
        raise OSError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=r"huggingface\.co/timm/vit_tiny_patch16_224\.augreg_in21k"):
        pretrained.port("vit_tiny_patch16_224")


def test_invalid_backbone_names_are_refused(tmp_path):
    (tmp_path / "model.pth").write_bytes(b"\x80\x04 a pickle")
    for name, message in [
        ("vit_lage_patch16_224", "Did you mean vit_large_patch16_224"),
        ("vit_base_patch16_clip_224", "in none of the supported families"),
        (str(tmp_path / "model.pth"), "not a complete safetensors file"),
        ("absent.safetensors", "not a file"),
    ]:
        with pytest.raises(UserError, match=message):
            pretrained.port(name)


def test_mirrors_timeout_of_decades_does_not_overflow(monkeypatch):
    def download(repository, file):
        (left, right), poll = socket.socketpair(), select.poll()
        with left, right:
            poll.register(left, select.POLLOUT)
            poll.poll(1000 * huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return file

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert pretrained._download("resnet18").name == "model.safetensors"

"""`hf-hub:` names, against a mock of the Hub's client."""

import json
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from ieam_jax import config as configs
from ieam_jax.config.validation import validate_config
from ieam_jax.errors import UserError
from ieam_jax.weights import initial, pretrained
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference


@pytest.fixture(autouse=True)
def download(tmp_path, monkeypatch):
    """Serves a repository whose revisions have different pixel means."""
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_demo_patch8_16"))
    directories = {None: tmp_path / "main", "refs/pr/1": tmp_path / "proposed"}
    for mean, directory in enumerate(directories.values()):
        config = {"architecture": "vit_demo_patch8_16", "pretrained_cfg": {"mean": [mean] * 3}}
        reference.save_checkpoint(directory, tensors, json.dumps(config))
    download = mock.Mock(side_effect=lambda _, name, revision=None: directories[revision] / name)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))
    return download


def test_each_revision_has_its_own_cache_entry():
    assert pretrained.port("hf-hub:owner/name").backbone.mean == (0, 0, 0)
    assert pretrained.port("hf-hub:owner/name@refs/pr/1").backbone.mean == (1, 1, 1)


def test_a_config_is_checked_without_weights_and_a_cached_name_needs_no_network(download):
    config = validate_config(configs.load("cub", {"model.backbone": "hf_hub:owner/name@refs/pr/1"}))
    backbone = initial.create_backbone(config)
    download.assert_called_once_with("owner/name", "config.json", revision="refs/pr/1")
    fingerprint = pretrained.port("hf-hub:owner/name@refs/pr/1").fingerprint
    download.reset_mock()
    assert initial.create_backbone(config) == backbone
    assert initial.prepare_weights(config, backbone).fingerprint == fingerprint
    download.assert_not_called()


@pytest.mark.parametrize(
    ("config", "message"),
    [({"architecture": "swin_tiny"}, "swin_tiny"), ({"model_type": "vit"}, "not a timm")],
)
def test_an_unsupported_repository_downloads_no_weights(tmp_path, download, config, message):
    (tmp_path / "main" / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        pretrained.port("hf-hub:owner/name")
    download.assert_called_once_with("owner/name", "config.json")


@pytest.mark.parametrize("name", ["hf-hub:name", "hf-hub:owner/name@", "hf-hub:owner/name@a@b"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(UserError, match="OWNER/NAME@REVISION"):
        pretrained.port(name)


@pytest.mark.parametrize(
    ("name", "error_class", "status_code", "message"),
    [
        ("resnet18", errors.GatedRepoError, 401, "is gated. Request access.*HF_TOKEN"),
        ("hf-hub:owner/name", errors.GatedRepoError, 403, "access at .*huggingface.co/owner/name"),
        ("hf-hub:owner/name", errors.RepositoryNotFoundError, 401, "gated, is private or does not"),
        ("hf-hub:owner/name@v2", errors.RevisionNotFoundError, 404, "has no revision v2"),
        ("hf-hub:owner/name", errors.RemoteEntryNotFoundError, 404, "has no config.json"),
    ],
)
def test_a_failed_download_names_its_cause(download, name, error_class, status_code, message):
    response = mock.Mock(status_code=status_code, headers={})
    download.side_effect = error_class("Client Error", response=response)
    with pytest.raises(UserError, match=message):
        pretrained.port(name)


def test_a_repository_with_only_a_pickle_is_refused(tmp_path, download):
    missing = errors.RemoteEntryNotFoundError("Not Found", response=mock.Mock(headers={}))
    download.side_effect = [tmp_path / "main" / "config.json", missing]
    with pytest.raises(UserError, match=r"has no model\.safetensors.*safe_serialization=True"):
        pretrained.port("hf-hub:owner/name")

"""Pretrained backbones by timm name, Hub name or path. Each is ported once, into a cache."""

import contextlib
import dataclasses
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ieam_jax.config.validation import is_weights_file
from ieam_jax.errors import UserError
from ieam_jax.storage import formats
from ieam_jax.storage.arrays import load_arrays, save_arrays
from ieam_jax.utils import files
from ieam_jax.utils.caches import get_cache_directory
from ieam_jax.utils.console import logger
from ieam_jax.weights import hub
from ieam_jax.weights.backbone import Backbone, Variables
from ieam_jax.weights.timm_backbone import TimmBackbone, parse_architecture
from ieam_jax.weights.timm_checkpoint import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    find_timm_family,
    inspect_config,
    open_checkpoint,
    read_checkpoint,
)

_WEIGHTS, _DESCRIPTION = "weights.safetensors", "backbone.json"


@dataclasses.dataclass(frozen=True)
class Ported:
    """A cache entry: weights in our layout, at the size that they were trained at."""

    directory: Path
    backbone: TimmBackbone
    fingerprint: str

    def load_variables(self, image_size: int) -> Variables:
        variables = load_arrays(self.directory / _WEIGHTS, "Run the command again to rebuild it.")
        return self.backbone.with_image_size(image_size).resize_variables(variables)


def load(
    name: str, image_size: int = 224, dtype: DTypeLike = jnp.float32
) -> tuple[Backbone, Variables]:
    """A pretrained backbone and its Flax variables, from any name or path that `port` takes."""
    ported = port(name)
    backbone = ported.backbone.with_image_size(image_size).with_fields(dtype=dtype)
    return backbone, ported.load_variables(image_size)


def port(name: str, reader_version: int = 2) -> Ported:
    """Ports a timm name, an `hf-hub:` name or a path, unless the cache has its weights intact."""
    if repository := hub.parse_repository(name):

        def download_checkpoint() -> Checkpoint:
            inspect_config(hub.download_file(repository, CONFIG_FILE))  # Fails before the weights.
            return _read_and_report(hub.download_file(repository, WEIGHTS_FILE))

        return _port_once(_get_repository_key(repository), download_checkpoint)
    if is_weights_file(name):
        checkpoint = _read_and_report(Path(name), reader_version)
        key = files.digest_json([files.digest_file(checkpoint.path), checkpoint.backbone.to_dict()])
        return _port_once(key, lambda: checkpoint)
    architecture = parse_architecture(name)
    default_tag = find_timm_family(name).get_default_tag(architecture)
    key = f"{architecture}.{name.partition('.')[2] or default_tag}"
    return _port_once(key, lambda: _read_and_report(_download(key)))


def inspect_repository(repository: hub.Repository) -> TimmBackbone:
    """The repository's backbone, from the cache or else from its config.json alone."""
    with contextlib.suppress(UserError, FileNotFoundError):
        return _read_entry(_get_entry_directory(_get_repository_key(repository))).backbone
    return inspect_config(hub.download_file(repository, CONFIG_FILE))


def _get_repository_key(repository: hub.Repository) -> str:
    return "hf-hub-" + urllib.parse.quote(str(repository), safe="@")


def _get_entry_directory(key: str) -> Path:
    return get_cache_directory("weights") / f"v{formats.PORTED_WEIGHTS.version}" / key


def _port_once(key: str, get_checkpoint: Callable[[], Checkpoint]) -> Ported:
    def fill(directory: Path) -> None:
        _port_checkpoint(get_checkpoint(), directory)

    return _read_entry(files.build_cached_directory(_get_entry_directory(key), fill, _is_intact))


def _read_entry(directory: Path) -> Ported:
    description = formats.PORTED_WEIGHTS.read(directory / _DESCRIPTION)
    backbone = Backbone.from_dict(description["backbone"])
    assert isinstance(backbone, TimmBackbone)
    return Ported(directory, backbone, description["fingerprint"])


def _is_intact(directory: Path) -> bool:
    with contextlib.suppress(UserError, FileNotFoundError):
        description = formats.PORTED_WEIGHTS.read(directory / _DESCRIPTION)
        if description["fingerprint"] == _compute_fingerprint(directory, description["backbone"]):
            return True
    logger.info(f"The cached weights in {directory} are damaged, so they are ported again.")
    return False


def _compute_fingerprint(directory: Path, stored_backbone: Mapping[str, Any]) -> str:
    return files.digest_json([files.digest_file(directory / _WEIGHTS), stored_backbone])


def _download(name: str) -> Path:
    repository = hub.Repository(f"timm/{name}")
    hub.download_file(repository, CONFIG_FILE)
    return hub.download_file(repository, WEIGHTS_FILE)


def _read_and_report(path: Path, reader_version: int = 2) -> Checkpoint:
    checkpoint = read_checkpoint(path, reader_version)
    for note in checkpoint.notes:
        logger.info(note)
    return checkpoint


def _port_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    backbone, names = checkpoint.backbone, checkpoint.stored_names
    logger.info(f"Porting {checkpoint.path} (pixel mean {backbone.mean}, std {backbone.std})")
    with open_checkpoint(checkpoint.path) as file:
        variables = backbone.convert(
            lambda name: file.get_tensor(names[name]).astype(np.float32, copy=False)
        )
        # Runs store the fingerprint, so the file's bytes must not change. It is the checksum too.
        save_arrays(directory / _WEIGHTS, variables, checksum=False)
    stored = backbone.to_dict()
    description = {"backbone": stored, "fingerprint": _compute_fingerprint(directory, stored)}
    formats.PORTED_WEIGHTS.write(directory / _DESCRIPTION, description)

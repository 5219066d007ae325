"""Nested arrays in a safetensors file, with a checksum."""

import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from ieam_jax.errors import UserError
from ieam_jax.utils import files


class DamagedFileError(UserError):
    pass


def save_arrays(path: Path, tree: Mapping[str, Any], *, checksum: bool = True) -> None:
    flat = traverse_util.flatten_dict(tree, sep="/")
    # safetensors ignores strides, and would scramble a transposed view.
    flat = {name: np.asarray(x, order="C") for name, x in flat.items()}
    metadata = {"crc32": _compute_checksum(flat)} if checksum else None
    with files.atomic_file(path) as partial:
        try:
            safetensors.numpy.save_file(flat, partial, metadata)
        except safetensors.SafetensorError as error:
            raise UserError(f"Could not write {path}: {error}.") from None


def load_arrays(path: Path, advice: str = "") -> dict[str, Any]:
    """Verifies the checksum, if the file has one. `advice` ends the message of a failure."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            flat = {name: file.get_tensor(name) for name in file.offset_keys()}
            expected = (file.metadata() or {}).get("crc32")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise DamagedFileError(f"{path} is damaged or missing ({error}). {advice}") from None
    if expected is not None and expected != _compute_checksum(flat):
        raise DamagedFileError(f"{path} is damaged (its checksum is wrong). {advice}")
    return traverse_util.unflatten_dict(flat, sep="/")


def digest_arrays(tree: Any) -> dict[str, str]:
    """Each array's SHA-256, by its path."""
    return {
        jax.tree_util.keystr(path): hashlib.sha256(np.ascontiguousarray(x)).hexdigest()
        for path, x in jax.tree.leaves_with_path(tree)
    }


def _compute_checksum(flat: Mapping[str, np.ndarray]) -> str:
    checksum = 0
    for name, array in sorted(flat.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"

"""Rows of features on disk, by the SHA-256 of what they were computed from."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import filelock
import numpy as np
import safetensors

from ieam_jax.storage.arrays import DamagedFileError, load_arrays, save_arrays
from ieam_jax.utils import files
from ieam_jax.utils.console import logger

# From indices into the digests to their rows, in blocks that each become a file.
ComputeRows = Callable[[np.ndarray], Iterable[np.ndarray]]


def get_rows(directory: Path, digests: Sequence[bytes], compute_rows: ComputeRows) -> np.ndarray:
    """Computes the missing rows. It writes them incrementally, so a stopped run loses little."""
    directory.mkdir(parents=True, exist_ok=True)
    with _acquire_lock(directory):
        files.remove_partial_files(directory)
        requested, rows = set(digests), dict[bytes, np.ndarray]()
        for path in sorted(directory.glob("*.safetensors")):
            rows |= _read_rows(path, requested)
        missing = {digest: index for index, digest in enumerate(digests) if digest not in rows}
        pending = iter(missing)
        for features in compute_rows(np.array(list(missing.values()))) if missing else ():
            names = [next(pending) for _ in features]
            table = np.frombuffer(b"".join(names), np.uint8).reshape(len(features), -1)
            path = directory / f"{hashlib.sha256(table).hexdigest()[:16]}.safetensors"
            save_arrays(path, {"digests": table, "features": features})
            rows |= zip(names, features, strict=True)
        return np.stack([rows[digest] for digest in digests])


def _acquire_lock(directory: Path) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(directory / ".lock")
    try:
        return lock.acquire(timeout=2)
    except filelock.Timeout:
        logger.info(f"Waiting for another process, which is writing features to {directory}.")
        return lock.acquire()


def _read_rows(path: Path, requested: set[bytes]) -> dict[bytes, np.ndarray]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            digests = list(map(bytes, file.get_tensor("digests")))
        if requested.isdisjoint(digests):
            return {}
        return dict(zip(digests, load_arrays(path)["features"], strict=True))
    except (safetensors.SafetensorError, DamagedFileError):
        logger.info(f"The cached features in {path} are damaged, so they are computed again.")
        path.unlink()
        return {}

"""The `embed` command: images to a feature file, which NumPy reads without pickles."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ieam_jax.utils import files

EXTENSIONS = (".npz",)
_SIGNATURE = b"Features by ieam-jax"


def write_features(path: Path, image_paths: Sequence[object], features: np.ndarray) -> None:
    with files.atomic_file(path) as partial:
        with partial.open("wb") as file:
            np.savez(file, paths=np.array(list(map(str, image_paths))), features=features)
        with zipfile.ZipFile(partial, "a") as archive:
            archive.comment = _SIGNATURE


def is_feature_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == _SIGNATURE

"""A benchmark as xlsa17's features, without its images."""

import hashlib
from pathlib import Path

import numpy as np

from ieam_jax.data import xlsa
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.errors import UserError

# xlsa17's name for each benchmark, its directory of images, and its number of images.
_BENCHMARKS = {
    "cub": ("CUB", "images", 11_788),
    "awa2": ("AWA2", "JPEGImages", 37_322),
    "sun": ("SUN", "images", 14_340),
}


class _FeatureRecords:
    """A record is a row of features."""

    def __init__(self, names: list[str], features: np.ndarray) -> None:
        digests = (hashlib.sha256(row).hexdigest() for row in features)
        self.digests = dict(zip(names, digests, strict=True))

    def get_indices(self, names: object) -> np.ndarray:
        return np.arange(len(self.digests))

    def __getitem__(self, index: int) -> bytes:
        raise UserError("A run with features.source=xlsa17 has no images.")


class FeatureDataset(Dataset[ZeroShotSplits]):
    def __init__(self, name: str, local: Path | None) -> None:
        if name not in _BENCHMARKS:
            raise UserError(f"features.source=xlsa17 is for {', '.join(_BENCHMARKS)}, not {name}.")
        benchmark, directory, image_count = _BENCHMARKS[name]
        splits = xlsa.read_splits(local, benchmark, directory)
        self.features = xlsa.read_features(local, benchmark, len(splits.images))
        records, names = (
            _FeatureRecords(splits.images, self.features),
            xlsa.get_attribute_names([], splits),
        )
        super().__init__(name, records, splits, names, official=len(splits.images) == image_count)

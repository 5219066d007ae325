"""The images that the rotation task draws from, which the paper calls the set A."""

from pathlib import Path

import numpy as np

from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data import sources, unlabelled
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.data.unlabelled import Pool, Selection
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils import files
from ieam_jax.utils.console import logger


class RotationSources:
    """Prepares the sources that lie outside the data set."""

    def __init__(self, config: ZeroShotConfig, dataset: Dataset[ZeroShotSplits]) -> None:
        self._names, self._dataset = config.rotation.source_names, dataset
        self._external: dict[str, Selection] = {}
        if "pascal" in self._names:
            source = sources.get_local_path(config.rotation.pascal, "rotation.pascal")
            self._external["rotation.pascal"] = unlabelled.select_pascal(source)
        if "folder" in self._names:
            self._external["rotation.folder"] = unlabelled.select_directory(
                Path(config.rotation.folder), config.data.reader_version
            )
        for field, selection in self._external.items():
            self._check_no_test_images(field, selection)
            logger.info(f"{field}: {len(selection.names):,} unlabelled images.")

    @property
    def fingerprints(self) -> dict[str, str]:
        return {
            field: files.digest_json(selection.get_digests())
            for field, selection in self._external.items()
        }

    def describe(self) -> dict[str, bool]:
        if pascal := self._external.get("rotation.pascal"):
            return {"pascal_is_whole": len(pascal.names) == unlabelled.PASCAL_TRAINING_IMAGES}
        return {}

    def create_pool(self, seen: np.ndarray, unseen: np.ndarray) -> Pool:
        """The union for a stage that trains on `seen`, and for which `unseen` is unseen."""
        splits = {"seen": seen, "unseen": unseen}
        internal = [self._select(split) for name, split in splits.items() if name in self._names]
        return Pool([*internal, *self._external.values()])

    def _select(self, split: np.ndarray) -> Selection:
        return Selection(self._dataset.records, [self._dataset.splits.images[n] for n in split])

    def _check_no_test_images(self, field: str, selection: Selection) -> None:
        tests = set(self._select(self._dataset.splits.test).get_digests())
        if copies := [name for name in selection.names if selection.records.digests[name] in tests]:
            raise UserError(
                f"{field} holds test images: {format_truncated_list(copies, 3)}. Remove them. "
                "To train on the unseen classes' images, add unseen to rotation.sources."
            )

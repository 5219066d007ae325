"""Images without labels, for the rotation task: PASCAL VOC2012, a user's directory, and unions."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from ieam_jax.data.collection import Collection, prepare_listed_images
from ieam_jax.data.downloads import Download
from ieam_jax.data.inventory import Inventory
from ieam_jax.data.records import RecordSource
from ieam_jax.errors import UserError

PASCAL_TRAINING_IMAGES = 5_717
_TRAINING_LIST = "Main/train.txt"


@dataclasses.dataclass(frozen=True)
class Selection:
    """Some of the images in a set of records, by name."""

    records: RecordSource
    names: Sequence[str]

    def get_digests(self) -> list[str]:
        return [self.records.digests[name] for name in self.names]


class Pool:
    """Selections concatenated. It holds images, and nothing that could tell their class."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        self._images = [
            (selection.records, index)
            for selection in selections
            for index in selection.records.get_indices(selection.names)
        ]
        self._digests = [digest for selection in selections for digest in selection.get_digests()]
        self.indices = np.arange(len(self._images))

    def get_digest(self, index: int) -> str:
        return self._digests[index]

    def read_image(self, index: int) -> bytes:
        records, record_index = self._images[index]
        return records[record_index]


def _get_pascal_name(path: PurePosixPath) -> str | None:
    name = f"{path.parent.name}/{path.name}"
    is_image = path.parent.name == "JPEGImages" and path.suffix.lower() == ".jpg"
    return name if is_image or name == _TRAINING_LIST else None


_DOWNLOAD = Download(
    "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar",
    "rotation.pascal",
    md5="6cd6e144f989b92b3379bac3b3de84fd",
)
PASCAL = Collection("voc2012", "rotation.pascal", _get_pascal_name, (_DOWNLOAD,))


def select_pascal(source: Path | None) -> Selection:
    """VOC2012's training images (Everingham et al.). A copy without their list gives all it has."""
    records = PASCAL.prepare(source)
    listed = [f"JPEGImages/{stem}.jpg" for stem in records.texts.get(_TRAINING_LIST, "").split()]
    records.get_indices(listed, PASCAL.field)
    return Selection(records, sorted(listed or records.digests))


def select_directory(source: Path, reader_version: int = 2) -> Selection:
    """Every image in a directory or archive, at any depth."""
    field, inventory = "rotation.folder", Inventory(source, reader_version)
    names = sorted(inventory.iterate_images())
    inventory.report_skipped_files()
    if not names:
        raise UserError(f"{field} contains no images: {source}.")
    return Selection(prepare_listed_images("unlabelled", field, source, source, names), names)

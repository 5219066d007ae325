"""Few-shot benchmarks whose classes are assigned to the splits by name."""

from collections.abc import Callable, Collection

import numpy as np

from ieam_jax.data.dataset import Dataset
from ieam_jax.data.records import Records
from ieam_jax.data.split_names import TEST, TRAIN, VAL
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.errors import UserError, format_truncated_list

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png")


def split_by_class(
    name: str, records: Records, get_split: Callable[[str], str], official_counts: Collection[int]
) -> Dataset[FewShotSplits]:
    """The records' names are "class/image". `official_counts` are the three splits' images."""
    images = sorted(records.digests)
    classes, labels = np.unique([x.rpartition("/")[0] for x in images], return_inverse=True)
    parts = np.array(list(map(get_split, classes)))[labels]
    indices = {split: np.flatnonzero(parts == split) for split in (TRAIN, VAL, TEST)}
    if empty := [split for split, members in indices.items() if not len(members)]:
        raise UserError(
            f"data.source has no image of {name}'s {format_truncated_list(empty)} classes. Give "
            "the complete data set."
        )
    splits = FewShotSplits(images, labels, classes.tolist(), *indices.values())
    is_complete = list(map(len, indices.values())) == list(official_counts)
    return Dataset(name, records, splits, official=is_complete)


def find_listed_split(class_name: str, val: Collection[str], test: Collection[str]) -> str:
    return VAL if class_name in val else TEST if class_name in test else TRAIN

"""The proposed splits of Xian et al. ("xlsa17"), in their releases of 2018, 2019 and 2020."""

import re
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from ieam_jax.data import matlab, sources
from ieam_jax.data.downloads import Download
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.errors import UserError

DOWNLOAD = Download("https://datasets.d2.mpi-inf.mpg.de/xian/xlsa17.zip", "data.splits")

_TEST_VARIABLES = ("test_seen_loc", "test_unseen_loc")
# Only these are loaded: res101.mat also holds a large array of features.
_VARIABLES = {
    "res101.mat": ("image_files", "labels"),
    "att_splits.mat": ("allclasses_names", "original_att", "trainval_loc", *_TEST_VARIABLES),
}
_CLASS_LISTS = {"train_loc": "trainclasses1.txt", "val_loc": "valclasses1.txt"}


def read_splits(local: Path | None, benchmark: str, image_directory: str) -> ZeroShotSplits:
    """Reads one benchmark's splits, naming images by their path below `image_directory`."""
    source = local or DOWNLOAD.fetch()

    def get_name(path: PurePosixPath) -> str | None:
        is_needed = path.name in _VARIABLES or path.name in _CLASS_LISTS.values()
        return path.name if is_needed and _is_in(path, source, benchmark) else None

    contents = dict(sources.read_files(source, get_name, _parse_file))

    def get_content(name: str) -> Any:
        if name not in contents:
            raise UserError(
                f"data.splits is {source}, which contains no {benchmark}/{name}. "
                "Give xlsa17.zip or its unpacked directory."
            )
        return contents[name]

    listing, table = get_content("res101.mat"), get_content("att_splits.mat")
    labels = matlab.to_zero_based(listing["labels"])
    class_names = matlab.decode_strings(table["allclasses_names"])
    trainval = matlab.to_zero_based(table["trainval_loc"])

    def get_trainval_subset(variable: str) -> np.ndarray:
        if variable in table:  # In 2018 these included test images.
            return np.intersect1d(matlab.to_zero_based(table[variable]), trainval)
        # The 2019 release has only class lists.
        listed = np.isin(class_names, get_content(_CLASS_LISTS[variable]))
        return np.intersect1d(np.flatnonzero(listed[labels]), trainval)

    try:
        splits = ZeroShotSplits(
            images=[
                re.sub("/+", "/", path).rpartition(f"/{image_directory}/")[2]
                for path in matlab.decode_strings(listing["image_files"])
            ],
            labels=labels,
            class_names=class_names,
            attributes=np.maximum(table["original_att"].T.astype(float), 0),  # -1 is "missing".
            train=get_trainval_subset("train_loc"),
            val=get_trainval_subset("val_loc"),
            test_seen=np.sort(matlab.to_zero_based(table["test_seen_loc"])),
            test_unseen=np.sort(matlab.to_zero_based(table["test_unseen_loc"])),
        )
        inconsistency = _find_inconsistency(splits, trainval)
    except IndexError:
        inconsistency = "res101.mat and att_splits.mat do not belong together"
    if inconsistency:
        raise UserError(
            f"The {benchmark} splits in {source} are inconsistent: {inconsistency}. "
            "Download them again."
        )
    return splits


def read_features(local: Path | None, benchmark: str, image_count: int) -> np.ndarray:
    """A row per image, from the res101.mat that `read_splits` has found."""
    source, description = local or DOWNLOAD.fetch(), "res101.mat in data.splits"
    ((_, content),) = sources.read_files(
        source,
        lambda path: (
            path.name if path.name == "res101.mat" and _is_in(path, source, benchmark) else None
        ),
        lambda _, file: matlab.load_variables(file, description, ["features"]),
    )
    features = np.ascontiguousarray(content["features"].T, np.float32)
    if len(features) != image_count or not np.isfinite(features).all():
        raise UserError(
            f"The features of {description} must be finite, with a column for each of its "
            f"{image_count:,} images. Their shape is {features.T.shape}."
        )
    return features


def _is_in(path: PurePosixPath, source: Path, benchmark: str) -> bool:
    return path.parent.name == benchmark or path.parent == PurePosixPath(source)


def get_attribute_names(names: list[str], splits: ZeroShotSplits) -> list[str]:
    """The names that came with the images, or numbers where a copy lacks them."""
    count = splits.attributes.shape[1]
    return names if len(names) == count else [f"attribute_{n + 1}" for n in range(count)]


def _parse_file(name: str, file: IO[bytes]) -> Any:
    if name not in _VARIABLES:
        return file.read().decode("utf-8-sig").split()
    return matlab.load_variables(file, f"{name} in data.splits", _VARIABLES[name], [*_CLASS_LISTS])


def _find_inconsistency(splits: ZeroShotSplits, trainval: np.ndarray) -> str | None:
    """What would let test data into training, or leave a metric undefined."""
    subsets = [splits.train, splits.val, splits.test_seen, splits.test_unseen]
    train, val, test_seen, unseen = (set(splits.get_classes(part)) for part in subsets)
    if not all(len(subset) for subset in subsets):
        return "a split is empty"
    if not np.array_equal(splits.trainval, np.sort(trainval)):
        return "train and val do not add up to trainval"
    if len(np.unique(np.concatenate(subsets))) < sum(map(len, subsets)):
        return "an image is in two splits"
    if train & val or unseen & (train | val) or not test_seen <= train | val:
        return "a class is both seen and unseen"
    if not np.isfinite(splits.attributes[splits.labels]).all():
        return "an attribute is not a number"
    return None

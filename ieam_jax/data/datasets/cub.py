"""Caltech-UCSD Birds-200-2011 (Wah et al.), split as by Xian et al. or by Chen et al."""

import re
from pathlib import Path, PurePosixPath

from ieam_jax.data import records, xlsa
from ieam_jax.data.benchmark_attributes import replace_attributes
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.downloads import Download
from ieam_jax.data.splits import FewShotSplits, ZeroShotSplits
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils import files

DOWNLOAD = Download(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "data.source",
    md5="97eceeb196236b17998738112f37df78",
)
COUNTS = {
    "seen_classes": 150,
    "unseen_classes": 50,
    "attributes": 312,
    "images": 11_788,
    "train": 4_702,
    "val": 2_355,
    "test_seen": 1_764,
    "test_unseen": 2_967,
}
FEW_SHOT_COUNTS = {
    "base_classes": 100,
    "val_classes": 50,
    "novel_classes": 50,
    "images": 11_788,
    "base": 5_885,
    "val": 2_950,
    "novel": 2_953,
}
# A directory has no checksum. These SHA-256 prefixes tell the published images from crops or
# re-encoded copies of them.
_ORIGINAL_DIGESTS = {
    "002.Laysan_Albatross/Laysan_Albatross_0001_545.jpg": "aa2bbef70a31772b",
    "009.Brewer_Blackbird/Brewer_Blackbird_0028_2682.jpg": "ee5ddcb1f47e72fa",
    "012.Yellow_headed_Blackbird/Yellow_Headed_Blackbird_0003_8337.jpg": "386ad62e6944d769",
}


def _get_name(path: PurePosixPath) -> str | None:
    if path.suffix.lower() == ".jpg" and re.match(r"\d{3}\.", path.parent.name):
        return f"{path.parent.name}/{path.name}"
    return path.name if path.name == "attributes.txt" else None


IMAGES = Collection("cub", "data.source", _get_name, (DOWNLOAD,))


@ZERO_SHOT_DATASETS.register("cub")
def build_zero_shot(request: DatasetRequest) -> Dataset[ZeroShotSplits]:
    splits = xlsa.read_splits(request.splits, "CUB", "images")
    images = IMAGES.prepare(request.source)
    numbered = next(iter(images.texts.values()), "")  # Lines read "1 has_bill_shape::dagger".
    names = xlsa.get_attribute_names(numbered.split()[1::2], splits)
    official = splits.get_counts() == COUNTS and _are_published(request.source, images)
    dataset = Dataset("cub", images, splits, names, official=official)
    return replace_attributes(dataset, request.attributes)


@FEW_SHOT_DATASETS.register("cub")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    images = IMAGES.prepare(request.source)
    splits = FewShotSplits.from_names(images.digests)
    numbers = [int(name[:3]) for name in splits.class_names]
    if gaps := [f"{n:03}" for n in range(1, max(numbers)) if n not in numbers]:
        raise UserError(
            f"data.source lacks the class directories {format_truncated_list(gaps)}, so later "
            "classes would be in the wrong splits. Give the complete data set."
        )
    official = splits.get_counts() == FEW_SHOT_COUNTS and _are_published(request.source, images)
    return Dataset("cub", images, splits, official=official)


def _are_published(source: Path | None, images: records.Records) -> bool:
    if all(images.digests.get(name, "").startswith(sha) for name, sha in _ORIGINAL_DIGESTS.items()):
        return True
    return source is None or (source.is_file() and files.digest_file(source, "md5") == DOWNLOAD.md5)

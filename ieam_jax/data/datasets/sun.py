"""SUN Attributes (Patterson and Hays), split as by Xian et al."""

import re
from pathlib import PurePosixPath
from typing import IO

from ieam_jax.data import matlab, xlsa
from ieam_jax.data.benchmark_attributes import replace_attributes
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.downloads import Download
from ieam_jax.data.splits import ZeroShotSplits

COUNTS = {
    "seen_classes": 645,
    "unseen_classes": 72,
    "attributes": 102,
    "images": 14_340,
    "train": 9_280,
    "val": 1_040,
    "test_seen": 2_580,
    "test_unseen": 1_440,
}
# A class takes one or two directories below its initial, as in a/airport/airport.
_IMAGE = re.compile(r"(?:^|/)(([a-z])/\2[^/]+(?:/[^/]+)?/[^/]+\.jpg)$")
_NAMES = "attributes.txt"


def _get_name(path: PurePosixPath) -> str | None:
    if match := _IMAGE.search(str(path)):
        return match[1]
    return _NAMES if path.name == "attributes.mat" else None


def _parse_file(name: str, file: IO[bytes]) -> bytes:
    if name != _NAMES:
        return file.read()
    content = matlab.load_variables(file, "attributes.mat in data.source", ["attributes"])
    return "\n".join(matlab.decode_strings(content["attributes"])).encode()


_DOWNLOADS = tuple(
    Download(f"https://cs.brown.edu/people/gmpatter/Attributes/{archive}", "data.source")
    for archive in ("SUNAttributeDB.tar.gz", "SUNAttributeDB_Images.tar.gz")
)
IMAGES = Collection("sun", "data.source", _get_name, _DOWNLOADS, _parse_file)


@ZERO_SHOT_DATASETS.register("sun")
def build_zero_shot(request: DatasetRequest) -> Dataset[ZeroShotSplits]:
    splits = xlsa.read_splits(request.splits, "SUN", "images")
    images = IMAGES.prepare(request.source)
    names = xlsa.get_attribute_names(images.texts.get(_NAMES, "").splitlines(), splits)
    dataset = Dataset("sun", images, splits, names, official=splits.get_counts() == COUNTS)
    return replace_attributes(dataset, request.attributes)

"""Animals with Attributes 2, with its proposed splits (both by Xian et al.)."""

from pathlib import PurePosixPath

from ieam_jax.data import xlsa
from ieam_jax.data.benchmark_attributes import replace_attributes
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.downloads import Download
from ieam_jax.data.splits import ZeroShotSplits

COUNTS = {
    "seen_classes": 40,
    "unseen_classes": 10,
    "attributes": 85,
    "images": 37_322,
    "train": 16_187,
    "val": 7_340,
    "test_seen": 5_882,
    "test_unseen": 7_913,
}


def _get_name(path: PurePosixPath) -> str | None:
    if path.suffix.lower() == ".jpg" and path.name.startswith(f"{path.parent.name}_"):
        return f"{path.parent.name}/{path.name}"
    return path.name if path.name == "predicates.txt" else None


_DOWNLOAD = Download("https://cvml.ista.ac.at/AwA2/AwA2-data.zip", "data.source")
IMAGES = Collection("awa2", "data.source", _get_name, (_DOWNLOAD,))


@ZERO_SHOT_DATASETS.register("awa2")
def build_zero_shot(request: DatasetRequest) -> Dataset[ZeroShotSplits]:
    splits = xlsa.read_splits(request.splits, "AWA2", "JPEGImages")
    images = IMAGES.prepare(request.source)
    numbered = images.texts.get("predicates.txt", "")
    names = xlsa.get_attribute_names(numbered.split()[1::2], splits)
    dataset = Dataset("awa2", images, splits, names, official=splits.get_counts() == COUNTS)
    return replace_attributes(dataset, request.attributes)

"""CIFAR-FS: CIFAR-100 (Krizhevsky), split as by Bertinetto et al."""

import functools
from pathlib import PurePosixPath

from ieam_jax.data.class_splits import IMAGE_EXTENSIONS, find_listed_split, split_by_class
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.splits import FewShotSplits

_VAL = """
    beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter
    sea shark television tractor
"""
_TEST = """
    baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
    sweet_pepper table telephone wardrobe whale woman worm
"""


def _get_name(path: PurePosixPath) -> str | None:
    return f"{path.parent.name}/{path.name}" if path.suffix.lower() in IMAGE_EXTENSIONS else None


IMAGES = Collection("cifar_fs", "data.source", _get_name)


@FEW_SHOT_DATASETS.register("cifar_fs")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    get_split = functools.partial(find_listed_split, val=_VAL.split(), test=_TEST.split())
    records = IMAGES.prepare(request.source)
    return split_by_class(IMAGES.name, records, get_split, (38_400, 9_600, 12_000))

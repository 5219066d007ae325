"""miniImageNet (Vinyals et al.), split as by Ravi and Larochelle."""

import functools
import re
from pathlib import PurePosixPath

from ieam_jax.data.class_splits import IMAGE_EXTENSIONS, find_listed_split, split_by_class
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.splits import FewShotSplits

_VAL = """
    n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792
    n03075370 n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479
"""
_TEST = """
    n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484
    n02871525 n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357
    n04522168 n07613480
"""


def _get_name(path: PurePosixPath) -> str | None:
    """A WordNet id starts the name of the file, or of its directory."""
    match = re.match(r"n\d{8}", path.name) or re.match(r"n\d{8}", path.parent.name)
    return f"{match[0]}/{path.name}" if match and path.suffix.lower() in IMAGE_EXTENSIONS else None


IMAGES = Collection("mini_imagenet", "data.source", _get_name)


@FEW_SHOT_DATASETS.register("mini_imagenet")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    get_split = functools.partial(find_listed_split, val=_VAL.split(), test=_TEST.split())
    records = IMAGES.prepare(request.source)
    return split_by_class(IMAGES.name, records, get_split, (38_400, 9_600, 12_000))

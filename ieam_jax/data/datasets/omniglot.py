"""Omniglot (Lake et al.), split as by Vinyals et al. Each quarter turn is a class of its own."""

import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from PIL import Image

from ieam_jax.data import images
from ieam_jax.data.class_splits import find_listed_split, split_by_class
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.downloads import Download
from ieam_jax.data.split_names import TEST
from ieam_jax.data.splits import FewShotSplits

_VAL = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_TEST = (
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
)
_DOWNLOADS = tuple(
    Download(f"https://github.com/brendenlake/omniglot/raw/master/python/{name}", "data.source")
    for name in ("images_background.zip", "images_evaluation.zip")
)


def _get_name(path: PurePosixPath) -> str | None:
    is_image = re.fullmatch(r"character\d+", path.parent.name) and path.suffix.lower() == ".png"
    return "/".join(path.parts[-3:]) if is_image else None


def _rotate_image(name: str, encoded: bytes) -> Iterator[tuple[str, bytes]]:
    character, _, file = name.rpartition("/")
    yield f"{character}/0/{file}", encoded
    if images.is_readable(encoded):  # Otherwise the record above reports it.
        image = Image.open(io.BytesIO(encoded))
        for angle in 90, 180, 270:
            image.rotate(angle, expand=True).save(buffer := io.BytesIO(), "PNG")
            yield f"{character}/{angle}/{file}", buffer.getvalue()


def _get_split(class_name: str) -> str:
    alphabet, character, _ = class_name.split("/")
    if alphabet == "Gurmukhi" and character >= "character42":
        return TEST
    return find_listed_split(alphabet, _VAL, _TEST)


IMAGES = Collection("omniglot", "data.source", _get_name, _DOWNLOADS, expand_fn=_rotate_image)


@FEW_SHOT_DATASETS.register("omniglot")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    counts = [4 * 20 * characters for characters in (1_028, 172, 423)]
    return split_by_class(IMAGES.name, IMAGES.prepare(request.source), _get_split, counts)

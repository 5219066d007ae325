"""`predict --output FILE.html`: the predictions as thumbnails, least sure first."""

import collections
import functools
import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ieam_jax.data import images
from ieam_jax.tools.report import data_urls, rendering
from ieam_jax.utils import files, threads

if TYPE_CHECKING:
    from ieam_jax.predictor import Prediction

MAX_IMAGES = 1000
_MAX_CLASSES = 50
_GENERATOR = "ieam-jax gallery"


def is_gallery(path: Path) -> bool:
    return f'<meta name="generator" content="{_GENERATOR}">'.encode() in files.read_prefix(
        path, 512
    )


def write_gallery(predictions: Iterable["Prediction"], path: Path, decoding_version: int) -> None:
    """Holds only `MAX_IMAGES` predictions at a time, and reads only those images again."""
    label_counts, unknown_count = collections.Counter[str](), 0

    def count_predictions() -> Iterator["Prediction"]:
        nonlocal unknown_count
        for prediction in predictions:
            label_counts[prediction.label] += 1
            unknown_count += bool(prediction.is_unknown)
            yield prediction

    shown = heapq.nsmallest(MAX_IMAGES, count_predictions(), key=_get_confidence)
    embed = functools.partial(_embed_file, decoding_version=decoding_version)
    thumbnails = threads.ordered_map(embed, (prediction.path for prediction in shown))
    rendering.write_page(
        path,
        "gallery.html.jinja",
        generator=_GENERATOR,
        entries=[
            {"prediction": x, "image": image, "file_name": Path(x.path or "").name}
            for x, image in zip(shown, thumbnails, strict=True)
        ],
        image_count=label_counts.total(),
        unknown_count=unknown_count,
        shown_unknown_count=sum(bool(x.is_unknown) for x in shown),
        label_counts=label_counts.most_common(_MAX_CLASSES),
        omitted_label_count=max(len(label_counts) - _MAX_CLASSES, 0),
    )


def _get_confidence(prediction: "Prediction") -> tuple[float, float]:
    """The margin also orders probabilities that have rounded to 1."""
    runner_up_score = prediction.top[1][1] if len(prediction.top) > 1 else 0
    return prediction.probability or 0, prediction.score - runner_up_score


def _embed_file(path: str | None, decoding_version: int) -> str | None:
    """None for an image that has no file, or whose file has become unreadable."""
    if path is None:
        return None
    try:
        return data_urls.embed_thumbnail(Path(path).read_bytes(), decoding_version)
    except images.UNREADABLE:
        return None

"""Near-duplicates by their pixels, which needs no model and is the same on every device."""

import contextlib

import numpy as np
from jaxtyping import Int
from PIL import Image

from ieam_jax.data import images
from ieam_jax.data.image_sources import ImageSource
from ieam_jax.data.near_duplicates import find_near_duplicates, group_pairs
from ieam_jax.storage.arrays import DamagedFileError, load_arrays, save_arrays
from ieam_jax.utils import console, files, threads
from ieam_jax.utils.caches import get_cache_directory

# At this size, a shift by a twentieth of the image changes little.
_SIDE = 8
_COPY_RATIO = 0.03


def group_images(
    source: ImageSource, labels: np.ndarray, groups: np.ndarray | None = None
) -> Int[np.ndarray, " images"]:
    """Joins any earlier `groups`. They are numbered by their content, and not by any name."""
    digests = [source.get_digest(index) for index in range(len(labels))]
    groups = group_pairs(
        compare_thumbnails(load_thumbnails(source, len(labels)), labels), labels, groups
    )
    first_ranks = np.unique(groups[np.argsort(digests, kind="stable")], return_index=True)[1]
    return first_ranks[groups]


def compare_thumbnails(thumbnails: np.ndarray, labels: np.ndarray) -> Int[np.ndarray, "pairs 2"]:
    """By the differences of adjacent pixels, whose roots keep one edge from dominating."""
    values = thumbnails.astype(np.float32)
    edges = np.hstack([np.diff(values, axis=axis).reshape(len(values), -1) for axis in (1, 2)])
    return find_near_duplicates(np.sign(edges) * np.sqrt(np.abs(edges)), labels, _COPY_RATIO)


def create_thumbnail(encoded: images.Encoded) -> np.ndarray:
    def resize(image: Image.Image) -> Image.Image:
        return image.resize((_SIDE, _SIDE), Image.Resampling.BOX)

    return np.asarray(images.decode_rgb(encoded, _SIDE, resize_fn=resize))


def load_thumbnails(source: ImageSource, count: int) -> np.ndarray:
    digests = [source.get_digest(index) for index in range(count)]
    path = get_cache_directory("thumbnails") / f"{files.digest_json(digests)}.safetensors"
    with contextlib.suppress(DamagedFileError):
        return load_arrays(path)["thumbnails"]
    created = threads.ordered_map(create_thumbnail, map(source.read_image, range(count)))
    bar = console.create_progress_bar(
        "duplicates", iterable=created, total=count, unit=" images", leave=False, delay=2
    )
    thumbnails = np.stack(list(bar))
    path.parent.mkdir(parents=True, exist_ok=True)
    save_arrays(path, {"thumbnails": thumbnails})
    return thumbnails

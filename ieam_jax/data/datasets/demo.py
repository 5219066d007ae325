"""A synthetic data set: upright objects with a color, a shape and a texture."""

import io
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from ieam_jax.data import records
from ieam_jax.data.benchmark_attributes import replace_attributes
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.splits import FewShotSplits, ZeroShotSplits
from ieam_jax.errors import UserError

COLORS = {
    "red": (225, 50, 45),
    "yellow": (235, 205, 45),
    "green": (60, 190, 75),
    "blue": (60, 110, 240),
    "purple": (190, 75, 220),
}
# The right half of each outline, from top to bottom, in a square from -1 to 1.
SHAPES = {
    "house": [(0, -1), (1, -0.2), (0.8, -0.2), (0.8, 1), (0, 1)],
    "mushroom": [(0, -1), (0.7, -0.85), (1, -0.4), (1, 0), (0.25, 0), (0.25, 1), (0, 1)],
    "bottle": [(0, -1), (0.15, -1), (0.15, -0.5), (0.45, -0.2), (0.45, 1), (0, 1)],
    "cup": [(0, -0.3), (0.5, -0.3), (0.6, -1), (1, -1), (0.6, 1), (0, 1)],
}
TEXTURES = ("plain", "striped", "dotted")

_SIZE = 32
_OVERSAMPLING = 2
_IMAGES_PER_CLASS = 60
_TEST_IMAGES_PER_SEEN_CLASS = 12
_CACHE_KEY = "drawing-1"  # It must change when the images do.

_ATTRIBUTES = [*COLORS, *SHAPES, *TEXTURES]
_CLASSES = list(itertools.product(COLORS, SHAPES, TEXTURES))


@ZERO_SHOT_DATASETS.register("demo")
def build_zero_shot(request: DatasetRequest) -> Dataset[ZeroShotSplits]:
    if request.source or request.splits:
        raise UserError("The demo draws its own images. Leave out data.source and data.splits.")
    splits = _create_splits()
    images = records.prepare("ieam_demo", _CACHE_KEY, lambda: _generate_images(splits))
    dataset = Dataset("demo", images, splits, _ATTRIBUTES)
    return replace_attributes(dataset, request.attributes)


@FEW_SHOT_DATASETS.register("demo")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    images = build_zero_shot(request).records
    return Dataset("demo", images, FewShotSplits.from_names(images.digests))


def _create_splits() -> ZeroShotSplits:
    labels, numbers = np.divmod(np.arange(len(_CLASSES) * _IMAGES_PER_CLASS), _IMAGES_PER_CLASS)
    names = ["_".join((texture, color, shape)) for color, shape, texture in _CLASSES]
    # Diagonals of the color × shape × texture grid, so that every group has every attribute.
    group = (np.indices((len(COLORS), len(SHAPES), len(TEXTURES))).sum(0).ravel() % 5)[labels]
    unseen, val, test = group == 0, group == 2, numbers < _TEST_IMAGES_PER_SEEN_CLASS
    return ZeroShotSplits(
        images=[f"{names[label]}/{n:03}.png" for label, n in zip(labels, numbers, strict=True)],
        labels=labels,
        class_names=names,
        attributes=np.array(
            [[word in traits for word in _ATTRIBUTES] for traits in _CLASSES], float
        ),
        train=np.flatnonzero(~unseen & ~val & ~test),
        val=np.flatnonzero(val & ~test),
        test_seen=np.flatnonzero(~unseen & test),
        test_unseen=np.flatnonzero(unseen),
    )


def _generate_images(splits: ZeroShotSplits) -> Iterator[tuple[str, bytes]]:
    rng = np.random.default_rng(0)
    for name, label in zip(splits.images, splits.labels, strict=True):
        encoded = io.BytesIO()
        color, shape, texture = _CLASSES[label]
        draw_object(color, shape, texture, rng).save(encoded, "PNG")
        yield name, encoded.getvalue()


def draw_object(color: str, shape: str, texture: str, rng: np.random.Generator) -> Image.Image:
    """One object, with random offset, size, tilt and tint, on an isotropic background."""
    size = _SIZE * _OVERSAMPLING
    half = np.array(SHAPES[shape], float)
    outline = np.concatenate([half, half[::-1] * (-1, 1)])
    tilt = rng.uniform(-0.12, 0.12)
    outline = outline @ np.array([[np.cos(tilt), np.sin(tilt)], [-np.sin(tilt), np.cos(tilt)]])
    outline = size * (outline * rng.uniform(0.36, 0.44) + rng.uniform(0.45, 0.55, 2))
    mask = Image.new("1", (size, size))
    ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), fill=1)

    period = size // 8
    y, x = (np.indices((size, size)) + rng.integers(period, size=(2, 1, 1))) % period
    paint = np.zeros((size, size, 3)) + COLORS[color] + rng.normal(0, 12, 3)
    if texture == "striped":
        paint[y < period // 2] *= 0.3
    elif texture == "dotted":
        paint[(y < period // 2) & (x < period // 2)] = 255

    pixels = np.where(np.asarray(mask)[..., None], paint, rng.uniform(15, 55))
    pixels += rng.normal(0, 10, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).reduce(_OVERSAMPLING)

"""The images that draws are taken from, and their DINOv2 features.

Each data set has `development` classes, on which every default was chosen, and other classes to
`report` on.
"""

import dataclasses
import functools
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from ieam_jax import config as configs
from ieam_jax.config.validation import validate_config
from ieam_jax.data import xlsa
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.inputs import ArchiveMember
from ieam_jax.data.preprocessing import Preprocessor, ResizeMethod
from ieam_jax.data.thumbnails import create_thumbnail
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.weights.initial import create_backbone, prepare_weights

PARTS = ("development", "report")
# The first images of the first classes also exist as a resized copy and as a burst shot.
COPIED_CLASS_COUNT, COPIED_IMAGE_COUNT = 12, 6
_SIMILAR_BIRDS = range(110, 182)  # Sparrows, swallows, terns, vireos and warblers.
_ALPHABETS = {
    "development": ("images_background/Greek", "images_background/Balinese"),
    "report": ("images_evaluation/Avesta", "images_evaluation/Sylheti"),
}


@dataclasses.dataclass(frozen=True)
class Locations:
    cub: Path  # It holds CUB_200_2011/.
    xlsa: Path
    cifar_fs: Path  # It holds data/ and splits/.
    omniglot: Path  # It holds images_background/ and images_evaluation/.
    unrelated: Sequence[Path]  # Directories of photographs of other things.


@dataclasses.dataclass(frozen=True)
class Pool:
    """`originals` gives each image's own index, or that of the image that it is a copy of."""

    files: list[Path]
    labels: np.ndarray
    originals: np.ndarray
    method: ResizeMethod
    attributes: np.ndarray | None = None

    @functools.cached_property
    def thumbnails(self) -> np.ndarray:
        return np.stack([create_thumbnail(path.read_bytes()) for path in self.files])

    @functools.cached_property
    def features(self) -> np.ndarray:
        return _open_cache(self.method)(ImageList(self.files), np.arange(len(self.files)))


def load_few_shot_pool(locations: Locations, name: str, part: str) -> Pool:
    if name == "cub":
        directories = sorted((locations.cub / "CUB_200_2011/images").iterdir())
        directories = [directories[x] for x in _SIMILAR_BIRDS[PARTS.index(part) :: 2]]
    elif name == "cifar_fs":
        split = "val.txt" if part == "development" else "test.txt"
        names = (locations.cifar_fs / "splits/bertinetto" / split).read_text().split()
        directories = [locations.cifar_fs / "data" / x for x in names]
    else:
        alphabets = (locations.omniglot / x for x in _ALPHABETS[part])
        directories = [x for alphabet in alphabets for x in sorted(alphabet.iterdir())[:20]]
    rng = np.random.default_rng(0)
    members = [rng.permutation(np.array(sorted(x.glob("*.*g"))[:70])) for x in directories]
    files = [path for paths in members for path in paths]
    labels = np.repeat(np.arange(len(members)), list(map(len, members)))
    starts = np.searchsorted(labels, range(COPIED_CLASS_COUNT))
    copied = (starts[:, None] + np.arange(COPIED_IMAGE_COUNT)).ravel()
    originals = np.concatenate([np.arange(len(files)), copied, copied])
    files += [create(files[x], int(x)) for create in (_resize, _shoot_again) for x in copied]
    return Pool(files, labels[originals], originals, "center_crop")


def load_zero_shot_pool(locations: Locations, part: str) -> Pool:
    """CUB's even classes without their test images, or its odd classes."""
    splits = xlsa.read_splits(locations.xlsa, "CUB", "images")
    numbers = np.array([int(name[:3]) - 1 for name in splits.class_names])
    indices = splits.trainval if part == "development" else np.arange(len(splits.images))
    indices = indices[numbers[splits.labels[indices]] % 2 == PARTS.index(part)]
    # Sorted by number, related species are adjacent.
    classes, labels = np.unique(numbers[splits.labels[indices]], return_inverse=True)
    files = [locations.cub / "CUB_200_2011/images" / splits.images[x] for x in indices]
    attributes = splits.attributes[np.argsort(numbers)][classes]
    return Pool(files, labels, np.arange(len(files)), "stretch", attributes)


def load_unrelated_pool(locations: Locations, part: str, method: ResizeMethod) -> Pool:
    files = []
    for directory in locations.unrelated:
        paths = sorted(directory.rglob("*.jpg"))
        files += paths[:: max(len(paths) // 120, 1)][PARTS.index(part) :: 2]
    return Pool(files, np.zeros(len(files), int), np.arange(len(files)), method)


@functools.cache
def _open_cache(method: ResizeMethod) -> FeatureCache:
    config = validate_config(configs.load("custom_fewshot"))
    weights = prepare_weights(config, create_backbone(config))
    preprocessor = Preprocessor(method, weights.backbone.image_size)
    return FeatureCache(weights.backbone, weights.load() or {}, preprocessor, "pmap")


def _resize(path: Path, seed: int) -> Path:
    image, rng = Image.open(path).convert("RGB"), np.random.default_rng(seed)
    scale = rng.uniform(0.5, 0.9) if min(image.size) > 200 else rng.uniform(1.2, 2)
    resized = image.resize((round(image.width * scale), round(image.height * scale)))
    return _encode(resized, path, int(rng.integers(60, 95)))


def _shoot_again(path: Path, seed: int) -> Path:
    """The camera has moved a little, and the exposure has changed."""
    image, rng = Image.open(path).convert("RGB"), np.random.default_rng(seed)
    image = image.resize((max(image.width, 128), max(image.height, 128)), Image.Resampling.BICUBIC)
    image = image.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC)
    left, top = rng.uniform(0.02, 0.06, 2)
    box = np.array([left, top, left + 0.92, top + 0.92]) * (image.size * 2)
    shot = image.resize(image.size, box=tuple(box))
    return _encode(ImageEnhance.Brightness(shot).enhance(rng.uniform(0.9, 1.1)), path, 90)


def _encode(image: Image.Image, path: Path, quality: int) -> Path:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    member = ArchiveMember(path, f"copy_{quality}.jpg")
    member.content = buffer.getvalue()
    return member

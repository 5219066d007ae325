"""The images that a user passes to a predictor: files, directories, PIL images and arrays."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ieam_jax.data import bit_depth
from ieam_jax.data.inventory import Inventory
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils.console import logger

ImageInput = Path | Image.Image


class ArchiveMember(Path):
    """An image in an archive, held in memory. Its path is the archive's, then the member's."""

    content: bytes

    def read_bytes(self) -> bytes:
        return self.content


def iterate_images(given: Any, reader_version: int = 2) -> Iterator[ImageInput]:
    """Single images, in order. A directory gives those at any depth in it, in sorted order.

    Directories without images are reported, and are an error only if there is no image at all.
    """
    empty_directories: list[str] = []
    has_images = False
    for image in _flatten_inputs(given, reader_version, empty_directories):
        has_images = True
        yield image
    if empty_directories:
        message = f"There are no images in {format_truncated_list(empty_directories, 20)}."
        if not has_images:
            raise UserError(message)
        logger.warning(message)


def check_paths_exist(paths: Iterable[Path]) -> None:
    if missing := [str(path) for path in paths if not path.expanduser().exists()]:
        raise UserError(f"There is no such file or directory: {format_truncated_list(missing)}.")


def _flatten_inputs(
    given: Any, reader_version: int, empty_directories: list[str]
) -> Iterator[ImageInput]:
    if isinstance(given, Image.Image | ArchiveMember):
        yield given
    elif isinstance(given, str | os.PathLike):
        yield from _iterate_files(Path(given).expanduser(), empty_directories)
    elif hasattr(given, "__array__") and (array := np.asarray(given)).dtype.kind not in "OU":
        for values in array if array.ndim == 4 else [array]:
            yield _convert_array(values, reader_version)
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        for item in given:
            yield from _flatten_inputs(item, reader_version, empty_directories)
    else:
        raise UserError(f"Expected paths, PIL images or arrays, not {type(given).__name__}.")


def _iterate_files(path: Path, empty_directories: list[str]) -> Iterator[Path]:
    check_paths_exist([path])
    if not path.is_dir():
        yield path
        return
    inventory, nonempty = Inventory(path), set[Path]()
    for name in inventory.iterate_images():
        if Path(name).parent not in nonempty:
            nonempty.update(Path(name).parents)
        yield path / name
    inventory.report_skipped_files()
    directories = map(Path, [".", *inventory.directories])
    empty_directories += [str(path / x) for x in directories if x not in nonempty]


def _convert_array(array: np.ndarray, reader_version: int) -> Image.Image:
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))):
        raise UserError(
            f"An image is shaped (height, width) or (height, width, channels), not {array.shape}."
        )
    if array.dtype != np.uint8:
        array = _scale_array(array, reader_version)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _scale_array(array: np.ndarray, reader_version: int) -> np.ndarray:
    if reader_version == 1:  # The dtype alone decides the range.
        white = 1 if array.dtype.kind in "bf" else 2**16 - 1 if array.dtype == np.uint16 else 255
        if 0 <= array.min() <= array.max() <= white:
            return (array * (255 / white)).round().astype(np.uint8)
        expected = f"from 0 to {white}"
    else:
        # Signed single-channel measurements occur in files too. Signed colors never do.
        is_color = array.shape[2:] >= (3,)
        is_signed = is_color and bit_depth.is_signed_range(*bit_depth.get_robust_extrema(array))
        if not is_signed and np.isfinite(array).any():
            return bit_depth.scale_to_uint8(array)
        expected = "that are finite and not negative"
    raise UserError(
        f"Expected {array.dtype} pixel values {expected}, got {array.min():.3g} to "
        f"{array.max():.3g}. Give uint8 pixels that are not normalized."
    )

"""Images by index, as the loader and the feature cache read them."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ieam_jax.data import images
from ieam_jax.data.inputs import ImageInput
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils import threads


class ImageSource(Protocol):
    def get_digest(self, index: int) -> str:
        """The SHA-256 of the image's content, in hexadecimal."""

    def read_image(self, index: int) -> images.Encoded: ...


class ImageList:
    """Files and PIL images that belong to no prepared data set."""

    def __init__(self, items: Sequence[ImageInput]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def get_digest(self, index: int) -> str:
        return self._digests[index]

    def read_image(self, index: int) -> images.Encoded:
        item = self.items[index]
        return item.read_bytes() if isinstance(item, Path) else item

    def find_readable(self) -> np.ndarray:
        def is_readable(item: ImageInput) -> bool:
            return not isinstance(item, Path) or images.is_readable(item.read_bytes())

        return np.fromiter(threads.ordered_map(is_readable, self.items), bool)

    def check_readable(self) -> None:
        if bad := list(map(str, itertools.compress(self.items, ~self.find_readable()))):
            raise UserError(
                f"{len(bad):,} file(s) are not readable images: {format_truncated_list(bad, 50)}. "
                "Replace or remove them."
            )

    @functools.cached_property
    def _digests(self) -> list[str]:
        return list(threads.ordered_map(_compute_digest, self.items))


def _compute_digest(item: ImageInput) -> str:
    if isinstance(item, Path):
        return hashlib.sha256(item.read_bytes()).hexdigest()
    header = repr((item.mode, item.size, item.getpalette(), item.info, dict(item.getexif())))
    return hashlib.sha256(header.encode() + item.tobytes()).hexdigest()

"""From encoded images to the uint8 arrays that a batch stacks."""

import dataclasses
from typing import Any, Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from ieam_jax.data import images

ResizeMethod = Literal["stretch", "stretch_bilinear", "center_crop", "shortest_side"]

_CENTER_CROP_SCALE = 1.15


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Maps an encoded image to a square of `size` pixels.

    Attributes:
        method: "stretch" resizes the whole image bicubically. "center_crop" resizes it bilinearly
            to a square that is 15% larger, such as 96 pixels for 84, and takes the center.
            "shortest_side" keeps the aspect ratio, as CLIP does, and takes the center.
        reader_version: the version of the decoding rules in `images`.
    """

    method: ResizeMethod
    size: int
    reader_version: int = 2

    def __call__(self, encoded: images.Encoded) -> UInt8[np.ndarray, "size size 3"]:
        side, start = self._resized_side, self._crop_start
        resized = images.decode_rgb(encoded, side, self.reader_version, resize_fn=self._resize)
        return np.asarray(resized)[start : start + self.size, start : start + self.size]

    def describe(self) -> dict[str, Any]:
        """The Pillow operations that give the same pixels from an upright RGB image."""
        if self.method == "shortest_side":
            return {"fit": [self.size] * 2, "resample": self._resampling.name}
        start, stop = self._crop_start, self._crop_start + self.size
        return {
            "resize": [self._resized_side] * 2,
            "resample": self._resampling.name,
            "crop": [start, start, stop, stop],
        }

    def _resize(self, image: Image.Image) -> Image.Image:
        side, box = self._resized_side, None
        if self.method == "shortest_side":
            # The region that resizing to whole pixels and then cropping would keep.
            lengths = np.array(image.size)
            resized = side * lengths // lengths.min()
            start = (resized - side) // 2
            box = tuple((np.array([start, start + side]) * lengths / resized).ravel().tolist())
        return image.resize((side, side), self._resampling, box)

    @property
    def _resized_side(self) -> int:
        return int(self.size * _CENTER_CROP_SCALE) if self.method == "center_crop" else self.size

    @property
    def _crop_start(self) -> int:
        return round((self._resized_side - self.size) / 2)

    @property
    def _resampling(self) -> Image.Resampling:
        is_bicubic = self.method in ("stretch", "shortest_side")
        return Image.Resampling.BICUBIC if is_bicubic else Image.Resampling.BILINEAR


def pad_to_canvas(encoded: bytes, side: int, reader_version: int = 2) -> dict[str, np.ndarray]:
    """The image in the top left corner of a square, downscaled if necessary, and its shape."""

    def downscale(image: Image.Image) -> Image.Image:
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
        return image

    image = images.decode_rgb(encoded, side, reader_version, resize_fn=downscale)
    canvas = np.zeros((side, side, 3), np.uint8)
    canvas[: image.height, : image.width] = np.asarray(image)
    return {"canvas": canvas, "shape": np.array([image.height, image.width], np.int32)}

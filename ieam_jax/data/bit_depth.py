"""Samples of more than 8 bits, and floating-point samples, scaled to 8 bits.

Files seldom declare how many of their bits are used, so the range is inferred from the values.
"""

import math
import re

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageFile

from ieam_jax.data import image_formats

_INTEGER_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_FLOAT_SCALES = tuple(sorted((*_INTEGER_SCALES, 4, 16, 64)))
_OVERSHOOT = 0.1  # Resampling and denoising leave floats slightly outside their range.
_OUTLIER_FRACTION = 0.001
_MIN_SPAN_FRACTION = 1 / 32  # Values within less of the scale would keep under 8 levels.
_SAMPLE_PIXELS = 2**20
_RAW_MODE_16_BIT_COLOR = re.compile(r"RGB[AX]?;16[BLN]")


def scale_to_uint8(
    values: Shaped[np.ndarray, "height width *channels"],
) -> UInt8[np.ndarray, "height width *channels"]:
    """Scales by the inferred range. An alpha channel has a range of its own."""
    if values.shape[2:] in ((2,), (4,)):
        alpha = values[..., -1]
        scale = _get_full_scale(float(np.nanmax(alpha)), alpha.dtype) or 1
        return np.dstack([scale_to_uint8(values[..., :-1]), scale_range(alpha, 0, scale)])
    return scale_range(values, *_infer_range(values))


def scale_range(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Maps `black` to 0 and `white` to 255, in strips to bound the memory. NaN becomes 0."""
    scaled = np.empty(values.shape, np.uint8)
    row_count = max(_SAMPLE_PIXELS // values.shape[1], 1)
    for start in range(0, len(values), row_count):
        strip = (values[start : start + row_count].astype(float) - black) * (255 / (white - black))
        scaled[start : start + row_count] = np.nan_to_num(strip).clip(0, 255).round()
    return scaled


def scale_by_maximum(values: np.ndarray) -> np.ndarray:
    """Reader version 1: 16-bit values have their full range, and the maximum decides for others."""
    white = next(x for x in (1, 255, 2**16 - 1, values.max()) if not x < values.max())
    white = 2**16 - 1 if values.dtype.itemsize == 2 else white
    return (values.clip(0) * (255 / white)).round().astype(np.uint8)


def is_signed_range(low: float, high: float) -> bool:
    """Whether values go well below 0, as they do after mean subtraction."""
    return low < -_OVERSHOOT * high


def get_robust_extrema(values: np.ndarray) -> tuple[float, float]:
    """The extrema of the finite values, without the most extreme pixels at either end."""
    stride = math.isqrt(values.shape[0] * values.shape[1] // _SAMPLE_PIXELS) or 1
    pixels = np.atleast_3d(values[::stride, ::stride]).astype(float)
    return -_get_robust_maximum(-pixels.min(axis=2)), _get_robust_maximum(pixels.max(axis=2))


def _get_robust_maximum(values: np.ndarray) -> float:
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return 0
    # A uniform background does not count, so that a small object on it is not an outlier.
    foreground_count = np.count_nonzero(values > values[len(values) // 2])
    outlier_count = max(int(_OUTLIER_FRACTION * foreground_count), 1)
    return float(values[max(len(values) - 1 - outlier_count, 0)])


def _get_full_scale(maximum: float, dtype: np.dtype) -> int | None:
    if dtype.kind == "f":
        return next((x for x in _FLOAT_SCALES if maximum <= x * (1 + _OVERSHOOT)), None)
    return next((x for x in _INTEGER_SCALES if maximum <= x), None)


def _infer_range(values: np.ndarray) -> tuple[float, float]:
    """The values that become black and white."""
    low, high = get_robust_extrema(values)
    scale = _get_full_scale(high, values.dtype)
    if low == high:
        return 0, scale or high
    if scale is None or is_signed_range(low, high):
        return low, high
    is_lossless = values.dtype.kind != "f" and scale <= 255
    return (0, scale) if is_lossless or high - low >= _MIN_SPAN_FRACTION * scale else (low, high)


def is_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow would keep only the high byte of each sample. `image` is not loaded yet."""
    return bool(image.tile) and all(
        _RAW_MODE_16_BIT_COLOR.fullmatch(str(_get_decoder_args(tile.args)[0]))
        for tile in image.tile
    )


def read_16_bit_color(high_bytes: Image.Image, encoded: bytes) -> np.ndarray:
    """Adds the low bytes, which Pillow returns when it decodes with the opposite byte order."""
    low_bytes = image_formats.open_image(encoded)
    for index, tile in enumerate(low_bytes.tile):
        raw_mode, *options = _get_decoder_args(tile.args)
        swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
        low_bytes.tile[index] = tile._replace(args=(swapped, *options) if options else swapped)
    values = np.asarray(high_bytes).astype(np.uint16)
    values <<= 8
    values |= np.asarray(low_bytes)
    return values


def _get_decoder_args(args: object) -> tuple:
    return args if isinstance(args, tuple) and args else (args,)

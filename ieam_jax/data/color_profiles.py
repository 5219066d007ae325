"""Conversion from an embedded ICC profile to sRGB."""

import functools
import io
import re

import numpy as np
from PIL import Image, ImageCms

_INPUT_MODES = {"L": "L", "LA": "L", "CMYK": "CMYK"}  # The other modes convert to RGB first.
_SRGB_DESCRIPTION = re.compile(r"sRGB[ _](IEC|v4)")
_SRGB_TOLERANCE = 4  # In 8-bit levels. Compact sRGB profiles approximate the tone curve.


def get_srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if the image has no profile, an sRGB one, or one that cannot be applied to it."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    return _build_transform(profile, _INPUT_MODES.get(image.mode, "RGB"))


@functools.lru_cache(maxsize=64)
def _build_transform(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if _SRGB_DESCRIPTION.match(ImageCms.getProfileDescription(profile)):
            return None
        # NOCACHE lets threads share the transform.
        transform = ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):  # Image viewers ignore such a profile too.
        return None
    return None if _is_identity(transform) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Recognizes the many sRGB profiles with other descriptions, on a grid of colors."""
    grid = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    probe = Image.fromarray(grid).convert(transform.input_mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return np.abs(difference).max() <= _SRGB_TOLERANCE

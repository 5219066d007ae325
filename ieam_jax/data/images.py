"""Encoded images to upright 8-bit sRGB pixels.

`reader_version` 1 ignores ICC profiles and scales high bit depths by their maximum.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin

from ieam_jax.data import bit_depth, color_profiles, image_formats
from ieam_jax.data.pixel_budget import PixelBudget
from ieam_jax.errors import get_first_line

MAX_PIXELS = 178_956_970  # Pillow refuses more.
UNKNOWN_FORMAT = Image.UnidentifiedImageError
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

# An image file's content, or an image that is already open.
Encoded = bytes | Image.Image

# A JPEG is decoded at a half, a quarter or an eighth of its size, if that leaves this many pixels.
_MIN_DECODED_SIDE = 512
_STRIP_PIXELS = 2**20
_BUDGET = PixelBudget(2**27)  # About 1 GiB: a pixel takes 4 bytes before and after conversion.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# glibc can keep freed blocks of up to 32 MiB in each thread's arena, which would defeat the bound.
Image.core.set_block_size(2**26)


def get_longest_side(encoded: bytes) -> int:
    with image_formats.open_image(encoded) as image:
        return max(image.size)


def is_readable(encoded: bytes) -> bool:
    try:
        with _load(encoded, 1):  # A JPEG is still read to its end, at an eighth of the size.
            return True
    except UNREADABLE:
        return False


def decode_rgb(
    encoded: Encoded,
    size: int,
    reader_version: int = 2,
    *,
    resize_fn: Callable[[Image.Image], Image.Image] = lambda image: image,
) -> Image.Image:
    """Upright, in sRGB with 8 bits per channel, and on white where it is transparent.

    Args:
        size: the side that the caller needs. A large JPEG is decoded at a reduced scale.
        resize_fn: is applied while the full-size pixels count against the memory bound.
    """
    with _load(encoded, max(2 * size, _MIN_DECODED_SIDE)) as (loaded, is_16_bit_color):
        transpose = _get_transpose(loaded)
        transform = color_profiles.get_srgb_transform(loaded) if reader_version > 1 else None
        image = loaded
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            scale = bit_depth.scale_to_uint8 if reader_version > 1 else bit_depth.scale_by_maximum
            image = Image.fromarray(scale(np.asarray(image)))
        elif is_16_bit_color and reader_version > 1 and isinstance(encoded, bytes):
            values = bit_depth.read_16_bit_color(image, encoded)
            image = Image.fromarray(bit_depth.scale_to_uint8(values))
        if transform or image.has_transparency_data:
            image = _convert_in_strips(image, transform)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        if loaded is not image and loaded is not encoded:
            loaded.close()
        if transpose is not None:
            image = image.transpose(transpose)
            image.info = {}  # The orientation must not be applied again.
        return resize_fn(image.copy() if image is encoded else image)


@contextlib.contextmanager
def _load(encoded: Encoded, min_side: int) -> Iterator[tuple[Image.Image, bool]]:
    """Yields the image within the memory bound, and whether its file has 16-bit color samples."""
    image, is_16_bit_color, cost = encoded, False, 1.0
    if isinstance(image, bytes):
        with _convert_decoder_errors():
            image = image_formats.open_image(content := image)
            full_width = image.width
            image.draft(None, (min_side, min_side))
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            # By default, the decoder stops every 64 KiB to copy its input and to acquire the GIL.
            image.decodermaxblock = len(content)
            if image.info.get("progressive"):  # The coefficients are buffered at full size.
                cost = (full_width / image.width) ** 2
        elif is_16_bit_color := bit_depth.is_16_bit_color(image):
            cost = 3
    with _BUDGET.reserve(int(cost * image.width * image.height)):
        with _convert_decoder_errors():
            image.load()
        yield image, is_16_bit_color


@contextlib.contextmanager
def _convert_decoder_errors() -> Iterator[None]:
    """Pillow's plugins raise many exception types for a damaged file."""
    try:
        yield
    except (*UNREADABLE, MemoryError):
        raise
    except Exception as error:
        raise OSError(f"the image data is damaged ({get_first_line(error)})") from error


def _get_transpose(image: Image.Image) -> Image.Transpose | None:
    """Reads only the orientation. Pillow's `exif_transpose` fails on any mistyped tag."""
    try:
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The pixels are valid, however malformed the EXIF block is.
        return None


def _convert_in_strips(
    image: Image.Image, transform: ImageCms.ImageCmsTransform | None
) -> Image.Image:
    """Converts to sRGB on white, without full-size intermediate images."""
    converted = Image.new("RGB", image.size)
    row_count = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        rgba = strip.convert("RGBA") if image.has_transparency_data else None
        strip = rgba or strip
        if transform:
            strip = transform.apply(strip.convert(transform.input_mode))
            if rgba:
                strip.putalpha(rgba.getchannel("A"))
        if rgba:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip)
        converted.paste(strip.convert("RGB"), (0, top))
    return converted

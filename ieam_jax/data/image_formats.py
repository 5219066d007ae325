"""The image formats that are read: every raster format that Pillow decodes by itself."""

import functools
import io
from pathlib import PurePath

import pillow_heif
from PIL import Image, ImageFile

pillow_heif.register_heif_opener()

# Pillow only identifies these, or passes them to Ghostscript or to the operating system.
_EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_MAX_JPEG_SEGMENT_BYTES = 2**16
_VERSION_1_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
    | {".webp"}
)


@functools.cache
def _list_formats() -> tuple[str, ...]:
    """In the order in which Pillow tries them, with the common ones first."""
    Image.init()
    names = dict.fromkeys(["JPEG", "PNG", *Image.ID])
    return tuple(name for name in names if name not in _EXCLUDED_FORMATS)


@functools.cache
def _list_extensions() -> frozenset[str]:
    names = {*_list_formats(), "MPO"}  # The JPEG plugin opens MPO files.
    return frozenset(x for x, name in Image.registered_extensions().items() if name in names)


def has_image_extension(name: str, reader_version: int = 2) -> bool:
    extensions = _VERSION_1_EXTENSIONS if reader_version == 1 else _list_extensions()
    return PurePath(name).suffix.lower() in extensions


def open_image(encoded: bytes) -> ImageFile.ImageFile:
    """Parses the header. The content decides the format, whatever the file extension."""
    try:
        return Image.open(io.BytesIO(encoded), formats=_list_formats())
    except Exception:
        if (start := encoded.find(b"Exif")) < 0:
            raise
    # The JPEG and AVIF plugins reject a file for malformed EXIF, unless its identifier is masked.
    masked = encoded[:start] + b"Skip" + encoded[start + 4 :]
    image = Image.open(io.BytesIO(masked), formats=_list_formats())
    if image.format in ("JPEG", "MPO"):  # The orientation tag may still be valid.
        image.info["exif"] = encoded[start : start + _MAX_JPEG_SEGMENT_BYTES]
    return image

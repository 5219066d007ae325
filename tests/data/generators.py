"""Small image files and directory trees for the data tests."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from ieam_jax.data.datasets import (
    FEW_SHOT_DATASETS,
    ZERO_SHOT_DATASETS,
    DatasetRequest,
    EpisodeRequirements,
)


def encode_image(image, file_format, **options):
    image.save(encoded := io.BytesIO(), file_format, **options)
    return encoded.getvalue()


def encode_unique_image(key):
    """A file whose bytes depend on `key` and on no library's version."""
    return b"P6 2 2 255\n" + zlib.crc32(str(key).encode()).to_bytes(4) * 3


def write_tree(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode_unique_image(name))
    return root


def list_names(directories, classes="ab", count=2):
    return [f"{x}/{y}/{n}.png" for x in directories for y in classes for n in range(count)]


def write_attribute_table(path, class_names):
    rows = [f"{name},{index},{index % 2}" for index, name in enumerate(class_names)]
    path.write_text("\n".join(["class,size,parity", *rows]))
    return path


def build_zero_shot(source=None, name="custom", **fields):
    return ZERO_SHOT_DATASETS.get(name)(DatasetRequest(source, **fields))


def build_few_shot(source, *requirements, **fields):
    episodes = EpisodeRequirements(*requirements)
    return FEW_SHOT_DATASETS.get("custom")(DatasetRequest(source, episodes=episodes, **fields))


def encode_16_bit_color_png(values):
    """Pillow cannot write one."""

    def pack_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channel_count == 3 else 6, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(pack_chunk, chunks))


def encode_16_bit_color_tiff(values, is_compressed):
    height, width, _ = values.shape
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8}
    tags |= {277: 3, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return header + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def create_mistyped_exif(orientation):
    """XResolution holds a string where a rational belongs."""
    entries = struct.pack("<HHII", 274, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)


def swap_red_and_blue_primaries(profile):
    return profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")


def create_noise(*shape, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))

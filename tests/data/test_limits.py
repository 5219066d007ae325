"""What is too large is refused within a small amount of memory."""

import io
import struct
import tracemalloc
import zlib

import pytest
from PIL import Image

from ieam_jax.data import attributes, images, listing
from ieam_jax.data.inventory import Inventory
from ieam_jax.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        lambda: "class,a\n" + "x,1\n" * 3_000_000,
        lambda: "class" + ",a" * 9000 + "\nx" + ",1" * 9000,
        lambda: "class" + ",a" * 100_000 + "\nx,1" * 19_000,
    ],
    ids=["long", "wide", "ragged"],
)
def test_oversized_table_is_refused(tmp_path, text):
    (tmp_path / "table.csv").write_text(text())
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="The limits are"):
            attributes.read_table(tmp_path / "table.csv")
        assert tracemalloc.get_traced_memory()[1] < 200 * 2**20
    finally:
        tracemalloc.stop()


def test_too_many_class_directories_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Inventory, "iterate_images", lambda _: [f"{n}/x.jpg" for n in range(20_001)]
    )
    with pytest.raises(UserError, match="20,001 classes"):
        listing.read_listing(tmp_path)


def test_too_many_pixels_are_refused_by_the_header():
    Image.new("L", (1, 1)).save(small := io.BytesIO(), "PNG")
    png = small.getvalue()
    header = b"IHDR" + struct.pack(">II", images.MAX_PIXELS + 1, 1) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    with pytest.raises(images.UNREADABLE, match=f"limit of {images.MAX_PIXELS} pixels"):
        images.decode_rgb(huge, 8)

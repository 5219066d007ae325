import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import EpsImagePlugin, Image, ImageCms, ImageOps

from ieam_jax.data import image_formats, images, inputs
from ieam_jax.data.pixel_budget import PixelBudget
from ieam_jax.data.preprocessing import Preprocessor, pad_to_canvas
from tests.data.generators import (
    create_mistyped_exif,
    create_noise,
    encode_16_bit_color_png,
    encode_16_bit_color_tiff,
    encode_image,
    swap_red_and_blue_primaries,
)

PIXELS = np.kron([[[200, 40, 40], [40, 200, 40]], [[40, 40, 200], [90] * 3]], np.ones((32, 32, 1)))
IMAGE = Image.fromarray(PIXELS.astype(np.uint8))
GRADIENT = np.arange(64 * 64).reshape(64, 64) // 16
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BGR = swap_red_and_blue_primaries(SRGB)


def compute_error(encoded, expected, reader_version=2):
    return np.abs(Preprocessor("stretch", 64, reader_version)(encoded) - 1.0 * expected).mean()


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("extension", "mode"),
    [
        *((x, "RGB") for x in ("jpg", "png", "webp", "tif", "bmp", "heic", "avif", "mpo", "jpe")),
        *((x, "RGB") for x in ("ppm", "jp2", "tga", "pcx", "qoi", "sgi", "dds", "ico")),
        *(("jpg", "CMYK"), ("tif", "CMYK"), ("png", "P"), ("png", "RGBA")),
    ],
)
def test_formats_and_modes_decode_to_the_same_pixels(tmp_path, extension, mode):
    (IMAGE.quantize() if mode == "P" else IMAGE.convert(mode)).save(tmp_path / f"x.{extension}")
    (path,) = inputs.iterate_images(tmp_path)
    assert compute_error(path.read_bytes(), PIXELS) < 5


def test_postscript_never_reaches_ghostscript(monkeypatch):
    calls = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *args: calls.append(args))
    assert not image_formats.has_image_extension("drawing.eps")
    assert not images.is_readable(encode_image(IMAGE, "EPS"))
    assert not calls


def test_transparent_pixels_become_white():
    assert compute_error(encode_image(Image.new("RGBA", (8, 8), (0, 90, 0, 0)), "PNG"), 255) == 0


def test_conversion_in_strips_equals_compositing_the_whole_image(monkeypatch):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 7 * 30)
    image = create_noise(50, 30, 4)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    np.testing.assert_array_equal(images.decode_rgb(image, 8), expected)


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied_once(file_format):
    encoded = encode_image(IMAGE.rotate(90), file_format, exif=create_exif(6))
    for image in encoded, Image.open(io.BytesIO(encoded)), images.decode_rgb(encoded, 64):
        assert compute_error(image, PIXELS) < 5


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_mistyped_exif_tag_keeps_the_orientation(file_format):
    encoded = encode_image(IMAGE.rotate(90), file_format, exif=create_mistyped_exif(6))
    assert compute_error(encoded, PIXELS) < 5
    assert compute_error(Image.open(io.BytesIO(encoded)), PIXELS) < 5


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("file_format", ["JPEG", "WEBP", "AVIF"])
def test_corrupted_exif_never_makes_an_image_unreadable(file_format):
    exif, rng = create_exif(1), random.Random(0)
    exif.update({271: "maker", 282: 72.0, 296: 2})
    encoded = encode_image(Image.new("RGB", (8, 8), "gray"), file_format, exif=exif)
    start = encoded.index(b"MM\0*")
    for _ in range(60):
        corrupted = bytearray(encoded)
        for offset in rng.sample(range(48), 3):
            corrupted[start + offset] = rng.choice([0, 1, 2, 3, 5, 7, 255])
        assert compute_error(bytes(corrupted), 128) < 3


def test_reduced_jpeg_decoding_matches_the_image():
    assert compute_error(encode_image(IMAGE.resize((2400, 2200), 0), "JPEG"), PIXELS) < 3


@pytest.mark.parametrize(
    ("shape", "orientation", "options"),
    [
        ((1100, 1300), 1, {"icc_profile": SRGB}),
        ((1100, 1300), 6, {"progressive": True}),
        *(((40, 90), orientation, {}) for orientation in range(10)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_ordinary_jpeg_equals_pillows_default_decoding(shape, orientation, options):
    exif = create_exif(orientation)
    encoded = encode_image(create_noise(*shape, 3), "JPEG", exif=exif, **options)
    reference = Image.open(io.BytesIO(encoded))
    reference.draft(None, (512, 512))
    reference = ImageOps.exif_transpose(reference)

    expected = reference.resize((56, 56), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(Preprocessor("stretch", 56)(encoded), expected)
    reference.thumbnail((56, 56), Image.Resampling.BILINEAR)
    canvas = pad_to_canvas(encoded, 56)["canvas"]
    np.testing.assert_array_equal(canvas[: reference.height, : reference.width], reference)


def test_truncated_jpeg_is_rejected():
    encoded = encode_image(create_noise(600, 600, 3), "JPEG")
    assert images.is_readable(encoded)
    assert not images.is_readable(encoded[:-1000])
    with pytest.raises(OSError, match="truncated"):
        images.decode_rgb(encoded[:-1000], 56)


def test_any_decoder_exception_counts_as_unreadable():
    assert not images.is_readable(encode_image(IMAGE, "QOI")[:-40])  # Pillow raises IndexError.


@settings(max_examples=60)
@given(
    st.sampled_from(
        [(np.uint16, 2**bits - 1) for bits in (8, 10, 12, 14, 16)]
        + [(np.int32, 4095), (np.float32, 1), (np.float32, 255), (np.float32, 4095)]
    ),
    st.sampled_from([0, 65535, 1e30, -1e30, np.nan, np.inf]),
    st.integers(0, 63),
)
def test_bit_depth_is_inferred_despite_one_outlier(sample_type, outlier, column):
    dtype, white = sample_type
    values = GRADIENT * (white / 255)
    values = (values if dtype == np.float32 else values.round()).astype(dtype)
    values[0, column] = outlier if dtype == np.float32 else 65535
    image = Image.fromarray(values)
    for source in encode_image(image, "TIFF"), image, *inputs.iterate_images(values):
        np.testing.assert_array_equal(
            np.asarray(images.decode_rgb(source, 64))[1:, :, 0], GRADIENT[1:]
        )


@pytest.mark.parametrize(
    "values",
    [
        (GRADIENT + 29_000).astype(np.uint16),
        (GRADIENT * 8 - 1000).astype(np.int32),
        (GRADIENT * 1e-6).astype(np.float32),
        (GRADIENT * 1e6).astype(np.float32),
        (GRADIENT / 245).astype(np.float32),
    ],
    ids=["narrow", "signed", "tiny", "huge", "overshoot"],
)
def test_unusual_ranges_keep_their_contrast(values):
    for source in encode_image(Image.fromarray(values), "TIFF"), *inputs.iterate_images(values):
        assert compute_error(source, GRADIENT[..., None]) < 6


def test_small_object_on_a_black_background_is_not_an_outlier():
    values = np.zeros((200, 200), np.uint16)
    values[0, :10] = 2048
    assert np.asarray(images.decode_rgb(Image.fromarray(values), 8)).max() == 128


@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_color_in_16_bit_samples_keeps_its_contrast(white):
    values = (PIXELS * white / 255).round().astype(np.uint16)
    opaque = np.dstack([values, np.full((64, 64), 65535, np.uint16)])
    for source in (
        *map(encode_16_bit_color_png, (values, opaque)),
        *(encode_16_bit_color_tiff(values, is_compressed) for is_compressed in (False, True)),
        *inputs.iterate_images([values, opaque]),
    ):
        assert compute_error(source, PIXELS) == 0


@pytest.mark.parametrize(("mode", "file_format"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")])
def test_icc_profile_is_applied(mode, file_format):
    image = IMAGE.quantize() if mode == "P" else IMAGE.convert(mode)
    encoded = encode_image(image, file_format, icc_profile=BGR)
    assert compute_error(encoded, PIXELS[..., ::-1]) < 3
    assert compute_error(Image.open(io.BytesIO(encoded)), PIXELS[..., ::-1]) < 3
    assert compute_error(encoded, PIXELS, reader_version=1) < 3


def test_icc_profile_keeps_transparency():
    encoded = encode_image(Image.new("RGBA", (8, 8), (0, 90, 0, 0)), "PNG", icc_profile=BGR)
    assert compute_error(encoded, 255) == 0


@pytest.mark.parametrize(("mode", "profile"), [("RGB", BGR[:200]), ("L", BGR)], ids=["RGB", "L"])
def test_inapplicable_icc_profile_is_ignored(mode, profile):
    image = IMAGE.convert(mode)
    expected = np.asarray(image.convert("RGB"))
    assert compute_error(encode_image(image, "PNG", icc_profile=profile), expected) == 0


@pytest.mark.parametrize(("capacity", "expected"), [(1, 1), (2 * 64 * 64, 2)])
def test_threads_share_the_pixel_budget(monkeypatch, capacity, expected):
    monkeypatch.setattr(images, "_BUDGET", PixelBudget(capacity))
    encoded, active, counts = encode_image(IMAGE, "PNG"), set(), []

    def count_active_threads(image):
        active.add(threading.get_ident())
        time.sleep(0.05)
        counts.append(len(active))
        active.remove(threading.get_ident())
        return image

    def decode(_):
        assert not images.is_readable(encoded[:-60])  # A failure releases its reservation.
        images.decode_rgb(encoded, 8, resize_fn=count_active_threads)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(decode, range(12)))
    assert 1 <= max(counts) <= expected

"""Augmentation on the device against Pillow and torchvision."""

import io

import jax
import numpy as np
import pytest
import scipy.stats
from PIL import Image, ImageEnhance

from ieam_jax.data.preprocessing import Preprocessor, pad_to_canvas
from ieam_jax.training import augment
from ieam_jax.utils.resampling import resized_crop

PIXELS = np.random.default_rng(0).integers(256, size=(110, 150, 3), dtype=np.uint8)
BOXES = [(0, 0, 110, 150), (13, 120, 25, 30), (5, 9, 100, 84), (109, 149, 1, 1)]


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def crop(box):
    canvas = pad_to_canvas(encode_png(PIXELS), 160)["canvas"]
    return jax.jit(resized_crop, static_argnums=3)(canvas, *np.reshape(box, (2, 2)), 84)


def sample_boxes(shape, count=2000):
    keys = jax.random.split(jax.random.key(0), count)
    samples = jax.jit(jax.vmap(augment.sample_crop_box, (0, None, None)))(
        keys, np.array(shape), 0.08
    )
    return np.concatenate(samples, axis=1)


@pytest.mark.parametrize("box", BOXES)
def test_crop_equals_pillows(box):
    top, left, height, width = box
    part = Image.fromarray(PIXELS[top : top + height, left : left + width])
    expected = np.asarray(part.resize((84, 84), Image.Resampling.BILINEAR))
    assert np.abs(crop(box) - expected).max() <= 1.01  # Pillow rounds after each axis.


@pytest.mark.parametrize("factors", [(1, 1, 1), (0.6, 1.4, 0.8), (1.4, 0.6, 1.4), (1.3, 1.3, 0.6)])
def test_jitter_equals_pillows(factors):
    image = Image.fromarray(PIXELS)
    kinds = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for enhancer, factor in zip(kinds, factors, strict=True):
        image = enhancer(image).enhance(factor)
    errors = np.abs(
        jax.jit(augment.jitter_colors)(PIXELS.astype(np.float32), *factors) - np.asarray(image)
    )
    assert errors.max() < 4  # Pillow rounds down after each of the three.
    assert errors.mean() < 1.5


def test_boxes_lie_inside_with_the_stated_area_and_ratio():
    top, left, height, width = sample_boxes((375, 500)).T
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 375, 500)
    area, ratio = height * width / (375 * 500), width / height
    assert 0.078 < area.min() < 0.085
    assert area.max() > 0.95
    assert (ratio.min(), ratio.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.01)


def test_extreme_aspect_ratio_falls_back_to_a_center_crop():
    assert set(map(tuple, sample_boxes((6, 200)))) == {(0, 96, 6, 8)}


def test_large_image_is_shrunk_to_the_canvas():
    padded = pad_to_canvas(encode_png(PIXELS), 75)
    assert padded["shape"].tolist() == [55, 75]
    assert padded["canvas"][54].any()
    assert not padded["canvas"][55:].any()


@pytest.mark.slow
class TestAgainstTorchvision:
    @pytest.fixture
    def transforms(self):
        return pytest.importorskip("torchvision.transforms")

    @pytest.mark.parametrize("shape", [(375, 500), (224, 60), (5, 7)])
    def test_boxes_have_the_same_distribution(self, transforms, shape):
        import torch

        torch.manual_seed(0)
        draw = transforms.RandomResizedCrop.get_params
        expected = [draw(torch.zeros(3, *shape), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
        assert (
            scipy.stats.ks_2samp(sample_boxes(shape, 4000), np.array(expected)).pvalue.min() > 0.002
        )

    @pytest.mark.parametrize("box", BOXES)
    def test_crop_then_jitter(self, transforms, box):
        functional = transforms.functional
        image = functional.resized_crop(Image.fromarray(PIXELS), *box, (84, 84))
        image = functional.adjust_contrast(functional.adjust_brightness(image, 1.2), 0.7)
        expected = np.asarray(functional.adjust_saturation(image, 1.3))
        assert np.abs(augment.jitter_colors(crop(box), 1.2, 0.7, 1.3) - expected).max() < 4

    def test_center_crop_preprocessing(self, transforms):
        preprocess = transforms.Compose([transforms.Resize((96, 96)), transforms.CenterCrop(84)])
        expected = np.asarray(preprocess(Image.fromarray(PIXELS)))
        np.testing.assert_array_equal(Preprocessor("center_crop", 84)(encode_png(PIXELS)), expected)

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ieam_jax.zsl.rotation import rotation_batch

IMAGES = np.random.default_rng(0).integers(256, size=(64, 5, 5, 3), dtype=np.uint8)


def test_inverse_rotation_gives_the_image_or_its_flip():
    rotated, turns = jax.device_get(jax.jit(rotation_batch)(IMAGES, jax.random.key(0)))
    assert turns.tolist() == [0, 1, 2, 3] * 64
    upright = np.array(
        [
            Image.fromarray(image).rotate(-90 * turn)
            for image, turn in zip(rotated, turns, strict=True)
        ]
    ).reshape(64, 4, 5, 5, 3)
    same = (upright == IMAGES[:, None]).all(axis=(1, 2, 3, 4))
    mirrored = (upright == IMAGES[:, None, :, ::-1]).all(axis=(1, 2, 3, 4))
    assert (same ^ mirrored).all()
    assert 16 < mirrored.sum() < 48


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(2, 4), st.integers(0, 2**31 - 1))
def test_label_counts_quarter_turns_for_any_size_and_key(count, size, seed):
    images = IMAGES[:count, :size, :size]
    rotated, turns = jax.device_get(jax.jit(rotation_batch)(images, jax.random.key(seed)))
    for row, (image, turn) in enumerate(zip(rotated, turns, strict=True)):
        np.testing.assert_array_equal(image, Image.fromarray(rotated[row - turn]).rotate(90 * turn))


def test_key_and_the_global_index_decide_the_flips():
    complete, _ = rotation_batch(IMAGES, jax.random.key(0))
    assert (
        rotation_batch(IMAGES[32:], jax.random.key(0), first_index=32)[0] == complete[128:]
    ).all()
    assert (rotation_batch(IMAGES, jax.random.key(1))[0] != complete).any()
    assert (rotation_batch(IMAGES, jax.random.key(0), flip=False)[0][::4] == IMAGES).all()


def test_images_must_be_square():
    with pytest.raises(ValueError, match=r"got \(64, 4, 5, 3\)"):
        rotation_batch(IMAGES[:, :4], jax.random.key(0))

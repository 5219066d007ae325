"""The second pass on the attended region."""

import jax
import numpy as np
from PIL import Image

from ieam_jax.models.zoom import locate_attended_region
from ieam_jax.utils.resampling import resized_crop


def test_region_surrounds_the_attended_patches():
    attention = np.full((16, 16), 0.01)
    attention[2:8, 8:16] = 1
    corner, extent = jax.jit(locate_attended_region)(attention)
    # The deviation of n adjacent patches is √((n² - 1) / 12).
    np.testing.assert_allclose(extent, 4.4 * np.sqrt([35 / 12, 63 / 12]) / 16, atol=2e-3)
    np.testing.assert_allclose(corner, [5 / 16 - extent[0] / 2, 1 - extent[1]], atol=2e-3)
    corner, extent = jax.jit(locate_attended_region)(np.ones((16, 16)))
    assert (corner.tolist(), extent.tolist()) == ([0, 0], [1, 1])


def test_enlarged_fractional_box_matches_pillow():
    image = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    corner, extent = np.array([1.05, 2.6]), np.array([4.3, 5.2])
    actual = jax.jit(resized_crop, static_argnums=3)(image, corner, extent, 16)
    box = (*corner[::-1], *(corner + extent)[::-1])
    expected = np.array(Image.fromarray(image).resize((16, 16), Image.BILINEAR, box))
    assert np.isfinite(actual).all()
    assert np.abs(actual - expected)[4:-4, 4:-4].max() < 1.5  # Pillow reads past the box.

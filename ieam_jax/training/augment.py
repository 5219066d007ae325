"""Data augmentation on the device."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Shaped, UInt8

from ieam_jax.kernels import batching
from ieam_jax.runtime import prng
from ieam_jax.utils.resampling import resized_crop

_MAX_ASPECT_RATIO = 4 / 3
_CROP_ATTEMPTS = 10
_LUMA = (0.299, 0.587, 0.114)


def random_flip(
    images: Shaped[Array, "batch height width channels"], key: Array, first_index: ArrayLike = 0
) -> Shaped[Array, "batch height width channels"]:
    """Flips each image horizontally with probability 1/2.

    An image's draw depends on its index in the global batch, which starts at `first_index` here.
    """
    flips = jax.vmap(jax.random.bernoulli)(prng.split_per_image(key, len(images), first_index))
    return jnp.where(flips[:, None, None, None], images[:, :, ::-1], images)


def crop_and_jitter(
    canvases: UInt8[Array, "batch height width 3"],
    shapes: Int[Array, "batch 2"],
    keys: Array,
    size: int,
    min_area: float,
    jitter: float,
) -> Float[Array, "batch size size 3"]:
    """A random resized crop with random colors, of the image in each canvas's top left corner."""

    def sample_parameters(key: Array, shape: Array) -> tuple[Array, Array, Array]:
        box_key, color_key = jax.random.split(key)
        factors = 1 + jitter * jax.random.uniform(color_key, (3,), float, -1, 1)
        return *sample_crop_box(box_key, shape, min_area), factors

    def augment_image(canvas: Array, corner: Array, extent: Array, factors: Array) -> Array:
        return jitter_colors(resized_crop(canvas, corner, extent, size), *factors)

    return batching.map_images(augment_image, canvases, *jax.vmap(sample_parameters)(keys, shapes))


def sample_crop_box(
    key: Array, shape: Int[Array, " 2"], min_area: float
) -> tuple[Int[Array, " 2"], Int[Array, " 2"]]:
    """A box's corner and extent, as (row, column), drawn as torchvision's RandomResizedCrop does.

    It is the first of ten attempts that fits, or else the largest central box of a permitted shape.
    """
    area, aspect, offset = jax.random.uniform(key, (3, _CROP_ATTEMPTS, 1))
    area = shape.prod() * (min_area + (1 - min_area) * area)
    ratio = jnp.exp((2 * aspect - 1) * math.log(_MAX_ASPECT_RATIO) * jnp.array([-1, 1]))
    candidates = jnp.round(jnp.sqrt(area * ratio))
    fits = ((candidates > 0) & (candidates <= shape)).all(axis=1)
    extent = jnp.where(
        fits.any(),
        candidates[fits.argmax()],
        jnp.minimum(shape, jnp.round(shape[::-1] * _MAX_ASPECT_RATIO)),
    )
    corner = jnp.where(fits.any(), offset[:2, 0] * (shape - extent + 1), (shape - extent) / 2)
    return corner.astype(int), extent.astype(int)


def jitter_colors(
    image: Float[Array, "height width 3"], brightness: Array, contrast: Array, saturation: Array
) -> Float[Array, "height width 3"]:
    """Pillow's three enhancements in sequence, on values from 0 to 255."""

    def blend(start: ArrayLike, image: Array, factor: Array) -> Array:
        return jnp.clip(start + factor * (image - start), 0, 255)

    def to_grayscale(image: Array) -> Array:
        red, green, blue = (weight * image[..., [index]] for index, weight in enumerate(_LUMA))
        return red + green + blue

    image = blend(0, image, brightness)
    image = blend(to_grayscale(image).mean(), image, contrast)
    return blend(to_grayscale(image), image, saturation)

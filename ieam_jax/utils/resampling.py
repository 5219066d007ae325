"""Resampling images on the device."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Real


def resized_crop(
    image: Real[Array, "height width 3"],
    corner: Real[Array, " 2"],
    extent: Real[Array, " 2"],
    size: int,
) -> Float[Array, "size size 3"]:
    """The box, resampled as by Pillow's bilinear filter."""

    def compute_weights(axis: int) -> Float[Array, "size pixels"]:
        step, centers = extent[axis] / size, jnp.arange(image.shape[axis]) - corner[axis] + 0.5
        distances = jnp.abs((jnp.arange(size)[:, None] + 0.5) * step - centers)
        inside = (centers > 0) & (centers < extent[axis])
        triangles = jnp.maximum(1 - distances / jnp.maximum(step, 1), 0) * inside
        return triangles / triangles.sum(axis=1, keepdims=True)

    # Both matmuls contract the leading axis, so only the small result is transposed.
    rows = jnp.einsum("yxc,ry->xcr", image.astype(jnp.float32), compute_weights(0))
    return jnp.einsum("sx,xcr->rsc", compute_weights(1), rows)


def resize_images(
    images: Real[Array, "batch height width 3"], size: int
) -> Real[Array, "batch size size 3"]:
    if images.shape[1:3] == (size, size):
        return images
    corner, extent = jnp.zeros(2), jnp.array(images.shape[1:3])
    return jax.vmap(lambda image: resized_crop(image, corner, extent, size))(images)

"""The rotation task: the paper's "implicit attention"."""

import einops
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Int, Shaped

from ieam_jax.config.zero_shot_schema import ANGLES
from ieam_jax.runtime import prng
from ieam_jax.training.augment import random_flip


def rotation_batch(
    images: Shaped[Array, "batch size size channels"],
    key: Array,
    *,
    flip: bool = True,
    first_index: ArrayLike = 0,
) -> tuple[Shaped[Array, "4*batch size size channels"], Int[Array, " 4*batch"]]:
    """Each image at all four angles, and for each the quarter turns made anticlockwise.

    Args:
        images: square images.
        key: decides which images are flipped.
        flip: whether any are.
        first_index: the first image's index in the global batch.
    """
    if images.ndim != 4 or images.shape[1] != images.shape[2]:
        raise ValueError(
            f"Expected images of shape (batch, size, size, channels), got {images.shape}."
        )
    if flip:  # Flipping afterwards would swap 90 and 270 degrees.
        images = random_flip(images, key, first_index)
    rotated = [jnp.rot90(images, turns, axes=(1, 2)) for turns in range(ANGLES)]
    labels = jnp.tile(jnp.arange(ANGLES), len(images))
    return einops.rearrange(rotated, "turns batch y x c -> (batch turns) y x c"), labels


def draw_quarter_turns(count: int, key: Array, first_index: ArrayLike) -> Int[Array, " count"]:
    keys = prng.split_per_image(key, count, first_index)
    return jax.vmap(lambda key: jax.random.randint(key, (), 0, ANGLES))(keys)


def count_flips(flip: bool) -> int:
    """The variants of an image at one angle."""
    return 2 if flip else 1


def orient_images(
    images: Shaped[Array, "batch size size channels"],
    variants: Int[Array, " batch"],
    *,
    flip: bool,
) -> Shaped[Array, "batch size size channels"]:
    """Variant `quarter_turns * count_flips(flip) + is_flipped` of each image."""
    turns, is_flipped = jnp.divmod(variants[:, None, None, None], count_flips(flip))
    images = jnp.where(is_flipped, images[:, :, ::-1], images)
    rotated = [jnp.rot90(images, count, axes=(1, 2)) for count in range(ANGLES)]
    return lax.select_n(jnp.broadcast_to(turns, images.shape), *rotated)


def draw_flips(count: int, key: Array, first_index: ArrayLike) -> Int[Array, " count"]:
    """1 for each of `count` images that `random_flip` flips with these arguments, else 0."""
    probes = jnp.broadcast_to(jnp.arange(2)[:, None], (count, 1, 2, 1))
    return random_flip(probes, key, first_index)[:, 0, 0, 0]

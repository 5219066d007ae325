"""Random keys that do not depend on how a batch is split over devices."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def split_per_image(key: Array, count: int, first_index: ArrayLike = 0) -> Array:
    """A key for each of `count` images, by its index in the global batch."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first_index + jnp.arange(count))

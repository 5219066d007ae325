"""The region of an image that a transformer attends to."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

# In deviations of the attended patches' coordinates. A uniform ellipse reaches 2 from its center.
_RADIUS = 2.2
_MIN_EXTENT = 0.3


def locate_attended_region(
    attention: Float[Array, "rows columns"],
) -> tuple[Float[Array, " 2"], Float[Array, " 2"]]:
    """A box's corner and extent, as fractions of the image's height and width.

    It is continuous in `attention`, so rounding cannot move it by a patch.
    """
    # The root keeps a few strongly attended patches, such as a head, from deciding the box.
    weights = jnp.sqrt(jnp.maximum(attention / attention.mean() - 1, 0) + 1e-8)
    weights /= weights.sum()
    centers, deviations = [], []
    for shares in weights.sum(axis=1), weights.sum(axis=0):
        coordinates = (jnp.arange(len(shares)) + 0.5) / len(shares)
        centers.append(center := (shares * coordinates).sum())
        deviations.append(jnp.sqrt((shares * jnp.square(coordinates - center)).sum()))
    extent = jnp.clip(2 * _RADIUS * jnp.stack(deviations), _MIN_EXTENT, 1)
    return jnp.clip(jnp.stack(centers) - extent / 2, 0, 1 - extent), extent

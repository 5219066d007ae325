"""Linear algebra that the heads share."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def project_to_span(
    rows: Float[Array, "images features"],
) -> tuple[Float[Array, "images rank"], Float[Array, "rank features"]]:
    """Coordinates of the rows, and the orthonormal basis that they refer to.

    Gradient descent on a linear classifier never leaves the span of its start and its inputs, and
    is the same in any orthonormal basis. So it can run in 30 dimensions instead of 1,600.
    """
    basis, coordinates = jnp.linalg.qr(rows.T)
    return coordinates.T, basis.T

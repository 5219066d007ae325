"""What a convolution or a local attention layer computes from its output, before batch norm."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ieam_jax.kernels import pooling

# The output, pooled if signs were given, and each channel's mean and mean square before pooling.
Outputs = tuple[Float[Array, "batch rows columns channels"], Float[Array, "2 channels"]]


def apply(
    y: Array, pool_signs: Array | None, max_pool: Callable[..., Array] = pooling.OPERATION
) -> Outputs:
    values, axes = y.astype(jnp.float32), tuple(range(y.ndim - 1))
    moments = jnp.stack([values.mean(axes), jnp.square(values).mean(axes)])
    if pool_signs is None:
        return y, moments
    return max_pool(y, pool_signs, window=2, stride=2, padding=0), moments

"""XLA's windowed reduction."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


def get_factors(x: Array, signs: Array | None) -> Array:
    """-1 in the channels that take their minimum, and 1 in the others."""
    return jnp.ones((), x.dtype) if signs is None else jnp.where(signs < 0, -1, 1).astype(x.dtype)


def apply(x: Array, signs: Array | None, *, window: int, stride: int, padding: int) -> Array:
    factors, margins = get_factors(x, signs), [(padding, padding)] * 2
    return factors * nn.max_pool(factors * x, (window, window), (stride, stride), margins)

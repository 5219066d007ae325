"""The textbook formula."""

import jax.numpy as jnp
from jax import Array

from ieam_jax.kernels.normalization import EPSILON


def apply(x: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
    rows = x.astype(jnp.float32)
    mean, variance = rows.mean(-1, keepdims=True), rows.var(-1, keepdims=True)
    return ((rows - mean) / jnp.sqrt(variance + EPSILON) * scale + bias).astype(x.dtype), x

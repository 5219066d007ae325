"""The target's dense layers, around a GELU whose backward pass keeps only its input."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels import dense
from ieam_jax.kernels.mlp import Layer


def apply(x: Array, first: Layer, second: Layer, **options: Any) -> Array:
    return dense.OPERATION(_gelu(dense.OPERATION(x, *first, **options)), *second, **options)


@jax.custom_vjp
def _gelu(x: Array) -> Array:
    return (x * (0.5 + 0.5 * lax.erf(x.astype(jnp.float32) * math.sqrt(0.5)))).astype(x.dtype)


def _gelu_backward(residual: Array, dy: Array) -> tuple[Array]:
    x = residual.astype(jnp.float32)
    # Written unlike the forward pass, or XLA would store that pass's erf in fp32 to reuse here.
    cdf = 0.5 - 0.5 * lax.erf(x * -math.sqrt(0.5))
    density = jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return ((dy * (cdf + x * density)).astype(dy.dtype),)


_gelu.defvjp(lambda x: (_gelu(x), x), _gelu_backward)

"""A backward pass that keeps only the normalized rows, in the input's dtype."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels.normalization import EPSILON

Mean = Callable[[Array], Array]


def _compute_row_means(x: Array) -> Array:
    return x.mean(-1, keepdims=True, dtype=jnp.float32)


def normalize(x: Array, mean: Mean = _compute_row_means) -> tuple[Array, Array]:
    """The rows with mean 0 and variance 1, and their inverse standard deviations."""
    centered = x - mean(x)
    inverse_deviation = lax.rsqrt(mean(centered * centered) + EPSILON)
    return centered * inverse_deviation, inverse_deviation


def compute_input_gradient(
    normalized: Array, inverse_deviation: Array, cotangent: Array, mean: Mean = _compute_row_means
) -> Array:
    """The gradient of `normalize`."""
    # The output is invariant to shifting and scaling a row, so the gradient has no component along
    # the vector of ones or along the row.
    radial = normalized * mean(cotangent * normalized)
    return inverse_deviation * (cotangent - mean(cotangent) - radial)


def apply(x: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
    return _layer_norm(x, scale, bias), x


@jax.custom_vjp
def _layer_norm(x: Array, scale: Array, bias: Array) -> Array:
    return _forward(x, scale, bias)[0]


def _forward(x: Array, scale: Array, bias: Array) -> tuple[Array, tuple]:
    normalized, inverse_deviation = normalize(x)
    y = (normalized * scale + bias).astype(x.dtype)
    return y, (normalized.astype(x.dtype), inverse_deviation, scale)


def _backward(residuals: tuple, dy: Array) -> tuple[Array, Array, Array]:
    normalized, inverse_deviation, scale = residuals
    dx = compute_input_gradient(normalized, inverse_deviation, dy * scale)
    dscale, dbias = (x.sum(0, dtype=jnp.float32) for x in (dy * normalized, dy))
    return dx.astype(dy.dtype), dscale, dbias


_layer_norm.defvjp(_forward, _backward)

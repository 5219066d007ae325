"""Batched matmuls, with a backward pass that keeps one matrix of weights, in the inputs' dtype."""

import functools
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ieam_jax.kernels.matmul import contract

F32 = jnp.float32
# Marks the arrays that a target may prefer to store, and not to fuse into their consumers.
Materialize = Callable[[Array], Array]


def _identity(x: Array) -> Array:
    return x


def apply(
    query: Array,
    key: Array,
    value: Array,
    *,
    precision: lax.Precision | None,
    materialize: Materialize = _identity,
) -> Array:
    inputs = (einops.rearrange(x, "b t h d -> (b h) t d") for x in (query, key, value))
    y = _attend(precision, materialize, *inputs)
    return einops.rearrange(y, "(b h) t d -> b t h d", b=len(query))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    precision: lax.Precision | None, materialize: Materialize, *inputs: Array
) -> Float[Array, "all_heads queries depth"]:
    return _forward(precision, materialize, *inputs)[0]


def _forward(
    precision: lax.Precision | None, materialize: Materialize, *inputs: Array
) -> tuple[Array, tuple]:
    query, key, value = map(materialize, inputs)
    dtype, scale = query.dtype, query.shape[-1] ** -0.5
    logits = materialize(contract("hqd,hkd->hqk", query, key, F32, precision))
    weights = materialize(jnp.exp((logits - logits.max(-1, keepdims=True)) * scale).astype(dtype))
    # Dividing the output by the sum saves a pass over the much larger matrix of weights.
    inverse_sum = 1 / weights.sum(-1, keepdims=True, dtype=F32)
    y = (contract("hqk,hkd->hqd", weights, value, F32, precision) * inverse_sum).astype(dtype)
    return y, (query, key, value, weights, inverse_sum, y)


def _backward(
    precision: lax.Precision | None, materialize: Materialize, residuals: tuple, dy: Array
) -> tuple[Array, Array, Array]:
    query, key, value, weights, inverse_sum, y = residuals
    dtype, scale = query.dtype, query.shape[-1] ** -0.5
    # The gradient of a logit is its probability times dy · (its value - y).
    dy = materialize((dy * inverse_sum).astype(dtype))
    dy_value = materialize(contract("hqd,hkd->hqk", dy, value, F32, precision))
    dy_y = (dy.astype(F32) * y).sum(-1, keepdims=True)
    dlogits = materialize((weights * (dy_value - dy_y) * scale).astype(dtype))
    return (
        contract("hqk,hkd->hqd", dlogits, key, dtype, precision),
        contract("hqk,hqd->hkd", dlogits, query, dtype, precision),
        contract("hqk,hqd->hkd", weights, dy, dtype, precision),
    )


_attend.defvjp(_forward, _backward)

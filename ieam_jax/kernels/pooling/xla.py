"""Strided slices, whose gradient is a gather. XLA's own scatters, which a GPU does atomically."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels.pooling import indices, reference


def apply(x: Array, signs: Array | None, *, window: int, stride: int, padding: int) -> Array:
    factors = reference.get_factors(x, signs)
    return factors * _max_pool(x.shape, window, stride, padding, factors * x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _max_pool(shape: tuple[int, ...], window: int, stride: int, padding: int, x: Array) -> Array:
    return _forward(shape, window, stride, padding, x)[0]


def _forward(
    shape: tuple[int, ...], window: int, stride: int, padding: int, x: Array
) -> tuple[Array, Array]:
    margins = [(0, 0)] * (x.ndim - 3) + [(padding, padding)] * 2 + [(0, 0)]
    x = jnp.pad(x, margins, constant_values=-jnp.inf)
    height, width = (size - window + 1 for size in x.shape[-3:-1])
    maximum, index = indices.find_maximum(
        [
            x[..., row : row + height : stride, column : column + width : stride, :]
            for row, column in itertools.product(range(window), repeat=2)
        ]
    )
    return maximum, index.astype(jnp.int8)


def _backward(
    shape: tuple[int, ...], window: int, stride: int, padding: int, index: Array, dy: Array
) -> tuple[Array]:
    def spread(offsets: tuple[int, int]) -> Array:
        config = [(0, 0, 0)] * len(shape)
        for axis, offset in zip((-3, -2), offsets, strict=True):
            before, extent = offset - padding, (dy.shape[axis] - 1) * stride + 1
            config[axis] = before, shape[axis] - before - extent, stride - 1
        selected = jnp.where(index == offsets[0] * window + offsets[1], dy, 0)
        return lax.pad(selected, jnp.zeros((), dy.dtype), config)

    offsets = itertools.product(range(window), range(window))
    return (functools.reduce(jnp.add, map(spread, offsets)),)


_max_pool.defvjp(_forward, _backward)

"""A matmul whose operands are rounded to fp8 in both passes.

Activations and kernels have fixed scales, so an image's result does not depend on its batch, and
the casts fuse with their producers. Gradients span more binades, and are scaled by their maximum.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# Kernel entries from 0.001 to 28 then keep all three mantissa bits of e4m3.
_KERNEL_SCALE = 16.0

# Takes an einsum's spec, two fp8 operands and the result's dtype.
Contract = Callable[[str, Array, Array, DTypeLike], Array]


def _saturate(x: Array, dtype: DTypeLike) -> Array:
    limit = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -limit, limit).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(contract: Contract, x: Array, kernel: Array) -> Array:
    return _forward(contract, x, kernel)[0]


def _forward(contract: Contract, x: Array, kernel: Array) -> tuple[Array, tuple]:
    x8 = _saturate(x, jnp.float8_e4m3fn)
    kernel8 = _saturate(kernel.astype(x.dtype) * _KERNEL_SCALE, jnp.float8_e4m3fn)
    y = contract("ni,io->no", x8, kernel8, x.dtype) * (1 / _KERNEL_SCALE)
    return y, (x8, kernel8, jnp.zeros(0, kernel.dtype))


def _backward(contract: Contract, residuals: tuple, dy: Array) -> tuple[Array, Array]:
    x8, kernel8, kernel_like = residuals
    # The column maxima share a pass over dy with the bias gradient's column sums. A power of two
    # adds no rounding, and e5m2 reaches 1.75 · 2**15.
    peak = jnp.abs(dy).astype(jnp.float32).max(axis=0).max()
    step = jnp.ldexp(jnp.float32(1), jnp.frexp(jnp.maximum(peak, 1e-30))[1] - 15)
    dy8 = _saturate(dy * (1 / step), jnp.float8_e5m2)
    dx = contract("no,io->ni", dy8, kernel8, dy.dtype) * (step / _KERNEL_SCALE).astype(dy.dtype)
    dkernel = contract("ni,no->io", x8, dy8, jnp.float32) * step
    return dx, dkernel.astype(kernel_like.dtype)


matmul.defvjp(_forward, _backward)

"""The textbook formula. It emulates fp8 by rounding the operands and casting them back."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ieam_jax.kernels.dense import quantization


def apply(
    x: Array, kernel: Array, bias: Array, *, precision: lax.Precision | None, fp8: bool
) -> Array:
    if fp8:
        return quantization.matmul(_contract_upcast, x, kernel) + bias.astype(x.dtype)
    return (jnp.matmul(x, kernel.astype(x.dtype), precision=precision) + bias).astype(x.dtype)


def _contract_upcast(spec: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    return jnp.einsum(spec, left.astype(dtype), right.astype(dtype))

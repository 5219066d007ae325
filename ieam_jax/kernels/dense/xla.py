"""A backward pass without transposes or casts: the kernel's gradient leaves its matmul in fp32."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from ieam_jax.kernels.dense import quantization
from ieam_jax.kernels.matmul import contract
from ieam_jax.runtime import targets


def is_supported(target: targets.Target, *_: object, precision: object, fp8: bool) -> bool:
    return not fp8 or target.compute_capability >= targets.ADA


def apply(
    x: Array, kernel: Array, bias: Array, *, precision: lax.Precision | None, fp8: bool
) -> Array:
    y = (
        quantization.matmul(_contract_fp8, x, kernel)
        if fp8
        else matmul(precision, x, kernel, x.dtype)
    )
    return add_bias(y, bias)


def _contract_fp8(spec: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    left_axes, right_axes, result_axes = spec.replace("->", ",").split(",")
    (axis,) = set(left_axes) - set(result_axes)
    dimensions = ((left_axes.index(axis),), (right_axes.index(axis),)), ((), ())
    # fp8 matmuls contract the minor axes. Left alone, XLA would transpose the optimizer's state.
    left, right = (with_layout_constraint(x, Layout((0, 1))) for x in (left, right))
    return lax.dot_general(left, right, dimensions, preferred_element_type=dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def matmul(precision: lax.Precision | None, x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """x · kernel as `dtype`. In both passes, the operands have the dtype of `x`."""
    return contract("ni,io->no", x, kernel, dtype, precision)


def compute_gradients(
    precision: lax.Precision | None, dtype: DTypeLike, residuals: tuple, dy: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    dkernel = contract("ni,no->io", x, dy, jnp.float32, precision)
    dx = contract("no,io->ni", dy.astype(x.dtype), kernel, x.dtype, precision)
    return dx, dkernel.astype(kernel.dtype)


matmul.defvjp(lambda *inputs: (matmul(*inputs), inputs[1:3]), compute_gradients)


@jax.custom_vjp
def add_bias(y: Array, bias: Array) -> Array:
    """Adds in the dtype of `y`, as a matmul's epilogue can, and sums the gradient in fp32."""
    return y + bias.astype(y.dtype)


add_bias.defvjp(
    lambda y, bias: (add_bias(y, bias), None), lambda _, dy: (dy, dy.sum(0, dtype=jnp.float32))
)

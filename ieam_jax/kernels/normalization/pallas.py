"""One GPU kernel for each pass, in which a warpgroup holds a row in its registers.

The backward kernel also adds the residual connection's gradient, and sums the parameters'.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ieam_jax.kernels import mosaic
from ieam_jax.kernels.normalization import xla
from ieam_jax.runtime.targets import Target

F32 = jnp.float32
_MAX_WIDTH = 4096
_MAX_PROGRAMS = 6 * mosaic.CORE_COUNT  # About as many as the registers let run at once.


def is_supported(target: Target, x: Array, *_: Array) -> bool:
    width = x.shape[1]
    return (
        mosaic.is_available(target) and width % mosaic.WARPGROUP_SIZE == 0 and width <= _MAX_WIDTH
    )


def _compute_mean(row: Array) -> Array:
    return row.sum() * (1 / len(row))


def _get_grid(x: Array) -> tuple[int, int]:
    """The number of programs, and of rows for each."""
    row_count = pl.cdiv(len(x), _MAX_PROGRAMS)
    return pl.cdiv(len(x), row_count), row_count


def _fold_rows(x: Array, program: Array, step: Callable[[Array, Any], Any], initial: Any) -> Any:
    """Folds `step(row, carry)` over the program's rows."""
    count = _get_grid(x)[1]

    def step_if_inside(index: Array, carry: Any) -> Any:
        row = program * count + index
        return lax.cond(row < len(x), lambda: step(row, carry), lambda: carry)

    return lax.fori_loop(0, count, step_if_inside, initial)


@jax.custom_vjp
def apply(x: Array, scale: Array, bias: Array) -> tuple[Array, Array]:
    def body(indices: list[Array], x_ref: Any, scale_ref: Any, bias_ref: Any, y_ref: Any) -> None:
        scale, bias = scale_ref[...], bias_ref[...]

        def step(row: Array, carry: None) -> None:
            normalized, _ = xla.normalize(x_ref[row].astype(F32), _compute_mean)
            y_ref[row] = (normalized * scale + bias).astype(x.dtype)

        _fold_rows(x, indices[0], step, None)

    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
    kernel = mosaic.create_kernel(
        body, f"layer_norm_forward_{len(x)}", _get_grid(x)[:1], outputs, infer_layouts=True
    )
    return kernel(x, scale, bias)[0], x


def _backward(residuals: tuple, cotangents: tuple) -> tuple[Array, Array, Array]:
    x, scale = residuals

    def body(indices: list[Array], scale_ref: Any, *refs: Any) -> None:
        *input_refs, dx_ref, sums_ref = refs
        scale = scale_ref[...]

        def step(row: Array, sums: list[Array]) -> list[Array]:
            values, dy, dresidual = (ref[row].astype(F32) for ref in input_refs)
            normalized, inverse_deviation = xla.normalize(values, _compute_mean)
            dx = xla.compute_input_gradient(
                normalized, inverse_deviation, dy * scale, _compute_mean
            )
            dx_ref[row] = (dx + dresidual).astype(x.dtype)
            return [sums[0] + dy * normalized, sums[1] + dy]

        for index, total in enumerate(_fold_rows(x, indices[0], step, [0 * scale] * 2)):
            sums_ref[indices[0], index] = total

    grid = _get_grid(x)[:1]
    outputs = [
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((*grid, 2, len(scale)), F32),
    ]
    kernel = mosaic.create_kernel(
        body, f"layer_norm_backward_{len(x)}", grid, outputs, infer_layouts=True
    )
    dx, sums = kernel(scale, x, *cotangents)
    return dx, *sums.sum(axis=0)


apply.defvjp(lambda x, scale, bias: (apply(x, scale, bias), (x, scale)), _backward)

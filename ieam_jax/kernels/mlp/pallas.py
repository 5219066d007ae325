"""Hopper matmuls with the GELU in their epilogues, so no elementwise kernel reads the hidden layer.

The forward kernel writes the GELU and its derivative. The backward kernel multiplies by that, and
sums the bias's gradient. Two programs share a multiprocessor, so one's epilogue overlaps the
other's matmul. The remaining matmuls are the library's.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ieam_jax.kernels import mosaic
from ieam_jax.kernels.dense import xla as dense
from ieam_jax.kernels.matmul import contract
from ieam_jax.kernels.mlp import Layer
from ieam_jax.runtime import targets

BF16, F32 = jnp.bfloat16, jnp.float32
_TILE, _DEPTH = 128, 64
_STAGES = 3  # Of 32 KiB each, so that two programs fit in shared memory.
_ROW_ALIGNMENT = 8  # Of the tiles that the copy engine moves.

# The normal distribution's tail is its density times a polynomial in 1 / (1 + 0.2316419 |x|), to
# within 7.5e-8 (Abramowitz and Stegun, 26.2.17). It shares the exponential with the derivative.
_TAIL_RATE = 0.2316419
_TAIL_TERMS = 1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530


def is_supported(
    target: targets.Target, x: Array, first: Layer, second: Layer, **options: Any
) -> bool:
    has_wgmma = target.platform == "cpu" or target.compute_capability == targets.HOPPER
    (inputs, hidden), outputs = first[0].shape, second[0].shape[1]
    remainders = len(x) % _ROW_ALIGNMENT, hidden % _TILE, inputs % _DEPTH, outputs % _DEPTH
    is_tileable = len(x) >= _TILE and not any(remainders)
    return has_wgmma and is_tileable and x.dtype == BF16 and not options["fp8"]


def apply(x: Array, first: Layer, second: Layer, **_: Any) -> Array:
    return dense.add_bias(_mlp(x, *first, second[0]), second[1])


def compute_gelu(x: Array) -> tuple[Array, Array]:
    """The GELU and its derivative."""
    density = jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    t = lax.rsqrt(jnp.square(1 + _TAIL_RATE * jnp.abs(x)))  # A division takes more instructions.
    polynomial = _TAIL_TERMS[0] * t + _TAIL_TERMS[1]
    for term in _TAIL_TERMS[2:]:
        polynomial = polynomial * t + term
    tail = density * t * polynomial
    cdf = jnp.where(x < 0, tail, 1 - tail)
    return x * cdf, cdf + x * density


class _Tile:
    """A program's part of the hidden layer. The last row of tiles overlaps the one before."""

    def __init__(self, indices: list[Array], row_count: int) -> None:
        self.row_index, start = indices[0], indices[0] * _TILE
        first_row = jnp.minimum(start, row_count - _TILE)
        self.overlap = start - first_row
        self.rows = pl.ds(pl.multiple_of(first_row, _ROW_ALIGNMENT), _TILE)
        self.columns = pl.ds(indices[1] * _TILE, _TILE)

    def multiply(self, left: Any, right: Any, *, is_transposed: bool) -> Array:
        """The tile of left · right, or of left · rightᵀ."""

        def accumulate(accumulator: Any) -> Array:
            def step(_: Any, left_block: Any, right_block: Any) -> None:
                plgpu.wgmma(
                    accumulator, left_block, right_block.T if is_transposed else right_block
                )
                plgpu.wgmma_wait(1)

            by_row = plgpu.BlockSpec((_TILE, _DEPTH), lambda k: (0, k), delay_release=1)
            by_column = plgpu.BlockSpec((_DEPTH, _TILE), lambda k: (k, 0), delay_release=1)
            plgpu.emit_pipeline(
                step,
                grid=(left.shape[1] // _DEPTH,),
                in_specs=[by_row, by_row if is_transposed else by_column],
                max_concurrent_steps=_STAGES,
            )(
                left.at[self.rows],
                right.at[self.columns] if is_transposed else right.at[:, self.columns],
            )
            return accumulator[...]

        product = pl.run_scoped(accumulate, plgpu.ACC((_TILE, _TILE), F32))
        plgpu.commit_smem()  # All warps have then left the memory that the epilogue reuses.
        return product

    def write(self, buffers: list[Any], outputs: list[Any]) -> None:
        plgpu.commit_smem()
        for buffer, output in zip(buffers, outputs, strict=True):
            plgpu.copy_smem_to_gmem(buffer, output.at[self.rows, self.columns])
        plgpu.wait_smem_to_gmem(0)


def _launch(body: Callable[..., None], name: str, outputs: list, *inputs: Array) -> list[Array]:
    rows, hidden = outputs[0].shape
    grid = pl.cdiv(rows, _TILE), hidden // _TILE
    return mosaic.create_kernel(
        lambda indices, *refs: body(_Tile(indices, rows), *refs),
        f"{name}_{rows}",
        grid,
        outputs,
        infer_layouts=True,
    )(*inputs)


def _compute_hidden(x: Array, kernel: Array, bias: Array, output_count: int) -> list[Array]:
    """The hidden layer, and as a second output the GELU's derivative."""

    def body(tile: _Tile, x: Any, kernel: Any, bias: Any, *outputs: Any) -> None:
        product = tile.multiply(x, kernel, is_transposed=False)
        row = plgpu.load(
            bias.at[tile.columns], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False
        )
        results = compute_gelu(product + lax.broadcast_in_dim(row, product.shape, [1]))

        def run_epilogue(*buffers: Any) -> None:
            for buffer, result in zip(buffers, results, strict=False):
                buffer[...] = result.astype(BF16)
            tile.write(list(buffers), list(outputs))

        pl.run_scoped(run_epilogue, *[plgpu.SMEM(product.shape, BF16)] * output_count)

    outputs = [jax.ShapeDtypeStruct((len(x), len(bias)), BF16)] * output_count
    return _launch(body, "mlp_forward", outputs, x, kernel, bias)


def _compute_hidden_gradient(dy: Array, kernel: Array, slopes: Array) -> tuple[Array, Array]:
    """The gradient before the GELU, and its column sums."""

    def body(tile: _Tile, dy: Any, kernel: Any, slopes: Any, output: Any, sums: Any) -> None:
        product = tile.multiply(dy, kernel, is_transposed=True)

        def run_epilogue(buffer: Any, barrier: Any) -> None:
            plgpu.copy_gmem_to_smem(slopes.at[tile.rows, tile.columns], buffer, barrier)
            plgpu.barrier_wait(barrier)
            gradient = product * buffer[...].astype(F32)
            buffer[...] = gradient.astype(BF16)
            row = plgpu.broadcasted_iota(jnp.int32, product.shape, 0, layout=plgpu.Layout.WGMMA)
            sums[tile.row_index, tile.columns] = jnp.where(row >= tile.overlap, gradient, 0.0).sum(
                0
            )
            tile.write([buffer], [output])

        pl.run_scoped(run_epilogue, plgpu.SMEM(product.shape, BF16), plgpu.Barrier())

    sums_shape = jax.ShapeDtypeStruct((pl.cdiv(len(dy), _TILE), len(kernel)), F32)
    outputs = [jax.ShapeDtypeStruct(slopes.shape, BF16), sums_shape]
    gradient, sums = _launch(body, "mlp_backward", outputs, dy, kernel, slopes)
    return gradient, sums.sum(axis=0)


@jax.custom_vjp
def _mlp(x: Array, first: Array, bias: Array, second: Array) -> Array:
    (hidden,) = _compute_hidden(x, first.astype(BF16), bias, 1)
    return contract("ni,io->no", hidden, second, BF16, None)


def _forward(x: Array, first: Array, bias: Array, second: Array) -> tuple[Array, tuple]:
    hidden, slopes = _compute_hidden(x, first.astype(BF16), bias, 2)
    return contract("ni,io->no", hidden, second, BF16, None), (x, first, second, hidden, slopes)


def _backward(residuals: tuple, dy: Array) -> tuple[Array, ...]:
    x, first, second, hidden, slopes = residuals
    dhidden, dbias = _compute_hidden_gradient(dy, second.astype(BF16), slopes)
    dx, dfirst = dense.compute_gradients(None, BF16, (x, first), dhidden)
    return dx, dfirst, dbias, dense.compute_gradients(None, BF16, (hidden, second), dy)[1]


_mlp.defvjp(_forward, _backward)

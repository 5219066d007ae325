"""Runs a Pallas program on each tile of a batch, on a GPU, on a TPU or in the CPU's interpreter.

Arrays are shaped (height, width, images, channels). A program computes on vectors that hold one
pixel of a group of images, so neighbors are separate vectors, and no lane reads from another.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ieam_jax.kernels import mosaic

_PROGRAMS_AT_ONCE = 2 * mosaic.CORE_COUNT  # A GPU's registers hold two per multiprocessor.
# A v5e has 16 MiB of VMEM. Tiles are double-buffered, and the program spills its vectors there.
_TPU_TILE_BYTES = 5 * 2**20
_TPU_LANES = 128


def get_group_size(platform: str) -> int:
    """With 64 channels, two images fill a GPU's warpgroup. Eight fill a TPU's sublanes."""
    return 8 if platform == "tpu" else 2


@dataclasses.dataclass(frozen=True)
class Operand:
    """An input, or an output's shape. Its tile is `stride` times smaller, plus a `halo`."""

    array: Any
    stride: int = 1
    halo: int = 0

    def get_extents(self, tile: Sequence[int]) -> list[int]:
        sizes = zip(tile, self.array.shape, strict=False)
        return [min(extent // self.stride + 2 * self.halo, size) for extent, size in sizes]


class View:
    """A program's access to an operand, by the coordinates of the whole image."""

    def __init__(
        self, ref: Any, shape: Sequence[int], origin: Sequence[Any], first_image: Any, group: int
    ) -> None:
        self._ref, self._shape, self._origin = ref, shape[:2], origin
        self._first_image, self._group = first_image, group

    def contains(self, row: Array, column: Array) -> Array:
        height, width = self._shape
        return ((row >= 0) & (row < height)) & ((column >= 0) & (column < width))

    def load(self, row: Array, column: Array, channels: slice = slice(None)) -> Array:
        """Zeros outside the image."""
        vector = self._ref[
            *self._locate(row, column), pl.ds(self._first_image, self._group), channels
        ]
        return jnp.where(self.contains(row, column), vector, 0.0)

    def load_scalars(self, row: Array, column: Array, channel: int) -> list[Array]:
        """One for each image of the group, from the nearest pixel inside the image."""
        pixel = self._locate(row, column)
        return [self._ref[*pixel, self._first_image + n, channel] for n in range(self._group)]

    def store(
        self, row: Array, column: Array, parts: Sequence[Array], condition: Any = True
    ) -> None:
        """Writes `parts` side by side, if the pixel is inside the image."""

        @pl.when(self.contains(row, column) & condition)
        def _() -> None:
            pixel = row - self._origin[0], column - self._origin[1]
            for index, part in enumerate(parts):
                channels = pl.ds(index * part.shape[1], part.shape[1])
                self._ref[*pixel, pl.ds(self._first_image, self._group), channels] = part

    def _locate(self, *pixel: Array) -> list[Array]:
        bounds = zip(pixel, self._shape, self._origin, strict=True)
        return [jnp.clip(index, 0, size - 1) - origin for index, size, origin in bounds]


def choose_tile(
    platform: str, operands: Sequence[Operand], cost: Callable[[int, int], float]
) -> tuple[int, int]:
    """Even numbers of rows and columns. `cost` gives the relative time of one program."""
    height, width, batch, _ = operands[0].array.shape
    group = get_group_size(platform)

    def count_bytes(tile: tuple[int, int]) -> int:
        return sum(
            4
            * group
            * math.prod(x.get_extents(tile))
            * pl.cdiv(x.array.shape[3], _TPU_LANES)
            * _TPU_LANES
            for x in operands
        )

    def estimate_time(tile: tuple[int, int]) -> tuple[float, float]:
        programs = pl.cdiv(height, tile[0]) * pl.cdiv(width, tile[1]) * batch // group
        if platform == "tpu":
            return max(count_bytes(tile), _TPU_TILE_BYTES), programs * cost(*tile)
        return 0, pl.cdiv(programs, _PROGRAMS_AT_ONCE) * cost(*tile)

    # More than 4 rows would not fit in a GPU's registers.
    tiles = [(rows, columns) for rows in (2, 4) for columns in range(2, width + 2, 2)]
    return min(tiles, key=estimate_time)


def launch(
    program: Callable[..., Sequence[Array]],
    name: str,
    platform: str,
    tile: tuple[int, int],
    constants: Sequence[Array],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    sum_count: int,
) -> list[Array]:
    """Calls `program(corner, constants, *views)` for each tile, and returns outputs and sums.

    Args:
        program: gets its tile's first row and column, the constants as a list of vectors, and a
            `View` of each input and output. It returns `sum_count` vectors.
        constants: arrays of shape (count, group, features).
        inputs: the first has the size of the image.

    Returns:
        The outputs, and the program's vectors summed over tiles and images.
    """
    (height, width, batch, _), vector = inputs[0].array.shape, constants[0].shape[1:]
    group, operands = vector[0], [*inputs, *outputs]
    grid = pl.cdiv(height, tile[0]), pl.cdiv(width, tile[1]), batch // group
    sums_shape = jax.ShapeDtypeStruct((sum_count, math.prod(grid) * group, vector[1]), jnp.float32)
    shapes, arrays = (
        [*(x.array for x in outputs), sums_shape],
        [*constants, *(x.array for x in inputs)],
    )

    def get_origin(operand: Operand, indices: Sequence[Array]) -> list[Array]:
        """Of the block in a TPU's VMEM. An input's stays inside the array."""
        origin = [
            index * (extent // operand.stride) for index, extent in zip(indices, tile, strict=False)
        ]
        if any(operand is output for output in outputs):
            return origin
        bounds = zip(origin, operand.array.shape, operand.get_extents(tile), strict=False)
        return [jnp.clip(start - operand.halo, 0, size - extent) for start, size, extent in bounds]

    def get_program_index(indices: Sequence[Array]) -> Array:
        return (indices[0] * grid[1] + indices[1]) * grid[2] + indices[2]

    def kernel(is_blocked: bool, indices: Sequence[Array], *refs: Any) -> None:
        vectors = [ref[n] for ref in refs[: len(constants)] for n in range(ref.shape[0])]
        views = [
            View(ref, x.array.shape, get_origin(x, indices), 0, group)
            if is_blocked
            else View(ref, x.array.shape, (0, 0), indices[2] * group, group)
            for x, ref in zip(operands, refs[len(constants) : -1], strict=True)
        ]
        corner = indices[0] * tile[0], indices[1] * tile[1]
        for index, total in enumerate(program(corner, vectors, *views)):
            refs[-1][
                index, pl.ds(0 if is_blocked else get_program_index(indices) * group, group)
            ] = total

    if platform == "cuda":
        *results, sums = mosaic.create_kernel(functools.partial(kernel, False), name, grid, shapes)(
            *arrays
        )
        return [*results, sums.sum(axis=1)]

    def get_input_spec(x: Operand) -> pl.BlockSpec:
        block = [pl.Element(size) for size in (*x.get_extents(tile), group, x.array.shape[3])]
        return pl.BlockSpec(block, lambda *at: (*get_origin(x, at), at[2] * group, 0))

    def get_output_spec(x: Operand) -> pl.BlockSpec:
        block = *(extent // x.stride for extent in tile), group, x.array.shape[3]
        return pl.BlockSpec(block, lambda *at: (*at, 0))

    sums_spec = pl.BlockSpec((sum_count, *vector), lambda *at: (0, get_program_index(at), 0))
    *results, sums = pl.pallas_call(
        lambda *refs: kernel(True, [pl.program_id(axis) for axis in range(3)], *refs),
        shapes,
        grid=grid,
        in_specs=[*(pl.BlockSpec() for _ in constants), *map(get_input_spec, inputs)],
        out_specs=[*map(get_output_spec, outputs), sums_spec],
        name=name,
        interpret=platform == "cpu",
    )(*arrays)
    return [*results, sums.sum(axis=1)]

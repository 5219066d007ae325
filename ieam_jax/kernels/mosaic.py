"""Launches a Pallas kernel on an NVIDIA GPU through Mosaic, or interprets it on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ieam_jax.runtime import targets

CORE_COUNT = 132  # An H100's multiprocessors.
WARPGROUP_SIZE = 128


def get_platform() -> str:
    return (targets.get_traced_target() or targets.get_target()).platform


def is_available(target: targets.Target) -> bool:
    return target.platform == "cpu" or target.compute_capability >= targets.HOPPER


def create_kernel(
    body: Callable[..., None],
    name: str,
    grid: Sequence[int],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    infer_layouts: bool = False,
) -> Callable[..., Any]:
    """`body(indices, *input_refs, *output_refs)` runs in a warpgroup at each point of `grid`.

    Inferring layouts is slow for long programs. Without it, arrays are strided over the threads.
    """
    from jax.experimental.pallas import mosaic_gpu

    axes = tuple(f"axis_{index}" for index in range(len(grid)))
    semantics = mosaic_gpu.LoweringSemantics
    return mosaic_gpu.kernel(
        lambda *refs: body([lax.axis_index(axis) for axis in axes], *refs),
        out_type=list(outputs),
        grid=tuple(grid),
        grid_names=axes,
        kernel_name=name,
        compiler_params=mosaic_gpu.CompilerParams(
            approx_math=True,
            lowering_semantics=semantics.Warpgroup if infer_layouts else semantics.Lane,
        ),
        interpret=mosaic_gpu.InterpretGPUParams() if get_platform() == "cpu" else None,
    )

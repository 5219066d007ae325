"""Rules for primitives that rearrange or select elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ieam_jax.tools.onnx_export.equations import Tensor
from ieam_jax.tools.onnx_export.graph import ConversionError, Graph, to_int64


def _convert_reshape(graph: Graph, output: Tensor, x: Tensor, **params: Any) -> str:
    permutation = params["dimensions"] or range(x.ndim)
    shape = [x.shape[axis] for axis in permutation]
    return graph.add_reshape(graph.add_transpose(x, permutation), shape, output.shape)


def _convert_squeeze(graph: Graph, output: Tensor, x: Tensor, **_: Any) -> str:
    return graph.add_reshape(x, x.shape, output.shape)


def _convert_transpose(graph: Graph, output: Tensor, x: Tensor, **params: Any) -> str:
    return graph.add_transpose(x, params["permutation"])


def _convert_broadcast(graph: Graph, output: Tensor, x: Tensor, **params: Any) -> str:
    axes = params["broadcast_dimensions"]
    sizes = dict(zip(axes, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(output.ndim))
    result = graph.add_transpose(x, np.argsort(axes).tolist())
    result = graph.add_reshape(result, [sizes[axis] for axis in sorted(axes)], shape)
    if shape == output.shape:
        return result
    repeats = [1 if old == new else new for old, new in zip(shape, output.shape, strict=True)]
    return graph.add_node("Expand", result, graph.add_sizes(repeats))


def _convert_iota(graph: Graph, output: Tensor, *, dimension: int, **_: Any) -> str:
    size = output.shape[dimension]
    limit = graph.add_node("Squeeze", graph.add_sizes([size]))
    name = graph.add_cast(graph.add_node("Range", to_int64(0), limit, to_int64(1)), output.dtype)
    values = Tensor((size,), output.dtype, name=name)
    return _convert_broadcast(graph, output, values, broadcast_dimensions=[dimension])


def _convert_dimension(graph: Graph, output: Tensor, *, dim: Any) -> str:
    return graph.add_cast(graph.add_node("Squeeze", graph.add_sizes([dim])), output.dtype)


def _convert_concatenate(graph: Graph, output: Tensor, *inputs: Tensor, dimension: int) -> str:
    return graph.add_node("Concat", *inputs, axis=dimension)


def _convert_stack(graph: Graph, output: Tensor, *inputs: Tensor, axis: int) -> str:
    parts = [graph.add_node("Unsqueeze", x, to_int64([axis])) for x in inputs]
    return graph.add_node("Concat", *parts, axis=axis)


def _convert_split(
    graph: Graph, output: Tensor, x: Tensor, *, sizes: Sequence[Any], axis: int
) -> list[str]:
    return graph.add_multi_output_node("Split", len(sizes), x, graph.add_sizes(sizes), axis=axis)


def _convert_tile(graph: Graph, output: Tensor, x: Tensor, *, reps: Sequence[Any]) -> str:
    return graph.add_node("Tile", x, graph.add_sizes(reps))


def _convert_pad(graph: Graph, output: Tensor, x: Tensor, value: Tensor, **params: Any) -> str:
    before, after, interior = zip(*params["padding_config"], strict=True)
    if any(interior):
        raise ConversionError("pad has interior padding")
    return graph.add_node("Pad", x, graph.add_sizes(before + after), value)


def _convert_slice(graph: Graph, output: Tensor, x: Tensor, **params: Any) -> str:
    strides = params["strides"] or [1] * x.ndim
    ranges = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    sliced = [(axis, *span) for axis, span in enumerate(ranges) if span != (0, x.shape[axis], 1)]
    if not sliced:
        return graph.get_name(x)
    axes, starts, limits, steps = zip(*sliced, strict=True)
    return graph.add_node("Slice", x, *map(graph.add_sizes, (starts, limits, axes, steps)))


def _convert_reverse(graph: Graph, output: Tensor, x: Tensor, *, dimensions: Sequence[int]) -> str:
    steps = to_int64([-1] * len(dimensions))
    limits = np.full_like(steps, np.iinfo(np.int64).min)
    return graph.add_node("Slice", x, steps, limits, to_int64(dimensions), steps)


def _convert_gather(graph: Graph, output: Tensor, x: Tensor, indices: Tensor, **params: Any) -> str:
    """Supports one element of each indexed axis, with all elements of the other axes."""
    numbers, slice_sizes = params["dimension_numbers"], params["slice_sizes"]
    batch_axes, indexed_axes = numbers.operand_batching_dims, numbers.start_index_map
    whole_axes = [axis for axis in range(x.ndim) if axis not in (*batch_axes, *indexed_axes)]
    expected_sizes = [x.shape[axis] if axis in whole_axes else 1 for axis in range(x.ndim)]
    if list(slice_sizes) != expected_sizes:
        raise ConversionError(f"gather takes slices of shape {slice_sizes} from shape {x.shape}")

    # GatherND takes the batch axes first, and the indexed axes next.
    index_axes = [*numbers.start_indices_batching_dims]
    index_axes += [axis for axis in range(indices.ndim - 1) if axis not in index_axes]
    starts = graph.add_cast(graph.add_transpose(indices, [*index_axes, indices.ndim - 1]), np.int64)
    sizes = graph.add_sizes([x.shape[axis] for axis in indexed_axes])
    last_indices = graph.add_node("Sub", sizes, to_int64(1))
    clipped = graph.add_node("Min", graph.add_node("Max", starts, to_int64(0)), last_indices)
    operand = graph.add_transpose(x, [*batch_axes, *indexed_axes, *whole_axes])
    result = graph.add_node("GatherND", operand, clipped, batch_dims=len(batch_axes))
    shape = [*(indices.shape[i] for i in index_axes), *(x.shape[i] for i in whole_axes)]

    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        distances = graph.add_node("Abs", graph.add_node("Sub", starts, clipped))
        distances = graph.add_node("ReduceMax", distances, to_int64([-1]))
        is_inside = graph.add_node("Equal", distances, to_int64(0))
        leading = shape[: len(index_axes)]
        is_inside = graph.add_reshape(is_inside, [*leading, 1], leading + [1] * len(whole_axes))
        result = graph.add_where(
            is_inside, result, np.array(params["fill_value"], x.dtype), x.dtype
        )

    # The output interleaves the indices' axes with the operand's axes that are not collapsed.
    kept_axes = [i for i in range(x.ndim) if i not in (*batch_axes, *numbers.collapsed_slice_dims)]
    offset_axes = dict(zip(kept_axes, numbers.offset_dims, strict=True))
    other_axes = [axis for axis in range(output.ndim) if axis not in numbers.offset_dims]
    destinations = [*(other_axes[i] for i in index_axes), *(offset_axes[i] for i in whole_axes)]
    permutation = np.argsort(destinations).tolist()
    result = graph.add_transpose(result, permutation)
    return graph.add_reshape(result, [shape[axis] for axis in permutation], output.shape)


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _convert_broadcast,
    "concatenate": _convert_concatenate,
    "dim_as_value": _convert_dimension,
    "gather": _convert_gather,
    "iota": _convert_iota,
    "pad": _convert_pad,
    "reshape": _convert_reshape,
    "rev": _convert_reverse,
    "slice": _convert_slice,
    "split": _convert_split,
    "squeeze": _convert_squeeze,
    "stack": _convert_stack,
    "tile": _convert_tile,
    "transpose": _convert_transpose,
}

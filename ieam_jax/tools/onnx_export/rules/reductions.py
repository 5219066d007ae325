"""Rules for reductions over axes and over windows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ieam_jax.tools.onnx_export.equations import Tensor
from ieam_jax.tools.onnx_export.graph import ConversionError, Graph, to_int64


def _convert_reduction(
    operator: str, graph: Graph, output: Tensor, x: Tensor, *, axes: Sequence[int], **_: Any
) -> str:
    is_boolean = x.dtype == bool  # ONNX reduces only numbers.
    operand = graph.add_cast(x, np.int32) if is_boolean else x
    result = graph.add_node(operator, operand, to_int64(axes), keepdims=0, noop_with_empty_axes=1)
    return graph.add_cast(result, bool) if is_boolean else result


def _convert_index_reduction(
    operator: str, graph: Graph, output: Tensor, x: Tensor, *, axes: Sequence[int], **_: Any
) -> str:
    operand = graph.add_cast(x, np.int32) if x.dtype == bool else x
    return graph.add_cast(graph.add_node(operator, operand, axis=axes[0], keepdims=0), output.dtype)


def _convert_top_k(
    graph: Graph, output: Tensor, x: Tensor, *, k: int, axis: int = -1, **_: Any
) -> list[str]:
    values, indices = graph.add_multi_output_node("TopK", 2, x, to_int64([k]), axis=axis)
    return [values, graph.add_cast(indices, np.int32)]


def _convert_pooling(operator: str, graph: Graph, output: Tensor, x: Tensor, **params: Any) -> str:
    window, strides, padding = (
        params[x] for x in ("window_dimensions", "window_strides", "padding")
    )
    if max(*params["base_dilation"], *params["window_dilation"]) > 1:
        raise ConversionError("a pooling window is dilated")
    spatial = [i for i in range(x.ndim) if (window[i], strides[i], *padding[i]) != (1, 1, 0, 0)]
    if not spatial:
        return graph.get_name(x)
    if len(spatial) > 3 or any(not 0 <= size < window[i] for i in spatial for size in padding[i]):
        raise ConversionError(f"a pooling window has the shape {window} and the padding {padding}")
    others = [axis for axis in range(x.ndim) if axis not in spatial]
    permutation = others + spatial

    def get_shapes(tensor: Tensor) -> tuple[list[Any], list[Any]]:
        """The transposed shape, and the same as (batch, channels, *spatial)."""
        shape = [tensor.shape[axis] for axis in permutation]
        leading = shape[: len(others)]
        return shape, [math.prod(leading[:-1]), math.prod(leading[-1:]), *shape[len(others) :]]

    attributes: dict[str, Any] = {
        "kernel_shape": [window[axis] for axis in spatial],
        "strides": [strides[axis] for axis in spatial],
        "pads": [int(padding[axis][side]) for side in (0, 1) for axis in spatial],
    }
    result = graph.add_reshape(graph.add_transpose(x, permutation), *get_shapes(x))
    if operator == "MaxPool":
        result = graph.add_node(operator, result, **attributes)
    else:
        mean = graph.add_node(operator, result, count_include_pad=1, **attributes)
        result = graph.add_node("Mul", mean, np.array(math.prod(window), x.dtype))
    result = graph.add_reshape(result, *reversed(get_shapes(output)))
    return graph.add_transpose(result, np.argsort(permutation).tolist())


RULES: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_convert_index_reduction, "ArgMax"),
    "argmin": functools.partial(_convert_index_reduction, "ArgMin"),
    "reduce_and": functools.partial(_convert_reduction, "ReduceMin"),
    "reduce_max": functools.partial(_convert_reduction, "ReduceMax"),
    "reduce_min": functools.partial(_convert_reduction, "ReduceMin"),
    "reduce_or": functools.partial(_convert_reduction, "ReduceMax"),
    "reduce_prod": functools.partial(_convert_reduction, "ReduceProd"),
    "reduce_sum": functools.partial(_convert_reduction, "ReduceSum"),
    "reduce_window_max": functools.partial(_convert_pooling, "MaxPool"),
    "reduce_window_sum": functools.partial(_convert_pooling, "AveragePool"),
    "top_k": _convert_top_k,
}

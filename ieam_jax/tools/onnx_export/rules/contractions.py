"""Rules for matrix products and convolutions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ieam_jax.tools.onnx_export.equations import Tensor
from ieam_jax.tools.onnx_export.graph import ConversionError, Graph


def _merge_axes(
    graph: Graph, x: Tensor, dtype: np.dtype, groups: Sequence[Sequence[int]]
) -> tuple[str, list[Any]]:
    """`x` in `dtype`, with one axis for each group of axes, and its new shape."""
    permutation = [axis for group in groups for axis in group]
    shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
    name = graph.add_transpose(x if x.dtype == dtype else graph.add_cast(x, dtype), permutation)
    return graph.add_reshape(name, [x.shape[axis] for axis in permutation], shape), shape


def _convert_dot_general(
    graph: Graph, output: Tensor, left: Tensor, right: Tensor, *, dimension_numbers: Any, **_: Any
) -> str:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left_free = [x for x in range(left.ndim) if x not in (*left_summed, *left_batch)]
    right_free = [x for x in range(right.ndim) if x not in (*right_summed, *right_batch)]
    # MatMul broadcasts a matrix on the right, so the left's free axes can then stay separate.
    rows = [left_free] if left_batch else [[x] for x in left_free] or [[]]
    left_groups = [*([x] for x in left_batch), *rows, left_summed]
    right_groups = [*([x] for x in right_batch), right_summed, right_free]
    left_name, left_shape = _merge_axes(graph, left, output.dtype, left_groups)
    right_name, right_shape = _merge_axes(graph, right, output.dtype, right_groups)
    product = graph.add_node("MatMul", left_name, right_name)
    return graph.add_reshape(product, [*left_shape[:-1], right_shape[-1]], output.shape)


def _convert_convolution(
    graph: Graph, output: Tensor, images: Tensor, kernel: Tensor, **params: Any
) -> str:
    before, after = zip(*params["padding"], strict=True)
    if (
        max(params["lhs_dilation"]) > 1
        or params["batch_group_count"] > 1
        or min(before + after) < 0
    ):
        raise ConversionError(
            "a convolution is transposed, or has batch groups or negative padding"
        )
    # Each of these lists the axes in ONNX's order.
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    result = graph.add_node(
        "Conv",
        graph.add_transpose(images, image_axes),
        graph.add_transpose(kernel, kernel_axes),
        strides=params["window_strides"],
        pads=[int(x) for x in before + after],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.add_transpose(result, np.argsort(output_axes).tolist())


RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convert_convolution,
    "dot_general": _convert_dot_general,
}

"""The nodes and constants of an ONNX graph under construction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ieam_jax.tools.onnx_export.equations import Shape, Tensor

type Operand = Tensor | np.ndarray | str  # A string is the name of a node's output.


class ConversionError(Exception):
    """The function has no ONNX equivalent here. The message is a clause that names the cause."""


class Graph:
    """Methods that add nodes return the name of the result.

    The first dimension of `batch` is the only symbolic one.
    """

    def __init__(self, batch: Tensor) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self._batch = batch

    def get_name(self, operand: Operand) -> str:
        """Adds a constant to the graph when it is first used."""
        if isinstance(operand, str):
            return operand
        tensor = operand if isinstance(operand, Tensor) else Tensor.from_value(operand)
        if not tensor.name:
            assert tensor.value is not None
            tensor.name = f"constant_{len(self.constants)}"
            self.constants[tensor.name] = tensor.value
        return tensor.name

    def add_node(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *inputs: Operand, **attributes: Any
    ) -> list[str]:
        name = f"{operator}_{len(self.nodes)}"
        outputs = [f"{name}_{index}" for index in range(output_count)]
        input_names = [self.get_name(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, input_names, outputs, name, **attributes))
        return outputs

    def add_cast(self, x: Operand, dtype: Any) -> str:
        return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_where(self, condition: Operand, if_true: Operand, if_false: Operand, dtype: Any) -> str:
        if dtype != np.bool_:
            return self.add_node("Where", condition, if_true, if_false)
        # ONNX Runtime has no Where for booleans.
        integers = [self.add_cast(x, np.int32) for x in (if_true, if_false)]
        return self.add_cast(self.add_node("Where", condition, *integers), bool)

    def add_transpose(self, x: Operand, permutation: Sequence[int]) -> str:
        if list(permutation) == sorted(permutation):
            return self.get_name(x)
        return self.add_node("Transpose", x, perm=[int(axis) for axis in permutation])

    def add_reshape(self, x: Operand, old_shape: Sequence[Any], new_shape: Sequence[Any]) -> str:
        old_shape, new_shape = tuple(old_shape), tuple(new_shape)
        if old_shape == new_shape:
            return self.get_name(x)
        # ONNX Runtime cancels transposes across these two operators, and not across Reshape.
        if axes := _find_inserted_axes(old_shape, new_shape):
            return self.add_node("Unsqueeze", x, to_int64(axes))
        if axes := _find_inserted_axes(new_shape, old_shape):
            return self.add_node("Squeeze", x, to_int64(axes))
        if sum(map(is_symbolic, new_shape)) == 1:
            new_shape = tuple(-1 if is_symbolic(size) else size for size in new_shape)
        return self.add_node("Reshape", x, self.add_sizes(new_shape))

    def add_sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector, whose elements may be `slope * batch + offset`, with offset >= 0."""
        if not any(map(is_symbolic, sizes)):
            return self.get_name(to_int64(sizes))
        terms = [divmod(x, self._batch.shape[0]) if is_symbolic(x) else (0, x) for x in sizes]
        if any(is_symbolic(x) for term in terms for x in term):
            raise ConversionError(f"the sizes {tuple(sizes)} are not supported for a dynamic batch")
        slopes, offsets = to_int64(terms).T
        batch_size = self.add_node("Shape", self._batch, end=1)
        return self.add_node("Add", self.add_node("Mul", batch_size, slopes), offsets)


def is_symbolic(size: Any) -> bool:
    return not isinstance(size, int | np.integer)


def to_int64(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _find_inserted_axes(shape: Shape, expanded_shape: Shape) -> list[int]:
    """The axes of size 1 whose insertion turns `shape` into `expanded_shape`, if there are any."""
    remaining, axes = list(shape), []
    for axis, size in enumerate(expanded_shape):
        if remaining and remaining[0] == size:
            remaining.pop(0)
        elif size == 1:
            axes.append(axis)
        else:
            return []
    return [] if remaining else axes

"""Converts a JAX function of a batch to an ONNX model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array
from onnx import helper, numpy_helper

from ieam_jax.errors import get_first_line
from ieam_jax.tools.onnx_export.equations import Equation, Tensor, flatten_jaxpr
from ieam_jax.tools.onnx_export.graph import ConversionError, Graph, is_symbolic
from ieam_jax.tools.onnx_export.rules import RULES

_OPSET = helper.make_opsetid("", 19)  # The first with casts to fp8.
_MAX_INLINE_BYTES = 1024  # Shape inference reads the values of small constants.
# ONNX Runtime lacks CPU kernels for most operators in other dtypes.
_DTYPES = {np.dtype(x) for x in (bool, np.uint8, np.int32, np.int64, np.float32)}
_CAST_ONLY_DTYPES = {np.dtype(jnp.float8_e4m3fn)}


@dataclasses.dataclass(frozen=True)
class Model:
    """`proto` refers to `weights` by name, and lacks their initializers."""

    proto: onnx.ModelProto
    weights: dict[str, np.ndarray]


def convert_function(
    function: Callable[[Any, Array], Mapping[str, Array]],
    constants: Any,
    input_name: str,
    row: jax.ShapeDtypeStruct,
) -> Model:
    """Converts `function(constants, batch)` for a batch of any number of `row`s.

    The keys of its result name the outputs, in their order.

    Raises:
        ConversionError: if the function cannot be traced, or a primitive cannot be converted.
    """
    batch = Tensor((*jax.export.symbolic_shape("batch"), *row.shape), row.dtype, name=input_name)
    output_names: list[str] = []

    def list_outputs(constants: Any, batch: Array) -> list[Array]:
        outputs = function(constants, batch)
        output_names.extend(outputs)  # JAX would sort a dictionary's keys.
        return list(outputs.values())

    try:
        shape = jax.ShapeDtypeStruct(batch.shape, batch.dtype)
        jaxpr = jax.make_jaxpr(list_outputs)(constants, shape)
        leaves = zip(jax.tree.leaves(constants), jaxpr.in_avals[:-1], strict=True)
        inputs = [Tensor.from_value(value, aval.dtype) for value, aval in leaves]
        equations, outputs = flatten_jaxpr(jaxpr, [*inputs, batch])
    except Exception as error:  # A user's code may raise anything for a symbolic batch size.
        raise ConversionError(f"tracing failed: {get_first_line(error)}") from error

    graph = Graph(batch)
    for equation in equations:
        try:
            _add_equation(graph, equation)
        except ConversionError:
            raise
        except Exception as error:  # A primitive's parameters change between JAX releases.
            message = f"converting {equation.primitive} failed: {get_first_line(error)}"
            raise ConversionError(message) from error
    return _build_model(graph, batch, dict(zip(output_names, outputs, strict=True)))


def _add_equation(graph: Graph, equation: Equation) -> None:
    primitive, inputs, outputs = equation.primitive, equation.inputs, equation.outputs
    is_static = not any(is_symbolic(size) for x in outputs for size in x.shape)
    if is_static and primitive.name != "dim_as_value" and all(x.value is not None for x in inputs):
        values = primitive.bind(*(x.value for x in inputs), **equation.params)
        for output, value in zip(outputs, jax.tree.leaves(values), strict=True):
            output.value = np.asarray(value)
        return
    if primitive.name not in RULES:
        raise ConversionError(f"the JAX primitive {primitive} is not supported")
    dtypes = _DTYPES | _CAST_ONLY_DTYPES if primitive.name == "convert_element_type" else _DTYPES
    for tensor in *inputs, *outputs:
        if tensor.dtype not in dtypes:
            raise ConversionError(f"{primitive} is not supported in {tensor.dtype}")
    names = RULES[primitive.name](graph, outputs[0], *inputs, **equation.params)
    for output, name in zip(outputs, [names] if isinstance(names, str) else names, strict=True):
        output.name = name


def _build_model(graph: Graph, batch: Tensor, outputs: Mapping[str, Tensor]) -> Model:
    for name, output in outputs.items():
        graph.nodes.append(helper.make_node("Identity", [graph.get_name(output)], [name], name))
    weights = {name: x for name, x in graph.constants.items() if x.nbytes > _MAX_INLINE_BYTES}
    proto = helper.make_model_gen_version(
        helper.make_graph(
            graph.nodes,
            "classifier",
            # As inputs, the weights are checked without being copied.
            [_describe_tensor(name, x) for name, x in {batch.name: batch, **weights}.items()],
            [_describe_tensor(name, x) for name, x in outputs.items()],
            [numpy_helper.from_array(x, n) for n, x in graph.constants.items() if n not in weights],
        ),
        opset_imports=[_OPSET],
        producer_name="ieam-jax",
    )
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ConversionError(f"the ONNX graph is invalid: {get_first_line(error)}") from error
    del proto.graph.input[1:]
    return Model(proto, weights)


def _describe_tensor(name: str, x: Any) -> onnx.ValueInfoProto:
    shape = [str(size) if is_symbolic(size) else int(size) for size in x.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

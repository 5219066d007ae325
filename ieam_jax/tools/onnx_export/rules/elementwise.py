"""Rules for arithmetic, comparisons and casts. JAX and ONNX both broadcast axes of size 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ieam_jax.tools.onnx_export.equations import Tensor
from ieam_jax.tools.onnx_export.graph import ConversionError, Graph

_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
    "xor": "Xor",
}

# Each takes `Graph.add_node`, the constant 1 in the dtype of the first input, and the inputs.
_FORMULAS: dict[str, Callable[..., str]] = {
    "clamp": lambda node, one, low, x, high: node("Min", node("Max", x, low), high),
    "erfc": lambda node, one, x: node("Sub", one, node("Erf", x)),
    "expm1": lambda node, one, x: node("Sub", node("Exp", x), one),
    "is_finite": lambda node, one, x: node("Not", node("Or", node("IsNaN", x), node("IsInf", x))),
    "log1p": lambda node, one, x: node("Log", node("Add", x, one)),
    "ne": lambda node, one, x, y: node("Not", node("Equal", x, y)),
    "rem": lambda node, one, x, y: node("Mod", x, y, fmod=1),
    "rsqrt": lambda node, one, x: node("Reciprocal", node("Sqrt", x)),
    "square": lambda node, one, x: node("Mul", x, x),
}


def _create_operator_rule(operator: str) -> Callable[..., str]:
    return lambda graph, output, *inputs, **_: graph.add_node(operator, *inputs)


def _create_formula_rule(formula: Callable[..., str]) -> Callable[..., str]:
    def convert(graph: Graph, output: Tensor, *inputs: Tensor, **_: Any) -> str:
        return formula(graph.add_node, np.ones((), inputs[0].dtype), *inputs)

    return convert


def _convert_identity(graph: Graph, output: Tensor, x: Tensor, **_: Any) -> str:
    return graph.get_name(x)


def _convert_cast(graph: Graph, output: Tensor, x: Tensor, **_: Any) -> str:
    return graph.get_name(x) if x.dtype == output.dtype else graph.add_cast(x, output.dtype)


def _convert_integer_pow(graph: Graph, output: Tensor, x: Tensor, *, y: int) -> str:
    return graph.add_node("Pow", x, np.array(y, x.dtype))


def _convert_select(graph: Graph, output: Tensor, condition: Tensor, *cases: Tensor) -> str:
    if condition.dtype != bool:
        raise ConversionError("select_n has an integer selector")
    return graph.add_where(condition, cases[1], cases[0], output.dtype)


RULES: dict[str, Callable[..., Any]] = {
    **{name: _create_operator_rule(operator) for name, operator in _OPERATORS.items()},
    **{name: _create_formula_rule(formula) for name, formula in _FORMULAS.items()},
    **dict.fromkeys(("copy", "name", "stop_gradient"), _convert_identity),
    "convert_element_type": _convert_cast,
    "integer_pow": _convert_integer_pow,
    "select_n": _convert_select,
}

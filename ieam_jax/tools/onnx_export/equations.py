"""A jaxpr as one list of primitives, without nested calls or dead code."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

type Shape = tuple[Any, ...]  # Integers, and symbolic expressions of the batch size.

# For each primitive that only calls a jaxpr, the parameter that holds that jaxpr.
_CALLEE_PARAMETERS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


@dataclasses.dataclass(eq=False)
class Tensor:
    """`value` is set for a constant, and `name` once the tensor is in the ONNX graph."""

    shape: Shape
    dtype: np.dtype
    value: np.ndarray | None = None
    name: str = ""

    @classmethod
    def from_value(cls, value: Any, dtype: Any = None) -> "Tensor":
        array = np.asarray(value, dtype)
        return cls(array.shape, array.dtype, array)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclasses.dataclass(frozen=True)
class Equation:
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]


def flatten_jaxpr(jaxpr: Any, inputs: Sequence[Tensor]) -> tuple[list[Equation], list[Tensor]]:
    """The equations that the outputs depend on, in execution order, and the outputs."""
    equations: list[Equation] = []
    outputs = _inline_jaxpr(jaxpr, inputs, equations)
    live_tensors, live_equations = set(outputs), []
    for equation in reversed(equations):
        if live_tensors.intersection(equation.outputs):
            live_tensors.update(equation.inputs)
            live_equations.append(equation)
    return live_equations[::-1], outputs


def _inline_jaxpr(jaxpr: Any, inputs: Sequence[Tensor], equations: list[Equation]) -> list[Tensor]:
    """Appends to `equations`, and returns the outputs. `jaxpr` may be closed or open."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    tensors = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, constants, strict=True):
        tensors[variable] = Tensor.from_value(value, variable.aval.dtype)

    def get_tensor(atom: Any) -> Tensor:
        is_literal = isinstance(atom, core.Literal)
        return Tensor.from_value(atom.val, atom.aval.dtype) if is_literal else tensors[atom]

    for equation in jaxpr.eqns:
        arguments = [get_tensor(atom) for atom in equation.invars]
        if parameter := _CALLEE_PARAMETERS.get(equation.primitive.name):
            results = _inline_jaxpr(equation.params[parameter], arguments, equations)
        else:
            results = [Tensor(x.aval.shape, x.aval.dtype) for x in equation.outvars]
            equations.append(Equation(equation.primitive, equation.params, arguments, results))
        tensors.update(zip(equation.outvars, results, strict=True))
    return [get_tensor(atom) for atom in jaxpr.outvars]

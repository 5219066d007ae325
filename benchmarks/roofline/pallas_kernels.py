"""Derives the arithmetic of Mosaic GPU kernels from their jaxprs. In HLO they are opaque."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from benchmarks.roofline.work import (
    UNKNOWN_LOOPS,
    Operation,
    Work,
    count_arithmetic,
    count_matmul,
    estimate_resource_seconds,
    scale_work,
)

_HLO_OPCODES = {
    "add_any": "add", "cos": "cosine", "div": "divide", "exp": "exponential",
    "expm1": "exponential-minus-one", "log1p": "log-plus-one", "mul": "multiply", "neg": "negate",
    "pow": "power", "reciprocal": "divide", "rem": "remainder", "sin": "sine", "square": "multiply",
    "sub": "subtract",
}  # fmt: skip
_NO_ARITHMETIC = {
    "async_load", "bitcast_convert_type", "broadcast_in_dim", "concatenate", "copy", "get", "iota",
    "layout_cast", "load", "masked_load", "masked_swap", "multiple_of", "optimization_barrier",
    "reshape", "slice", "split", "squeeze", "stop_gradient", "store", "swap", "transpose",
    "wgmma_accumulator_deref",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class PallasKernel:
    name: str
    shapes: Sequence[tuple[int, ...]]  # Of its operands and results.
    work: Work  # Over the whole grid, without memory traffic.


def list_kernels(jaxpr: core.Jaxpr) -> Iterator[PallasKernel]:
    """The `plgpu.kernel` calls in `jaxpr`, at any depth."""
    for equation in jaxpr.eqns:
        if equation.primitive.name != "mpmd_map":
            for inner in core.jaxprs_in_params(equation.params):
                yield from list_kernels(inner)
            continue
        work = Work()
        for mesh, body in zip(equation.params["meshes"], equation.params["jaxprs"], strict=True):
            work += scale_work(count_jaxpr(body), math.prod(mesh.shape.values()))
        shapes = [variable.aval.shape for variable in (*equation.invars, *equation.outvars)]
        yield PallasKernel(equation.params["name"], shapes, work)


def find_kernel(
    kernels: Sequence[PallasKernel], source: str, shapes: Sequence[tuple[int, ...]]
) -> PallasKernel:
    """The kernel of a custom call, by the name in its `source` and then by its `shapes`.

    Lowering can add operands, so the closest shapes match. A tie goes to the slowest kernel.
    """
    scopes = re.split(r"[/()]", source)
    candidates = [kernel for kernel in kernels if kernel.name in scopes]
    if not candidates:
        raise LookupError(f"No plgpu.kernel in the jaxpr matches the custom call {source!r}.")

    def rank_kernel(kernel: PallasKernel) -> tuple[int, float]:
        difference = collections.Counter(kernel.shapes)
        difference.subtract(shapes)
        return -sum(map(abs, difference.values())), _estimate_seconds(kernel.work)

    return max(candidates, key=rank_kernel)


def count_jaxpr(jaxpr: core.Jaxpr) -> Work:
    """The arithmetic of one execution. A `cond` counts as its slowest branch."""
    work, operations = Work(), []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = [count_jaxpr(x) for x in core.jaxprs_in_params(equation.params)]
        if name == "cond":
            work += max(inner, key=_estimate_seconds)
        elif inner:
            work += scale_work(sum(inner, Work()), equation.params.get("length", 1))
            work[UNKNOWN_LOOPS] += name == "while"
        elif name in ("wgmma_ref", "wgmma", "mma", "dot_general"):
            work += _count_matmul(equation)
        elif name not in _NO_ARITHMETIC and equation.outvars:
            operations.append(_to_operation(equation))
    uses = [x for equation in jaxpr.eqns for x in equation.invars] + list(jaxpr.outvars)
    return work + count_arithmetic(operations, collections.Counter(map(id, uses)))


def _estimate_seconds(work: Work) -> float:
    return max(estimate_resource_seconds(work).values())


def _to_operation(equation: core.JaxprEqn) -> Operation:
    name, result = equation.primitive.name, equation.outvars[0]
    opcode, element_count = _HLO_OPCODES.get(name, name), math.prod(result.aval.shape)
    if "reduce_" in name or name in ("argmax", "argmin"):
        opcode = "add" if name.endswith("sum") else "maximum"
        element_count = equation.invars[0].aval.size
    elif name == "integer_pow":
        opcode = "divide" if equation.params["y"] < 0 else "multiply"
    operands = [id(variable) for variable in equation.invars]  # Literals are not hashable.
    is_float = jnp.issubdtype(result.aval.dtype, jnp.floating)
    return Operation(id(result), opcode, operands, element_count, is_float)


def _count_matmul(equation: core.JaxprEqn) -> Work:
    types = [variable.aval for variable in equation.invars]
    if equation.primitive.name == "dot_general":
        result, left = equation.outvars[0].aval, types[0]
        depth = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
    else:
        result, left = _apply_transforms(equation.params, types)
        depth = left.shape[-1]
    precision = str(equation.params.get("precision"))
    return count_matmul(2 * depth * math.prod(result.shape), 8 * left.dtype.itemsize, precision)


def _apply_transforms(params: dict[str, Any], types: list[Any]) -> list[Any]:
    """The types of the accumulator and the left operand, after a reference's slices and tiling."""
    operands, leaves = types[:2], types[3:]
    for index, name in enumerate(("acc_transforms_tree", "a_transforms_tree")):
        if tree := params.get(name):
            own_leaves, leaves = leaves[: tree.num_leaves], leaves[tree.num_leaves :]
            for transform in tree.unflatten(own_leaves):
                operands[index] = transform.transform_type(operands[index])
    return operands

"""Lists the kernels that an optimized HLO module launches, with the work of each."""

import collections
import math
import re
from collections.abc import Sequence

from benchmarks.roofline import hlo, pallas_kernels
from benchmarks.roofline.hlo import Computation, Instruction, Module
from benchmarks.roofline.pallas_kernels import PallasKernel
from benchmarks.roofline.work import (
    Kernel,
    Operation,
    Work,
    count_arithmetic,
    count_matmul,
    scale_work,
)

_NO_LAUNCH = {
    "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter",
    "partition-id", "replica-id", "tuple",
}  # fmt: skip
_EXTRACTIONS = {"slice", "dynamic-slice", "gather"}
_UPDATE_OPERAND_INDEX = {"dynamic-update-slice": 1, "scatter": 2}
_NO_ARITHMETIC = _NO_LAUNCH | _EXTRACTIONS | {
    "bitcast-convert", "broadcast", "complex", "concatenate", "copy", "custom-call",
    "dynamic-update-slice", "imag", "iota", "pad", "real", "reshape", "reverse", "transpose",
}  # fmt: skip
# Bounds the analysis of chains of slices, whose index maps multiply.
_MAX_INDEX_MAPS = 256


def list_kernels(
    module: Module, pallas: Sequence[PallasKernel] = (), name: str = hlo.ENTRY
) -> list[Kernel]:
    """A loop with a dynamic trip count, such as that over a dispatch's steps, counts once."""
    kernels: list[Kernel] = []
    for instruction in module[name].values():
        if instruction.opcode in _NO_LAUNCH or instruction.opcode.endswith("-done"):
            continue
        if instruction.opcode in ("while", "call", "async-start"):
            body = instruction.find_attribute(r"(?:body|to_apply|calls)=%([^\s,]+)")
            trip_count = instruction.find_attribute(r'"known_trip_count":\{"n":"(\d+)"')
            kernels += list_kernels(module, pallas, body) * int(trip_count or 1)
        elif instruction.opcode == "conditional":
            names = re.findall(r"%([^\s,}]+)", instruction.attributes)
            branches = [list_kernels(module, pallas, x) for x in names if x in module]
            kernels += max(branches, key=lambda branch: sum(x.seconds for x in branch))
        else:
            kernels.append(_analyze_kernel(module, module[name], instruction, pallas))
    return kernels


def _analyze_kernel(
    module: Module, scope: Computation, instruction: Instruction, pallas: Sequence[PallasKernel]
) -> Kernel:
    target = instruction.find_attribute(r'custom_call_target="([^"]*)"')
    category = target or re.sub(r"([._]\d+|\.clone)+$", "", instruction.name)
    if instruction.opcode == "fusion":
        work = _count_fusion(module, instruction)
    else:
        work = _count_body(module, scope, [instruction])
    if target.startswith("mosaic_gpu"):
        shapes = [scope[name].shape for name in instruction.operands] + list(instruction.shapes)
        kernel = pallas_kernels.find_kernel(
            pallas, instruction.source, [shape.dimensions for shape in shapes]
        )
        category, work = f"pallas {kernel.name}", work + kernel.work
    elif units := [name.removesuffix("_flops") for name in work if name.endswith("_flops")]:
        category = f"{units[0]} {'library call' if target else 'fusion'}"
    return Kernel(instruction.name, category, instruction.source, work)


def _count_fusion(module: Module, fusion: Instruction) -> Work:
    scope = module[fusion.find_attribute(r"calls=%([^\s,]+)")]
    return _count_body(module, scope, [x for x in scope.values() if x.opcode != "parameter"])


def _count_body(module: Module, scope: Computation, body: list[Instruction]) -> Work:
    """The work of one kernel that executes `body`, and reads the other instructions of `scope`."""
    if not body:
        return Work()
    root = next((x for x in body if x.is_root), body[-1])
    body_names = {x.name for x in body}
    outputs = [scope[name] for name in root.operands] if root.opcode == "tuple" else [root]
    work, in_place = Work(), set()
    for output in outputs:
        producer = _skip_bitcasts(scope, output.name)
        if producer.opcode in _UPDATE_OPERAND_INDEX and producer.name in body_names:
            destination = _skip_bitcasts(scope, producer.operands[0])
            if destination.name not in body_names:
                in_place.add(producer.name)
                update = scope[producer.operands[_UPDATE_OPERAND_INDEX[producer.opcode]]]
                # A scatter reads the elements that it combines with.
                work["bytes"] += update.byte_count * (2 if producer.opcode == "scatter" else 1)
                continue
        shapes = output.shapes
        if output.find_attribute(r'custom_call_target="(__cu)') and shapes[-1].dtype[1:] == "8":
            shapes = shapes[:-1] or shapes  # A library's workspace is not an output.
        work["bytes"] += sum(shape.byte_count for shape in shapes)

    evaluations = _count_evaluations(scope, body, root, in_place)
    for name in evaluations.keys() - body_names:
        work["bytes"] += min(evaluations[name], 1) * scope[name].byte_count

    operations = []
    for instruction in body:
        repeats = evaluations.get(instruction.name, 0)
        if instruction.opcode == "fusion":  # Nested, so its operands stay on the chip.
            work += scale_work(_count_fusion(module, instruction), repeats) - Work(bytes=math.inf)
        elif matmul := _count_dot(scope, instruction) or _count_convolution(scope, instruction):
            work += matmul
        elif instruction.opcode not in _NO_ARITHMETIC and instruction.shapes:
            operations.append(_to_operation(scope, instruction, repeats))
    use_counts = collections.Counter(name for x in body for name in x.operands)
    return work + count_arithmetic(operations, use_counts)


def _skip_bitcasts(scope: Computation, name: str) -> Instruction:
    while scope[name].opcode == "bitcast":
        name = scope[name].operands[0]
    return scope[name]


def _count_evaluations(
    scope: Computation, body: list[Instruction], root: Instruction, in_place: set[str]
) -> dict[str, float]:
    """How many times each instruction is evaluated, per element of its result.

    A fusion computes a value once for each index map through which it is used. So the producer of
    nine shifted slices runs nine times, and that of one small slice runs for a fraction.
    """
    fractions: dict[str, dict[tuple, float]] = collections.defaultdict(dict)
    fractions[root.name][()] = 1
    for user in reversed(body):
        index_maps = list(fractions[user.name].items())[:_MAX_INDEX_MAPS]
        for index, name in enumerate(user.operands):
            suffix, ratio = (), 1.0
            if index == 0 and user.name in in_place:
                continue
            if index == 0 and user.opcode in _EXTRACTIONS:
                suffix = (user.find_attribute(r"slice=(\{.*?\})") or user.name,)
                ratio = user.shape.size / max(scope[name].shape.size, 1)
            for index_map, fraction in index_maps:
                previous = fractions[name].get(index_map + suffix, 0)
                fractions[name][index_map + suffix] = max(previous, fraction * ratio)
    return {name: sum(by_map.values()) for name, by_map in fractions.items()}


def _to_operation(scope: Computation, instruction: Instruction, repeats: float) -> Operation:
    opcode, element_count = instruction.opcode, instruction.shape.size
    if opcode == "reduce":
        opcode = "add"
        element_count = scope[instruction.operands[0]].shape.size * len(instruction.shapes)
    elif opcode == "scatter":
        element_count = scope[instruction.operands[2]].shape.size
    elif opcode == "reduce-window":
        element_count *= math.prod(hlo.parse_integers(instruction.find_attribute(r"size=([\dx]+)")))
    is_float = instruction.shape.dtype.startswith(("f", "bf", "c"))
    operands = instruction.operands
    return Operation(instruction.name, opcode, operands, element_count * repeats, is_float)


def _get_precision(instruction: Instruction) -> str:
    pattern = r'(?:operand_precision|algorithm)(?:=|":)(\{[\w,]*\}|\[.*?\]|"?\w+)'
    return " ".join(re.findall(pattern, instruction.attributes))


def _count_dot(scope: Computation, instruction: Instruction) -> Work:
    """Empty unless `instruction` is a dot or a cuBLAS call."""
    if instruction.opcode != "dot" and not instruction.find_attribute(r'target="(__cublas)'):
        return Work()
    axes = instruction.find_attribute(r"lhs_contracting_dim\w+\W+?([\[{].*?[\]}])")
    left = scope[instruction.operands[0]].shape
    depth = math.prod(left.dimensions[axis] for axis in hlo.parse_integers(axes))
    flop_count = 2 * depth * instruction.shape.size
    return count_matmul(flop_count, left.bit_width, _get_precision(instruction))


def _count_convolution(scope: Computation, instruction: Instruction) -> Work:
    """Empty unless `instruction` is a convolution or a cuDNN call for one."""
    filter_labels = instruction.find_attribute(r"dim_labels=[^_]+_(\w+)->")
    if not filter_labels:
        return Work()
    left, right = (scope[name].shape for name in instruction.operands[:2])
    # cuDNN describes both gradients by the forward convolution, and they have its FLOPs.
    output, kernel = {"Input": (left, right), "Filter": (right, instruction.shape)}.get(
        instruction.find_attribute(r"convBackward(Input|Filter)"), (instruction.shape, right)
    )
    flop_count = 2 * output.size * kernel.size / kernel.dimensions[filter_labels.index("o")]
    flop_count /= math.prod(hlo.parse_integers(instruction.find_attribute(r"lhs_dilate=([\dx]+)")))
    return count_matmul(flop_count, left.bit_width, _get_precision(instruction))

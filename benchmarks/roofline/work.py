"""The work that a kernel does, and the time that an H100 is estimated to need for it."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence

# Amounts by resource: the keys of RATES, and UNKNOWN_LOOPS.
Work = collections.Counter[str]

UNKNOWN_LOOPS = "loops_with_unknown_trip_count"
LAUNCH_SECONDS = 1.5e-6
# Per second. They are sustained rates, below the data sheet's peaks.
RATES = {
    "bytes": 2.8e12,
    "fp8_matmul_flops": 1300e12,
    "bf16_matmul_flops": 700e12,
    "tf32_matmul_flops": 350e12,
    "fp32_matmul_flops": 55e12,
    "fp32_instructions": 27.5e12,  # The same pipe as above: a multiply-add is two FLOPs.
    "special_function_instructions": 27.5e12 / 8,  # 16 units per core, beside 128 fp32 lanes.
}
# (fp32, special-function) instructions per element, by HLO opcode. Any other opcode takes (1, 0).
_INSTRUCTION_COUNTS = {
    **dict.fromkeys(("exp2", "log2", "rsqrt", "sqrt"), (0, 1)),
    **dict.fromkeys(("exponential", "log", "divide", "sine", "cosine"), (1, 1)),
    **dict.fromkeys(("exponential-minus-one", "log-plus-one", "remainder"), (2, 1)),
    **dict.fromkeys(("tanh", "erf", "atan2"), (12, 1)),  # Rational approximations.
    "logistic": (2, 2),
    "power": (1, 2),
    "clamp": (2, 0),
    "negate": (0, 0),  # An operand modifier, as is abs.
    "abs": (0, 0),
}


@dataclasses.dataclass(frozen=True)
class Operation:
    """An elementwise operation or a reduction, in HLO or in a jaxpr."""

    result: Hashable
    opcode: str
    operands: Sequence[Hashable]
    element_count: float
    is_float: bool


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    category: str
    source: str  # The JAX operation that it came from.
    work: Work

    @property
    def seconds(self) -> float:
        return LAUNCH_SECONDS + max(estimate_resource_seconds(self.work).values())


def estimate_resource_seconds(work: Mapping[str, float]) -> dict[str, float]:
    seconds = {resource: work.get(resource, 0) / rate for resource, rate in RATES.items()}
    return {
        "memory": seconds["bytes"],
        "matmul": sum(x for resource, x in seconds.items() if resource.endswith("matmul_flops")),
        "elementwise": max(seconds["fp32_instructions"], seconds["special_function_instructions"]),
    }


def scale_work(work: Mapping[str, float], factor: float) -> Work:
    return Work({resource: amount * factor for resource, amount in work.items()})


def count_matmul(flop_count: float, bit_width: int, precision: str = "") -> Work:
    """`bit_width` is the operands'. `precision` is text that may name a precision or algorithm."""
    precision, pass_count = precision.lower(), 1
    unit = {8: "fp8", 16: "bf16"}.get(bit_width, "tf32")
    if bit_width >= 32:
        pass_count = next((count for count in (3, 6, 9) if f"_f32_x{count}" in precision), 1)
        if "bf16_bf16_f32" in precision:
            unit = "bf16"
        elif "tf32_tf32" not in precision and ("highest" in precision or "f32_f32" in precision):
            unit = "fp32"
    return Work({f"{unit}_matmul_flops": flop_count * pass_count})


def count_arithmetic(operations: Iterable[Operation], use_counts: Mapping[Hashable, int]) -> Work:
    """`operations` is in execution order. A product that only one sum uses shares its FMA."""
    work, fusible_products = Work(), set()
    for operation in operations:
        fp32_count, special_count = 1, 0
        if operation.is_float:
            fp32_count, special_count = _INSTRUCTION_COUNTS.get(operation.opcode, (1, 0))
            signature = operation.result, operation.element_count
            if operation.opcode == "multiply" and use_counts.get(operation.result) == 1:
                fusible_products.add(signature)
            elif operation.opcode in ("add", "subtract") and any(
                (operand, operation.element_count) in fusible_products
                for operand in operation.operands
            ):
                fp32_count = 0
        work["fp32_instructions"] += fp32_count * operation.element_count
        work["special_function_instructions"] += special_count * operation.element_count
    return +work

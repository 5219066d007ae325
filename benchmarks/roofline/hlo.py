"""A parser for the text of an optimized HLO module."""

import dataclasses
import math
import re

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[a-z0-9-]+)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_METADATA = re.compile(r', metadata=\{(?:[^"}]|"[^"]*")*\}')
ENTRY = "ENTRY"


@dataclasses.dataclass(frozen=True)
class Shape:
    dtype: str
    dimensions: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dimensions)

    @property
    def bit_width(self) -> int:
        digits = re.search(r"\d+", self.dtype)
        return int(digits[0]) if digits else 8  # A predicate occupies a byte.

    @property
    def byte_count(self) -> float:
        return self.size * self.bit_width / 8


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    shapes: tuple[Shape, ...]  # Several for a tuple.
    opcode: str
    operands: tuple[str, ...]
    attributes: str
    source: str  # The `op_name` of its metadata.
    is_root: bool

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def byte_count(self) -> float:
        return sum(shape.byte_count for shape in self.shapes)

    def find_attribute(self, pattern: str) -> str:
        """The first group of `pattern` in the attributes, or "" if it does not match."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


Computation = dict[str, Instruction]  # In execution order.
Module = dict[str, Computation]


def parse_integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def parse_module(text: str) -> Module:
    """The computations by name. The entry computation is named `ENTRY`."""
    module: Module = {}
    computation: Computation = {}
    for line in text.split("\n"):
        if header := _HEADER.fullmatch(line):
            computation = module.setdefault(ENTRY if header["entry"] else header["name"], {})
        elif match := _INSTRUCTION.match(line):
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", match["type"])
            source = re.search(r'op_name="([^"]*)"', match["attributes"])
            computation[match["name"]] = Instruction(
                match["name"],
                tuple(Shape(dtype, parse_integers(sizes)) for dtype, sizes in shapes),
                match["opcode"],
                tuple(re.findall(r"%([^\s,]+)", match["operands"])),
                _METADATA.sub("", match["attributes"], count=1),
                source[1] if source else "",
                bool(match["root"]),
            )
    return module

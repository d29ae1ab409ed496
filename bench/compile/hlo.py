"""A minimal parser for the text of an optimized HLO module."""

import dataclasses
import math
import re

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\](?:\{([^}]*)\})?")
_NAME = re.compile(r"%([\w.\-]+)")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    layout: str

    @property
    def bytes(self) -> int:
        """The size, not counting the padding that a tiled layout may add."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8 * (self.dtype == "pred")) // 8

    @property
    def memory_space(self) -> int:
        space = re.search(r"S\((\d+)\)", self.layout)
        return int(space[1]) if space else 0


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    arrays: tuple[Array, ...]  # the result, with tuples flattened
    arguments: str  # the text between the parentheses
    attributes: str  # the text after them

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    def find(self, pattern: str) -> str:
        """The pattern's first group in the attributes, or ""."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    def callees(self, key: str) -> list[str]:
        """The computations that an attribute such as `calls` or `body` names."""
        return _NAME.findall(self.find(rf"\b{key}=(%[\w.\-]+|\{{[^}}]*\}})"))


@dataclasses.dataclass(frozen=True)
class Computation:
    instructions: dict[str, Instruction]
    root: Instruction

    def users(self, name: str) -> list[Instruction]:
        return [each for each in self.instructions.values() if name in each.operands]

    def parameter(self, index: int) -> Instruction:
        parameters = (each for each in self.instructions.values() if each.opcode == "parameter")
        return next(each for each in parameters if int(each.arguments) == index)

    def source(self, name: str, through: tuple[str, ...] = ("bitcast",)) -> Instruction:
        """The instruction that made a value, looking through those that only forward it."""
        instruction = self.instructions[name]
        return self.source(instruction.operands[0], through) if instruction.opcode in through else instruction


@dataclasses.dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: Computation


def _arrays(text: str) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, tuple(map(int, re.findall(r"\d+", shape))), layout)
        for dtype, shape, layout in _ARRAY.findall(text)
    )


def parse(text: str) -> Module:
    """Parses `compiled.as_text()`."""
    computations: dict[str, Computation] = {}
    instructions: dict[str, Instruction] = {}
    current = entry = ""
    # A kernel's metadata is printed as JSON over several lines, none of them indented.
    for line in re.sub(r'\n(?="|\}[^\n])', "", text).split("\n"):
        if header := _HEADER.match(line):
            current, instructions = header[2], {}
            entry = current if header[1] else entry
        elif current and (match := _INSTRUCTION.match(line)):
            is_root, name, result, opcode, rest = match.groups()
            arguments, _, attributes = rest.partition(")")
            instructions[name] = Instruction(name, opcode, _arrays(result), arguments, attributes)
            if is_root:
                computations[current] = Computation(instructions, instructions[name])
    if entry not in computations:
        raise ValueError(f"Expected the text of an HLO module with an ENTRY computation, got {text[:80]!r}.")
    return Module(computations, computations[entry])

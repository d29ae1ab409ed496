"""Runs the Triton IR that Pallas emits for a GPU, in NumPy, and checks its memory accesses.

Pallas's own interpreter clamps every access and runs programs in order, so it hides three faults that this
finds: addresses outside an array, races between programs, and results that are never written. Integers have
their real widths here, so an offset that wraps on a GPU also wraps here.
"""

import dataclasses
import math
import operator

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

NOBODY, SEVERAL = -1, -2


class KernelFault(AssertionError):
    pass


class Buffer:
    """An array in global memory, which remembers who read and who wrote each element."""

    def __init__(self, name, values, defined):
        self.name, self.values = name, values.reshape(-1).copy()
        self.defined = np.full(self.values.size, defined)
        self.writer = np.full(self.values.size, NOBODY)
        self.reader = np.full(self.values.size, NOBODY)
        self.is_result = False
        self.elements_read = 0

    def read(self, offsets, program):
        check_bounds(self.name, self.values.size, offsets, program, "load")
        self._check_alone(self.writer, offsets, program, "reads what another program writes")
        if not self.defined[offsets].all():
            raise KernelFault(f"undefined: program {program} reads unwritten elements of {self.name}")
        self.reader[offsets] = np.where(np.isin(self.reader[offsets], (NOBODY, program)), program, SEVERAL)
        self.elements_read += offsets.size
        return self.values[offsets]

    def write(self, offsets, values, program):
        check_bounds(self.name, self.values.size, offsets, program, "store")
        if not self.is_result:
            raise KernelFault(f"read-only: program {program} stores to {self.name}")
        self._check_alone(self.writer, offsets, program, "writes what another program writes")
        self._check_alone(self.reader, offsets, program, "writes what another program reads")
        if np.unique(offsets).size < offsets.size:
            raise KernelFault(f"race: two lanes of program {program} store to one element of {self.name}")
        self.values[offsets], self.writer[offsets], self.defined[offsets] = values, program, True

    def _check_alone(self, owners, offsets, program, fault):
        if not np.isin(owners[offsets], (NOBODY, program)).all():
            raise KernelFault(f"race: program {program} {fault}, in {self.name}")


class HollowBuffer:
    """An array too large to allocate. It reads as ones, and keeps only the highest offset touched."""

    def __init__(self, name, size, dtype):
        self.name, self.size, self.dtype, self.highest = name, size, dtype, -1

    def read(self, offsets, program):
        self._touch(offsets, program, "load")
        return np.ones(offsets.shape, self.dtype)

    def write(self, offsets, values, program):
        self._touch(offsets, program, "store")

    def _touch(self, offsets, program, access):
        check_bounds(self.name, self.size, offsets, program, access)
        self.highest = max(self.highest, int(offsets.max(initial=-1)))


def check_bounds(name, size, offsets, program, access):
    if offsets.size and (offsets.min() < 0 or offsets.max() >= size):
        raise KernelFault(
            f"out of bounds: program {program} has a {access} at {offsets.min()}..{offsets.max()} "
            f"in {name}, which has {size} elements"
        )


@dataclasses.dataclass(frozen=True)
class Pointers:
    buffer: Buffer | HollowBuffer
    offsets: np.ndarray  # int64, in elements


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    operands: list[int]  # positions in the list of values
    results: list[int]
    shape: tuple[int, ...]  # of the first result
    dtype: np.dtype | None
    attributes: dict
    blocks: list["Block"]


@dataclasses.dataclass(frozen=True)
class Block:
    arguments: list[int]
    instructions: list[Instruction]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    body: Block
    grid: tuple[int, int, int]
    results: list[tuple[tuple[int, ...], np.dtype]]
    aliases: dict[int, int]  # result -> the operand whose buffer it takes over


_DTYPES = {
    "i1": bool,
    "i32": np.int32,
    "i64": np.int64,
    "f16": np.float16,
    "bf16": jnp.bfloat16,
    "f32": np.float32,
}


def shape_and_dtype(mlir_type):
    """The dtype is None for pointers."""
    is_tensor = isinstance(mlir_type, ir.RankedTensorType)
    element = str(mlir_type.element_type if is_tensor else mlir_type)
    dtype = None if element.startswith("!tt.ptr") else np.dtype(_DTYPES[element])
    return tuple(mlir_type.shape) if is_tensor else (), dtype


def translate(block, positions=None):
    """An MLIR block as plain values, which are far quicker to walk."""
    positions = {} if positions is None else positions

    def number(values):
        return [positions.setdefault(value, len(positions)) for value in values]

    def plain(attribute):
        if isinstance(attribute, ir.DenseElementsAttr):
            attribute = attribute.get_splat_value()
        return (
            list(attribute)
            if isinstance(attribute, ir.DenseI32ArrayAttr)
            else getattr(attribute, "value", None)
        )

    arguments, instructions = number(block.arguments), []
    for view in block.operations:
        op = view.operation
        if op.name == "tt.load" and not any(True for _ in op.results[0].uses):
            continue  # Pallas lowers a store as a swap; Triton drops the load, whose value is unused
        shape, dtype = shape_and_dtype(op.results[0].type) if len(op.results) else ((), None)
        attributes = {name: plain(op.attributes[name]) for name in _ATTRIBUTES if name in op.attributes}
        blocks = [translate(inner, positions) for region in op.regions for inner in region.blocks]
        instructions.append(
            Instruction(op.name, number(op.operands), number(op.results), shape, dtype, attributes, blocks)
        )
    return Block(arguments, instructions)


_ATTRIBUTES = ("value", "axis", "start", "end", "predicate", "symbol", "order")


def _unsigned(x):
    return x.astype(f"u{x.dtype.itemsize}")


def _signed_quotient(a, b):
    return (a - np.fmod(a, b)) // b


_ELEMENTWISE = {
    "arith.addi": np.add,
    "arith.addf": np.add,
    "arith.subi": np.subtract,
    "arith.subf": np.subtract,
    "arith.muli": np.multiply,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.divsi": _signed_quotient,
    "arith.remsi": np.fmod,
    "arith.divui": lambda a, b: _unsigned(a) // _unsigned(b),
    "arith.remui": lambda a, b: _unsigned(a) % _unsigned(b),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.minnumf": np.fmin,  # these two drop a NaN, as the GPU does
    "arith.maxnumf": np.fmax,
    "arith.negf": np.negative,
    "arith.select": np.where,
    "arith.extui": _unsigned,
    "math.absf": np.abs,
    "math.exp": np.exp,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    # Every result is converted to its declared dtype, which is all that these do.
    **dict.fromkeys(
        ("arith.extf", "arith.truncf", "arith.extsi", "arith.trunci", "arith.sitofp"), np.asarray
    ),
}
_LIBDEVICE = {"__nv_fabsf": "math.absf", "__nv_expf": "math.exp", "__nv_rsqrtf": "math.rsqrt"}
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
# By the number of the predicate in MLIR's arith dialect.
_INTEGER_TESTS = (
    operator.eq,
    operator.ne,
    *_ORDERINGS,
    *(lambda a, b, test=test: test(_unsigned(a), _unsigned(b)) for test in _ORDERINGS),
)
_FLOAT_TESTS = {
    1: operator.eq,
    2: operator.gt,
    3: operator.ge,
    4: operator.lt,
    5: operator.le,
    13: operator.ne,
}


def _rearranged(value, rearrange):
    return (
        Pointers(value.buffer, rearrange(value.offsets)) if isinstance(value, Pointers) else rearrange(value)
    )


class Program:
    """One point of the grid."""

    def __init__(self, number, coordinates):
        self.number, self.coordinates, self.values = number, coordinates, {}

    def run(self, block, arguments):
        self.values.update(zip(block.arguments, arguments, strict=True))
        *instructions, terminator = block.instructions
        for op in instructions:
            operands = [self.values[position] for position in op.operands]
            if op.name in ("scf.for", "scf.if", "tt.store"):
                results = self._statement(op, operands)
            else:
                value = self._expression(op, operands)
                results = [value if op.dtype is None else np.asarray(value).astype(op.dtype, copy=False)]
            self.values.update(zip(op.results, results, strict=True))
        return [self.values[position] for position in terminator.operands]

    def _statement(self, op, operands):
        if op.name == "scf.if":
            return self.run(op.blocks[0 if operands[0] else 1], [])
        if op.name == "scf.for":
            start, stop, step, *carry = operands
            for index in range(start, stop, step):
                carry = self.run(op.blocks[0], [np.asarray(index, start.dtype), *carry])
            return carry
        pointers, values, *mask = operands
        active = mask[0] if mask else np.ones(values.shape, bool)
        pointers.buffer.write(pointers.offsets[active], values[active], self.number)
        return []

    def _expression(self, op, operands):
        match op.name:
            case name if name in _ELEMENTWISE:
                return _ELEMENTWISE[name](*operands)
            case "tt.extern_elementwise":
                return _ELEMENTWISE[_LIBDEVICE[op.attributes["symbol"]]](*operands)
            case "arith.constant":
                return np.full(op.shape, op.attributes["value"])
            case "arith.cmpi":
                return _INTEGER_TESTS[op.attributes["predicate"]](*operands)
            case "arith.cmpf":
                return _FLOAT_TESTS[op.attributes["predicate"]](*operands)
            case "tt.get_program_id":
                return self.coordinates[op.attributes["axis"]]
            case "tt.make_range":
                return np.arange(op.attributes["start"], op.attributes["end"])
            case "tt.splat" | "tt.broadcast":
                return _rearranged(operands[0], lambda x: np.broadcast_to(x, op.shape))
            case "tt.expand_dims" | "tt.reshape":
                return _rearranged(operands[0], lambda x: x.reshape(op.shape))
            case "tt.trans":
                return operands[0].transpose(op.attributes["order"])
            case "tt.addptr":
                return _rearranged(operands[0], lambda x: np.asarray(x + operands[1].astype(np.int64)))
            case "tt.dot":
                a, b, total = operands
                return a.astype(op.dtype) @ b.astype(op.dtype) + total
            case "tt.reduce":
                combiner, _ = op.blocks[0].instructions
                return _ELEMENTWISE[combiner.name].reduce(operands[0], axis=op.attributes["axis"])
            case "tt.load":
                return self._load(op, *operands)
        raise NotImplementedError(f"the Triton executor has no rule for {op.name}")

    def _load(self, op, pointers, mask=None, other=None):
        active = np.ones(op.shape, bool) if mask is None else mask
        # Without `other`, a masked lane holds whatever was in the register.
        values = _garbage(op.shape, op.dtype) if other is None else other.copy()
        values[active] = pointers.buffer.read(pointers.offsets[active], self.number)
        return values


def _garbage(shape, dtype):
    return np.full(shape, np.nan if jnp.issubdtype(dtype, jnp.floating) else -1, dtype)


def run_program(kernel, number, buffers):
    x, y, _ = kernel.grid
    program = Program(number, (number % x, number // x % y, number // (x * y)))
    with np.errstate(all="ignore"):
        program.run(kernel.body, [Pointers(buffer, np.zeros((), np.int64)) for buffer in buffers])


def execute(kernel, arrays):
    """The kernel's results, and how many elements it read of each operand. Raises KernelFault."""
    operands = [Buffer(f"operand {i} of {kernel.name}", np.asarray(x), True) for i, x in enumerate(arrays)]
    results = [
        operands[kernel.aliases[i]]
        if i in kernel.aliases
        else Buffer(f"result {i} of {kernel.name}", _garbage(shape, dtype), False)
        for i, (shape, dtype) in enumerate(kernel.results)
    ]
    for buffer in results:
        buffer.is_result = True
    for number in range(math.prod(kernel.grid)):
        run_program(kernel, number, operands + results)
    for buffer in results:
        if (missed := np.flatnonzero(buffer.writer == NOBODY)).size:
            raise KernelFault(f"unwritten: {missed.size} elements of {buffer.name}, from offset {missed[0]}")
    values = [
        buffer.values.reshape(shape) for buffer, (shape, _) in zip(results, kernel.results, strict=True)
    ]
    return values, [buffer.elements_read for buffer in operands]

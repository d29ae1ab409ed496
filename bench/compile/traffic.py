"""What an optimized HLO module launches, and the bytes that each launch reads and writes.

A launch is counted as reading each distinct operand once and writing each result once, regardless of tiling
and of which memory holds them. A slice reads only its part, and an in-place update writes only its part.
"""

import dataclasses
import re
from collections.abc import Iterator

from bench.compile.hlo import Computation, Instruction, Module
from bench.compile.operations import matmul_operations
from bench.compile.report import Launch

_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "add-dependency", "opt-barrier", "partition-id", "replica-id"),
}
_FREE_CUSTOM_CALLS = {"AllocateBuffer", "ConcatBitcast", "AssumeGatherIndicesInBound"}
_PALLAS_CUSTOM_CALLS = re.compile(r"tpu_custom_call|mosaic_gpu|triton")
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_ONE_FOR_ONE = {"bitcast", "convert", "copy", "reshape", "transpose"}
_REARRANGING = {"copy", "transpose", "pad", "reshape", "concatenate", "slice"}


def launches(module: Module) -> tuple[Launch, ...]:
    return tuple(_launches(module, module.entry))


def _launches(module: Module, computation: Computation) -> Iterator[Launch]:
    for instruction in computation.instructions.values():
        if instruction.opcode == "while":
            trips = _trip_count(module, computation, instruction)
            for name in instruction.callees("condition") + instruction.callees("body"):
                for launch in _launches(module, module.computations[name]):
                    exact = launch.exact and trips is not None
                    times = launch.times * (1 if trips is None else trips)
                    yield dataclasses.replace(launch, times=times, exact=exact)
        elif instruction.opcode == "conditional":
            keys = ("branch_computations", "true_computation", "false_computation")
            names = [name for key in keys for name in instruction.callees(key)]
            branches = [list(_launches(module, module.computations[name])) for name in names]
            yield from max(branches, key=lambda branch: sum(each.bytes * each.times for each in branch))
        elif _is_free(computation, instruction):
            continue
        elif instruction.opcode in ("call", "async-start"):
            (name,) = instruction.callees("(?:calls|to_apply)")
            yield from _launches(module, module.computations[name])
        else:
            yield _launch(module, computation, instruction)


def _is_free(computation: Computation, instruction: Instruction) -> bool:
    opcode, arrays = instruction.opcode, instruction.arrays
    if opcode in _FREE or opcode.endswith(("-done", "-update")):
        return True
    if opcode == "custom-call":
        return _target(instruction) in _FREE_CUSTOM_CALLS
    if opcode in ("copy-start", "slice-start") or instruction.name.startswith("slice-start"):
        # A TPU's prefetch into VMEM, or eviction from it. Its bytes are counted in the launch that uses it.
        return arrays[0].memory_space != arrays[1].memory_space
    # A TPU, recognised by its tiled layouts, does scalar arithmetic between launches, which is not a launch.
    operands = [array for name in instruction.operands for array in computation.instructions[name].arrays]
    on_tpu = any("T(" in array.layout for array in arrays)
    scalar = all(array.shape in ((), (1,)) for array in (*arrays, *operands))
    return on_tpu and scalar and opcode != "fusion" and not opcode.startswith(("all-", "collective-"))


def _target(instruction: Instruction) -> str:
    return instruction.find(r'custom_call_target="([^"]*)"')


def _trip_count(module: Module, computation: Computation, loop: Instruction) -> int | None:
    if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    # The TPU compiler records no trip count, so look for the `counter < constant` of `scan` and `fori_loop`.
    condition = module.computations[loop.callees("condition")[0]]
    state = computation.instructions[loop.operands[0]]
    if condition.root.find(r"direction=(\w+)") != "LT" or state.opcode != "tuple":
        return None
    counter, stop = (condition.source(name, ("copy",)) for name in condition.root.operands)
    if counter.opcode != "get-tuple-element" or stop.opcode != "constant":
        return None
    index = int(counter.find(r"index=(\d+)"))
    start = computation.source(state.operands[index], ("copy",))
    body = module.computations[loop.callees("body")[0]]
    advance = body.source(body.root.operands[index], ("copy",))
    steps = [body.source(name, ("copy",)).arguments for name in advance.operands]
    if start.opcode != "constant" or advance.opcode != "add" or "1" not in steps:
        return None
    return max(int(stop.arguments) - int(start.arguments), 0)


def _launch(module: Module, computation: Computation, instruction: Instruction) -> Launch:
    read = sum(
        _read_by(module, computation, instruction, computation.instructions[name])
        for name in set(instruction.operands)
    )
    opcodes = (
        {each.opcode.removesuffix("-start") for each in _parts(module, instruction)} - _FREE - {"convert"}
    )
    return Launch(
        name=instruction.name,
        opcode=instruction.opcode,
        target=_target(instruction),
        source=instruction.find(r'op_name="([^"]*)"'),
        read=read,
        written=_written_by(module, computation, instruction),
        pallas=any(_PALLAS_CUSTOM_CALLS.search(_target(each)) for each in _parts(module, instruction)),
        rearranges=bool(opcodes) and opcodes <= _REARRANGING,
        operations=matmul_operations(module, computation, instruction),
    )


def _fused(module: Module, fusion: Instruction) -> Computation:
    return module.computations[fusion.callees("calls")[0]]


def _parts(module: Module, instruction: Instruction) -> Iterator[Instruction]:
    """The instructions inside a fusion, or else the instruction itself. A TPU can fuse a Pallas kernel."""
    if instruction.opcode != "fusion":
        yield instruction
        return
    for inner in _fused(module, instruction).instructions.values():
        yield from _parts(module, inner)


def _read_by(module: Module, computation: Computation, user: Instruction, value: Instruction) -> int:
    """How many of a value's bytes one of its users reads."""
    positions = [index for index, name in enumerate(user.operands) if name == value.name]
    if user.opcode == "fusion":
        fused = _fused(module, user)
        return min(value.bytes, sum(_read_in(module, fused, fused.parameter(index)) for index in positions))
    if positions == [0] and user.opcode in _PARTIAL_READS:
        return min(value.bytes, user.bytes)
    if positions == [0] and user.opcode == "dynamic-update-slice":
        return 0
    if positions == [0] and user.opcode == "scatter":
        return min(value.bytes, computation.instructions[user.operands[-1]].bytes)
    return value.bytes


def _read_in(module: Module, fused: Computation, value: Instruction) -> int:
    if value is fused.root:
        return value.bytes
    # A fusion computes only the elements that it needs, so a slice of a converted array reads only its part.
    return sum(
        min(value.bytes, _read_in(module, fused, user) * value.bytes // max(user.bytes, 1))
        if user.opcode == "bitcast" or (user.opcode in _ONE_FOR_ONE and not _is_updated(fused, user))
        else _read_by(module, fused, user, value)
        for user in fused.users(value.name)
    )


def _is_updated(fused: Computation, value: Instruction) -> bool:
    """Whether a value is the array that an update or a scatter writes into, so that all of it is needed."""
    return any(
        user.opcode in ("dynamic-update-slice", "scatter") and user.operands[0] == value.name
        for user in fused.users(value.name)
    )


def _written_by(
    module: Module, computation: Computation, instruction: Instruction, in_fusion: bool = False
) -> int:
    opcode, arrays = instruction.opcode, instruction.arrays
    if opcode == "fusion":
        fused = _fused(module, instruction)
        names = fused.root.operands if fused.root.opcode == "tuple" else [fused.root.name]
        return sum(_written_by(module, fused, fused.source(name), in_fusion=True) for name in names)
    if opcode == "dynamic-update-slice":
        return computation.instructions[instruction.operands[1]].bytes
    if opcode == "scatter" and len(arrays) == 1:
        # A fusion that computes the scatter's operand has to write all of it.
        in_place = not in_fusion or computation.source(instruction.operands[0]).opcode == "parameter"
        updates = computation.instructions[instruction.operands[-1]]
        return min(instruction.bytes, updates.bytes) if in_place else instruction.bytes
    if opcode.endswith("-start"):
        # The result of a `-start` includes its operands, so count the result of its `-done`.
        return sum(done.bytes for done in computation.users(instruction.name))
    if "cublas" in _target(instruction) and len(arrays) > 1 and arrays[-1].dtype == "s8":
        return instruction.bytes - arrays[-1].bytes  # the library's workspace
    return instruction.bytes

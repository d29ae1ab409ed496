"""Launches an attention kernel, and streams its blocks through a ring buffer in shared memory.

Step `s` of a program uses stage `s % stages` of the ring. The number of steps is read from a table at run
time, and may be zero.

On Hopper a producer warpgroup copies with TMA, while one or two consumer warpgroups compute. There are three
kinds of barrier:

    ready            completes once, when the resident blocks have arrived;
    loaded[stage]    completes when all the blocks of a step have arrived;
    released[stage]  completes when every consumer has finished that step.

Every consumer takes every step, so the two barriers of a stage complete in strict alternation, and no
warpgroup can miss a phase. On other GPUs a program is one warpgroup, which refills a stage after using it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import (
    divide,
    lane_lowering,
    program_grid,
    start,
    swizzle_transforms,
)
from mp_kernels.core.arrays import result
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.mosaic_gpu.products import Products
from mp_kernels.ops.attention.mosaic_gpu.tiles import ROWS, AttentionTiles, Buffer, Buffers
from mp_kernels.ops.attention.problem import AttentionProblem

# Three warpgroups start with 168 registers per thread. The producer gives up what the consumers gain.
_PRODUCER_REGISTERS = 24
_CONSUMER_REGISTERS = 240

Refs = Mapping[str, Any]
# Returns the block of a named array that is in shared memory at this step.
Blocks = Callable[[str], Any]


class Place(NamedTuple):
    """Where a block starts. If its array has a tail, a block that extends past `length` is read from that."""

    batch: Any
    row: Any
    head: Any
    length: Any = None


class Consumer(NamedTuple):
    """What one computing warpgroup is given.

    `loop(step, carry)` runs `carry = step(index, blocks, carry)` for every step. Call it exactly once.
    """

    offset: Any  # of its own rows among those of the program
    products: Products
    loop: Callable[[Callable[[jax.Array, Blocks, Any], Any], Any], Any]


class Program(NamedTuple):
    """What one program does. `resident` and `streamed(step)` place the blocks that its `Buffers` list."""

    steps: jax.Array
    resident: Place | None
    streamed: Callable[[jax.Array], Mapping[str, Place]]
    compute: Callable[[Consumer], None]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """Everything static about a launch, in a form that the interpreter can pickle and hash."""

    problem: AttentionProblem
    program: Callable[[AttentionProblem, AttentionTiles, Refs], Program]
    buffers: Callable[[AttentionProblem, AttentionTiles], Buffers]
    programs: int
    operands: tuple[str, ...]
    results: tuple[tuple[str, tuple[int, ...], np.dtype], ...]
    is_interpreted: bool


class _Memory(NamedTuple):
    resident: Refs
    streamed: Refs
    staging: Sequence[Any]
    ready: Any
    loaded: Any
    released: Any


def unravel(index: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """The coordinates of a position in a row-major array."""
    coordinates: list[jax.Array] = []
    for size in reversed(sizes):
        index, coordinate = divide(index, size)
        coordinates.insert(0, coordinate)
    return coordinates


def query_block_of(index: jax.Array, problem: AttentionProblem, blocks: int) -> tuple[jax.Array, ...]:
    """A program's batch, head and block of queries. Late blocks go first, as they may take longest."""
    batch, head, block = unravel(index, (problem.batch, problem.heads, blocks))
    return batch, head, blocks - 1 - block


def launch(
    name: str,
    problem: AttentionProblem,
    tiles: AttentionTiles,
    *,
    program: Callable[[AttentionProblem, AttentionTiles, Refs], Program],
    buffers: Callable[[AttentionProblem, AttentionTiles], Buffers],
    programs: int,
    operands: Named,
    results: Mapping[str, tuple[tuple[int, ...], np.dtype]],
    interpret: Any,
) -> Named:
    """Runs `program`, which gets the operands and the results by name. `results` gives shapes and dtypes."""
    types = tuple((own, *kind) for own, kind in results.items())
    kernel = _Kernel(problem, program, buffers, programs, tuple(operands), types, bool(interpret))
    if interpret:
        tiles = dataclasses.replace(tiles, tma=True)  # JAX's interpreter has no `cp.async`.
    return dict(
        zip(results, start(name, _launch, kernel, tiles, list(operands.values()), interpret), strict=True)
    )


def _launch(name: str, kernel: _Kernel, tiles: AttentionTiles, *arrays: jax.Array) -> Sequence[jax.Array]:
    buffers = kernel.buffers(kernel.problem, tiles)
    names = (*kernel.operands, *(own for own, _, _ in kernel.results))

    def body(*refs: Any) -> None:
        named = dict(zip(names, refs[:-1], strict=True))
        pipeline = _Pipeline(kernel, tiles, buffers, named, refs[-1])
        pipeline.run_specialized() if tiles.wgmma else pipeline.run_in_one_warpgroup()

    return program_grid(
        name,
        body,
        kernel.programs,
        out_type=[result(shape, dtype) for _, shape, dtype in kernel.results],
        scratch_types=[_memory_types(kernel.problem.dtype, tiles, buffers)],
        compiler_params=dataclasses.replace(lane_lowering(), approx_math=True),
        **({"num_threads": buffers.consumers + 1, "thread_name": "warpgroup"} if tiles.wgmma else {}),
    )(*arrays)


def _memory_types(dtype: np.dtype, tiles: AttentionTiles, buffers: Buffers) -> _Memory:
    def copies(count: int, buffer: Buffer) -> Any:
        transforms = swizzle_transforms(buffer.strip, dtype)
        return plgpu.SMEM((count, buffer.rows, buffer.columns), dtype, transforms=transforms)

    stages, resident_copies = buffers.stages(tiles), buffers.consumers * len(buffers.resident)
    return _Memory(
        resident={name: copies(buffers.consumers, buffer) for name, buffer in buffers.resident.items()},
        streamed={name: copies(stages, buffer) for name, buffer in buffers.streamed.items()},
        staging=[copies(buffers.consumers, buffer) for buffer in buffers.staging],
        ready=plgpu.Barrier(num_arrivals=resident_copies) if tiles.tma and resident_copies else None,
        loaded=plgpu.Barrier(num_arrivals=len(buffers.streamed), num_barriers=stages) if tiles.tma else None,
        released=plgpu.Barrier(num_arrivals=buffers.consumers, num_barriers=stages) if tiles.wgmma else None,
    )


class _Pipeline:
    def __init__(
        self, kernel: _Kernel, tiles: AttentionTiles, buffers: Buffers, refs: Refs, memory: _Memory
    ) -> None:
        self.kernel, self.tiles, self.refs, self.memory = kernel, tiles, refs, memory
        self.consumers, self.stages = buffers.consumers, buffers.stages(tiles)
        self.program = kernel.program(kernel.problem, tiles, refs)

    def run_specialized(self) -> None:
        memory, steps, warpgroup = self.memory, self.program.steps, lax.axis_index("warpgroup")

        def produce() -> None:
            if self.consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            self._fetch_resident()

            @pl.loop(0, steps)
            def fetch(step: jax.Array) -> None:
                pl.when(step >= self.stages)(
                    lambda: plgpu.barrier_wait(memory.released.at[self._stage(step)])
                )
                self._fetch(step)

            # Every completion of a barrier must be awaited before the kernel ends.
            @pl.loop(0, jnp.minimum(steps, self.stages))
            def drain(stage: jax.Array) -> None:
                plgpu.barrier_wait(memory.released.at[stage])

        def release(step: jax.Array) -> None:
            # The products have been awaited. They read through the same proxy as TMA writes, so only the
            # interpreter's ordinary loads need a fence.
            if self.kernel.is_interpreted:
                plgpu.commit_smem()
            plgpu.barrier_arrive(memory.released.at[self._stage(step)])

        def consume() -> None:
            if self.consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            self._compute(warpgroup, release)

        lax.cond(warpgroup == self.consumers, produce, consume)

    def run_in_one_warpgroup(self) -> None:
        steps = self.program.steps

        def refill(step: jax.Array) -> None:
            # A copy first waits until all four warps have reached it, and so have finished their loads.
            @pl.when(step + self.stages < steps)
            def fetch() -> None:
                if self.tiles.tma:
                    plgpu.commit_smem()  # Orders those loads before TMA's writes.
                self._fetch(step + self.stages)

        self._fetch_resident()
        pl.loop(0, jnp.minimum(steps, self.stages))(self._fetch)
        self._compute(0, refill)
        if not self.tiles.tma:
            _wait_for_copies(0)  # A program without steps has not waited for its resident blocks.

    def _compute(self, index: Any, after_step: Callable[[jax.Array], None]) -> None:
        memory = self.memory

        def block(name: str, step: jax.Array) -> Any:
            is_resident = name in memory.resident
            # The barrier keeps the compiler from computing the address of every strip ahead of the loop, and
            # holding them all in registers.
            slot = lax.optimization_barrier(jnp.int32(index) if is_resident else self._stage(step))
            return (memory.resident if is_resident else memory.streamed)[name].at[slot]

        def loop(body: Callable[[jax.Array, Blocks, Any], Any], carry: Any) -> Any:
            def take_step(step: jax.Array, carry: Any) -> Any:
                self._wait(step)
                carry = body(step, functools.partial(block, step=step), carry)
                after_step(step)
                return carry

            if memory.ready is not None:
                plgpu.barrier_wait(memory.ready)
            return lax.fori_loop(0, self.program.steps, take_step, carry)

        staging = [blocks.at[index] for blocks in memory.staging]
        products = Products(self.tiles.wgmma, self.kernel.is_interpreted, staging)
        self.program.compute(Consumer(index * ROWS, products, loop))

    def _wait(self, step: jax.Array) -> None:
        if self.tiles.tma:
            plgpu.barrier_wait(self.memory.loaded.at[self._stage(step)])
            return
        # Each `cp.async` copy is one group, and groups complete in order. The later stages may stay in
        # flight, but they can be counted only while all of them are in use.
        later = functools.partial(_wait_for_copies, (self.stages - 1) * len(self.memory.streamed))
        lax.cond(step + self.stages <= self.program.steps, later, lambda: _wait_for_copies(0))

    def _stage(self, step: jax.Array) -> jax.Array:
        return divide(step, self.stages)[1]

    def _fetch_resident(self) -> None:
        for name, blocks in self.memory.resident.items():
            assert self.program.resident is not None
            for index in range(self.consumers):
                place = self.program.resident._replace(row=self.program.resident.row + index * ROWS)
                self._copy(self.refs[name], place, blocks.at[index], self.memory.ready)

    def _fetch(self, step: jax.Array) -> None:
        stage = self._stage(step)
        barrier = self.memory.loaded.at[stage] if self.tiles.tma else None
        for name, place in self.program.streamed(step).items():
            block = self.memory.streamed[name].at[stage]
            from_array = functools.partial(self._copy, self.refs[name], place, block, barrier)
            if (tail := self.refs.get(f"{name}_tail")) is None:
                from_array()
            else:
                from_tail = functools.partial(self._copy, tail, place._replace(row=0), block, barrier)
                lax.cond(place.row + block.shape[0] > place.length, from_tail, from_array)

    def _copy(self, array: Any, place: Place, block: Any, barrier: Any) -> None:
        rows, columns = block.shape
        source = array.at[place.batch, pl.ds(place.row, rows), pl.ds(place.head * columns, columns)]
        options: dict[str, Any] = {} if self.tiles.tma else {"oob_mode": plgpu.OOBFillMode.PROMISE_IN_BOUNDS}
        plgpu.copy_gmem_to_smem(source, block, barrier, **options)


def _wait_for_copies(pending: int) -> None:
    plgpu.wait_gmem_to_smem(pending)  # type: ignore[attr-defined]

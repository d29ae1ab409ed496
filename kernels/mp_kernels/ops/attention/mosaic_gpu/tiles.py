"""The block sizes of the attention kernels, and the shared memory that they need."""

import dataclasses
import math
from collections.abc import Mapping

from mp_kernels.core.arrays import ceil_div, round_up
from mp_kernels.core.chips import KIB, Chip
from mp_kernels.ops.attention.problem import FEW_QUERIES, AttentionProblem

ROWS = 64  # The rows of one warpgroup's products.
LARGEST_BLOCK = 128  # Every block size divides this.
WIDEST_HEAD = 256
# A backward kernel has two accumulators, and two of more columns than this don't fit in registers.
_WIDEST_GRADIENT = 128
# A program's partial result is small beside the keys and values of a share of this length.
_LEAST_KEYS_IN_SPLIT = 1024
MMA_STRIP = 32  # `mma` takes its operands from registers, which have room for this much of their depth.
_WGMMA_STRIP = 64  # Shared memory is swizzled in rows of at most 128 bytes.
_RESERVED_BYTES = 3 * KIB  # Mosaic GPU takes 2 KiB in any kernel with a reduction, and barriers come on top.


@dataclasses.dataclass(frozen=True)
class AttentionTiles:
    """How the kernels divide their work.

    Attributes:
        block: The keys that a warpgroup takes at a time.
        consumers: The warpgroups of a program that compute. Each has 64 queries, or 64 keys, of its own.
        stages: How many blocks a program holds in shared memory, if that many fit.
        splits: How many programs share the keys of one block of queries, in decoding.
        wgmma: Whether to multiply with Hopper's wgmma and copy in a warpgroup of its own, or to use `mma`.
        tma: Whether to copy with TMA, or with Ampere's `cp.async`.
        shared_kib: The shared memory that a program may use.
    """

    block: int
    consumers: int
    stages: int
    splits: int
    wgmma: bool
    tma: bool
    shared_kib: int

    @property
    def rows(self) -> int:
        return self.consumers * ROWS


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A half-precision block in shared memory, which is tiled in strips of `strip` columns."""

    rows: int
    columns: int
    strip: int


@dataclasses.dataclass(frozen=True)
class Buffers:
    """One kernel's shared memory.

    Attributes:
        resident: The blocks that each consumer loads once, by the name of their array.
        streamed: The blocks that are loaded at every step, and that the consumers share.
        staging: The blocks in which each consumer passes its own values to a product.
    """

    consumers: int
    resident: Mapping[str, Buffer]
    streamed: Mapping[str, Buffer]
    staging: tuple[Buffer, ...] = ()

    def stages(self, tiles: AttentionTiles) -> int:
        own, stage = (
            sum(2 * buffer.rows * buffer.columns for buffer in buffers)
            for buffers in ((*self.resident.values(), *self.staging), self.streamed.values())
        )
        return min(tiles.stages, (tiles.shared_kib * KIB - _RESERVED_BYTES - self.consumers * own) // stage)


def parts(problem: AttentionProblem) -> int:
    """How many programs share the columns of a gradient. Each of them computes the scores again."""
    return ceil_div(max(problem.head_dim, problem.value_dim), _WIDEST_GRADIENT) if problem.gradients else 1


def widths(problem: AttentionProblem) -> tuple[int, int]:
    """The head sizes of the keys and of the values, padded to what the tensor cores take."""
    return round_up(problem.head_dim, 16 * parts(problem)), round_up(problem.value_dim, 16 * parts(problem))


def is_decoding(problem: AttentionProblem) -> bool:
    return not problem.gradients and problem.queries <= FEW_QUERIES


def _blocks(problem: AttentionProblem, tiles: AttentionTiles, rows: int, *names: str) -> dict[str, Buffer]:
    """Blocks with the keys' and the values' head size. A strip must divide the sides of every product."""
    return {
        name: Buffer(
            rows,
            width,
            math.gcd(width // parts(problem), tiles.block, _WGMMA_STRIP if tiles.wgmma else MMA_STRIP),
        )
        for name, width in zip(names, widths(problem), strict=False)
    }


def _by_query(problem: AttentionProblem, tiles: AttentionTiles, *resident: str) -> Buffers:
    """For a kernel that keeps queries and streams keys. It has a left operand for each of `resident`."""
    lhs = Buffer(ROWS, tiles.block, MMA_STRIP)
    return Buffers(
        tiles.consumers,
        _blocks(problem, tiles, ROWS, *resident),
        _blocks(problem, tiles, tiles.block, "key", "value"),
        () if tiles.wgmma else (lhs,) * len(resident),
    )


def forward_buffers(problem: AttentionProblem, tiles: AttentionTiles) -> Buffers:
    return _by_query(problem, tiles, "query")


def dquery_buffers(problem: AttentionProblem, tiles: AttentionTiles) -> Buffers:
    return _by_query(problem, tiles, "query", "dy")


def dkey_buffers(problem: AttentionProblem, tiles: AttentionTiles) -> Buffers:
    streamed = _blocks(problem, tiles, ROWS, "query", "dy")
    # Both operands of a wgmma must be tiled alike.
    staging = tuple(Buffer(ROWS, ROWS, other.strip) for other in streamed.values())
    return Buffers(tiles.consumers, _blocks(problem, tiles, ROWS, "key", "value"), streamed, staging)


def dbias_buffers(problem: AttentionProblem, tiles: AttentionTiles) -> Buffers:
    keys = _blocks(problem, tiles, tiles.block, "key", "value")
    return Buffers(1, {}, _blocks(problem, tiles, ROWS, "query", "dy") | keys)


def _fewest_stages(problem: AttentionProblem, tiles: AttentionTiles) -> int:
    kernels = [dquery_buffers, dkey_buffers, dbias_buffers] if problem.gradients else [forward_buffers]
    return min(buffers(problem, tiles).stages(tiles) for buffers in kernels)


def _largest_block(problem: AttentionProblem, wgmma: bool) -> int:
    """The most keys whose scores fit in registers beside the accumulators."""
    has_extras = problem.bias_shape is not None or problem.softcap is not None
    if problem.gradients:
        has_row_data = problem.dropout_shape is not None or "key_segments" in problem.operands
        is_light = wgmma and not has_extras and not has_row_data
        return 64 if max(widths(problem)) <= 64 or is_light else 32
    if widths(problem)[1] > 128:
        return 32 if has_extras or not wgmma else 64
    return 64 if has_extras or not wgmma or problem.keys <= 64 else LARGEST_BLOCK


def candidates(problem: AttentionProblem, chip: Chip) -> list[AttentionTiles]:
    """The default tiles, and then others that are worth timing. There are none if no block fits."""
    wgmma, rows, splits = chip.capability[0] == 9, problem.queries, 1
    if is_decoding(problem):
        rows *= problem.repeats
        wanted = ceil_div(2 * chip.cores, problem.batch * problem.groups)
        splits = max(1, min(wanted, problem.keys // _LEAST_KEYS_IN_SPLIT))
    default = AttentionTiles(
        block=_largest_block(problem, wgmma),
        consumers=2 if wgmma and rows > ROWS else 1,
        stages=3 if wgmma else 2,
        splits=splits,
        wgmma=wgmma,
        tma=chip.capability[0] >= 9,
        shared_kib=chip.fast_memory // KIB,
    )
    changes: list[dict[str, int]] = [
        {},
        {"consumers": 1},
        {"block": max(default.block // 2, 32)},
        {"stages": 2 if wgmma else 3},
        {"splits": ceil_div(splits, 2)},
    ]
    options = dict.fromkeys(dataclasses.replace(default, **change) for change in changes)  # type: ignore[arg-type]
    fitting = [tiles for tiles in options if _fewest_stages(problem, tiles) > 0]
    # With a single stage, no copy overlaps a product.
    return sorted(fitting, key=lambda tiles: _fewest_stages(problem, tiles) == 1)

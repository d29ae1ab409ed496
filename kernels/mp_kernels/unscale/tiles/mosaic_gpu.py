"""How the Hopper tree kernels share leaves out among launches and programs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from mp_kernels.backend import ceil_div
from mp_kernels.chips import Chip


@dataclasses.dataclass(frozen=True)
class MosaicGpuTiles:
    piece: int  # elements that a program moves at once
    programs: int  # about how many share a launch's whole pieces; it bounds the partial results
    leaves: int  # at most, in one launch


@dataclasses.dataclass(frozen=True)
class Run:
    """`count` pieces of `length` elements, from element `first` (a multiple of 128) of a flattened leaf."""

    leaf: int
    first: int
    length: int
    count: int


def mosaic_gpu_candidates(chip: Chip) -> list[MosaicGpuTiles]:
    # 4096 elements are four 128-bit loads a lane in half precision, and leave registers for 8 programs on a
    # core; 64 programs a core are then 8 waves, so the last one, half empty, costs little. The pointers to
    # 128 leaves and their results fill half of the 4 KiB of parameters that every CUDA version allows.
    shapes = ((4096, 64), (4096, 16), (2048, 64))
    return [MosaicGpuTiles(piece, chip.cores * programs, 128) for piece, programs in shapes]


def _runs(leaf: int, size: int, piece: int) -> Iterator[Run]:
    """Whole pieces; one shorter piece that still gives each of the 128 lanes as much; single elements."""
    done = 0
    for length in (piece, size % piece // 128 * 128, 1):
        if length and (count := (size - done) // length):
            yield Run(leaf, done, length, count)
            done += count * length


def share_out(shapes: Sequence[tuple[int, ...]], groups: int, tiles: MosaicGpuTiles) -> list[Run]:
    """One run for each program of a group, leaf after leaf. Together they hold each element once."""
    sizes = [math.prod(shape) for shape in shapes]
    most = max(ceil_div(groups * sum(size // tiles.piece for size in sizes), tiles.programs), 1)
    shares = []
    for leaf, size in enumerate(sizes):
        for run in _runs(leaf, size, tiles.piece):
            step = most if run.length == tiles.piece else run.count
            shares += [
                Run(leaf, run.first + done * run.length, run.length, min(step, run.count - done))
                for done in range(0, run.count, step)
            ]
    return shares

"""Tile sizes for the Triton kernels that unscale gradients and compute their statistics."""

import dataclasses

from mp_kernels.core.chips import Chip
from mp_kernels.ops.unscale.problem import StatsProblem, TreeProblem


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block: int  # Elements that a program loads at a time.
    warps: int
    leaves: int  # Leaves per launch.
    programs: int  # Programs per launch, to within one per leaf. Each writes one partial result.


# A CUDA kernel's 4 KiB of parameters hold 512 pointers, and each leaf needs two. PyTorch's limit is 110.
_LEAVES_PER_LAUNCH = 128
# (block, warps) pairs. The first gives each thread a single 128-bit load of half-precision values, because
# each leaf has its own copy of the loads and stores, and compile time grows with their number. Compiled for
# an H100, it uses at most 48 registers.
_OPTIONS = ((2048, 8), (1024, 4), (2048, 4), (4096, 8))
# Programs per SM. With several waves, a partly filled last wave costs little. With more programs, XLA would
# need two launches to reduce the overflow flags, and the partial statistics would move more bytes than XLA's
# own reduction does.
_UNSCALE_PROGRAMS = 48
_STATS_PROGRAMS = 16


def triton_candidates(problem: TreeProblem, chip: Chip) -> list[TritonTiles]:
    programs = chip.cores * (_STATS_PROGRAMS if isinstance(problem, StatsProblem) else _UNSCALE_PROGRAMS)
    return [TritonTiles(block, warps, _LEAVES_PER_LAUNCH, programs) for block, warps in _OPTIONS]

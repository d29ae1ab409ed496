"""Tiles for the Triton kernels on gradient trees."""

import dataclasses

from mp_kernels.chips import Chip
from mp_kernels.unscale.problem import StatsProblem, TreeProblem


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block: int  # elements that a program loads at a time
    warps: int
    leaves: int  # a launch
    programs: int  # a launch, give or take one a leaf; each writes one partial result


# A leaf takes two of the 512 pointers that fit a CUDA kernel's 4 KiB of parameters. PyTorch takes 110 leaves.
_LEAVES_A_LAUNCH = 128
# Block and warps. A thread gets one 128-bit load of halves at first: each leaf has its own copy of the loads
# and stores, and compile time follows their number. That takes 48 registers or fewer, compiled for H100.
_OPTIONS = ((2048, 8), (1024, 4), (2048, 4), (4096, 8))
# Programs an SM: several waves, so that the last, partly filled one costs little. More flags than this would
# take XLA two launches to reduce, and more statistics would move more bytes than XLA's own partial sums do.
_UNSCALE_PROGRAMS = 48
_STATS_PROGRAMS = 16


def triton_candidates(problem: TreeProblem, chip: Chip) -> list[TritonTiles]:
    programs = chip.cores * (_STATS_PROGRAMS if isinstance(problem, StatsProblem) else _UNSCALE_PROGRAMS)
    return [TritonTiles(block, warps, _LEAVES_A_LAUNCH, programs) for block, warps in _OPTIONS]

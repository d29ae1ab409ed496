"""Tiles for the Triton kernels on gradient trees."""

import dataclasses

from mp_kernels.chips import Chip
from mp_kernels.unscale.problem import StatsProblem, TreeProblem


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block: int  # elements a program
    warps: int
    leaves: int  # a launch


# A leaf takes two of the 512 pointers that fit a CUDA kernel's 4 KiB of parameters. PyTorch takes 110 leaves.
_LEAVES_A_LAUNCH = 128
# Each leaf has its own copy of the loads and stores, and compile time follows their number, so unscaling gives
# a thread one 128-bit load of halves. The statistics end in four reductions, which longer blocks pay for.
_UNSCALE = ((2048, 8), (2048, 4), (4096, 8), (1024, 4))
_STATS = ((4096, 4), (8192, 8), (2048, 4), (8192, 4))


def triton_candidates(problem: TreeProblem, chip: Chip) -> list[TritonTiles]:
    options = _STATS if isinstance(problem, StatsProblem) else _UNSCALE
    return [TritonTiles(block, warps, _LEAVES_A_LAUNCH) for block, warps in options]

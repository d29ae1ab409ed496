"""Tiles for the Triton kernels on gradient trees."""

import dataclasses

from mp_kernels.chips import Chip
from mp_kernels.unscale.problem import TreeProblem


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    block: int  # elements that a program loads at a time
    warps: int
    leaves: int  # a launch
    programs: int  # a launch, give or take one a leaf; each writes one partial result


# A leaf takes two of the 512 pointers that fit a CUDA kernel's 4 KiB of parameters. PyTorch takes 110.
_LEAVES_A_LAUNCH = 128
# Several waves of programs, so that the last, partly filled one costs little.
_PROGRAMS_AN_SM = 32


def triton_candidates(problem: TreeProblem, chip: Chip) -> list[TritonTiles]:
    # A thread gets one 128-bit load of halves at first: each leaf has its own copy of the loads and stores,
    # and compile time follows their number.
    return [
        TritonTiles(block, warps, _LEAVES_A_LAUNCH, _PROGRAMS_AN_SM * chip.cores)
        for block, warps in ((2048, 8), (2048, 4), (4096, 8), (1024, 4))
    ]

"""The Triton kernel and its candidate tiles, for a problem from `kernel_cases`."""

import functools

from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.problem import MatmulProblem
from mp_kernels.ops.matmul.triton import kernel as matmul_kernels
from mp_kernels.ops.norm.problem import NormBackward, NormForward
from mp_kernels.ops.norm.triton import kernel as norm_kernels
from mp_kernels.ops.unscale.triton import kernel as tree_kernels


def module_of(problem):
    if isinstance(problem, MatmulProblem):
        return matmul_kernels
    return norm_kernels if isinstance(problem, NormForward | NormBackward) else tree_kernels


def candidates(problem, chip="h100"):
    tiles = module_of(problem).candidates(problem, CHIPS[chip])
    assert tiles, "a loop over these would check nothing"
    return tiles


def kernel(problem, tiles=None, *, interpret=False):
    return functools.partial(
        module_of(problem).run, problem, tiles or candidates(problem)[0], interpret=interpret
    )

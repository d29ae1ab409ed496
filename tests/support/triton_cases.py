"""The Triton kernel for a problem of `kernel_cases`."""

import functools

from mp_kernels.chips import CHIPS
from mp_kernels.matmul import triton as matmul_kernels
from mp_kernels.matmul.problem import MatmulProblem
from mp_kernels.rms_norm import triton as norm_kernels
from mp_kernels.rms_norm.problem import NormBackward, NormForward
from mp_kernels.unscale import triton as tree_kernels


def module_of(problem):
    if isinstance(problem, MatmulProblem):
        return matmul_kernels
    return norm_kernels if isinstance(problem, NormForward | NormBackward) else tree_kernels


def candidates(problem, chip="h100"):
    return module_of(problem).candidates(problem, CHIPS[chip])


def kernel(problem, tiles=None, *, interpret=False):
    return functools.partial(
        module_of(problem).run, problem, tiles or candidates(problem)[0], interpret=interpret
    )

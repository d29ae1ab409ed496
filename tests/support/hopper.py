"""Runs the Mosaic GPU kernels directly on problems, without going through the public ops."""

import dataclasses
import functools
import importlib

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.core.arrays import result
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.ragged_dot.problem import RaggedProblem
from tests.support import experts
from tests.support import kernel_cases as cases
from tests.support.backends import needs_mosaic_gpu

__all__ = ["needs_mosaic_gpu"]

A100, H100 = CHIPS["a100"], CHIPS["h100"]
# With only two SMs, each persistent program takes several steps even on small arrays.
TINY_A100, TINY_H100, TINY_B200 = (dataclasses.replace(chip, cores=2) for chip in (A100, H100, CHIPS["b200"]))


def use_the_cpu():
    jax.config.update("jax_platforms", "cpu")


def module_of(problem):
    family = importlib.import_module(type(problem).__module__.replace("problem", "family"))
    return family.FAMILY.kernels("mosaic_gpu")


def candidates(problem, chip=H100):
    assert module_of(problem).refusal(problem, chip) is None
    return module_of(problem).candidates(problem, chip)


def with_options(problem, options):
    """Returns the problem, and its first candidate on a tiny GPU that has these fields."""
    chip = TINY_B200 if options.get("schedule") == "tcgen05" else TINY_H100
    return problem, next(t for t in candidates(problem, chip) if options.items() <= vars(t).items())


def ptx_model_runs(tiles):
    return getattr(tiles, "cluster", None) is None and getattr(tiles, "schedule", None) != "tcgen05"


def other_candidates(problems, chip, keep=lambda tiles: True):
    """Returns pytest parameters `(problem, tiles)` for all tiles but the default, of every named problem."""
    params = [
        pytest.param(problem, tiles, id=f"{name}-{chip.name}-{index}")
        for name, problem in problems.items()
        for index, tiles in enumerate(candidates(problem, chip))
        if index and keep(tiles)
    ]
    assert params, "none of these problems has a second candidate"
    return params


def kernel(problem, tiles=None, *, interpret=False):
    tiles = tiles or candidates(problem, TINY_H100 if interpret else H100)[0]
    return functools.partial(module_of(problem).run, problem, tiles, interpret=interpret)


def operand_types(problem):
    if isinstance(problem, RaggedProblem):
        return experts.operand_types(problem)
    return [jax.ShapeDtypeStruct(*kind) for kind in cases.operand_types(problem)]


def copy_through_shared_memory(forget, x):
    """A kernel that doubles `x`. If `forget` is "wait" or "commit", it omits that step and so has a race."""

    def body(x, y, buffer, loaded):
        plgpu.copy_gmem_to_smem(x, buffer, loaded)
        if forget != "wait":
            plgpu.barrier_wait(loaded)
        buffer[...] = buffer[...] * 2
        if forget != "commit":
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, y)
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
    return plgpu.kernel(body, out_type=[result(x.shape, x.dtype)], scratch_types=scratch)(x)

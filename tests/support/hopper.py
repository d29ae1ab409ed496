"""Runs the Mosaic GPU kernels on bare problems; and has a faulty kernel, to show that the checks can fail."""

import dataclasses
import functools

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels import dispatch
from mp_kernels.backend import result
from mp_kernels.chips import CHIPS
from tests.support import kernel_cases as cases

needs_mosaic_gpu = pytest.mark.skipif(
    jax.__version_info__ < dispatch.BACKENDS["mosaic_gpu"].least_jax,
    reason="this JAX is too old for the Mosaic GPU kernels",
)

H100 = CHIPS["h100"]
# So few cores that persistent programs go round several times on small arrays.
TINY_H100 = dataclasses.replace(H100, cores=2)


def module_of(problem):
    return dispatch.kernels(type(problem).__module__.split(".")[1], "mosaic_gpu")


def candidates(problem, chip=H100):
    assert module_of(problem).refusal(problem, chip) is None
    return module_of(problem).candidates(problem, chip)


def kernel(problem, tiles=None, *, interpret=False):
    tiles = tiles or candidates(problem, TINY_H100 if interpret else H100)[0]
    return functools.partial(module_of(problem).run, problem, tiles, interpret=interpret)


def operand_types(problem):
    return [jax.ShapeDtypeStruct(*kind) for kind in cases.operand_types(problem)]


def copy_through_shared_memory(forget, x):
    """Doubles `x`, and is right unless told to `forget` the "wait" or the "commit"."""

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

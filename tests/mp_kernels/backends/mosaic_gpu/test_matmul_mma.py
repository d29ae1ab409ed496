"""The `mma.sync` matmul against float64, in JAX's interpreter and from the PTX that the compiler emits.

The interpreter detects races, but it has neither `plgpu.mma` nor `cp.async`. Those two, and the register
layouts, are exercised only by running the PTX.
"""

import dataclasses
import re

import jax
import pytest

from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.mosaic_gpu.tiles import MosaicGpuMmaTiles
from tests.simulators import ptx_launch
from tests.support import hopper
from tests.support import kernel_cases as cases
from tests.support.backends import needs_mosaic_gpu
from tests.support.toolchain import on

pytestmark = needs_mosaic_gpu

GELU = {"bias_dtype": F32, "activation": "gelu", "with_slope": True}
PROBLEMS = {
    # More steps along k than stages, so that the pipeline reuses its buffers.
    "plain": cases.matmul(100, 120, 150),
    "a transposed": cases.matmul(70, 40, 33, batch=2, dtype=F16, out_dtype=F32, transpose_a=True, **GELU),
    "b transposed": cases.matmul(5, 130, 70, transpose_b=True, bias_dtype=BF16, activation="relu"),
    "both transposed": cases.matmul(130, 3, 7, transpose_a=True, transpose_b=True, activation="silu"),
}


def candidates(problem, target):
    # On a chip with one SM, the largest tiles that fit the problem come first.
    found = hopper.candidates(problem, dataclasses.replace(CHIPS[target], cores=1))
    assert isinstance(found[0], MosaicGpuMmaTiles)
    return [tiles for tiles in found if isinstance(tiles, MosaicGpuMmaTiles)]


def check_interpreted(problem, tiles):
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, jax.jit(hopper.kernel(problem, tiles, interpret=True))(*arrays))


def check_ptx(build, target, problem, tiles, edit=lambda ptx: ptx):
    binary, arrays = build(target, problem, tiles), cases.operands(problem)
    binary = dataclasses.replace(binary, ptx=edit(binary.ptx))
    for late_loads in (False, True):
        results = ptx_launch.execute(binary, problem, tiles, arrays, late_loads=late_loads)
        cases.assert_right(problem, arrays, results)


@pytest.mark.parametrize("name", PROBLEMS)
def test_interpreted_with_the_tiles_of_an_a100(name):
    check_interpreted(PROBLEMS[name], candidates(PROBLEMS[name], "a100")[0])


def test_tiles_in_bands_with_a_short_last_one():
    check_interpreted(cases.matmul(3 * 32, 2 * 32, 32), MosaicGpuMmaTiles(32, 32, 32, 1, band=2, tma=True))


@on("a100", "b200")
@pytest.mark.parametrize("name", PROBLEMS)
def test_ptx(build, target, name):
    check_ptx(build, target, PROBLEMS[name], candidates(PROBLEMS[name], target)[0])


@pytest.mark.slow
@on("a100")
def test_ptx_of_the_other_candidates(build, target):
    problem = dataclasses.replace(PROBLEMS["plain"], transpose_a=True, transpose_b=True)
    _, *others = candidates(problem, target)
    assert others
    for tiles in others:
        check_ptx(build, target, problem, tiles)


@on("a100")
@pytest.mark.parametrize(
    ("right", "wrong"),
    [(r"(cp.async.wait_group\s+)6", r"\g<1>8"), (r"bar.sync\s[^;]*", "fence.sc")],
    ids=["a block is read before it arrives", "warps do not wait for each other"],
)
def test_a_missing_wait_is_caught(build, target, right, wrong):
    problem = PROBLEMS["plain"]
    with pytest.raises(AssertionError, match=r"error \S+ > "):
        check_ptx(
            build, target, problem, candidates(problem, target)[0], lambda ptx: re.sub(right, wrong, ptx)
        )

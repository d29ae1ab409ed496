"""Compiles the Mosaic GPU kernels, runs their PTX on a model of the GPU, and compares with float64."""

import dataclasses
import re

import pytest

from bench.compile.harness import missing_toolchain
from mp_kernels.core.arrays import F16, F32
from tests.simulators import ptx_launch
from tests.support import hopper
from tests.support import kernel_cases as cases
from tests.support.hopper_problems import BACKWARD_PROBLEMS, GELU, PROBLEMS, SCHEDULES
from tests.support.slow import slow_except

pytestmark = [
    hopper.needs_mosaic_gpu,
    pytest.mark.gpu_toolchain,
    pytest.mark.skipif(bool(missing_toolchain("h100")), reason=str(missing_toolchain("h100"))),
]

# These add edge cases of TMA and of the register layouts, which JAX's interpreter doesn't model.
PTX_PROBLEMS = PROBLEMS | {
    "matmul both transposed": cases.matmul(128, 256, 128, transpose_a=True, transpose_b=True, dtype=F16),
    "matmul of one row": cases.matmul(1, 64, 576, batch=5),
    "matmul of short depth": cases.matmul(64, 320, 3, batch=2, transpose_a=True, out_dtype=F32, **GELU),
    "add norm in pairs": cases.norm(24, 64, F16, residual_dtype=F16),
    "backward 128": cases.norm_backward(5 * 32, 128, F32),
    "backward of long rows with overlap": cases.norm_backward(8, 8192 + 16),
    "unscale of similar leaves": cases.unscale(
        [(4096,), (256,), (8192 + 256,)] * 2, (F32,), in_place=(True,)
    ),
}
QUICK = [
    *(name for name in PTX_PROBLEMS if name.startswith(("matmul", "linear")) or "overlapping rows" in name),
    *("vector × matrix", "matrix × vector", "outer", "norm", "add norm", "backward", "backward 576"),
    *("backward of x alone", "backward of a few short rows", "backward of a few aligned rows"),
    *("unscale of similar leaves", "unscale in place", "stats mapped"),
]


def check(problem, tiles=None, *, edit_ptx=None):
    tiles = tiles or hopper.candidates(problem, hopper.TINY_H100)[0]
    binary, arrays = ptx_launch.build(problem, tiles), cases.operands(problem)
    if edit_ptx:
        binary = dataclasses.replace(binary, ptx=edit_ptx(binary.ptx))
    for late_loads in (False, True) if "cp.async" in binary.ptx else (False,):
        cases.assert_right(
            problem, arrays, ptx_launch.execute(binary, problem, tiles, arrays, late_loads=late_loads)
        )


@pytest.mark.parametrize("name", slow_except(PTX_PROBLEMS, *QUICK))
def test_default_tiles(name):
    check(PTX_PROBLEMS[name])


@pytest.mark.parametrize("name", slow_except(BACKWARD_PROBLEMS, "backward"))
def test_the_tiles_that_ampere_gets(name):
    check(PROBLEMS[name], hopper.candidates(PROBLEMS[name], hopper.TINY_A100)[0])


@pytest.mark.parametrize("name", ["ping pong", "ping pong, transposed", "deep blocks", "split k"])
def test_variants_of_the_matmul(name):
    check(*hopper.with_options(*SCHEDULES[name]))


# The PTX model is slow, so it takes every other candidate. JAX's interpreter runs them all.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "tiles"), hopper.other_candidates(PTX_PROBLEMS, hopper.TINY_H100, hopper.ptx_model_runs)[::2]
)
def test_other_candidates(problem, tiles):
    check(problem, tiles)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        pytest.param("matmul", r"(wgmma.wait_group\S*\s+)1", r"\g<1>2", id="a stage is released early"),
        pytest.param("matmul", r"(wait_group.read\s+)1", r"\g<1>2", id="a staging slot is refilled early"),
        pytest.param("backward", r"bar.sync %r\d+, 128", "fence.sc", id="a block is fetched over one in use"),
        pytest.param("unscale in place", r"bar.sync %r\d+, 128", "fence.sc", id="warps don't wait in place"),
    ],
)
def test_a_missing_wait_is_caught(name, right, wrong):
    with pytest.raises(AssertionError, match=r"error \S+ > "):
        check(PTX_PROBLEMS[name], edit_ptx=lambda ptx: re.sub(right, wrong, ptx))

"""The PTX that the compiler makes of the Hopper kernels, executed on the CPU and compared with float64."""

import dataclasses
import re

import pytest

from bench.compile.harness import missing_toolchain
from mp_kernels.backend import F16, F32
from tests.support import hopper, ptx_launch
from tests.support import kernel_cases as cases
from tests.support.hopper_problems import GELU, PROBLEMS

pytestmark = [
    hopper.needs_mosaic_gpu,
    pytest.mark.gpu_toolchain,
    pytest.mark.skipif(bool(missing_toolchain("h100")), reason=str(missing_toolchain("h100"))),
]

# Edges of TMA and of the register layouts, which the interpreter knows nothing of.
ON_THE_CHIP = PROBLEMS | {
    "matmul both transposed": cases.matmul(128, 256, 128, transpose_a=True, transpose_b=True, dtype=F16),
    "matmul of one row": cases.matmul(1, 64, 576, batch=5),
    "matmul of short depth": cases.matmul(64, 320, 3, batch=2, transpose_a=True, out_dtype=F32, **GELU),
    "add norm in pairs": cases.norm(24, 64, F16, residual_dtype=F16),
    "backward 128": cases.norm_backward(5 * 32, 128, F32),
    "backward read twice by warps": cases.norm_backward(8, 8192 + 16),
    "unscale of like leaves": cases.unscale([(4096,), (256,), (8192 + 256,)] * 2, (F32,), in_place=(True,)),
}
EVERY_TIME = [
    *(name for name in ON_THE_CHIP if name.startswith(("matmul", "linear"))),
    *("vector × matrix", "matrix × vector", "outer", "norm", "add norm", "backward", "backward 576"),
    *("backward of x alone", "unscale of like leaves", "unscale in place", "stats mapped"),
]


def check(problem, tiles=None, sabotage=lambda ptx: ptx):
    tiles = tiles or hopper.candidates(problem, hopper.TINY_H100)[0]
    binary, arrays = ptx_launch.build(problem, tiles), cases.operands(problem)
    binary = dataclasses.replace(binary, ptx=sabotage(binary.ptx))
    for late_loads in (False, True) if "cp.async" in binary.ptx else (False,):
        cases.assert_right(
            problem, arrays, ptx_launch.execute(binary, problem, tiles, arrays, late_loads=late_loads)
        )


@pytest.mark.parametrize(
    "name",
    [name if name in EVERY_TIME else pytest.param(name, marks=pytest.mark.slow) for name in ON_THE_CHIP],
)
def test_default_tiles(name):
    check(ON_THE_CHIP[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_CHIP)
def test_other_candidates(name):
    for tiles in hopper.candidates(ON_THE_CHIP[name], hopper.TINY_H100)[1:]:
        check(ON_THE_CHIP[name], tiles)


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
        check(ON_THE_CHIP[name], sabotage=lambda ptx: re.sub(right, wrong, ptx))

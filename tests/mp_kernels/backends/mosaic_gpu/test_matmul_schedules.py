"""The persistent matmul's variants: clusters, consumers that take turns, split k, and Blackwell's tcgen05.

JAX's interpreter runs all of them with race detection, but it treats a multicast as a separate copy by each
program. The PTX model runs neither clusters nor tcgen05, so those two are never the default.
"""

import dataclasses
import itertools

import jax
import pytest

from mp_kernels.core.arrays import F16, F32
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.mosaic_gpu.tiles import axis_to_split
from mp_kernels.runtime import dispatch
from tests.support import gpu_checks, hopper
from tests.support import kernel_cases as cases
from tests.support.hopper_problems import GELU, SCHEDULES
from tests.support.slow import slow_except
from tests.support.toolchain import Case, compiled, on

pytestmark = hopper.needs_mosaic_gpu

CUBE = cases.matmul(4096, 4096, 4096)
WEIGHT_GRADIENT = cases.matmul(768, 768, 8192, transpose_a=True, out_dtype=F32)
FULL_SIZE = {
    "cube": CUBE,
    "linear": cases.matmul(4096, 4096, 4096, dtype=F16, transpose_b=True, **GELU),
    "weight gradient": WEIGHT_GRADIENT,
}


def is_persistent(tiles):
    return hasattr(tiles, "schedule")


@pytest.mark.parametrize(
    "name", slow_except(SCHEDULES, "split k", "ping pong in a cluster", "tcgen05, transposed")
)
def test_interpreted(name):
    problem, tiles = hopper.with_options(*SCHEDULES[name])
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, jax.jit(hopper.kernel(problem, tiles, interpret=True))(*arrays))


@pytest.mark.parametrize("chip", ["h100", "b200"])
def test_what_the_ptx_model_cannot_run_is_never_the_default(chip):
    offered = 0
    for m, n, k in itertools.product((8, 768, 4096, 2**16), repeat=3):
        for transpose_a in (False, True):
            default, *others = hopper.candidates(cases.matmul(m, n, k, transpose_a=transpose_a), CHIPS[chip])
            assert hopper.ptx_model_runs(default)
            offered += sum(not hopper.ptx_model_runs(tiles) for tiles in others)
    assert offered


def test_k_is_split_only_where_the_result_has_too_few_tiles():
    default = hopper.candidates(WEIGHT_GRADIENT)[0]
    assert (default.splits, default.programs) == (2, 72)
    assert hopper.candidates(dataclasses.replace(WEIGHT_GRADIENT, m=256, n=256))[0].splits == 16
    for change in {"m": 4096}, {"k": 512}, {"transpose_a": False}:
        assert {
            tiles.splits for tiles in hopper.candidates(dataclasses.replace(WEIGHT_GRADIENT, **change))
        } == {1}


def test_a_split_k_still_fits_shared_memory_when_the_product_runs_in_parts():
    problem = cases.matmul(100, 8, 2**24, transpose_a=True, out_dtype=F32, **GELU)
    tiles = hopper.candidates(problem)[0]
    assert tiles.splits > 1 and axis_to_split(problem, tiles)[0] == "m"
    traced = jax.jit(hopper.kernel(problem, tiles)).trace(*hopper.operand_types(problem))
    # Lowering raises if a kernel needs too much shared memory. Each split has its own padded f32 result.
    assert f"{tiles.splits}x64x64xf32" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_tiles_that_the_release_stored_still_name_one_candidate():
    stored = {"block_n": 128, "stages": 6, "band": 16, "programs": 132}
    (found,) = (tiles for tiles in hopper.candidates(CUBE) if dispatch._is_stored(tiles, stored))
    assert (found.schedule, found.cluster) == ("cooperative", None)


def kernel_case(problem, tiles):
    return Case(hopper.kernel(problem, tiles), hopper.operand_types(problem))


@pytest.mark.slow
@on("h100", "b200")
@pytest.mark.parametrize("name", FULL_SIZE)
def test_compiled(target, name):
    # The band changes only a constant, and other tests compile the plain cooperative schedule.
    variants = [
        tiles
        for tiles in hopper.candidates(FULL_SIZE[name], CHIPS[target])
        if is_persistent(tiles) and dataclasses.astuple(tiles)[4:] != (64, "cooperative", None, 1)
    ]
    assert variants
    for tiles in variants:
        report = compiled(target, kernel_case, FULL_SIZE[name], tiles)
        gpu_checks.assert_no_spills(report)
        gpu_checks.assert_matrix_instructions(report)
        gpu_checks.assert_no_strays(report)
        (kernel,) = gpu_checks.pallas_kernels(report)
        assert any("multicast::cluster" in name for name in kernel.instructions) == bool(tiles.cluster)

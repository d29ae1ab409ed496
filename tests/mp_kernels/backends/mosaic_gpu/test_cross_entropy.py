"""The loss's row kernel against float64, in JAX's interpreter and from its PTX, and its machine code."""

import jax
import numpy as np
import pytest

from bench.compile.harness import missing_toolchain
from mp_kernels.core.arrays import F16, F32
from tests.simulators import ptx_launch
from tests.support import gpu_checks, hopper
from tests.support import kernel_cases as cases
from tests.support.accuracy import f64
from tests.support.slow import slow_except
from tests.support.toolchain import Case, compiled, on, on_gpus

pytestmark = hopper.needs_mosaic_gpu

EVERYTHING = {
    "has_bias": True,
    "terms": ("label", "uniform", "squared"),
    "softcap": 3.0,
    "scale": 0.7,
    "with_argmax": True,
}
# A row has a loop over full blocks, then whole vectors, and then a rest. Each of them may be missing.
ALL_PARTS = 2 * 4096 + 1024 + 131
PROBLEMS = {
    "everything": cases.loss_rows(2, ALL_PARTS, groups=2, **EVERYTHING),
    "loop": cases.loss_rows(2, 8192, F16, dz_dtype=F32, with_argmax=True),
    "vectors": cases.loss_rows(3, 3072, F32, dz_dtype=F16, terms=("uniform",), scale=2.0),
    "one class": cases.loss_rows(2, 1),
    "padded to a vector": cases.loss_rows(2, 1023, has_bias=True),
    "no gradient": cases.loss_rows(2, 4097, dz_dtype=None, has_bias=True),
}


def interpreted(problem, arrays, tiles=None):
    return jax.jit(hopper.kernel(problem, tiles, interpret=True))(*arrays)


def from_ptx(problem, arrays):
    if advice := missing_toolchain("h100"):
        pytest.skip(advice)
    tiles = hopper.candidates(problem)[0]
    return ptx_launch.execute(ptx_launch.build(problem, tiles), problem, tiles, arrays, late_loads=False)


each_simulator = pytest.mark.parametrize(
    "run", [interpreted, pytest.param(from_ptx, marks=pytest.mark.gpu_toolchain)]
)


@each_simulator
@pytest.mark.parametrize("name", slow_except(PROBLEMS, "everything"))
def test_sums_and_gradient(run, name):
    arrays = cases.operands(PROBLEMS[name])
    cases.assert_right(PROBLEMS[name], arrays, run(PROBLEMS[name], arrays))


@pytest.mark.slow
@pytest.mark.parametrize(("problem", "tiles"), hopper.other_candidates(PROBLEMS, hopper.H100)[:2])
def test_other_candidates(problem, tiles):
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, interpreted(problem, arrays, tiles))


@each_simulator
def test_huge_equal_and_non_finite_logits(run):
    problem = cases.loss_rows(7, ALL_PARTS, F32, with_argmax=True)
    arrays = cases.operands(problem)
    z = arrays[0][0, :, :ALL_PARTS]
    z[0] = 2.0**26
    z[1] += np.linspace(-3e4, 0, ALL_PARTS)
    z[2, :5000] = -np.inf
    z[3, [5000, 5001, 9300]] = 9
    z[4] -= 1e30
    z[5, [4100, 9300]], z[6, 17] = np.nan, np.inf
    sums, dz = map(f64, run(problem, arrays))
    assert sums[0, 5:, -1].tolist() == [4100, 17]
    assert np.isnan(sums[0, 5:, 1]).all() and np.isnan(dz[0, 5:, :ALL_PARTS]).all()
    finite = [x[:, :5] for x in arrays]
    cases.assert_right(problem, finite, [x[:, :5].astype(F32) for x in (sums, dz)])


def kernel_case(problem, tiles):
    return Case(hopper.kernel(problem, tiles), hopper.operand_types(problem))


def compile_and_check(target, problem, tiles=None):
    report = compiled(target, kernel_case, problem, tiles)
    gpu_checks.assert_no_spills(report)
    assert report.launches == 1
    return report


@on_gpus
def test_a_vocabulary_compiles_to_wide_loads(target):
    # The narrow loads are the label, the four slopes, and the row's last 256 columns in each sweep.
    gpu_checks.assert_wide_loads(compile_and_check(target, cases.loss_rows(8192, 128256)), scalars=7)


@on_gpus
@pytest.mark.slow
def test_every_option_compiles(target):
    compile_and_check(target, cases.loss_rows(8192, 50257, F32, groups=2, **EVERYTHING))


@on("h100")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "tiles"),
    hopper.other_candidates({"gemma": cases.loss_rows(64, 256000, **EVERYTHING)}, hopper.H100),
)
def test_other_candidates_compile(target, problem, tiles):
    compile_and_check(target, problem, tiles)

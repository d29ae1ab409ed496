"""Every variant of the Hopper kernels against float64, in the interpreter, which also looks for races."""

import dataclasses

import jax
import numpy as np
import pytest

from mp_kernels.unscale.formulas import norm_from_sums
from tests.support import hopper
from tests.support import kernel_cases as cases
from tests.support.accuracy import f64
from tests.support.hopper_problems import PROBLEMS

pytestmark = hopper.needs_mosaic_gpu


def interpret(problem, arrays, tiles=None):
    return jax.jit(hopper.kernel(problem, tiles, interpret=True))(*arrays)


def check(problem, tiles=None):
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, interpret(problem, arrays, tiles))


@pytest.mark.parametrize("name", PROBLEMS)
def test_default_tiles(name):
    check(PROBLEMS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_other_candidates(name):
    for tiles in hopper.candidates(PROBLEMS[name], hopper.TINY_H100)[1:]:
        check(PROBLEMS[name], tiles)


@pytest.mark.slow
def test_both_operands_transposed_in_bands_with_a_short_last_one():
    problem = cases.matmul(5 * 128, 256, 128, transpose_a=True, transpose_b=True)
    tiles = hopper.candidates(problem, hopper.TINY_H100)[0]
    check(problem, dataclasses.replace(tiles, block_n=128, band=3, stages=2, programs=3))


@pytest.mark.parametrize("build", [cases.unscale, cases.stats])
def test_long_runs_and_several_launches(build):
    problem = build([(5, 4096), (128,), (3,), (3, 4096), (256,)])
    check(problem, dataclasses.replace(hopper.candidates(problem)[0], programs=2, leaves=3))


# The last element of a leaf's whole pieces, of its shorter piece, and of the leaf.
@pytest.mark.parametrize("index", [3 * 4096 - 1, 3 * 4224 - 1, -1])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_one_bad_element_is_seen_in_its_own_group_and_leaf(index, bad):
    arrays = cases.operands(PROBLEMS["unscale mapped"])
    arrays[1].reshape(2, -1)[1, index] = bad
    assert interpret(PROBLEMS["unscale mapped"], arrays)[-1].tolist() == [0, 1]
    largest, _ = interpret(PROBLEMS["stats mapped"], arrays)
    assert np.isinf(largest).tolist() == [[False] * 4, [True, False, False, False]]


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_norms_whose_squares_leave_the_range_of_f32(size):
    problem = PROBLEMS["stats"]
    _, *leaves = cases.operands(problem)
    _, sums = interpret(problem, [np.float32(size), *leaves])
    expected = [np.linalg.norm(f64(leaf)) * size for leaf in leaves]
    np.testing.assert_allclose(norm_from_sums(sums.T), expected, rtol=1e-5)

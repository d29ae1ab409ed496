"""Compares the Mosaic GPU kernels with float64 in JAX's interpreter, which also checks for races."""

import dataclasses

import jax
import numpy as np
import pytest

from mp_kernels.ops.unscale.formulas import norm_from_sums
from tests.support import hopper
from tests.support import kernel_cases as cases
from tests.support.accuracy import f64
from tests.support.hopper_problems import PROBLEMS
from tests.support.slow import slow_except

pytestmark = hopper.needs_mosaic_gpu


def interpret(problem, arrays, tiles=None):
    return jax.jit(hopper.kernel(problem, tiles, interpret=True))(*arrays)


def check(problem, tiles=None):
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, interpret(problem, arrays, tiles))


@pytest.mark.parametrize("name", slow_except(PROBLEMS, *list(PROBLEMS)[::3]))
def test_default_tiles(name):
    check(PROBLEMS[name])


@pytest.mark.parametrize("name", ["backward", "backward with overlapping rows and columns"])
def test_backward_pass_without_tma(name):
    tiles = hopper.candidates(PROBLEMS[name], hopper.TINY_A100)[0]
    assert tiles.stages == 0
    check(PROBLEMS[name], tiles)


@pytest.mark.slow
@pytest.mark.parametrize(("problem", "tiles"), hopper.other_candidates(PROBLEMS, hopper.TINY_H100))
def test_other_candidates(problem, tiles):
    check(problem, tiles)


def test_an_infinity_in_the_overlap_is_summed_once_and_stays_in_its_row_and_column():
    """Masking by multiplication would turn this infinity into NaN."""
    problem = PROBLEMS["backward with overlapping rows and columns"]
    x, scale, dy = cases.operands(problem)
    row, column = 79, 190  # Both are covered twice.
    x[1, row, column], dy[1, row, column] = 1, np.inf
    dx, dscale = map(f64, interpret(problem, [x, scale, dy]))
    assert np.argwhere(~np.isfinite(dscale)).tolist() == [[1, 0, column]] and dscale[1, 0, column] == np.inf
    assert np.argwhere(~np.isfinite(dx).all(-1)).tolist() == [[1, row]]


@pytest.mark.slow
def test_both_operands_transposed_in_bands_with_a_short_last_one():
    problem = cases.matmul(5 * 128, 256, 128, transpose_a=True, transpose_b=True)
    tiles = hopper.candidates(problem, hopper.TINY_H100)[0]
    check(problem, dataclasses.replace(tiles, block_n=128, band=3, stages=2, programs=3))


@pytest.mark.parametrize("build", [cases.unscale, cases.stats])
def test_many_chunks_for_each_program_and_several_launches(build):
    problem = build([(5, 4096), (128,), (3,), (3, 4096), (2, 64), (3,), (256,)])
    check(problem, dataclasses.replace(hopper.candidates(problem)[0], programs=2, leaves=3))


# These are the last elements of the leaf's full chunks, of its shorter chunk, and of the whole leaf.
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

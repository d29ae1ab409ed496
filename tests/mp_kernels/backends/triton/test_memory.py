"""Runs every kernel's Triton IR with real addresses, to check its bounds, its races and its results."""

import math

import jax
import numpy as np
import pytest

from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.ops.matmul.triton.tiles import TritonTiles as MatmulTiles
from mp_kernels.ops.norm.triton.tiles import TritonTiles as NormTiles
from mp_kernels.ops.unscale.formulas import norm_from_sums
from mp_kernels.ops.unscale.triton.tiles import TritonTiles as TreeTiles
from tests.simulators import triton_executor, triton_ir
from tests.support import kernel_cases as cases
from tests.support import triton_cases
from tests.support.accuracy import f64

# Small tiles give small problems many programs, several steps and a short last band of tiles.
SMALL_MATMUL = MatmulTiles(16, 32, 16, 4, 2, 2)
SEVERAL_ROWS = NormTiles(4, 64, 1, 3)
LOOPED = NormTiles(2, 16, 1, 2)
SMALL_TREE = TreeTiles(32, 1, 4, 8)
LEAVES = [(7, 33), (), (64,), (1,), (3, 5, 2), (513,)]
MIXED = (F16, BF16, F32)
FUSED_BACKWARD = {"groups": 2, "eps": 0.0, "scale_offset": 1.0, "dsum_dtype": F32, "dx_dtypes": (F16, F32)}

VARIANTS = {
    "matmul": (cases.matmul(33, 65, 40, batch=2), SMALL_MATMUL),
    "matmul a.T": (cases.matmul(33, 65, 40, transpose_a=True, out_dtype=F32), SMALL_MATMUL),
    "matmul b.T": (cases.matmul(33, 65, 40, transpose_b=True, dtype=F16, out_dtype=BF16), SMALL_MATMUL),
    "matmul a.T b.T": (cases.matmul(64, 64, 32, transpose_a=True, transpose_b=True), SMALL_MATMUL),
    "matmul 1x1x1": (cases.matmul(1, 1, 1), None),
    "linear": (cases.matmul(17, 40, 9, batch=3, bias_dtype=BF16, dtype=F16), SMALL_MATMUL),
    **{
        f"linear {name}": (cases.matmul(19, 40, 33, bias_dtype=F32, activation=name, with_slope=True), None)
        for name in ("relu", "gelu", "silu")
    },
    "norm": (cases.norm(13, 50, groups=2, scale_offset=1.0, eps=0.0), SEVERAL_ROWS),
    "norm width 1": (cases.norm(5, 1, F32), None),
    "norm one row": (cases.norm(1, 64, F16, scale_dtype=None, out_dtype=BF16), None),
    "norm looped": (cases.norm(5, 50, F16, groups=2), LOOPED),
    "add norm": (cases.norm(13, 50, F16, residual_dtype=BF16, out_dtype=F32), SEVERAL_ROWS),
    "add norm looped": (cases.norm(5, 50, residual_dtype=F32, scale_dtype=None), LOOPED),
    "backward": (cases.norm_backward(29, 50), SEVERAL_ROWS),
    "backward width 1": (cases.norm_backward(5, 1, F32), None),
    "backward fused": (cases.norm_backward(29, 50, **FUSED_BACKWARD), SEVERAL_ROWS),
    "backward no scale": (cases.norm_backward(9, 50, F16, scale_dtype=None, with_dscale=False), None),
    "backward looped": (cases.norm_backward(9, 50, **FUSED_BACKWARD), LOOPED),
    "backward looped dx": (cases.norm_backward(4, 48, scale_dtype=None, with_dscale=False), LOOPED),
    "layer norm": (cases.layer_norm(13, 50, groups=2, eps=0.0), SEVERAL_ROWS),
    "layer norm looped": (cases.layer_norm(5, 50, F16, scale_dtype=None), LOOPED),
    "layer norm backward": (cases.layer_norm_backward(29, 50, groups=2, eps=0.0), SEVERAL_ROWS),
    "layer norm backward looped": (cases.layer_norm_backward(9, 50, F32, eps=0.0), LOOPED),
    "layer norm backward dbias": (
        cases.layer_norm_backward(9, 50, scale_dtype=None, with_dscale=False),
        None,
    ),
    "unscale": (cases.unscale(LEAVES, MIXED, (F32, F16, BF16, F32)), SMALL_TREE),
    "unscale in place": (cases.unscale(LEAVES, MIXED, MIXED, groups=3, in_place=(True, False)), SMALL_TREE),
    "unscale one scalar": (cases.unscale([()]), None),
    "stats": (cases.stats(LEAVES, MIXED), SMALL_TREE),
    "stats groups": (cases.stats(LEAVES[:3], MIXED, groups=3), None),
}
TUNABLE = {
    "matmul": cases.matmul(257, 260, 264),
    "norm": cases.norm(37, 576),
    "backward": cases.norm_backward(37, 576),
    "unscale": cases.unscale([(4099,), (5,)]),
    "linear": cases.matmul(264, 264, 264, transpose_a=True, bias_dtype=F32, activation="gelu"),
    "decode": cases.matmul(3, 520, 1032, transpose_b=True),
    "wide norm": cases.norm(3, 8200, residual_dtype=F32),
    "very wide norm": cases.norm(3, 50257),
    "wide backward": cases.norm_backward(19, 8200),
    "very wide backward": cases.norm_backward(9, 50257),
    "stats": cases.stats([(4099,), (5,)]),
}


def each(table):
    return [pytest.param(value, id=name) for name, value in table.items()]


def simulate(problem, tiles=None, arrays=None):
    return triton_ir.simulate(triton_cases.kernel(problem, tiles), *(arrays or cases.operands(problem)))


@pytest.mark.parametrize("variant", each(VARIANTS))
def test_variant(variant):
    problem, tiles = variant
    results, launches = simulate(problem, tiles)
    assert launches
    cases.assert_right(problem, cases.operands(problem), results)


@pytest.mark.slow
@pytest.mark.parametrize("problem", each(TUNABLE))
def test_every_candidate(problem):
    for tiles in triton_cases.candidates(problem):
        cases.assert_right(problem, cases.operands(problem), simulate(problem, tiles)[0])


@pytest.mark.slow
@pytest.mark.parametrize("variant", each(VARIANTS))
def test_x64_and_strict_modes(variant):
    problem, tiles = variant
    arrays = cases.operands(problem)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("highest"),
    ):
        cases.assert_right(problem, arrays, simulate(problem, tiles)[0])
        cases.assert_right(
            problem, arrays, jax.jit(triton_cases.kernel(problem, tiles, interpret=True))(*arrays)
        )


@pytest.mark.parametrize(
    "name",
    [
        "norm",
        "add norm",
        "backward fused",
        "layer norm",
        "layer norm backward",
        "unscale in place",
        "stats groups",
    ],
)
def test_each_element_is_read_once(name):
    problem, tiles = VARIANTS[name]
    arrays = cases.operands(problem)
    largest = max(array.size for array in arrays)
    _, launches = simulate(problem, tiles)
    assert max(count for launch in launches for count in launch.elements_read) == largest


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_last_element_reaches_the_flag_and_the_statistics(bad):
    problem = cases.unscale(LEAVES[:2], groups=2)
    arrays = cases.operands(problem)
    arrays[1][1, -1, -1] = bad
    assert simulate(problem, SMALL_TREE, arrays)[0][-1].tolist() == [0, 1]
    (peaks, sums), _ = simulate(cases.stats(LEAVES[:2], groups=2), SMALL_TREE, arrays)
    assert np.isinf(peaks).tolist() == np.isinf(sums[..., 0]).tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_sums_of_squares_beyond_the_range_of_f32(size):
    problem = cases.stats([(70,)], (F32,))
    _, leaf = cases.operands(problem)
    (_, sums), _ = simulate(problem, SMALL_TREE, [np.array(size, F32), leaf])
    np.testing.assert_allclose(norm_from_sums(sums[0]), np.linalg.norm(f64(leaf)) * size, rtol=1e-5)


def test_search_finds_each_of_many_leaves():
    problem = cases.unscale([(20 + 3 * i,) for i in range(27)])
    results, launches = simulate(problem, TreeTiles(32, 1, 128, 30))
    assert len(launches) == 1
    cases.assert_right(problem, cases.operands(problem), results)


def test_one_leaf_with_more_partials_than_a_step_takes():
    problem = cases.stats([(32 * 513,), (3,)])
    arrays = cases.operands(problem)
    cases.assert_right(
        problem,
        arrays,
        jax.jit(triton_cases.kernel(problem, TreeTiles(32, 1, 4, 2048), interpret=True))(*arrays),
    )


LIMIT = 2**31 - 1
HUGE = {
    "matmul rows": cases.matmul(LIMIT, 1, 1),
    "matmul result": cases.matmul(46341, 46340, 3, out_dtype=F32),
    "matmul batch": cases.matmul(127, 127, 3, batch=133_000),
    "norm rows": cases.norm(LIMIT, 1),
    "norm groups": cases.norm(3, 1000, F32, groups=715_827),
    "backward": cases.norm_backward(LIMIT // 3, 3, with_dscale=False),
    "backward partials": cases.norm_backward(3, 1000, groups=715_827),
    "unscale": cases.unscale([(LIMIT,)]),
    "unscale groups": cases.unscale([(32_767,)], groups=65_538),
}


@pytest.mark.parametrize("problem", each(HUGE))
def test_last_program_just_below_int32_reaches_the_last_element(problem):
    types = cases.operand_types(problem)
    (kernel,) = triton_ir.kernels(
        triton_cases.kernel(problem), *(jax.ShapeDtypeStruct(*kind) for kind in types)
    )
    assert max(kernel.grid[1:]) <= 65535
    buffers = [
        triton_executor.HollowBuffer(f"array {i}", math.prod(shape), dtype)
        for i, (shape, dtype) in enumerate(types + kernel.results)
    ]
    triton_executor.run_program(kernel, math.prod(kernel.grid) - 1, buffers)
    assert [buffer.highest for buffer in buffers] == [buffer.size - 1 for buffer in buffers]

"""Runs the TPU kernels on ragged shapes in the two-core TPU interpreter, to check bounds, races and values.

The tiles are small, so that small arrays take several blocks, and each block several pieces.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mp_kernels.core.arrays import BF16, F32
from mp_kernels.core.chips import CHIPS, MIB
from mp_kernels.ops.matmul.mosaic_tpu.tiles import MosaicTpuTiles as MatmulTiles
from mp_kernels.ops.norm.mosaic_tpu.tiles import MosaicTpuTiles as NormTiles
from mp_kernels.ops.unscale.mosaic_tpu.tiles import MosaicTpuTiles as TreeTiles
from tests.support import kernel_cases as cases
from tests.support.slow import slow_except
from tests.support.toolchain import TPUS
from tests.support.tpu_checks import RaceError, candidates, kernel, shapes, simulated
from tests.support.tracing import lower_for

SPLIT_K = MatmulTiles(256, 128, 128, piece_m=128, vmem_bytes=MIB)
WHOLE_K = MatmulTiles(128, 128, 65, piece_m=128, vmem_bytes=MIB)
WHOLE_ROWS = NormTiles(32, 256, 16, 128, factor_rows=16, cores=2, vmem_bytes=MIB)
WIDE_ROWS = NormTiles(16, 128, 16, 128, factor_rows=16, cores=2, vmem_bytes=MIB)
TREE = TreeTiles(block_values=4096, piece_registers=2, cores=2)

EPILOGUE = {"bias_dtype": F32, "activation": "gelu", "with_slope": True}
RESIDUAL = {"residual_dtype": BF16, "out_dtype": F32, "scale_offset": 1.0}
DSUM = {"dsum_dtype": F32, "dx_dtypes": (BF16, F32)}
LEAVES = {
    "scalar": (),
    "vector": (5000,),
    "short-vector": (545,),
    "folded-vector": (1024,),
    "matrix": (50, 250),
    "by-columns": (256, 20),
    "stack": (5, 7, 100),
}

VARIANTS = {
    "matmul-split-k": (cases.matmul(260, 70, 130), SPLIT_K),
    "matmul-transposed": (cases.matmul(130, 130, 200, transpose_a=True, transpose_b=True), SPLIT_K),
    "matmul-split-k-epilogue": (cases.matmul(9, 130, 130, transpose_b=True, **EPILOGUE), SPLIT_K),
    "matmul-whole-k": (cases.matmul(130, 9, 65, batch=2, out_dtype=F32, transpose_a=True), WHOLE_K),
    "matmul-whole-k-epilogue": (cases.matmul(33, 129, 65, batch=2, **EPILOGUE), WHOLE_K),
    "matmul-vector": (cases.matmul(32, 1, 32, transpose_b=True), None),
    "norm": (cases.norm(40, 200), WHOLE_ROWS),
    "norm-residual": (cases.norm(20, 200, groups=2, **RESIDUAL), WHOLE_ROWS),
    "norm-wide": (cases.norm(20, 200, **RESIDUAL), WIDE_ROWS),
    "norm-tiny": (cases.norm(3, 5, F32, scale_dtype=None, eps=0.0), None),
    "backward": (cases.norm_backward(100, 200, eps=0.0), WHOLE_ROWS),
    "backward-odd-blocks": (cases.norm_backward(70, 100, **DSUM), WIDE_ROWS),
    "backward-wide": (cases.norm_backward(20, 200, **DSUM), WIDE_ROWS),
    "backward-tiny": (cases.norm_backward(3, 5, F32, groups=2), None),
    "backward-no-scale": (cases.norm_backward(20, 130, scale_dtype=None, with_dscale=False), None),
    "layer-norm": (cases.layer_norm(40, 200, groups=2), WHOLE_ROWS),
    "layer-norm-wide": (cases.layer_norm(20, 200, scale_dtype=None), WIDE_ROWS),
    "layer-norm-backward": (cases.layer_norm_backward(100, 200, eps=0.0), WHOLE_ROWS),
    "layer-norm-backward-wide": (cases.layer_norm_backward(20, 200), WIDE_ROWS),
    "layer-norm-backward-tiny": (cases.layer_norm_backward(3, 5, F32, with_dscale=False), None),
    # Each case has one leaf, because the interpreter records races only for the last kernel that it ran.
    **{f"unscale-{name}": (cases.unscale([shape], (BF16,)), TREE) for name, shape in LEAVES.items()},
    **{
        f"stats-{name}": (cases.stats([LEAVES[name]], (F32,)), TREE) for name in ("vector", "matrix", "stack")
    },
    # Not ragged: the TPU interpreter would return an aliased result with its padding.
    "unscale-in-place": (cases.unscale([(32, 256)], (F32,), in_place=(True,)), TREE),
    "unscale-groups": (cases.unscale([(130,)], (F32,), (BF16,), groups=3), TREE),
    "stats-groups": (cases.stats([(20, 130)], (BF16,), groups=2), TREE),
}


def variant(name):
    problem, tiles = VARIANTS[name]
    return problem, tiles or candidates(problem, "v5p")[0]


# One of each kernel's main paths; the others run with --slow.
QUICK = {
    "matmul-transposed",
    "norm-wide",
    "backward",
    "unscale-matrix",
    "stats-stack",
}


@pytest.mark.parametrize("name", slow_except(VARIANTS, *QUICK))
def test_no_race_no_stray_access_and_the_right_values(name):
    problem, tiles = variant(name)
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, simulated(functools.partial(kernel, problem, tiles), *arrays))


@pytest.mark.parametrize(
    "chip", [chip if chip == "v5e" else pytest.param(chip, marks=pytest.mark.slow) for chip in TPUS]
)
@pytest.mark.parametrize("name", VARIANTS)
def test_lowers_for_every_tpu_in_the_strictest_settings(name, chip):
    problem, _ = variant(name)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("highest"),
    ):
        text = lower_for(CHIPS[chip], kernel(problem, candidates(problem, chip)[0]), *shapes(problem))
    assert "tpu_custom_call" in text and "_mosaic_tpu" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul-split-k-epilogue", "norm-residual", "backward-wide", "stats-stack"])
def test_the_plain_interpreter_is_right_in_x64_mode(name):
    problem, tiles = variant(name)
    arrays = cases.operands(problem)
    with jax.enable_x64(True):
        cases.assert_right(problem, arrays, jax.jit(kernel(problem, tiles, interpret=True))(*arrays))


@pytest.mark.slow
def test_the_scales_gradient_does_not_drift_over_many_equal_rows():
    problem = cases.norm_backward(16 * 4099, 128)
    row, scale, _ = cases.operands(dataclasses.replace(problem, rows=1))
    x = np.tile(row, (1, problem.rows, 1))
    arrays = (x, scale, np.ones_like(x))
    tiles = dataclasses.replace(WIDE_ROWS, block_rows=256, cores=1)
    cases.assert_right(problem, arrays, jax.jit(kernel(problem, tiles, interpret=True))(*arrays))


@pytest.mark.slow
def test_the_stats_of_more_leaves_than_lanes_on_one_core_and_on_two():
    problem = cases.stats([(3,), (32, 128)] * 2 + [(3,)] * 126, (F32,))
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, kernel(problem, TREE, interpret=True)(*arrays))


@pytest.mark.parametrize("name", ["vector", "matrix", "by-columns", "stack"])
def test_a_nan_at_either_end_of_a_leaf_is_seen(name):
    problem = cases.unscale([LEAVES[name]], (BF16,), (BF16,), in_place=(True,))
    run = jax.jit(kernel(problem, TREE, interpret=True))
    for position in (0, -1):
        inv_scale, leaf = cases.operands(problem)
        leaf.flat[position] = np.nan
        unscaled, flag = run(inv_scale, leaf)
        assert flag == 1
        np.testing.assert_array_equal(np.isnan(unscaled), np.isnan(leaf))


def column_sums(interpret, *, semantics="arbitrary", first_block=0, mask=True):
    """Sums 30 rows in 4 blocks. Each keyword argument introduces one fault."""

    def body(x_ref, total_ref):
        block = pl.program_id(0)
        inside = jax.lax.broadcasted_iota(jnp.int32, x_ref.shape, 0) < 30 - 8 * block
        rows = jnp.where(inside, x_ref[...], 0.0) if mask else x_ref[...]
        total_ref[...] = jnp.where(block == 0, 0.0, total_ref[...]) + rows.sum(0, keepdims=True)

    return pl.pallas_call(
        body,
        out_shape=jax.ShapeDtypeStruct((1, 128), F32),
        grid=(4,),
        in_specs=[pl.BlockSpec((8, 128), lambda block: (block + first_block, 0))],
        out_specs=pl.BlockSpec((1, 128), lambda block: (0, 0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=(semantics,)),
        interpret=interpret,
    )


def check_column_sums(**fault):
    total = simulated(functools.partial(column_sums, **fault), np.ones((30, 128), np.float32))
    np.testing.assert_array_equal(total, 30)


def test_the_unbroken_kernel_passes():
    check_column_sums()


def test_a_sum_that_two_cores_share_is_a_race():
    with pytest.raises(RaceError):
        check_column_sums(semantics="parallel")


def test_a_missing_mask_shows_as_nan():
    with pytest.raises(AssertionError, match="nan"):
        check_column_sums(mask=False)


def test_a_block_out_of_bounds_raises():
    with pytest.raises(Exception, match=r"(?i)out-of-bounds"):
        check_column_sums(first_block=1)


def test_a_misaligned_block_does_not_lower():
    problem = cases.norm(40, 200)
    misaligned = dataclasses.replace(WHOLE_ROWS, block_rows=12, piece_rows=12, factor_rows=12)
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        lower_for(CHIPS["v5e"], kernel(problem, misaligned), *shapes(problem))

"""Checks the Triton tile heuristics, and lowers every kernel for an H100 with CPU-only JAX."""

import dataclasses
import itertools
import math

import jax
import pytest

from mp_kernels.core.arrays import BF16, F16, F32, ceil_div
from mp_kernels.core.chips import CHIPS, KIB
from mp_kernels.ops.matmul.triton.tiles import triton_candidates, triton_shared_bytes
from tests.simulators import triton_ir
from tests.support import kernel_cases as cases
from tests.support import triton_cases

H100 = CHIPS["h100"]
SIDES = (1, 17, 576, 4096, 50257)


def lowered_kernels(problem):
    types = [jax.ShapeDtypeStruct(*kind) for kind in cases.operand_types(problem)]
    return triton_ir.kernels(triton_cases.kernel(problem), *types)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_kernel_lowers_for_h100(dtype):
    shapes = [(4096, 4096), (50257, 768), (4096,)]
    expected = {
        cases.matmul(8192, 8192, 8192, dtype=dtype): ["matmul_triton"],
        cases.matmul(1, 1, 2**31 - 1, dtype=dtype, transpose_a=True, out_dtype=F32): ["matmul_triton"],
        cases.matmul(8, 50257, 768, dtype=dtype, bias_dtype=F32, activation="gelu"): ["matmul_triton"],
        cases.norm(16384, 4096, dtype): ["rms_norm_triton"],
        cases.norm(1, 2**31 - 1, dtype, residual_dtype=F32): ["rms_norm_triton"],
        cases.norm_backward(16384, 4096, dtype, dsum_dtype=dtype): ["rms_norm_bwd_triton"],
        cases.norm_backward(2**31 - 1, 1, dtype): ["rms_norm_bwd_triton"],
        cases.norm_backward(1, 2**31 - 1, dtype): ["rms_norm_bwd_triton_rows", "rms_norm_bwd_triton"],
        cases.unscale(shapes, (dtype, F32)): ["unscale_triton"],
        cases.stats(shapes, (dtype, F32)): ["grad_stats_triton", "grad_stats_triton_leaves"],
    }
    assert {problem: [kernel.name for kernel in lowered_kernels(problem)] for problem in expected} == expected


@pytest.mark.parametrize(
    "chip",
    [CHIPS["a100"], H100, dataclasses.replace(H100, name="small", fast_memory=99 * KIB)],
    ids=lambda c: c.name,
)
def test_matmul_tiles_fit_the_chip(chip):
    for m, n, k in itertools.product(SIDES, repeat=3):
        problem = cases.matmul(m, n, k)
        candidates = triton_candidates(problem, chip)
        assert candidates
        for tiles in candidates:
            assert triton_shared_bytes(tiles, problem) < chip.fast_memory
            assert all(side >= 16 and side.bit_count() == 1 for side in dataclasses.astuple(tiles)[:3])


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (64, 14336, 4096), (1024,) * 3, (8192,) * 3])
def test_matmul_keeps_most_sms_busy(shape):
    (kernel,) = lowered_kernels(cases.matmul(*shape))
    assert math.prod(kernel.grid) >= 0.8 * H100.cores


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((15360, 3072, 384), (64, 128, 32, 4)),
        ((131072, 512, 512), (128, 128, 32, 4)),
        ((4096,) * 3, (128, 256, 64, 8)),
    ],
)
def test_the_h100_default_follows_the_published_winners(sizes, expected):
    assert dataclasses.astuple(triton_candidates(cases.matmul(*sizes), H100)[0])[:4] == expected


def test_the_backward_pass_loads_the_next_rows_before_it_reduces_the_present_ones():
    problem = cases.norm_backward(16384, 4096)
    types = [jax.ShapeDtypeStruct(*kind) for kind in cases.operand_types(problem)]
    (call,) = (
        e for e in jax.make_jaxpr(triton_cases.kernel(problem))(*types).eqns if "grid_mapping" in e.params
    )
    (loop,) = (eqn for eqn in call.params["jaxpr"].eqns if eqn.primitive.name in ("while", "scan"))
    assert [var.aval.shape for var in loop.outvars if var.aval.dtype == BF16] == [(1, 4096)] * 2


def test_narrow_rows_share_a_program():
    assert triton_cases.candidates(cases.norm(32768, 128))[0].block_rows >= 8
    assert triton_cases.candidates(cases.norm_backward(32768, 128))[0].block_rows >= 8


@pytest.mark.parametrize("width", SIDES)
def test_partial_sums_are_bounded_however_many_rows(width):
    for rows in (5, 4096, (2**31 - 1) // width):
        for tiles in triton_cases.candidates(cases.norm_backward(rows, width)):
            partials = ceil_div(rows, tiles.steps * tiles.block_rows)
            assert partials <= min(16 * H100.cores, ceil_div(rows, 8))


def test_equal_launches_of_a_large_tree_are_lowered_once():
    problem = cases.unscale([(256,)] * 1024)
    text = triton_ir.lower(
        triton_cases.kernel(problem), *(jax.ShapeDtypeStruct(*kind) for kind in cases.operand_types(problem))
    ).as_text()
    assert (text.count("call @_unscale"), text.count("gpu.triton")) == (8, 1)

"""Compiles the Triton kernels with the real GPU compiler, and checks their machine code."""

import jax.numpy as jnp
import pytest

from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.ops.matmul.triton.tiles import TritonTiles as MatmulTiles
from tests.support import gpu_checks, triton_cases
from tests.support import kernel_cases as cases
from tests.support.toolchain import Case, CompileError, compiled, on, on_gpus, shaped

CUBE = cases.matmul(4096, 4096, 4096)
MODEL_LEAVES = [(4096, 4096), (4096, 14336), (4096,), (50257, 768)]
ODD_LEAVES = [(), (1,), (33, 65), (50257,)]
MIXED = (F16, BF16, F32)
MIXED_RESIDUAL = {"scale_dtype": F32, "dsum_dtype": F32, "dx_dtypes": (BF16, F32)}

PRODUCTS = {
    "bf16": CUBE,
    "f16 8192": cases.matmul(8192, 8192, 8192, dtype=F16),
    "weight gradient": cases.matmul(4096, 14336, 16384, dtype=F16, transpose_a=True, out_dtype=F32),
    "input gradient": cases.matmul(16384, 576, 1536, transpose_b=True),
    "batched": cases.matmul(2048, 128, 2048, batch=32, transpose_a=True, transpose_b=True),
    "small": cases.matmul(1024, 1024, 1024),
    "linear": cases.matmul(4096, 4096, 4096, bias_dtype=F32, activation="gelu"),
    "linear with slope": cases.matmul(4096, 4096, 4096, bias_dtype=BF16, activation="silu", with_slope=True),
}
# Memory-bound problems, each with the number of loads that may be narrower than 128 bits. Those are the loss
# scale, a wide row's two sums, or a scale that has fewer elements than the program has threads. A backward
# kernel that prefetches holds them twice: in its loop, and for the last rows after it.
STREAMS = {
    **{f"norm {dtype}": (cases.norm(16384, 4096, dtype), 0) for dtype in MIXED},
    **{f"backward {dtype}": (cases.norm_backward(16384, 4096, dtype), 0) for dtype in MIXED},
    **{f"norm {width}": (cases.norm(4096, width), 0) for width in (576, 32768, 65536)},
    **{f"backward {width}": (cases.norm_backward(4096, width), 0) for width in (576, 5120, 16384)},
    "backward 128": (cases.norm_backward(32768, 128), 2 * 1),
    "backward 65536": (cases.norm_backward(1024, 65536), 2 * 2),
    "backward f16 16384": (cases.norm_backward(16384, 16384, F16, scale_dtype=F32), 2 * 2),
    "add norm": (cases.norm(16384, 16384, scale_dtype=F32, residual_dtype=F32), 0),
    "add backward 8192": (cases.norm_backward(16384, 8192, **MIXED_RESIDUAL), 0),
    "add backward 16384": (cases.norm_backward(16384, 16384, dsum_dtype=BF16), 2 * 2),
    **{f"layer norm {width}": (cases.layer_norm(4096, width), 0) for width in (768, 16384)},
    **{f"layer norm backward {width}": (cases.layer_norm_backward(4096, width), 0) for width in (768, 8192)},
    "unscale": (cases.unscale(MODEL_LEAVES, MIXED, (F32, BF16, F16)), 1),
}
AWKWARD = {
    "matmul ragged": cases.matmul(4095, 4095, 4095, dtype=F16),
    "matmul vocabulary": cases.matmul(4096, 50257, 768, bias_dtype=F32, activation="relu", with_slope=True),
    "matmul ragged gradient": cases.matmul(768, 50257, 4099, transpose_a=True, out_dtype=F32),
    "matmul tiny": cases.matmul(1, 1, 1, dtype=F16),
    "matmul decode": cases.matmul(8, 14336, 4096, transpose_b=True),
    "matmul many": cases.matmul(33, 129, 65, batch=70000),
    "norm ragged": cases.norm(1001, 2520, F16, residual_dtype=BF16, groups=3),
    "norm tiny": cases.norm(1, 1, F32),
    "norm wide": cases.norm(768, 50257, scale_dtype=None),
    "backward ragged": cases.norm_backward(1001, 2521, F16, groups=3, **MIXED_RESIDUAL),
    "backward tiny": cases.norm_backward(1, 1, F32),
    "backward wide": cases.norm_backward(768, 50257),
    "layer norm wide": cases.layer_norm(768, 50257),
    "layer norm backward wide": cases.layer_norm_backward(768, 50257),
    "unscale ragged": cases.unscale(ODD_LEAVES, MIXED, groups=3),
    "unscale tiny": cases.unscale([()]),
    "stats ragged": cases.stats(ODD_LEAVES, MIXED, groups=3),
    "stats tiny": cases.stats([()]),
}
TUNABLE = {
    "matmul": CUBE,
    "norm": cases.norm(16384, 8192),
    "backward": cases.norm_backward(16384, 1024),
    "unscale": cases.unscale(MODEL_LEAVES),
    "stats": cases.stats(MODEL_LEAVES),
}


def kernel_case(problem, tiles, inspect="pallas"):
    return Case(
        triton_cases.kernel(problem, tiles),
        [shaped(*kind) for kind in cases.operand_types(problem)],
        inspect=inspect,
    )


def compile_kernel(target, problem, tiles=None):
    return compiled(target, kernel_case, problem, tiles or triton_cases.candidates(problem, target)[0])


def assert_no_spills_or_copies(report):
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_fits_shared_memory(report)
    gpu_checks.assert_no_strays(report)


@on_gpus
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_use_the_matrix_unit_and_async_copies(target, name):
    report = compile_kernel(target, PRODUCTS[name])
    assert report.launches == 1
    assert_no_spills_or_copies(report)
    gpu_checks.assert_matrix_instructions(report)
    gpu_checks.assert_async_copies(report)


@on_gpus
@pytest.mark.parametrize("name", STREAMS)
def test_streaming_kernels_load_128_bits(target, name):
    problem, scalars = STREAMS[name]
    report = compile_kernel(target, problem)
    assert_no_spills_or_copies(report)
    gpu_checks.assert_wide_loads(report, scalars=scalars)


@on_gpus
def test_statistics_load_128_bits(target):
    report = compile_kernel(target, cases.stats(MODEL_LEAVES, MIXED))
    assert_no_spills_or_copies(report)
    gpu_checks.assert_wide_loads(report, scalars=2)  # the indices of a leaf's first and last partial result


@on_gpus
@pytest.mark.parametrize("name", AWKWARD)
def test_ragged_and_tiny_shapes_compile_without_copies(target, name):
    report = compile_kernel(target, AWKWARD[name])
    gpu_checks.assert_fits_shared_memory(report)
    gpu_checks.assert_no_strays(report)


@on_gpus
@pytest.mark.parametrize("name", TUNABLE)
def test_every_candidate_compiles(target, name):
    _, *others = triton_cases.candidates(TUNABLE[name], target)  # The tests above compile the default.
    assert others
    for tiles in others:
        assert compiled(target, kernel_case, TUNABLE[name], tiles, "none").pallas_launches


@on("h100")
def test_too_few_warps_are_caught_spilling(target):
    with pytest.raises(AssertionError, match="spills"):
        gpu_checks.assert_no_spills(compile_kernel(target, CUBE, MatmulTiles(128, 256, 64, 4, 3, 8)))


@on("h100", "b200")
def test_short_tiles_are_caught_using_an_older_matrix_instruction(target):
    with pytest.raises(AssertionError, match="no matrix instruction"):
        gpu_checks.assert_matrix_instructions(compile_kernel(target, CUBE, MatmulTiles(16, 64, 64, 4, 3, 8)))


@on("h100")
def test_one_stage_is_caught_without_async_copies(target):
    with pytest.raises(AssertionError, match="no async copy"):
        gpu_checks.assert_async_copies(compile_kernel(target, CUBE, MatmulTiles(64, 64, 64, 4, 1, 8)))


@on("h100")
def test_misaligned_rows_are_caught_loading_16_bits(target):
    with pytest.raises(AssertionError, match="narrow loads"):
        gpu_checks.assert_wide_loads(compile_kernel(target, cases.norm(4096, 4095)))


def transposes_first():
    operands = [shaped(*kind) for kind in cases.operand_types(CUBE)]
    return Case(lambda a, b: triton_cases.kernel(CUBE)(jnp.swapaxes(a, 1, 2), b), operands)


@on("h100")
def test_transposed_copy_is_caught(target):
    with pytest.raises(AssertionError, match="stray copy"):
        gpu_checks.assert_no_strays(compiled(target, transposes_first))


@on("a100")
def test_too_many_stages_are_caught_exhausting_shared_memory(target):
    with pytest.raises((CompileError, AssertionError), match=r"(?i)shared memory"):
        gpu_checks.assert_fits_shared_memory(compile_kernel(target, CUBE, MatmulTiles(128, 256, 64, 8, 5, 8)))

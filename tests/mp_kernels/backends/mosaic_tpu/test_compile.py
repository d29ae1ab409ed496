"""Compiles the TPU kernels with the real compiler, for every TPU generation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import mp_core as mp
from mp_kernels.core.arrays import BF16, F32
from mp_kernels.core.chips import CHIPS
from tests.support import kernel_cases as cases
from tests.support.toolchain import MIB, Case, CompileError, compiled, on, on_tpus, shaped
from tests.support.tpu_checks import candidates, kernel, shapes
from tests.support.tracing import with_gradients

on_v5e = on("v5e")
EPILOGUE = {"bias_dtype": F32, "activation": "gelu", "with_slope": True}
DSUM = {"dsum_dtype": F32, "dx_dtypes": (BF16, F32)}
# XLA stores several of these with their axes out of order.
ODD_LEAVES = [
    (),
    (5,),
    (576,),
    (1_000_001,),
    (768, 50257),
    (4096, 1),
    (7, 7, 3, 64),
    (8, 500, 4096),
    (1001, 3, 100),
]

MODEL_SIZED = {
    "matmul": cases.matmul(4096, 4096, 4096),
    "matmul-input-gradient": cases.matmul(2048, 1024, 2816, transpose_b=True),
    "matmul-weight-gradient": cases.matmul(512, 1024, 16384, transpose_a=True, out_dtype=F32),
    "matmul-decode": cases.matmul(16, 14336, 4096),
    "linear": cases.matmul(2048, 4096, 1024, batch=2, **EPILOGUE),
    "norm": cases.norm(16384, 4096),
    "norm-f32": cases.norm(4096, 16384, F32),
    "norm-residual": cases.norm(16384, 4096, residual_dtype=BF16),
    "backward": cases.norm_backward(16384, 4096),
    "backward-f32": cases.norm_backward(4096, 16384, F32),
    "backward-narrow": cases.norm_backward(32768, 128),
    "backward-dsum": cases.norm_backward(16384, 4096, dsum_dtype=BF16),
    "unscale": cases.unscale([(4096, 4096), (4096,)] * 2, (BF16, BF16, F32, F32), (F32, F32, BF16, F32)),
    "unscale-odd-leaves": cases.unscale(ODD_LEAVES, (BF16,)),
    "stats-odd-leaves": cases.stats(ODD_LEAVES, (F32,)),
}
AWKWARD = {
    "matmul-ragged": cases.matmul(1100, 600, 20001, **EPILOGUE),
    "matmul-ragged-transposed": cases.matmul(600, 530, 20001, transpose_a=True, transpose_b=True),
    "matmul-small": cases.matmul(33, 129, 65, batch=3, transpose_a=True, bias_dtype=BF16, activation="relu"),
    "matmul-tiny": cases.matmul(1, 1, 1),
    "matmul-vector": cases.matmul(32, 1, 32, transpose_b=True, out_dtype=F32, activation="silu"),
    "norm-ragged": cases.norm(4099, 2520, groups=3, residual_dtype=F32),
    "norm-tiny": cases.norm(1, 1),
    "norm-very-wide": cases.norm(300, 1_000_001, residual_dtype=BF16),
    "backward-ragged": cases.norm_backward(4099, 2520, groups=3, **DSUM),
    "backward-tiny": cases.norm_backward(3, 5),
    "backward-wide": cases.norm_backward(64, 65536, scale_dtype=None, with_dscale=False),
    "backward-very-wide": cases.norm_backward(300, 1_000_001, F32),
    "unscale-groups": cases.unscale([(), (130,), (33, 65)], (F32, BF16), (BF16, F32), groups=3),
    "stats-groups": cases.stats([(), (130,), (33, 65)], (BF16,), groups=3),
}
PROBLEMS = MODEL_SIZED | AWKWARD


def kernel_case(name, chip, candidate=0, **changes):
    problem = PROBLEMS[name]
    tiles = dataclasses.replace(candidates(problem, chip)[candidate], **changes)
    return Case(kernel(problem, tiles), shapes(problem))


@on_tpus
@pytest.mark.parametrize("name", MODEL_SIZED)
def test_model_sizes_need_no_copy_pad_or_relayout(target, name):
    problem, report = PROBLEMS[name], compiled(target, kernel_case, name, target)
    assert report.pallas_launches == len(getattr(problem, "shapes", [()]))
    assert report.strays(at_least=MIB // 32) == []


@on_tpus
@pytest.mark.parametrize("name", AWKWARD)
def test_ragged_tiny_and_very_wide_shapes_compile(target, name):
    report = compiled(target, kernel_case, name, target)
    _, entry = report.hlo.split("ENTRY", 1)
    assert report.pallas_launches and " pad(" not in entry


@on_tpus
@pytest.mark.parametrize(
    "name", [name for name in MODEL_SIZED if name.startswith(("norm", "backward", "unscale"))]
)
def test_no_spills(target, name):
    report = compiled(target, kernel_case, name, target)
    assert report.kernels and report.spill_bytes == 0


@on("v4", "v5p")  # the two chips with the least VMEM
@pytest.mark.parametrize("name", ["linear", "backward-f32", "backward-very-wide", "unscale"])
def test_every_candidate_compiles(target, name):
    for candidate in range(len(candidates(PROBLEMS[name], target))):
        assert compiled(target, kernel_case, name, target, candidate).pallas_launches


@on_v5e
def test_the_matmul_keeps_the_mxu_busy_in_nine_bundles_of_ten(target):
    (code,) = compiled(target, kernel_case, "matmul", target).kernels
    assert code.count("MATMUL") >= 0.9 * 4 * code.bundles  # A v5e has four MXUs.


@on_v5e
def test_tiles_that_overflow_vmem_do_not_compile(target):
    with pytest.raises(CompileError, match="vmem"):
        compiled(target, kernel_case, "norm", target, block_rows=8192)


@on_v5e
def test_too_large_a_piece_spills(target):
    assert compiled(target, kernel_case, "backward", target, piece_columns=4096).spill_bytes > 0


def flattened_leaf():
    problem = cases.unscale([(4096 * 32, 128)], (BF16,))
    run = kernel(problem, candidates(problem, "v5e")[0])
    return Case(
        lambda inv_scale, leaf: run(inv_scale, leaf.reshape(-1, 128)), (1.0, shaped((4096, 4096), BF16))
    )


@on_v5e
def test_a_flattened_leaf_is_a_relayout(target):
    assert compiled(target, flattened_leaf).strays()


def norm_both_ways():
    x = shaped((16384, 4096), BF16)
    norm = functools.partial(mp.rms_norm, backend="mosaic_tpu")
    return Case(with_gradients(norm), (x, x, shaped((4096,), BF16)))


@on_v5e
def test_the_norm_forward_and_backward_move_at_most_660_mib(target):
    report = compiled(target, norm_both_ways)
    assert report.pallas_launches == 2 and report.bytes_moved <= 660 * MIB


def product_both_ways():
    a = shaped((2, 512, 1024), BF16)
    product = functools.partial(mp.matmul, backend="mosaic_tpu")
    scope = functools.partial(jax.default_matmul_precision, "highest")
    return Case(with_gradients(product), (a, a, shaped((1024, 1024), BF16)), scope=scope)


@on_v5e
def test_a_product_and_its_gradients_are_three_launches_at_any_default_precision(target):
    report = compiled(target, product_both_ways)
    assert report.launches == report.pallas_launches == 3


def hundred_leaves(op, dtype, donate=()):
    leaves = [shaped(shape, dtype) for shape in [(1024, 1024), (1024,), (1024, 4096), (1536, 576)] * 25]
    return Case(functools.partial(op, backend="mosaic_tpu"), (leaves, shaped((), F32)), donate=donate)


@on("v5e", "v5p")
@pytest.mark.parametrize("op", [mp.unscale_and_check, mp.grad_stats])
def test_a_tree_takes_one_launch_a_leaf_and_at_most_twenty_more(target, op):
    report = compiled(target, hundred_leaves, op, BF16)
    assert report.pallas_launches == 100 and report.launches <= 120 and report.strays() == []


@on_v5e
def test_donated_leaves_are_unscaled_in_place(target):
    report = compiled(target, hundred_leaves, mp.unscale_and_check, F32, donate=(0,))
    assert report.pallas_launches == 100
    assert report.aliased_bytes >= sum(
        4 * leaf.size for leaf in hundred_leaves(mp.unscale_and_check, F32).args[0]
    )
    assert report.strays() == [] and report.temporary_bytes < 4 * MIB


def in_x64_mode():
    def step(x, w, scale):
        def loss(w, scale):
            y = mp.linear(mp.rms_norm(x, scale), w, activation="silu")
            return jnp.sum(y, dtype=F32)

        with mp.use_backend("mosaic_tpu"):
            return mp.unscale_and_check(jax.grad(loss, (0, 1))(w, scale), 8.0)

    args = (shaped((300, 2520), BF16), shaped((2520, 130), BF16), shaped((2520,), BF16))
    return Case(step, args, scope=functools.partial(jax.enable_x64, True))


@on_v5e
def test_compiles_in_x64_mode(target):
    assert compiled(target, in_x64_mode).pallas_launches == 7


@pytest.mark.parametrize("chip", [name for name, chip in CHIPS.items() if chip.platform == "tpu"])
def test_there_is_a_candidate_for_any_shape(chip):
    sizes = (1, 7, 129, 1000, 4096, 50257, 2**21 + 1)
    problems = [cases.norm_backward(rows, width, F32, **DSUM) for rows in sizes for width in sizes]
    problems += [
        cases.matmul(m, n, k, out_dtype=F32, **EPILOGUE) for m in sizes for n in sizes for k in sizes
    ]
    for problem in problems:
        assert 0 < candidates(problem, chip)[0].vmem_bytes < CHIPS[chip].fast_memory

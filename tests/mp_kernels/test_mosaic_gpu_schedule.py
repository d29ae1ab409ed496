"""How the Hopper kernels share out work at full size, what they take, and that they lower without a chip."""

import functools
import itertools

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.backend import BF16, F32
from mp_kernels.unscale.tiles.mosaic_gpu import share_out
from tests.support import hopper
from tests.support import kernel_cases as cases

pytestmark = hopper.needs_mosaic_gpu


@pytest.mark.parametrize(
    "problem", [cases.matmul(4096 + 8, 14336 + 64, 64), cases.matmul(19 * 128, 640, 64, batch=7)], ids=str
)
def test_programs_take_each_tile_once(problem):
    module = hopper.module_of(problem)
    for tiles in hopper.candidates(problem):

        def schedule(_, tiles=tiles):
            tile = functools.partial(module._tile, problem, tiles)
            return module._turns(problem, tiles), jax.vmap(tile)(np.arange(64, dtype=np.int32))

        counts, places = jax.jit(jax.vmap(schedule, axis_name="program"))(np.arange(tiles.programs))
        taken = np.stack(places, -1)[np.arange(64) < np.asarray(counts)[:, None]]
        every = itertools.product(
            range(problem.batch), range(0, problem.m, 128), range(0, problem.n, tiles.block_n)
        )
        assert sorted(map(tuple, taken.tolist())) == list(every)


def test_programs_take_each_element_once_and_their_number_is_bounded():
    sizes = [1, 127, 128, 129, 4095, 4096, 50257 * 768, 2**31 - 1]
    for tiles in hopper.candidates(cases.stats([()])):
        shares = share_out([(size,) for size in sizes], 1, tiles)
        reached = [0] * len(sizes)
        for share in shares:
            assert share.first == reached[share.leaf] and share.first % 128 == 0
            reached[share.leaf] += share.count * share.length
        assert reached == sizes
        assert len(shares) <= tiles.programs + 3 * len(sizes)


def test_every_array_of_multiples_of_128_is_taken():
    for m, n, k, a, b in itertools.product(*[(1, 128, 384)] * 3, *[(False, True)] * 2):
        assert hopper.candidates(cases.matmul(m, n, k, transpose_a=a, transpose_b=b))
    for rows, width in itertools.product((1, 7, 128), (128, 384, 640, 2**20)):
        assert hopper.candidates(cases.norm(rows, width))
        assert hopper.candidates(cases.norm_backward(rows, width, F32, groups=1000, dsum_dtype=F32))


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (cases.matmul(33, 128, 128), "the left operand is stored as 33 × 128"),
        (cases.matmul(8, 128, 128, transpose_a=True), "the left operand is stored as 128 × 8"),
        (cases.matmul(128, 72, 128, transpose_b=True), "the result is stored as 128 × 72"),
        (cases.matmul(128, 1, 64), "the right operand is stored as 64 × 1"),
        (cases.norm(128, 2520), "128 rows of 2520"),
        (cases.norm_backward(3, 576), "3 rows of 576"),
    ],
)
def test_refusals_name_the_size_at_fault(problem, reason):
    assert reason in hopper.module_of(problem).refusal(problem, hopper.H100)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("matmul", cases.matmul(4096, 4096, 4096, bias_dtype=F32, activation="gelu", with_slope=True)),
        ("matmul", cases.matmul(1, 4096, 4096)),
        ("rms_norm", cases.norm(16384, 576, residual_dtype=F32)),
        ("rms_norm_bwd", cases.norm_backward(16384, 4096)),
        ("unscale", cases.unscale([(33, 4096), (7,)], (F32,), in_place=(True, False))),
        ("grad_stats", cases.stats([(33, 4096), (7,)], groups=2)),
    ],
)
def test_lowers_for_h100_without_one_under_the_strictest_settings(name, problem):
    with (
        jax.sharding.use_abstract_mesh(hopper.H100.abstract_mesh()),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("highest"),
    ):
        traced = jax.jit(hopper.kernel(problem)).trace(*hopper.operand_types(problem))
        text = traced.lower(lowering_platforms=("cuda",)).as_text(debug_info=True)
    assert "custom_call @mosaic_gpu" in text and f"{name}_mosaic_gpu" in text
    assert not traced.jaxpr.effects


def test_lowers_for_each_shard_under_explicit_axes():
    device = hopper.H100.abstract_mesh().abstract_device
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Explicit,), abstract_device=device)
    rows = jax.ShapeDtypeStruct((512, 1024), BF16, sharding=jax.NamedSharding(mesh, jax.P("x")))
    w = jax.ShapeDtypeStruct((1024, 128), BF16, sharding=jax.NamedSharding(mesh, jax.P()))

    def step(leaf, x, w):
        return mp.unscale_and_check(leaf, 4.0, out_dtype=BF16), mp.matmul(mp.rms_norm(x), w)

    with jax.sharding.use_abstract_mesh(mesh), mp.use_backend("mosaic_gpu"):
        text = (
            jax.jit(step, donate_argnums=0).trace(rows, rows, w).lower(lowering_platforms=("cuda",)).as_text()
        )
    assert text.count("custom_call @mosaic_gpu") == 3 and "output_operand_alias" in text

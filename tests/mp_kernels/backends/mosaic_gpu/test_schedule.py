"""Checks how the Mosaic GPU kernels divide full-size work, and that they lower without a GPU."""

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.core.arrays import BF16, F32
from mp_kernels.core.chips import CHIPS, KIB
from mp_kernels.ops.matmul.mosaic_gpu import ring
from mp_kernels.ops.matmul.mosaic_gpu.work import Work
from mp_kernels.ops.norm.mosaic_gpu.rows import RowPasses, RowSchedule
from mp_kernels.ops.unscale.mosaic_gpu.tiles import assign_programs
from tests.support import hopper
from tests.support import kernel_cases as cases

pytestmark = hopper.needs_mosaic_gpu


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        cases.matmul(4096 + 8, 14336 + 64, 64),
        cases.matmul(19 * 128, 640, 64, batch=7),
        cases.matmul(18 * 128, 6 * 256, 64, batch=3),  # This one divides into clusters.
    ],
    ids=str,
)
def test_programs_take_each_tile_once(problem):
    candidates = hopper.candidates(problem)
    assert candidates
    for tiles in candidates:

        def schedule(_, tiles=tiles):
            work = Work(problem, tiles.block_m, tiles.block_n, tiles.block_k, tiles.band, None, tiles.cluster)
            tile = jax.vmap(functools.partial(ring.tile_at, work, tiles))(np.arange(64, dtype=np.int32))
            return ring.tiles_of_program(work, tiles), (tile.batch, tile.row, tile.column)

        everywhere = jax.vmap(jax.vmap(schedule, axis_name="cluster"), axis_name="program")
        counts, places = jax.jit(everywhere)(np.arange(tiles.programs).reshape(-1, tiles.cluster_size))
        taken = np.stack(places, -1)[np.arange(64) < np.asarray(counts)[..., None]]
        every = itertools.product(
            range(problem.batch), range(0, problem.m, 128), range(0, problem.n, tiles.block_n)
        )
        assert sorted(map(tuple, taken.tolist())) == list(every)


@pytest.mark.parametrize("candidate", range(3))
def test_programs_take_each_element_once_and_their_number_is_bounded(candidate):
    sizes = [1, 127, 128, 129, 4095, 4096, 50257 * 768, 2**31 - 1]
    tiles = hopper.candidates(cases.stats([()]))[candidate]
    assignments = assign_programs([(size,) for size in sizes], 1, tiles)
    reached = [0] * len(sizes)
    for work in assignments:
        assert work.first == reached[work.leaf] and work.first % math.gcd(work.length, 128) == 0
        reached[work.leaf] += work.count * work.length
    assert reached == sizes
    assert len(assignments) <= tiles.programs + 4 * len(sizes)


SMALL_GPUS = [
    dataclasses.replace(hopper.A100, fast_memory=99 * KIB, capability=capability)
    for capability in ((8, 6), (12, 0))
]


@pytest.mark.parametrize(
    "chip", [hopper.A100, hopper.H100, CHIPS["b200"], *SMALL_GPUS], ids=lambda chip: str(chip.capability)
)
def test_every_shape_has_tiles_whose_chunks_are_in_bounds_aligned_and_cover_each_column_once(chip):
    widths = [*range(1, 140), 255, 576, 1000, 1023, 1600, 2520, 4095, 4097, 16385, 50257, 2**17]
    for rows, width in itertools.product((1, 3, 7, 127, 1001), widths):
        for problem in cases.norm(rows, width), cases.norm_backward(rows, width, F32, dsum_dtype=F32):
            candidates = hopper.candidates(problem, chip)
            assert candidates, problem
            for tiles in candidates:
                assert 1 <= tiles.programs <= rows // tiles.block_rows
                assert not tiles.stages or chip.capability >= (9, 0)
                chunks, covered = [], 0
                RowPasses(width, tiles, chunks.append, in_registers=True)
                for chunk in chunks:
                    assert 0 <= chunk.first_column == covered - chunk.overlap
                    assert chunk.first_column % chunk.block.vector == width % chunk.block.vector == 0
                    assert chunk.block.columns % tiles.lanes == 0
                    covered = chunk.first_column + chunk.block.columns
                assert covered == width


def test_the_last_block_of_the_tallest_array_does_not_overflow_int32():
    rows = 2**31 - 1
    tiles = hopper.candidates(cases.norm(rows, 1))[0]
    schedule = RowSchedule(rows, tiles, np.int32(tiles.programs - 1))
    assert schedule.steps() == 2
    last_whole_block = (tiles.programs - 1) * tiles.block_rows
    assert [schedule.first_row(step) for step in (0, 1)] == [last_whole_block, rows - tiles.block_rows]
    assert [schedule.overlapping_rows(step) for step in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("problem", "stored"),
    [
        (cases.norm(16384, 4096), (1, 128, 16384, 0)),
        (cases.norm(8192, 576), (8, 16, 1024, 0)),
        (cases.norm_backward(16384, 4096), (1, 128, 396, 2)),
        (cases.norm_backward(8192, 1600), (4, 32, 256, 2)),
        (cases.norm_backward(4096, 65536), (1, 128, 396, 0)),
    ],
)
def test_h100_tiles_in_released_tuning_caches_are_still_the_default(problem, stored):
    fields = dict(zip(("block_rows", "lanes", "programs", "stages"), stored, strict=True))
    assert dataclasses.asdict(hopper.candidates(problem)[0]) == fields


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("matmul", cases.matmul(4096, 4096, 4096, bias_dtype=F32, activation="gelu", with_slope=True)),
        ("matmul", cases.matmul(1, 4096, 4096)),
        ("rms_norm", cases.norm(16381, 577, residual_dtype=F32)),
        ("rms_norm_bwd", cases.norm_backward(16384, 4096)),
        ("rms_norm_bwd", cases.norm_backward(1001, 202)),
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

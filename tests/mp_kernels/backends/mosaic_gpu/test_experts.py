"""The grouped product's kernels: their tiles, their values (interpreted and from PTX), and their code."""

import dataclasses
import functools
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from bench.compile import programs
from bench.compile.targets import target_mesh
from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.mosaic_gpu.tiles import padded
from mp_kernels.ops.matmul.mosaic_gpu.work import Work
from mp_kernels.ops.ragged_dot.mosaic_gpu import kernel
from tests.simulators import ptx_launch
from tests.support import experts, gpu_checks, hopper
from tests.support.slow import slow_except
from tests.support.toolchain import MIB, Case, compiled, on, on_gpus

pytestmark = hopper.needs_mosaic_gpu

TINY = {"a100": hopper.TINY_A100, "h100": hopper.TINY_H100, "b200": hopper.TINY_B200}
# Several groups share eight rows, one is empty, one spans tiles, and the last blocks are moved back.
SIZES = [3, 10, 0, 200, 45, 1, 20]
PROBLEMS = {
    "product": (experts.problem("product", 7, 300, 128, 192), SIZES),
    "sums": (experts.problem("sums", 7, 300, 128, 192), SIZES),
    "transposed to f32": (experts.problem("transposed", 4, 264, 320, 70, F16, F32), [31, 2, 130, 500]),
    "sums to f32": (experts.problem("sums", 4, 264, 130, 20, F16, F32), [64, 1, 199, 0]),
    "product of few rows": (experts.problem("product", 3, 5, 7, 1), [1, 1, 2]),
    "sums of few rows": (experts.problem("sums", 3, 5, 7, 1), [1, 1, 2]),
}
LARGE = {kind: experts.problem(kind, 32, 32768, 2048, 1536) for kind in ("product", "transposed", "sums")}


def interpret(name, tiles):
    problem, sizes = PROBLEMS[name]
    experts.check_kernel(problem, sizes, jax.jit(hopper.kernel(problem, tiles, interpret=True)))


@pytest.mark.parametrize("name", slow_except(PROBLEMS, "product", "sums"))
def test_interpreted(name):
    interpret(name, hopper.candidates(PROBLEMS[name][0], hopper.TINY_H100)[0])


@pytest.mark.slow
@pytest.mark.parametrize("chip", TINY)
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_candidate_interpreted(name, chip):
    for tiles in distinct_candidates(PROBLEMS[name][0], TINY[chip]):
        interpret(name, tiles)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LARGE)
def test_oversized_arrays_are_cut_along_both_axes(kind, monkeypatch):
    k, n = (192, 150) if kind == "sums" else (128, 150)
    problem, sizes = experts.problem(kind, 2, 250, k, n), [170, 9]
    tiles = next(t for t in hopper.candidates(problem, hopper.TINY_H100) if t.block_n == 128)
    parts = []

    def start(name, launch, part, *args, start=kernel.start):
        parts.append(max(map(math.prod, part.array_shapes())))
        return start(name, launch, part, *args)

    monkeypatch.setattr(kernel, "start", start)
    monkeypatch.setattr(kernel, "_INT32_LIMIT", 2**15 + 1)
    experts.check_kernel(problem, sizes, jax.jit(hopper.kernel(problem, tiles, interpret=True)))
    assert len(parts) == 4 and max(parts) <= 2**15


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((256, 4096, 7168, 2048), ["mosaic_gpu"] * 3),
        ((8, 2**19, 8192, 8192), ["mosaic_gpu"] * 3),
        ((8, 2**25, 64, 64), ["jnp", "mosaic_gpu", "mosaic_gpu"]),
    ],
)
def test_only_a_sum_that_is_too_long_is_refused(shape, expected):
    rows = mp.explain(value_and_gradients, *argument_types(*shape), target="h100").rows
    assert sorted(row.backend for row in rows) == expected and all("2³¹" in row.reason for row in rows)


def value_and_gradients(x, w, sizes, g):
    y, pullback = jax.vjp(lambda x, w: mp.ragged_dot(x, w, sizes), x, w)
    return y, pullback(g)


def argument_types(groups, rows, k, n):
    kinds = [((rows, k), BF16), ((groups, k, n), BF16), ((groups,), np.int32), ((rows, n), BF16)]
    return [jax.ShapeDtypeStruct(*kind) for kind in kinds]


def distinct_candidates(problem, chip):
    """The band changes only a constant."""
    return {dataclasses.replace(t, band=0): t for t in hopper.candidates(problem, chip)[::-1]}.values()


@functools.partial(jax.jit, static_argnums=(0, 1))
def tiles_of(problem, tiles, ends):
    """The number of tiles, and the first 8,192 tiles as the kernel works them out."""
    sizes = tiles.block_m, tiles.block_n, tiles.block_k, tiles.band
    work = Work(padded(problem, tiles), *sizes, kernel.table(problem, tiles.block_m, ends))
    return work.count(), jax.vmap(work.tile)(jnp.arange(8192))


@pytest.mark.parametrize("chip", slow_except(TINY, "h100"))
@pytest.mark.parametrize("kind", ["product", "sums"])
def test_uneven_groups_cost_few_more_operations_than_a_dense_product(kind, chip):
    problem, generator = LARGE[kind], np.random.default_rng(0)
    tiles = hopper.candidates(problem, CHIPS[chip])[0]

    def cost(sizes):
        count, tile = tiles_of(problem, tiles, np.int32(np.cumsum(sizes)))
        assert count <= len(tile.steps)
        volume = tiles.block_m * tiles.block_n * tiles.block_k
        return int(tile.steps[:count].sum()) * volume / (problem.m * problem.n * problem.k)

    drawn = [generator.multinomial(32768, generator.dirichlet(np.full(32, a))) for a in (0.1, 1, 100)]
    # In these, every group ends just after a tile, or starts just before a multiple of eight rows.
    worst = [[size] * 31 + [32768 - 31 * size] for size in (1, 897, 1023, 1025)]
    assert cost([1024] * 32) == 1
    assert 1.03 < max(map(cost, drawn + worst)) <= 1.15
    # Rows that are in no group are not multiplied.
    assert cost([128] * 32) < 0.16


def check_ptx(build, target, name, tiles=None, edit=lambda ptx: ptx):
    problem, sizes = PROBLEMS[name]
    tiles = tiles or hopper.candidates(problem, TINY[target])[0]
    binary = build(target, problem, tiles)
    binary = dataclasses.replace(binary, ptx=edit(binary.ptx))
    for late in (False, True):
        run = functools.partial(ptx_launch.execute, binary, problem, tiles, late_loads=late)
        experts.check_kernel(problem, sizes, lambda *arrays, run=run: run(arrays))


@on_gpus
@pytest.mark.parametrize("name", slow_except(PROBLEMS, "product", "sums"))
def test_ptx(build, target, name):
    check_ptx(build, target, name)


@pytest.mark.slow
@on("a100", "h100")
@pytest.mark.parametrize("name", ["product", "sums"])
def test_ptx_of_every_candidate(build, target, name):
    for tiles in distinct_candidates(PROBLEMS[name][0], TINY[target]):
        check_ptx(build, target, name, tiles)


# Sizes for 203 rows. They leave programs without a tile, or with fewer steps than stages, and they end groups
# just before and just after the edges of blocks.
EXTREME_SIZES = [
    [0, 0, 0, 0, 0],
    [0, 0, 0, 0, 203],
    [203, 0, 0, 0, 0],
    [7, 1, 127, 1, 66],
    [63, 2, 63, 65, 2**31 - 1],
    [201, 1, -5, 1, 1],
]


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("kind", ["product", "sums"])
def test_ptx_with_extreme_sizes(build, target, kind):
    problem = experts.problem(kind, 5, 203, 64, 64)
    tiles = hopper.candidates(problem, dataclasses.replace(TINY[target], cores=3))[0]
    binary = build(target, problem, tiles)
    for sizes, late in itertools.product(EXTREME_SIZES, (False, True)):
        run = functools.partial(ptx_launch.execute, binary, problem, tiles, late_loads=late)
        experts.check_kernel(problem, sizes, lambda *arrays, run=run: run(arrays))


@pytest.mark.slow
@on("a100", "h100")
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        pytest.param("sums", r"st\.shared\.v4\.b32[^;]*", "fence.sc", id="other rows are not cleared"),
        pytest.param("product", r"bar.sync %r\d+, 128", "fence.sc", id="warps do not wait for each other"),
    ],
)
def test_a_fault_in_the_ptx_is_caught(build, target, name, right, wrong):
    with pytest.raises(AssertionError, match=r"error \S+ > |Arrays are not equal"):
        check_ptx(build, target, name, edit=lambda ptx: re.sub(right, wrong, ptx))


@on_gpus
def test_value_and_gradients_compile_within_their_budget(target):
    report = compiled(target, programs.build, "ragged_dot-both", "auto")
    assert report.pallas_launches == 3
    assert report.temporary_bytes <= 400 * MIB and report.bytes_moved <= 1900 * MIB
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_no_strays(report)
    gpu_checks.assert_async_copies(report)
    gpu_checks.assert_matrix_instructions(report, None if target == "h100" else "mma.sync")
    assert not any(each.count("atom", "red.", "cp.reduce") for each in gpu_checks.pallas_kernels(report))


@pytest.mark.slow
@on("h100")
def test_xla_still_multiplies_every_row_with_every_matrix(target):
    """If this fails, XLA has gained a grouped product, and `auto` should leave the op to it on this JAX."""
    report = compiled(target, programs.build, "ragged_dot-both", programs.BASELINE)
    assert report.matmul_operations == 32 * 3 * 2 * 32768 * 2048 * 1536


def split_over_four_gpus(target, axis):
    """Each device has some of the weights' columns, or some of the rows and of the experts."""
    mesh = target_mesh(target, {"x": 4})
    rows, weights, sizes, result = [jax.P("x")] * 4
    if axis == "columns":
        rows, weights, sizes, result = jax.P(), jax.P(None, None, "x"), jax.P(), jax.P(None, "x")

    def both(x, w, group_sizes, g):
        product = jax.shard_map(mp.ragged_dot, mesh=mesh, in_specs=(rows, weights, sizes), out_specs=result)
        y, pullback = jax.vjp(lambda x, w: product(x, w, group_sizes), x, w)
        return y, pullback(g)

    kinds = [((4096, 512), BF16), ((8, 512, 1024), BF16), ((8,), np.int32), ((4096, 1024), BF16)]
    shardings = [jax.NamedSharding(mesh, spec) for spec in (rows, weights, sizes, result)]
    args = [jax.ShapeDtypeStruct(*kind, sharding=s) for kind, s in zip(kinds, shardings, strict=True)]
    return Case(both, args, mesh=mesh)


@pytest.mark.slow
@on("h100")
@pytest.mark.parametrize(("axis", "sent"), [("experts", 0), ("columns", 2 * 4096 * 512 * 4)])
def test_the_kernels_compile_inside_shard_map(target, axis, sent):
    report = compiled(target, split_over_four_gpus, target, axis)
    assert (report.pallas_launches, report.bytes_sent) == (3, sent)


def oversized_stack():
    return Case(value_and_gradients, argument_types(256, 4096, 7168, 2048))


@pytest.mark.slow
@on("h100")
def test_a_stack_beyond_int32_indices_is_copied_at_most_once(target):
    report = compiled(target, oversized_stack)
    assert report.pallas_launches == 6 and report.temporary_bytes <= 1.05 * 256 * 7168 * 2048 * 2


def kernel_case(problem, tiles):
    return Case(hopper.kernel(problem, tiles), hopper.operand_types(problem))


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("kind", LARGE)
def test_no_candidate_spills(target, kind):
    for problem in LARGE[kind], dataclasses.replace(LARGE[kind], dtype=F16, out_dtype=F32):
        for tiles in distinct_candidates(problem, CHIPS[target]):
            gpu_checks.assert_no_spills(compiled(target, kernel_case, problem, tiles))

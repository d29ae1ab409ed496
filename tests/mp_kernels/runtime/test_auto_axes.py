"""The ops under Auto mesh axes, on four CPU devices that stand in for GPUs."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.lax import with_sharding_constraint
from jax.sharding import AbstractMesh, Mesh, NamedSharding

import mp_core as mp
from mp_kernels import compat
from mp_kernels.core import chips
from mp_kernels.core.chips import CHIPS
from mp_kernels.runtime import auto_axes, device_grid, dispatch
from tests.mp_kernels.ops.test_cudnn import model_of_cudnn
from tests.support import attention, experts
from tests.support.accuracy import BOUNDS, assert_accurate, assert_same, f64, normal
from tests.support.backends import BF16, F32, GPU_BACKEND, HAS_MOSAIC_GPU, needs_mosaic_gpu
from tests.support.meshes import AUTO, make_mesh, run
from tests.support.slow import slow_except
from tests.support.tracing import with_gradients

CPUS = jax.devices("cpu")[:4]


@pytest.fixture
def launched(monkeypatch):
    """Chooses backends as on an H100, and lists each kernel's op with the shape of its first operand.

    A model stands in for cuDNN, and the op's jnp form for a Pallas kernel.
    """
    launches, run_kernel, module_for = [], dispatch.run, compat.module_for_one_device

    def stand_in(op, choice, request, args):
        launches.append((op.name, next(iter(args.values())).shape))
        return run_kernel(op, choice, request, args) if choice.backend == "cudnn" else op.reference(args)

    monkeypatch.setattr(dispatch, "run", stand_in)
    monkeypatch.setattr(compat, "cudnn_attention", model_of_cudnn)
    monkeypatch.setattr(chips, "identify", lambda *_: CHIPS["h100"])
    # XLA's CPU compiler aborts on a `cumsum` that was lowered for a GPU.
    monkeypatch.setattr(compat, "module_for_one_device", lambda *args: module_for(*args[:-1], "cpu"))
    # The same key must not stand for a real kernel in another test, here or in the persistent cache.
    monkeypatch.setattr(auto_axes, "_source_digest", functools.partial(bytes, os.urandom(8)))
    auto_axes._partitioned.cache_clear()
    yield launches
    auto_axes._partitioned.cache_clear()


def attend(*args):
    return mp.dot_product_attention(*args, is_causal=True)


ATTENTION = {
    # The key heads, the queries' spec, the keys' spec, and the shard as [batch, length, key heads, repeats].
    "batch and heads": (2, P("data", None, "model"), P("data", None, "model"), (2, 8, 1, 2)),
    "batch twice": (2, P(("model", "data")), P(("model", "data")), (1, 8, 2, 2)),
    "one key head": (1, P("data", None, "model"), P("data"), (2, 8, 1, 2)),
    "more devices than key heads": (2, P(None, None, ("data", "model")), P(), (4, 8, 1, 1)),
    "sequence": (2, P("data", "model"), P("data", "model"), (1, 8, 2, 2)),
}


@pytest.mark.parametrize("layout", slow_except(ATTENTION, "more devices than key heads", "sequence"))
def test_attention_runs_on_shards_and_gathers_nothing(layout, launched):
    key_heads, queries, keys, shard = ATTENTION[layout]
    args = attention.operands(BF16, batch=4, queries=8, keys=8, key_heads=key_heads)
    specs = queries, queries, keys, keys
    results, moved, _ = run(make_mesh(AUTO), with_gradients(attend), args, [*specs], (queries, specs[1:]))
    assert launched == [
        (name, (*shard, 16)) for name in ("dot_product_attention", "dot_product_attention_bwd")
    ]
    # cuDNN rounds each device's part of the keys' gradient, and the sum of the parts is rounded again.
    bound = BOUNDS["bfloat16"] * (1 if queries == keys else 2**0.5)
    assert_same(results, attention.oracle(*args, is_causal=True)[:2], bound)
    # Where the keys are not split, their gradients have to be put together again.
    assert moved["all-gather"] <= (2 * args[2].size if keys == P() else 0)


@needs_mosaic_gpu
@pytest.mark.parametrize("layout", slow_except(list(ATTENTION)[:3], "one key head"))
def test_the_further_operands_of_attention_are_split_with_the_queries(layout, launched):
    key_heads, queries, keys, shard = ATTENTION[layout]
    batch, _, heads = (*queries, None, None)[:3]
    args = attention.operands(BF16, batch=4, queries=8, keys=8, key_heads=key_heads, value_dim=8)
    arrays = {
        "segment_ids": (np.int32(attention.coins(0, (4, 8), 0.5)), P(batch)),
        "dropout_mask": (attention.coins(1, (4, 4, 8, 8), 0.75), P(batch, heads)),
        "mask": (attention.coins(2, (8, 8), 0.9), P()),
        "sinks": (normal(3, 4, F32), P(heads)),
    }
    given, specs = ({name: pair[i] for name, pair in arrays.items()} for i in range(2))
    static = {"softcap": 2.0, "dropout_rate": 0.25}

    def step(given, *args):
        return attention.both_passes(mp.dot_product_attention, static | given)(*args)

    out_specs = {"y": queries, "query": queries, "key": keys, "value": keys, "sinks": P(heads)}
    results, moved, _ = run(
        make_mesh(AUTO), step, (given, *args), (specs, queries, queries, keys, keys), out_specs
    )
    assert [shape for _, shape in launched] == [(*shard, 16)] * 2 and set(moved) == {"all-reduce"}
    exact = attention.all_results(*args, **static | given)
    # As above, the parts of a shared key head's gradient are rounded before they are added.
    bound = BOUNDS["bfloat16"] * (1 if queries == keys else 2**0.5)
    for name, actual in results.items():
        assert_accurate(actual, exact[name], bound=bound, terms=exact.get(f"terms of {name}"))


NORMS = {
    "add_rms_norm": lambda x, scale: mp.add_rms_norm(x, x * x, scale)[0],
    "layer_norm": lambda x, scale: mp.layer_norm(x + 3, scale, scale),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("spec", [P("data", "model"), P("data", None, "model")], ids=["rows", "features"])
def test_a_norm_uses_its_kernel_unless_its_rows_are_split(name, spec, launched):
    args = normal(0, (4, 6, 32), F32), normal(1, (4, 6, 32), F32), normal(2, (32,), F32)
    fn = with_gradients(NORMS[name])
    results, moved, _ = run(make_mesh(AUTO), fn, args, (spec, spec, P("data")), (spec, (spec, P("data"))))
    assert {shape for _, shape in launched} == ({(2, 3, 32)} if len(spec) == 2 else set())
    assert moved["all-gather"] + moved["all-to-all"] <= 4 * args[2].size
    with mp.use_backend("jnp"):
        assert_same(results, jax.jit(fn)(*args), bound=1e-5)


def test_pytree_ops_run_on_each_leafs_shard(launched):
    tree = [normal(0, (8, 6), BF16), normal(1, (3, 10), F32), normal(2, (7,), F32)]
    specs = [P("data", "model"), P(None, "model"), P()]

    def fn(tree):
        return mp.unscale_and_check(tree, 2), mp.grad_stats(tree, 2).norm

    ((leaves, finite), norm), moved, _ = run(make_mesh(AUTO), fn, (tree,), (specs,))
    assert {name for name, _ in launched} == {"unscale_and_check", "grad_stats"}
    assert finite and set(moved) == {"all-reduce"}
    assert_same(leaves, [f64(leaf) / 2 for leaf in tree])
    assert_accurate(norm, np.sqrt(sum((f64(leaf) ** 2).sum() for leaf in tree)) / 2)


PRODUCTS = {
    # The specs of both factors and of the result.
    "fsdp and columns": (P("data"), P("data", "model"), P("data", "model")),
    "contraction": (P("data", "model"), P("model", "data"), P("data")),
    "scattered": (P("data", "model"), P("model"), P(("data", "model"))),
}


@pytest.mark.parametrize("layout", PRODUCTS)
def test_a_product_sends_no_more_than_jnps(layout, launched):
    a_spec, b_spec, y_spec = PRODUCTS[layout]
    a, b, g = normal(0, (64, 32), BF16), normal(1, (32, 48), BF16), normal(2, (64, 48), BF16)
    (results, ours, _), (_, plain, _) = (
        run(
            make_mesh(AUTO),
            with_gradients(fn),
            (g, a, b),
            (y_spec, a_spec, b_spec),
            (y_spec, (a_spec, b_spec)),
        )
        for fn in (mp.matmul, jnp.matmul)
    )
    assert_same(results, (f64(a) @ f64(b), f64(g) @ f64(b).T, f64(a).T @ f64(g)))
    assert ours["all-gather"] <= plain["all-gather"] and ours.total() <= plain.total()


def test_a_split_contraction_is_summed_in_f32(launched):
    # The halves of the sum are 257 and -256. Rounded to bf16 before they meet, they would cancel.
    a, b = np.ones((4, 4), BF16), np.repeat(np.array([[256], [1], [-256], [0]], BF16), 4, 1)
    y, _, _ = run(make_mesh(AUTO), mp.matmul, (a, b), (P(None, "model"), P("model")))
    np.testing.assert_array_equal(f64(y), 1)


def test_a_product_keeps_an_uneven_split(launched):
    def fn(a, b, c):
        # The padding of the last shard holds zeros at first, and the division turns them into NaN.
        hidden = with_sharding_constraint(mp.matmul(a, b), P(None, ("data", "model")))
        c = with_sharding_constraint(c, P(("data", "model")))
        return mp.matmul(hidden / hidden, c / c)

    args = normal(0, (8, 16), BF16), normal(1, (16, 9), BF16), normal(2, (9, 4), BF16)
    y, moved, _ = run(make_mesh(AUTO), fn, args, (P(), P(), P()))
    np.testing.assert_array_equal(f64(y), 9)
    assert set(moved) == {"all-reduce"}


def split_unevenly(x):
    return with_sharding_constraint(x, P("data", *[None] * (x.ndim - 3), "model", None))


@pytest.mark.parametrize(
    ("op", "shard"),
    [
        (lambda x, scale: mp.layer_norm(x, scale, scale), (2, 2, 2, 16)),
        pytest.param(
            lambda x, scale: attend(x, x, x * scale.astype(BF16)), (2, 2, 2, 1, 16), marks=pytest.mark.slow
        ),
    ],
    ids=["norm", "attention"],
)
def test_rows_and_heads_keep_an_uneven_split(op, shard, launched):
    def fn(x, scale):
        # The division turns the padding into NaN.
        x = split_unevenly(x)
        return op(x * (x / x), scale)

    args = normal(0, (3, 2, 3, 16), BF16), normal(1, (3, 2, 3, 16), BF16), normal(2, 16, F32)
    plain = with_gradients(op)(*args)
    launched.clear()
    results, _, _ = run(make_mesh(AUTO), with_gradients(fn), args, (P(), P(), P()))
    assert {shape for _, shape in launched} == {shard}
    assert_same(results, plain, bound=4 * BOUNDS["bfloat16"])


@pytest.mark.parametrize(
    "options",
    [{"softcap": 3.0, "z_loss": 0.1}, pytest.param({"label_smoothing": 0.1}, marks=pytest.mark.slow)],
    ids=str,
)
def test_an_f16_loss_whose_vocabulary_does_not_divide(options, launched):
    def loss(x, w, bias, labels):
        return mp.linear_cross_entropy(x, w, labels, bias=bias, policy="c=f16", **options)

    def split(x, w, *rest):
        return loss(x, with_sharding_constraint(w, P(None, "model")), *rest)

    args = normal(0, (32, 16), F32), normal(1, (16, 33), F32, 0.2), normal(2, 33, F32) - 3, np.arange(1, 33)
    step = jax.value_and_grad(split, (0, 1, 2))
    results, _, _ = run(make_mesh(AUTO), step, args, (P("data"), P(), P(), P("data")))
    # The kernel needs whole rows, which only label smoothing asks for.
    assert bool(launched) == ("label_smoothing" in options)
    with mp.use_backend("jnp"):
        assert_same(results, jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*args), bound=BOUNDS["float16"])


RAGGED = {
    # The specs of the rows, the matrices, the sizes and the result.
    "rows": (P("data"), P(), P(), P("data")),
    "columns": (P(), P(None, None, "model"), P(), P(None, "model")),
    "contraction": (P(None, "model"), P(None, "model"), P(), P()),
    "experts": (P(), P("model"), P("model"), P()),
    "rows, experts and columns": (P("data"), P("data", None, "model"), P("data"), P("data", "model")),
}


@pytest.mark.parametrize("layout", slow_except(RAGGED, "contraction", "rows, experts and columns"))
def test_a_ragged_dot_gives_the_unsharded_values(layout, launched):
    x_spec, w_spec, sizes_spec, y_spec = RAGGED[layout]
    x, w, g = normal(0, (24, 8), BF16), normal(1, (4, 8, 12), BF16), normal(2, (24, 12), BF16)
    sizes = np.int32([7, 3, 0, 11])

    def fn(g, x, w, sizes):
        return with_gradients(lambda x, w: mp.ragged_dot(x, w, sizes))(g, x, w)

    specs = (y_spec, x_spec, w_spec, sizes_spec), (y_spec, (x_spec, w_spec))
    results, moved, _ = run(make_mesh(AUTO), fn, (g, x, w, sizes), *specs)
    jax.tree.map(experts.assert_matches, jax.tree.leaves(results), [*experts.with_gradients(x, w, sizes, g)])
    assert [shape[0] for _, shape in launched] == [len(x)] * 3 * HAS_MOSAIC_GPU
    if layout in ("columns", "contraction"):
        assert set(moved) == {"all-reduce"}


@needs_mosaic_gpu
@pytest.mark.parametrize("axis", slow_except(["batch", "contraction", "rows and experts"], "batch"))
def test_a_ragged_dot_takes_an_uneven_split(axis, launched):
    x_spec, w_spec, sizes_spec, shard = {
        "batch": (P("data"), P(), P("data"), (2, 9, 5)),
        "contraction": (P(None, None, "data"), P(None, "data"), P(), (3, 9, 3)),
        "rows and experts": (P(None, "data"), P("data"), P(None, "data"), (3, 9, 5)),
    }[axis]
    x, w, g = normal(0, (3, 9, 5), BF16), normal(1, (3, 5, 7), BF16), normal(2, (3, 9, 7), BF16)
    sizes = np.int32([[2, 1, 5], [4, 4, 4], [1, 7, 1]])

    def split(array, spec):
        # The padding of the last shard holds zeros at first, and the division turns them into NaN.
        array = with_sharding_constraint(array, spec)
        return array * (array / array)

    def fn(g, x, w, sizes):
        product = jax.vmap(mp.ragged_dot, (0, None, 0))
        both = with_gradients(lambda x, w: product(x, w, with_sharding_constraint(sizes, sizes_spec)))
        return both(split(g, P(*x_spec[:2])), split(x, x_spec), split(w, w_spec))

    results, _, _ = run(make_mesh(AUTO), fn, (g, x, w, sizes), (P(),) * 4)
    y, dx, dw = map(np.stack, zip(*map(experts.with_gradients, x, [w] * 3, sizes, g), strict=True))
    assert_same(results, (y, dx, dw.sum(0)))
    assert ("ragged_dot", shard) in launched


def test_a_split_batch_of_ragged_dots_stays_on_its_devices_in_f32(launched):
    x, w, g = normal(0, (2, 9, 5), F32), normal(1, (3, 5, 7), F32), normal(2, (2, 9, 7), F32)
    sizes, batch = np.int32([[2, 1, 5], [4, 4, 4]]), P("data")

    def fn(g, x, w, sizes):
        return with_gradients(lambda x, w: jax.vmap(mp.ragged_dot, (0, None, 0))(x, w, sizes))(g, x, w)

    specs = (batch, batch, P(), batch), (batch, (batch, P()))
    results, moved, _ = run(make_mesh(AUTO), fn, (g, x, w, sizes), *specs)
    y, dx, dw = map(np.stack, zip(*map(experts.with_gradients, x, [w] * 2, sizes, g), strict=True))
    assert_same(results, (y, dx, dw.sum(0)))
    assert not launched and dict(moved) == {"all-reduce": w.size}


@pytest.mark.parametrize(
    "w_spec", [P("data"), pytest.param(P(None, "model"), marks=pytest.mark.slow)], ids=str
)
def test_the_loss_sums_its_gradient_across_devices_once(w_spec, launched):
    args = normal(0, (4, 8, 16), F32), normal(1, (16, 64), F32), np.arange(32).reshape(4, 8)
    fn = jax.value_and_grad(functools.partial(mp.linear_cross_entropy, chunk_size=4), (0, 1))
    results, moved, _ = run(
        make_mesh(AUTO), fn, args, (P("data"), w_spec, P("data")), (P(), (P("data"), w_spec))
    )
    assert moved["all-gather"] <= args[1].size and moved["all-reduce"] < 2 * args[1].size
    assert_same(results, jax.jit(fn)(*args), bound=1e-5)


def test_a_program_can_have_two_meshes(launched):
    line, square = Mesh(CPUS, ("a",)), make_mesh(AUTO)

    @functools.partial(jax.jit, out_shardings=NamedSharding(square, P("data", "model")))
    def fn(x):
        y = mp.add_rms_norm(*[with_sharding_constraint(x, NamedSharding(line, P("a")))] * 2)[0]
        return mp.add_rms_norm(*[with_sharding_constraint(y, NamedSharding(square, P(None, "model")))] * 2)[0]

    np.testing.assert_allclose(fn(np.full((8, 6, 16), 3, F32)), 1, rtol=1e-5)
    assert [shape for _, shape in launched] == [(2, 6, 16), (4, 3, 16)]


@pytest.mark.parametrize("manual", ["data", "model"])
def test_a_shard_map_may_leave_axes_to_xla(manual, launched):
    (free,) = {"data", "model"} - {manual}

    def layer(x, scale):
        return mp.rms_norm(with_sharding_constraint(x, P(free)), scale[0])

    args = normal(0, (8, 32), F32), normal(1, (8, 32), F32), normal(2, (2, 32), F32)
    fn = with_gradients(jax.shard_map(layer, in_specs=P(manual), out_specs=P(manual), axis_names={manual}))
    results, moved, _ = run(make_mesh(AUTO), fn, args, (P((manual, free)), P((manual, free)), P(manual)))
    assert launched == [("rms_norm_bwd", (2, 32))] and set(moved) == {"all-reduce"}
    halves = with_gradients(lambda x, scale: jax.vmap(mp.rms_norm)(x.reshape(2, 4, 32), scale).reshape(8, 32))
    with mp.use_backend("jnp"):
        assert_same(results, jax.jit(halves)(*args), bound=1e-5)


@pytest.mark.parametrize("sizes", [(2, 3), (3, 2), (4, 3, 2), (6, 10)], ids=str)
def test_every_sharding_of_a_mesh_is_understood(sizes):
    names = "abc"[: len(sizes)]
    mesh = AbstractMesh(sizes, tuple(names))
    specs = [P(*names), P(*names[::-1]), P(tuple(names[::-1])), P(None, names[-1]), P(names[0]), P()]
    shardings = [(NamedSharding(mesh, spec)._to_xla_hlo_sharding(3), 3) for spec in specs]
    grid = device_grid.fitting(mesh.size, shardings)
    assert [(grid.sharding_of(grid.spec_of(*pair)), 3) for pair in shardings] == shardings


def test_the_jnp_backend_and_exported_programs_have_no_custom_call(launched):
    x = jax.ShapeDtypeStruct((8, 16), BF16, sharding=NamedSharding(make_mesh(AUTO), P("data")))

    def fn(x):
        return mp.matmul(mp.add_rms_norm(x, x)[0], x.T)

    assert jax.jit(fn).lower(x).as_text().count(f"@{auto_axes.TARGET}") == 2
    assert auto_axes.TARGET not in jax.export.export(jax.jit(fn))(x).mlir_module()
    with mp.use_backend("jnp"):
        assert auto_axes.TARGET not in jax.jit(fn).lower(x).as_text()


def test_without_shardy_xla_partitions_the_ops(launched, monkeypatch):
    monkeypatch.setattr(compat, "uses_shardy", lambda: False)
    x = jax.ShapeDtypeStruct((8, 16), BF16, sharding=NamedSharding(make_mesh(AUTO), P("data")))

    def fn(x):
        return mp.matmul(mp.add_rms_norm(x, x)[0], x.T)

    assert auto_axes.TARGET not in jax.jit(fn).lower(x).as_text()
    assert "without the Shardy partitioner" in mp.explain(fn, x, target="h100").rows[0].reason


def test_explain_says_what_it_knows_of_the_shardings():
    def row(fn, spec, shape=(64, 128), target="h100"):
        jitted = jax.jit(fn, in_shardings=NamedSharding(make_mesh(AUTO), spec))
        return mp.explain(jitted, jax.ShapeDtypeStruct(shape, BF16), target=target).rows[0]

    def norm(x):
        return mp.add_rms_norm(x, x)

    known, unknown = row(norm, P("data")), row(lambda x: norm(x * 2), P("data"))
    assert known.backend == unknown.backend == GPU_BACKEND and known.tiles == unknown.tiles == ""
    assert "4 devices" in known.reason and "unknown" not in known.reason and "unknown" in unknown.reason
    assert row(norm, P(None, "model")).backend == "jnp"
    # The limit on size is a shard's.
    assert row(norm, P(("data", "model")), (2**20, 4096)).backend == GPU_BACKEND
    assert row(norm, P(("data", "model")), (2**21, 4096)).backend == "jnp"
    assert "needs to know its operands' shardings" in row(lambda x: norm(x * 2), P(), target="v5e").reason

"""The ops on four CPU devices: one device's result, and no more communication than jnp needs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import mp_core as mp
from tests.support import oracles
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import (
    BF16,
    F32,
    GPU_BACKEND,
    Backend,
    kernels_in,
    needs_mosaic_gpu,
    needs_triton,
    requirements,
)
from tests.support.meshes import AUTO, EXPLICIT, make_mesh, run, sharded_as
from tests.support.slow import slow_except
from tests.support.tracing import with_gradients

JNP, GPU, TPU = Backend("jnp", False), Backend(GPU_BACKEND, True), Backend("mosaic_tpu", True)
TRITON, MOSAIC_GPU = Backend("triton", True), Backend("mosaic_gpu", True)
MODES = [
    (EXPLICIT, JNP),
    (EXPLICIT, GPU),
    pytest.param(EXPLICIT, TPU, marks=pytest.mark.slow),
    (AUTO, JNP),
    # Mosaic GPU's interpreter runs on the host, so under Auto axes it sees whole arrays and not shards.
    pytest.param(AUTO, TRITON, marks=needs_triton),
]
in_every_mode = pytest.mark.parametrize("kind, backend", MODES, ids=lambda v: getattr(v, "name", v))
on_every_backend = pytest.mark.parametrize(
    "backend", [pytest.param(b, marks=requirements(b.name)) for b in (JNP, TRITON, TPU, MOSAIC_GPU)], ids=str
)


MATMULS = {
    "rows": (P("data"), P(), P("data")),
    "columns": (P("data"), P(None, "model"), P("data", "model")),
    "contraction": (P("data", "model"), P("model"), P("data")),
    "scattered": (P("data", "model"), P("model"), P("data", "model")),
    "fsdp": (P("data"), P("data"), P("data")),
    "fsdp-and-columns": (P("data"), P("data", "model"), P("data", "model")),
}


@in_every_mode
@pytest.mark.parametrize("layout", slow_except(MATMULS, "contraction"))
def test_matmul(kind, backend, layout):
    a_spec, b_spec, y_spec = MATMULS[layout]
    a, b, g = normal(0, (64, 32), BF16), normal(1, (32, 48), BF16), normal(2, (64, 48), BF16)
    mesh, out = make_mesh(kind), {"out_sharding": y_spec} if kind is EXPLICIT else {}

    def both(matmul):
        fn = with_gradients(functools.partial(matmul, **out))
        return run(mesh, fn, (g, a, b), (y_spec, a_spec, b_spec), (y_spec, (a_spec, b_spec)))

    (y, gradients), ours, kernels = both(functools.partial(mp.matmul, **backend.options))
    assert kernels == backend.expect("matmul")
    assert_accurate(y, f64(a) @ f64(b))
    for actual, expected in zip(gradients, oracles.matmul_gradients(a, b, g), strict=True):
        assert_accurate(actual, expected)
    _, plain, _ = both(jnp.matmul)
    assert ours["all-gather"] <= plain["all-gather"]
    assert ours.total() <= plain.total()


@in_every_mode
def test_partial_sums_cross_devices_in_f32(kind, backend):
    # The halves of the sum are 257 and -256. Rounded to bf16 before they meet, they would cancel.
    a, b = np.ones((4, 4), BF16), np.repeat(np.array([[256], [1], [-256], [0]], BF16), 4, 1)
    linear = functools.partial(mp.linear, activation="relu", **backend.options)
    specs = P(None, "model"), P("model"), P()
    y, _, kernels = run(make_mesh(kind), linear, (a, b, np.full(4, 2, F32)), specs)
    assert kernels == backend.expect("matmul")
    np.testing.assert_array_equal(f64(y), 3)


@pytest.mark.parametrize("backend", [JNP, GPU], ids=str)
@pytest.mark.parametrize("spec", [None, P(), P(None, "data"), P(("data", "model"))], ids=str)
def test_out_sharding_is_honoured(backend, spec):
    a, b, mesh = normal(0, (2, 16, 8), BF16), normal(1, (8, 12), BF16), make_mesh(EXPLICIT)
    fn = jax.vmap(lambda a, b: mp.matmul(a, b, out_sharding=spec, **backend.options), (0, None))
    y, _, kernels = run(mesh, fn, (a, b), (P(None, "data"), P(None, "model")))
    assert kernels == backend.expect("matmul")
    assert sharded_as(y, mesh, P(None, *(P("data", "model") if spec is None else spec)))
    assert_accurate(y, f64(a) @ f64(b))


def test_out_sharding_can_bring_its_own_mesh():
    a, mesh = normal(0, (8, 8), BF16), make_mesh(EXPLICIT)
    fn = functools.partial(mp.matmul, out_sharding=NamedSharding(mesh, P("data")))
    for y in (fn(a, a), *jax.jvp(fn, (a, a), (a / 2, a / 2))):
        assert sharded_as(y, mesh, P("data"))
        assert_accurate(y, f64(a) @ f64(a))


def test_an_unreduced_result_is_left_to_jax():
    a, b, mesh = normal(0, (4, 8), BF16), normal(1, (8, 4), BF16), make_mesh(EXPLICIT)

    def fn(a, b, backend="auto"):
        y = mp.matmul(a, b, preferred_element_type=F32, out_sharding=P(unreduced={"model"}), backend=backend)
        return jax.reshard(y, P())

    specs = P(None, "model"), P("model")
    assert_accurate(run(mesh, fn, (a, b), specs)[0], f64(a) @ f64(b))
    with pytest.raises(mp.UnsupportedError, match="unreduced"):
        run(mesh, functools.partial(fn, backend=GPU_BACKEND), (a, b), specs)


def test_an_out_sharding_that_does_not_fit():
    with jax.set_mesh(make_mesh(EXPLICIT)), pytest.raises(ValueError, match=r"matmul: out_sharding.*nowhere"):
        mp.matmul(jnp.ones((4, 4)), jnp.ones((4, 4)), out_sharding=P("nowhere"))


def check_norm(results, x, scale, dy):
    y, gradients = results
    assert_accurate(y, oracles.rms_norm(x, scale))
    for actual, (expected, terms) in zip(gradients, oracles.rms_norm_gradients(x, scale, dy), strict=True):
        assert_accurate(actual, expected, terms=terms)


@in_every_mode
@pytest.mark.parametrize("spec", [P("data", "model"), P("data", None, "model")], ids=["rows", "features"])
def test_rms_norm(kind, backend, spec):
    x, dy, scale = normal(0, (4, 6, 32), BF16), normal(1, (4, 6, 32), BF16), normal(2, (32,), F32)
    mesh, norm = make_mesh(kind), functools.partial(mp.rms_norm, **backend.options)
    results, moved, kernels = run(mesh, with_gradients(norm), (dy, x, scale), (spec, spec, P()))
    assert kernels == backend.expect("rms_norm rms_norm_bwd")
    check_norm(results, x, scale, dy)
    if kind is EXPLICIT or len(spec) == 2:
        assert sharded_as(results[0], mesh, spec)
    if len(spec) == 2:
        assert set(moved) == {"all-reduce"}
        assert moved.total() <= 2 * scale.size
        assert not run(mesh, norm, (x, scale), (spec, P()))[1]


def cancelling_rows(rows=128):
    """Rows whose sum is 257 on one half and -256 on the other. In bf16, the halves would cancel."""
    dy = np.zeros((2 * rows, 128), BF16)
    dy[0], dy[1], dy[-1] = 256, 1, -256
    return dy


def weight_gradients(backend, wrap=lambda fn: fn):
    def layers(x, w, scale):
        return mp.matmul(x, w, **backend.options), mp.rms_norm(x, scale, eps=0, **backend.options)

    def fn(dy, w, scale):
        return jax.vjp(functools.partial(wrap(layers), jnp.ones_like(dy)), w, scale)[1]((dy, dy))

    return fn


@in_every_mode
def test_weight_gradients_are_summed_across_devices_in_f32(kind, backend):
    args = cancelling_rows(), np.ones((128, 128), BF16), np.ones(128, BF16)
    gradients, moved, _ = run(make_mesh(kind), weight_gradients(backend), args, (P("data"), P(), P()))
    assert set(moved) == {"all-reduce"}
    for gradient in gradients:
        np.testing.assert_allclose(f64(gradient), 1, rtol=1e-6)


@on_every_backend
def test_weight_gradients_inside_shard_map_are_summed_in_f32(backend):
    args, specs = (cancelling_rows(), np.ones((128, 128), BF16), np.ones(128, BF16)), (P("data"), P(), P())
    mapped = functools.partial(jax.shard_map, in_specs=specs, out_specs=P("data"), check_vma=True)
    gradients, moved, kernels = run(make_mesh(EXPLICIT), weight_gradients(backend, mapped), args, specs)
    assert kernels == backend.expect("matmul rms_norm_bwd")
    assert set(moved) == {"all-reduce"}
    for gradient in gradients:
        np.testing.assert_allclose(f64(gradient), 1, rtol=1e-6)


@pytest.mark.parametrize(
    "kinds, manual",
    [
        ((AUTO,), {"data", "model"}),
        ((EXPLICIT,), {"data"}),
        pytest.param((EXPLICIT, AUTO), set(), marks=needs_triton),
    ],
    ids=["all-manual", "partly-manual", "mixed-axes"],
)
def test_kernels_under_other_mixtures_of_axes(kinds, manual):
    x, dy, scale = normal(0, (8, 32), BF16), normal(1, (8, 32), BF16), normal(2, (32,), F32)
    norm = functools.partial(mp.rms_norm, **GPU.options)
    if manual:
        norm = jax.shard_map(norm, in_specs=(P("data"), P()), out_specs=P("data"), axis_names=manual)
    specs = P("data"), P("data"), P()
    results, moved, kernels = run(make_mesh(*kinds), with_gradients(norm), (dy, x, scale), specs)
    assert kernels == GPU.expect("rms_norm rms_norm_bwd")
    assert set(moved) == {"all-reduce"}
    check_norm(results, x, scale, dy)


@needs_mosaic_gpu
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_mosaic_gpu_on_a_mesh(kind):
    x, dy, scale = normal(0, (256, 128), BF16), normal(1, (256, 128), BF16), normal(2, (128,), F32)
    fn = with_gradients(functools.partial(mp.rms_norm, **MOSAIC_GPU.options))
    results, _, kernels = run(make_mesh(kind), fn, (dy, x, scale), (P("data"), P("data"), P()))
    assert kernels == MOSAIC_GPU.expect("rms_norm rms_norm_bwd")
    check_norm(results, x, scale, dy)


TREE_SPECS = [P("data", "model"), P(None, "model"), P()]


@pytest.mark.slow
@in_every_mode
@pytest.mark.parametrize("bad", [False, True])
def test_tree_ops(kind, backend, bad):
    tree, mesh = [normal(0, (8, 6), BF16), normal(1, (3, 10), F32), normal(2, (7,), F32)], make_mesh(kind)
    if bad:
        tree[0][-1, -1] = np.nan

    def fn(tree):
        options = backend.options
        return (
            mp.unscale_and_check(tree, 2, **options),
            mp.grad_stats(tree, 2, **options),
            mp.all_finite(tree, **options),
        )

    ((leaves, finite), stats, all_finite), moved, kernels = run(mesh, fn, (tree,), (TREE_SPECS,))
    assert kernels == backend.expect("unscale grad_stats")
    assert set(moved) == {"all-reduce"}
    for flag in (finite, stats.finite, all_finite):
        assert [bool(shard.data) for shard in flag.addressable_shards] == [not bad] * 4
    for leaf, spec, original in zip(leaves, TREE_SPECS, tree, strict=True):
        assert sharded_as(leaf, mesh, spec)
        np.testing.assert_array_equal(leaf, original.astype(F32) / 2)
    if not bad:
        assert_accurate(stats.norm, np.sqrt(sum((f64(leaf) ** 2).sum() for leaf in tree)) / 2)
        np.testing.assert_array_equal(stats.max_abs, [np.abs(f64(leaf)).max() / 2 for leaf in tree])


@on_every_backend
@pytest.mark.parametrize("mapping", ["shard_map", "pmap"])
def test_axis_name_makes_the_flag_agree(backend, mapping):
    def flags(x):
        tree = [x, jnp.ones(128)]
        return jnp.stack(
            [
                mp.unscale_and_check(tree, 2, **backend.options)[1],
                mp.unscale_and_check(tree, 2, axis_name="i", **backend.options)[1],
                mp.grad_stats(tree, 2, axis_name="i", **backend.options).finite,
            ]
        )

    x, devices = np.ones((4, 128), F32), jax.devices("cpu")[:4]
    x[2, -1] = np.inf
    if mapping == "pmap":
        mapped = jax.pmap(flags, "i", devices=devices)
        assert kernels_in(mapped.lower(x).as_text(debug_info=True)) == backend.expect("unscale grad_stats")
        actual = mapped(x)
    else:
        mesh = jax.make_mesh((4,), ("i",), (AUTO,), devices=devices)
        mapped = jax.shard_map(flags, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
        actual = backend.run("unscale grad_stats", mapped, x.ravel())
    expected = np.zeros((4, 3), bool)
    expected[:, 0] = [True, True, False, True]
    np.testing.assert_array_equal(np.reshape(actual, (4, 3)), expected)


def test_axis_name_may_hold_an_axis_along_which_nothing_varies():
    def flag(x):
        return mp.grad_stats(x, axis_name=("data", "model")).finite

    mapped = jax.shard_map(flag, mesh=make_mesh(AUTO), in_specs=P("model"), out_specs=P())
    assert not jax.jit(mapped)(np.float32([1, np.inf]))


@pytest.mark.parametrize("kind", [EXPLICIT, pytest.param(AUTO, marks=needs_triton)])
def test_sharded_arrays_need_no_jit_and_no_ambient_mesh(kind):
    x, scale, mesh = normal(0, (8, 32), BF16), normal(1, (32,), F32), make_mesh(kind)
    y = mp.rms_norm(jax.device_put(x, NamedSharding(mesh, P("data"))), scale, **GPU.options)
    assert sharded_as(y, mesh, P("data"))
    assert_accurate(y, oracles.rms_norm(x, scale))


@pytest.mark.slow
def test_vmap_over_a_split_axis_and_jvp_under_explicit_axes():
    x, w, mesh = normal(0, (4, 6, 16), BF16), normal(1, (16, 8), F32), make_mesh(EXPLICIT)

    def fn(x, w):
        def loss(x, w):
            h = mp.linear(x, w, w[0], activation="gelu", policy="c=bf16,o=f32", **GPU.options)
            return jnp.sin(mp.rms_norm(h, w[1], **GPU.options)).sum()

        per_example = jax.vmap(jax.grad(loss, 1), (0, None))
        return jax.jvp(functools.partial(per_example, x), (w,), (w,))

    actual, _, _ = run(mesh, fn, (x, w), (P("data"), P(None, "model")))
    for sharded, alone in zip(actual, jax.jit(fn)(x, w), strict=True):
        assert sharded_as(sharded, mesh, P("data", None, "model"))
        assert_accurate(sharded, alone, bound=3e-3)


def test_explain_reads_shardings_from_the_arguments():
    def row(spec, target, backend, shape=(64, 128)):
        x = jax.ShapeDtypeStruct(shape, BF16, sharding=NamedSharding(make_mesh(EXPLICIT), spec))
        with mp.use_backend(backend):
            return mp.explain(mp.rms_norm, x, target=target).rows[0]

    assert row(P("data"), "v5e", "mosaic_tpu").backend == "mosaic_tpu"
    assert "split between devices" in row(P(None, "model"), "h100", GPU_BACKEND).reason
    # The limit on size is a shard's.
    assert row(P("data"), "h100", GPU_BACKEND, (2**19, 4096)).backend == GPU_BACKEND
    assert row(P(), "h100", GPU_BACKEND, (2**19, 4096)).backend == "jnp"


@pytest.mark.parametrize("w_spec", [P(None, "data"), P("data")], ids=str)
def test_the_loss_with_its_tokens_and_its_weight_split_over_one_axis(w_spec):
    args = normal(0, (8, 4), F32), normal(1, (4, 6), F32), np.arange(8) % 6
    for fn in (mp.linear_cross_entropy, jax.value_and_grad(mp.linear_cross_entropy, (0, 1))):
        sharded, _, _ = run(make_mesh(EXPLICIT), fn, args, (P("data"), w_spec, P("data")))
        for actual, expected in zip(jax.tree.leaves(sharded), jax.tree.leaves(fn(*args)), strict=True):
            assert_accurate(actual, expected, bound=1e-5)


def test_a_bias_may_be_split_along_the_rows_axis():
    args = normal(0, (8, 16), F32), normal(1, (16, 4), F32), normal(2, (4,), F32)

    def loss(x, w, bias):
        return jax.jvp(lambda bias: mp.linear(x, w, bias, activation="gelu"), (bias,), (bias,))[1].sum()

    mesh, fn = make_mesh(EXPLICIT), jax.grad(loss, (1, 2))
    for sharded, alone in zip(run(mesh, fn, args, (P("data"),) * 3)[0], jax.jit(fn)(*args), strict=True):
        assert sharded_as(sharded, mesh, P("data"))
        assert_accurate(sharded, alone, bound=3e-3)


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_export_for_a_mesh_without_devices(kind):
    mesh = jax.sharding.AbstractMesh((8,), ("data",), (kind,))
    x = jax.ShapeDtypeStruct((8, 16), BF16, sharding=NamedSharding(mesh, P("data")))
    assert jax.export.export(jax.jit(mp.rms_norm), platforms=["cuda"])(x).nr_devices == 8

"""`lax.ragged_dot` under `autocast`, the op on several devices, and its audit."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import mp_core as mp
from tests.support import experts
from tests.support.accuracy import assert_accurate, normal
from tests.support.backends import BF16, F32, Backend, kernels_in, needs_mosaic_gpu
from tests.support.programs import our_ops
from tests.support.slow import slow_except

# The shapes of both factors and of the sizes; the contracting and batch axes; the ragged and group axes.
FORMS = {
    "ragged_dot": ((9, 4), (3, 4, 5), (3,), ([1], [1]), ([], []), 0, [0]),
    "transposed": ((4, 9), (5, 3, 4), (3,), ([0], [2]), ([], []), 1, [1]),
    "more axes": ((9, 2, 4), (3, 4, 2, 5, 2), (3,), ([1, 2], [2, 1]), ([], []), 0, [0]),
    "batch": ((2, 9, 4), (2, 3, 4, 5), (2, 3), ([2], [2]), ([0], [0]), 1, [1]),
    "batch with shared sizes": ((9, 2, 4), (3, 2, 4, 5), (3,), ([2], [2]), ([1], [1]), 0, [0]),
    "free axes around the rows": ((2, 9, 2, 4), (3, 4, 5), (2, 3), ([3], [1]), ([], []), 1, [0]),
    "sums": ((9, 4), (9, 5), (3,), ([0], [0]), ([], []), 0, []),
    "sums of a batch": ((2, 4, 2, 9), (9, 2, 2, 5), (2, 2, 3), ([2, 3], [2, 0]), ([0], [1]), 3, []),
    "sums without free axes in rhs": ((9, 4), (9,), (3,), ([0], [0]), ([], []), 0, []),
}


def small_integers(seed, shape):
    """Their products and sums are exact in bf16."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(F32)


@pytest.mark.parametrize("name", slow_except(FORMS, "transposed", "sums of a batch"))
def test_each_form_of_ragged_dot_general_becomes_the_op(name):
    lhs, rhs, sizes, contracting, batch, ragged, group = FORMS[name]
    numbers = lax.RaggedDotDimensionNumbers((contracting, batch), [ragged], group)
    args = small_integers(0, lhs), small_integers(1, rhs), np.random.default_rng(2).integers(0, 5, sizes)
    plain = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    fast = mp.autocast(plain, "c=bf16")
    assert [op for op, *_ in our_ops(fast, *args)] == ["ragged_dot"]

    def results(fn, *args):
        y, pullback = jax.vjp(lambda x, w: fn(x, w, args[2]), *args[:2])
        # JAX can't transpose the sums over groups.
        return y, pullback(small_integers(3, y.shape)) if group else ()

    actual, expected = (jax.jit(functools.partial(results, fn))(*args) for fn in (fast, plain))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_a_ragged_batch_axis_is_left_to_xla_in_half_precision():
    numbers = lax.RaggedDotDimensionNumbers((([2], [1]), ([0], [0])), [0], [])
    fast = mp.autocast(lambda a: lax.ragged_dot_general(a, a, jnp.array([1, 1]), numbers), "c=bf16")
    (row,) = mp.explain(fast, np.ones((2, 4, 4), F32)).rows
    assert row.backend == "xla" and "bfloat16 × bfloat16" in row.reason


def test_the_gradient_of_an_f32_weight_is_not_rounded_to_f16():
    fast = mp.autocast(lambda w, x: (lax.ragged_dot(x, w, jnp.array([2])) * 256).sum(), "c=f16")
    gradient = jax.jit(jax.grad(fast))(np.zeros((1, 4, 4), F32), np.full((2, 4), 256, F32))
    np.testing.assert_array_equal(gradient, 131072)


@pytest.mark.parametrize("why", slow_except(["precision", "angle", "router"], "precision"))
def test_a_ragged_dot_that_stays_in_f32_is_still_grouped(why):
    x, w, sizes = normal(0, (9, 4), F32), normal(1, (3, 4, 5), F32), np.int32([2, 0, 6])

    def loss(x, w):
        y = lax.ragged_dot(x, w, sizes, precision="highest" if why == "precision" else None)
        return {"precision": jnp.square, "angle": jnp.sin, "router": jnp.sort}[why](y)[:, -2:].sum()

    fast, plain = (jax.value_and_grad(fn, (0, 1)) for fn in (mp.autocast(loss, "c=bf16"), loss))
    rows = mp.explain(fast, x, w).rows
    assert [row.op for row in rows] == ["ragged_dot", "ragged_dot_bwd", "ragged_dot_bwd"]
    assert all(why in row.reason and "bfloat16" not in row.operands for row in rows)
    jax.tree.map(assert_accurate, jax.jit(fast)(x, w), jax.jit(plain)(x, w))


def test_explain_says_that_an_fp8_policy_does_not_apply():
    fast = mp.autocast(lax.ragged_dot, "c=fp8")
    (row,) = mp.explain(fast, np.ones((4, 8), F32), np.ones((2, 8, 8), F32), np.int32([1, 3])).rows
    assert row.op == "ragged_dot" and "runs in bf16" in row.reason


def test_the_audit_blames_the_experts_that_overflow():
    def model(params, x):
        return lax.ragged_dot(x, params["experts"], jnp.array([1, 2]))

    x, w = np.full((4, 8), 100, F32), np.ones((2, 8, 8), F32)
    x[3] = 6e4  # This row is in no group, so its product is zero.
    assert mp.audit(mp.autocast(model, "c=f16"), {"experts": w}, x).ok
    (finding,) = mp.audit(mp.autocast(model, "c=f16"), {"experts": 100 * w}, x).findings
    assert (finding.kind, finding.op, finding.path) == ("overflow", "ragged_dot", "experts")


JNP = Backend("jnp", False)
KERNEL = pytest.param(Backend("mosaic_gpu", True), marks=[needs_mosaic_gpu, pytest.mark.slow])
on_both_backends = pytest.mark.parametrize("backend", [JNP, KERNEL], ids=str)
X, W, G = normal(0, (24, 8), BF16), normal(1, (4, 8, 6), BF16), normal(2, (24, 6), BF16)
SIZES = np.int32([7, 3, 0, 11])


def compiled_on(backend, product, *args):
    def value_and_gradients(x, w, sizes, g):
        with mp.use_backend(backend.name, interpret=backend.interpret):
            y, pullback = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return y, *pullback(g)

    lowered = jax.jit(value_and_gradients).lower(*args)
    assert kernels_in(lowered.as_text(debug_info=True)) == backend.expect("ragged_dot")
    return lowered.compile()


@on_both_backends
def test_experts_that_are_split_across_devices_inside_shard_map(backend):
    mesh = jax.make_mesh((2,), ("experts",), (AxisType.Auto,))
    product = jax.shard_map(lax.ragged_dot, mesh=mesh, in_specs=P("experts"), out_specs=P("experts"))
    args = X.astype(F32), W.astype(F32), SIZES, G.astype(F32)
    compiled = compiled_on(backend, mp.autocast(product, "c=bf16"), *args)
    assert "all-" not in compiled.as_text()
    halves = (np.split(array, 2) for array in (X, W, SIZES, G))
    expected = map(np.concatenate, zip(*map(experts.with_gradients, *halves), strict=True))
    for actual, wanted in zip(compiled(*args), expected, strict=True):
        assert_accurate(np.asarray(actual).astype(BF16), wanted)


# The specs of the rows, the matrices and the result, and the collectives that all three products may use.
SPLITS = {
    "columns": (P(), P(None, None, "x"), P(None, "x"), {"all-reduce"}),
    "contraction": (P(None, "x"), P(None, "x"), P(), {"all-reduce"}),
    "rows": (P("x"), P(), P("x"), None),
    "experts": (P(), P("x"), P(), None),
}


@on_both_backends
@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
@pytest.mark.parametrize("split", slow_except(SPLITS, "columns"))
def test_sharded_operands(backend, kind, split):
    *specs, allowed = SPLITS[split]
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    x, w, g = (jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip((X, W, G), specs, strict=True))
    out_sharding = specs[2] if kind is AxisType.Explicit else None
    with jax.set_mesh(mesh):
        product = functools.partial(mp.ragged_dot, out_sharding=out_sharding, **backend.options)
        compiled = compiled_on(backend, product, x, w, SIZES, g)
        results = compiled(x, w, SIZES, g)
    for actual, wanted in zip(results, experts.with_gradients(X, W, SIZES, G), strict=True):
        experts.assert_matches(actual, wanted)
    # Under Auto axes, the interpreter runs on whole arrays.
    if allowed and not (backend.interpret and kind is AxisType.Auto):
        names = ("all-reduce", "all-gather", "all-to-all", "collective-permute")
        assert {name for name in names if f" {name}" in compiled.as_text()} == allowed


def test_a_split_batch_stays_on_its_devices_in_jnp():
    x, sizes, g = X.reshape(2, 12, 8), np.int32([[7, 3, 0, 1], [0, 2, 5, 5]]), G.reshape(2, 12, 6)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        args = jax.device_put([x, W, sizes, g], [P("x"), P(), P("x"), P("x")])
        compiled = compiled_on(JNP, jax.vmap(mp.ragged_dot, (0, None, 0)), *args)
        results = compiled(*args)
    # Only the weights' gradient is sent.
    sent = re.findall(r"= (\S+?)(?:\{\S*)? (all-[\w-]+|collective-permute)\(", compiled.as_text())
    assert sent == [("f32[4,8,6]", "all-reduce")]
    y, dx, dw = map(np.stack, zip(*map(experts.with_gradients, x, [W] * 2, sizes, g), strict=True))
    jax.tree.map(experts.assert_matches, results, (y, dx, dw.sum(0)))


@pytest.mark.slow
@on_both_backends
@pytest.mark.parametrize("kind", ["shard_map", "explicit"])
def test_autocast_with_the_weights_columns_split(backend, kind):
    mesh = jax.make_mesh((2,), ("x",))
    rows, matrices, result, _ = SPLITS["columns"]
    product = functools.partial(lax.ragged_dot, out_sharding=result)
    if kind == "shard_map":

        def on_device(x, w, sizes):
            x, sizes = lax.pcast((x, sizes), "x", to="varying")
            return lax.ragged_dot(x, w, sizes)

        product = jax.shard_map(on_device, in_specs=(rows, matrices, P()), out_specs=result)
    with jax.set_mesh(mesh):
        x, w, g = jax.device_put([a.astype(F32) for a in (X, W, G)], [rows, matrices, result])
        compiled = compiled_on(backend, mp.autocast(product, "c=bf16"), x, w, SIZES, g)
        results = compiled(x, w, SIZES, g)
    assert " all-gather" not in compiled.as_text()
    for actual, wanted in zip(results, experts.with_gradients(X, W, SIZES, G), strict=True):
        assert_accurate(np.asarray(actual).astype(BF16), wanted)

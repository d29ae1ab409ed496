"""Autocast inside control flow, shardings and custom derivatives, and under JAX's transformations."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import mp_core as mp
from tests.support.accuracy import assert_accurate, normal
from tests.support.programs import equations, product_dtypes

X, W = normal(0, (8, 16), np.float32), normal(1, (16, 16), np.float32, scale=0.25)


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_jvp
def layer_with_jvp(x, w):
    return layer(x, w)


layer_with_jvp.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))


@jax.custom_vjp
def layer_with_vjp(x, w):
    return layer(x, w)


def _backward(saved, g):
    x, w, y = saved
    g = g * (1 - y * y)
    return g @ w.T, x.T @ g


layer_with_vjp.defvjp(lambda x, w: (y := layer(x, w), (x, w, y)), _backward)

NESTED = {
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "scan with an f32 carry": lambda x, w: lax.scan(lambda h, w: (layer(h, w), None), x, jnp.stack([w, w.T]))[
        0
    ],
    "scan with a half carry": lambda x, w: lax.scan(lambda h, _: (layer(h, w), h), x @ w, length=2)[1],
    "scan in reverse": lambda x, w: lax.scan(
        lambda h, row: (layer(h, w) + row, h @ w),
        jnp.zeros((8, 16)),
        (x @ w)[:3, None],
        reverse=True,
        unroll=2,
    )[1],
    "fori_loop": lambda x, w: lax.fori_loop(0, 2, lambda _, h: layer(h, w), x),
    "cond": lambda x, w: lax.cond(x[0, 0] > -9, lambda h: layer(h, w), jnp.exp, x @ w),
    "switch": lambda x, w: lax.switch(
        jnp.argmax(x[0, :2]), [layer, lambda x, w: x @ w, lambda x, w: x], x, w
    ),
    "vmap": lambda x, w: jax.vmap(layer, (0, None))(x, w),
    "custom_jvp": lambda x, w: layer_with_jvp(x @ w, w),
    "custom_vjp": lambda x, w: layer_with_vjp(x @ w, w),
    "all at once": lambda x, w: lax.scan(
        jax.checkpoint(lambda h, _: (jax.nn.relu(jax.jit(layer_with_vjp)(h, w)) + h, None)), x, length=2
    )[0],
}


def with_gradients(fn):
    def loss(x, w):
        y = fn(x, w)
        return jnp.sum(jnp.square(y.astype(jnp.float32))), y

    return jax.grad(loss, (0, 1), has_aux=True)


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_accurate(a, b, bound=5e-3)


@pytest.mark.parametrize("name", NESTED)
def test_reaches_inside(name):
    fast = with_gradients(mp.autocast(NESTED[name], "c=f16"))
    assert set(product_dtypes(fast, X, W)) == {"float16"}
    gradients, y = jax.jit(fast)(X, W)
    assert [g.dtype for g in gradients] == [jnp.float32] * 2
    assert_close((gradients, y), jax.jit(with_gradients(NESTED[name]))(X, W))


@pytest.mark.parametrize("name", ["all at once", "cond", "custom_jvp"])
def test_over_grad(name):
    fast = mp.autocast(with_gradients(NESTED[name]), "c=f16")
    assert set(product_dtypes(fast, X, W)) == {"float16"}
    assert_close(jax.jit(fast)(X, W), jax.jit(with_gradients(NESTED[name]))(X, W))


def test_under_vmap_and_without_jit():
    fn, xs = NESTED["all at once"], np.stack([X, -X])
    fast = mp.autocast(fn, "c=f16")
    assert_close(
        jax.vmap(with_gradients(fast), (0, None))(xs, W),
        jax.jit(jax.vmap(with_gradients(fn), (0, None)))(xs, W),
    )


def test_while_loop():
    def fn(x, w):
        limit = jnp.abs(x @ w).max() * 0 + 2
        return lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, layer(c[1], w)), (0.0, x @ w))[1]

    fast = mp.autocast(fn, "c=f16")
    assert product_dtypes(fast, X, W) == ["float16"] * 3
    assert_close(jax.jit(fast)(X, W), jax.jit(fn)(X, W))


@pytest.mark.parametrize("name", ["scan with an f32 carry", "fori_loop", "cond"])
def test_carries_and_cond_results_keep_their_dtype(name):
    assert jax.eval_shape(mp.autocast(NESTED[name], "c=f16"), X, W).dtype == jnp.float32


def test_a_carry_that_starts_as_a_literal_is_not_one():
    def fn(x, w):
        return lax.scan(lambda total, row: (total + 1e5, row + total), jnp.zeros(16), x @ w)[1]

    assert_close(mp.autocast(fn, "c=f16")(X, W), fn(X, W))


def test_the_gradient_of_a_loop_constant_is_summed_in_f32():
    def fn(w, x):
        h = x @ w
        return lax.scan(lambda total, _: (total + h.sum(), None), 0.0, length=1000)[0]

    gradient = jax.jit(jax.grad(mp.autocast(fn, "c=bf16")))(W, np.ones((1, 16), np.float32))
    np.testing.assert_array_equal(gradient, 1000)  # A bf16 sum stalls at 256.


def test_checkpoint_keeps_its_policy():
    policy = jax.checkpoint_policies.dots_saveable
    fast = mp.autocast(jax.checkpoint(layer, policy=policy, prevent_cse=False), "c=f16")
    (params,) = [eqn.params for eqn in equations(fast, X, W) if eqn.primitive.name == "remat2"]
    assert (params["policy"], params["prevent_cse"]) == (policy, False)


def test_a_custom_vjp_rule_is_still_used():
    @jax.custom_vjp
    def reverse_gradient(h, steps):
        return h, steps + 1, 2 * h

    reverse_gradient.defvjp(
        lambda h, n: (reverse_gradient(h, n), None), lambda _, g: (-3 * g[0] + g[2], None)
    )
    fast = mp.autocast(lambda w, x: reverse_gradient(x @ w, jnp.int32(1))[0], "c=f16")
    gradient = jax.grad(lambda w: fast(w, X).astype(jnp.float32).sum())(W)
    assert_close(gradient, -3 * X.T @ np.ones((8, 16)))


def test_a_custom_jvp_rule_is_still_used_in_both_modes_and_twice():
    @jax.custom_jvp
    def rounded(h):
        return jnp.round(h), jnp.argmax(h)

    rounded.defjvp(lambda p, t: (rounded(*p), (p[0] * t[0], np.zeros((), jax.dtypes.float0))))

    def derivatives(fn):
        first = jax.grad(lambda w: fn(X, w).sum())
        return jax.jvp(lambda w: fn(X, w), (W,), (W,))[1], first(W), jax.jvp(first, (W,), (W,))[1]

    def fn(x, w):
        return rounded(x @ w)[0]

    assert_close(jax.jit(lambda: derivatives(mp.autocast(fn, "c=f16")))(), jax.jit(lambda: derivatives(fn))())


def test_a_derivative_rule_takes_the_scopes_of_the_call():
    def loss(w):
        with mp.use_policy("c=bf16"), mp.use_backend("mosaic_tpu", interpret=True):
            return mp.autocast(layer_with_vjp)(X, w).astype(jnp.float32).sum()

    assert set(product_dtypes(jax.grad(loss), W)) == {"bfloat16"}
    assert {row.backend for row in mp.explain(jax.grad(loss), W).rows} == {"mosaic_tpu"}


def vmapped(fn):
    return lambda x, w: jax.vmap(fn, (0, None))(x[None], w)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, vmapped])
@pytest.mark.parametrize("inner", ["float32", "bfloat16"])
def test_an_inner_autocast_beats_an_outer_one(wrap, inner):
    def model(x, w):
        return wrap(mp.autocast(layer_with_vjp, f"c={inner},o=f32"))(layer(x, w), w)

    assert product_dtypes(mp.autocast(model, "c=f16"), X, W) == ["float16", inner]
    for gradient in (
        with_gradients(mp.autocast(model, "c=f16")),
        mp.autocast(with_gradients(model), "c=f16"),
    ):
        dtypes = product_dtypes(gradient, X, W)
        assert dtypes.count("float16") == 3
        assert set(dtypes) == {"float16", inner}


def test_our_ops_take_the_policy_unless_given_one():
    def model(x, w):
        return mp.matmul(mp.rms_norm(mp.matmul(x, w)), w, policy="f32")

    assert product_dtypes(mp.autocast(model, "c=f16"), X, W) == ["float16", "float32"]
    assert (
        sorted(product_dtypes(mp.autocast(with_gradients(model), "c=f16"), X, W))
        == ["float16"] * 3 + ["float32"] * 3
    )
    assert_close(jax.jit(mp.autocast(model, "c=f16"))(X, W), model(X, W))


def test_a_scope_alone_leaves_jax_dots_alone():
    with mp.use_policy("c=f16"):
        assert product_dtypes(layer, X, W) == ["float32"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_input(axis_type):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )

    def fn(x, w):
        return jax.nn.relu(jax.jit(layer)(x, w)) * 2

    with jax.set_mesh(mesh):
        x, w = jax.device_put(X, jax.P("data")), jax.device_put(W, jax.P(None, "model"))
        assert jax.jit(mp.autocast(fn, "c=f16"))(x, w).sharding.spec == jax.P("data", "model")

        def loss(x, w):
            return jnp.square(mp.autocast(fn, "c=f16,o=f32")(x, w)).sum()

        gradients = jax.jit(jax.grad(loss, (0, 1)))(x, w)
    assert_close(gradients, with_gradients(fn)(X, W)[0])


def test_jit_keeps_its_shardings():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu")[:4])
    columns = jax.NamedSharding(mesh, jax.P(None, "data"))
    assert mp.autocast(jax.jit(layer, out_shardings=columns), "c=f16")(X, W).sharding == columns


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("inside", [False, True])
def test_shard_map(axis_type, inside):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )
    specs = jax.P("data", "model"), jax.P("model")

    def shard(x, w):
        h = layer_with_jvp(x, w) + layer_with_vjp(x, lax.pcast(w, "data", to="varying"))
        return jax.nn.relu(lax.psum(jnp.where(x[:, :1] > -9, h, 0.0), "model"))

    def mapped(fn):
        return jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=jax.P("data"))

    fast = mapped(mp.autocast(shard, "c=f16")) if inside else mp.autocast(mapped(shard), "c=f16")
    with jax.set_mesh(mesh):
        args = jax.device_put((X, W), specs)
        assert set(product_dtypes(with_gradients(fast), *args)) == {"float16"}
        actual = jax.jit(with_gradients(fast))(*args)
        assert actual[1].sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P("data")), 2)
        assert_close(actual, jax.jit(with_gradients(mapped(shard)))(*args))


def test_a_second_call_outside_jit_compiles_nothing(caplog):
    fast = mp.autocast(jax.jit(NESTED["all at once"]), "c=f16")
    with jax.log_compiles():
        fast(X, W)
        assert "Compiling" in caplog.text
        caplog.clear()
        fast(X, W)
    assert "Compiling" not in caplog.text


def test_a_dropped_function_is_not_kept_alive():
    def run():
        jitted = jax.jit(lambda x: layer(x, W))
        mp.autocast(jitted, "c=f16")(X)
        return weakref.ref(jax.make_jaxpr(lambda x: jitted(x))(X).eqns[0].params["jaxpr"])

    body = run()
    jax.clear_caches()
    gc.collect()
    assert body() is None


def test_x64():
    with jax.enable_x64():
        x, w = X.astype(np.float64), W.astype(np.float64)
        fn = NESTED["all at once"]
        actual = jax.jit(with_gradients(mp.autocast(fn, "c=f16")))(x, w)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {"float64"}
        assert_close(actual, jax.jit(with_gradients(fn))(x, w))


def test_collectives_of_an_enclosing_vmap():
    def fn(row, w):
        return lax.pmean(jax.jit(layer)(row, w), "rows")

    def mapped(fn):
        return jax.jit(jax.vmap(fn, (0, None), axis_name="rows"))(X, W)

    assert_close(mapped(mp.autocast(fn, "c=f16")), mapped(fn))


def test_refs_and_random_numbers():
    def fn(x, w, key):
        total = jax.new_ref(x @ w)

        def step(key, _):
            key, subkey = jax.random.split(key)
            total[...] += jnp.where(jax.random.bernoulli(subkey, shape=x.shape), layer(x, w), 0)
            return key, None

        lax.scan(step, key, length=2)
        return total[...]

    key = jax.random.key(0, impl="unsafe_rbg")
    assert_close(jax.jit(mp.autocast(fn, "c=f16"))(X, W, key), jax.jit(fn)(X, W, key))


def test_export_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 16"), jnp.float32)
    exported = jax.export.export(jax.jit(mp.autocast(lambda x: jax.nn.relu(layer(x, W)), "c=f16")))(shape)
    assert_close(exported.call(X), jax.nn.relu(layer(X, W)))

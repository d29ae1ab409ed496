"""Ordinary code on which half-precision arithmetic, or a careless tracer, gives a finite and wrong number."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import mp_core as mp
from tests.support.accuracy import normal
from tests.support.programs import equations, product_dtypes

EYE = np.eye(4, dtype=np.float32)
A = normal(0, (4, 4), np.float32)


def add_400_times(h):
    total = jnp.zeros(h.shape)
    for _ in range(400):
        total = total + h
    return total


def decay(h):
    return lax.scan(lambda state, _: (state * jax.nn.sigmoid(h), None), jnp.ones(h.shape), length=1000)[0]


@pytest.mark.parametrize(
    ("fn", "value", "right"),
    [
        (lambda h: jnp.log(1 - jnp.tanh(h) ** 2 + 1e-6), 5, -8.61),
        (lambda h: jnp.sqrt(1 - jax.nn.sigmoid(h) ** 2), 8, 0.0259),
        (decay, 7, 0.402),
        (add_400_times, 1, 400),
        (lambda h: jnp.log(1 - jnp.clip(h, 1e-3, 1 - 1e-3)), 2, -6.91),
    ],
)
def test_arithmetic_after_an_exact_product(fn, value, right):
    actual = jax.jit(mp.autocast(lambda x: fn(x @ EYE), "c=bf16"))(np.full((2, 4), value, np.float32))
    np.testing.assert_allclose(actual.astype(np.float32), right, rtol=2e-3)


def test_the_gradient_of_a_row_that_an_outer_vmap_gathers_4000_times():
    fast = mp.autocast(lambda x, i: (x @ EYE)[i].sum(), "c=bf16")
    gradient = jax.grad(lambda x: jax.vmap(fast, (None, 0))(x, np.zeros(4000, int)).sum())(EYE)
    np.testing.assert_array_equal(gradient[0], 4000)


def test_the_cotangents_of_a_product_that_many_products_read_are_summed_in_f32():
    def fn(x):
        h = x @ EYE
        return sum((h @ (weight * EYE))[0, 0] for weight in (1, 1, 256, 1, 1))

    assert jax.grad(mp.autocast(fn, "c=bf16"))(EYE)[0, 0] == 260


EXEMPT = {
    "highest": lambda a: jnp.dot(a, a, precision="highest"),
    "highest convolution": lambda a: lax.conv(a[None, None], a[None, None], (1, 1), "SAME", "highest"),
    "expm": jax.scipy.linalg.expm,
    "pinv": jnp.linalg.pinv,
    "gradient of solve": jax.grad(lambda a: jnp.linalg.solve(a, a.T).sum()),
    "odeint": lambda a: odeint(lambda y, _: y @ a, a, jnp.array([0.0, 0.1])),
}


@pytest.mark.parametrize("name", EXEMPT)
def test_full_precision_products_and_numerical_routines_stay_as_traced(name):
    fast = mp.autocast(EXEMPT[name], "c=bf16")
    assert set(product_dtypes(fast, A)) == {"float32"}


def test_a_numerical_routine_around_autocast_exempts_nothing():
    fast = mp.autocast(lambda y, _: y @ A, "c=bf16,o=f32")
    assert "bfloat16" in product_dtypes(lambda a: odeint(fast, a, jnp.array([0.0, 0.1])), A)


def test_the_default_matmul_precision_exempts_nothing_and_still_reaches_exempt_products():
    def fn(a):
        solved, _ = jax.scipy.sparse.linalg.cg(lambda v: a @ v, a, maxiter=1)
        return a @ a, jnp.dot(a, a, precision="highest"), a[:, :1] @ a[:1], solved

    fast = mp.autocast(fn, "c=bf16")
    with jax.default_matmul_precision("highest"):
        assert product_dtypes(fast, A).count("bfloat16") == 1
        dots = [eqn for eqn in equations(fast, A) if eqn.primitive.name == "dot_general"]
    assert len(dots) > 2
    assert {eqn.params["precision"] for eqn in dots} == {(lax.Precision.HIGHEST,) * 2}


def test_attention_scores_are_scaled_before_they_are_rounded_to_f16():
    q = np.full((1, 4, 2, 64), 40, np.float32)
    fast = mp.autocast(lambda q: jax.nn.dot_product_attention(q, q, q), "c=f16")
    value, gradient = jax.jit(lambda q: (fast(q), jax.grad(lambda q: fast(q).sum())(q)))(q)
    np.testing.assert_array_equal(value, 40)
    assert np.isfinite(gradient).all()


def test_a_rule_keeps_logits_unrounded():
    params, x = {"head": np.array([[1000, 1000], [0, 1]], np.float32)}, np.ones((1, 2), np.float32)
    fast = mp.autocast(lambda p, x: jax.nn.log_softmax(x @ p["head"]), "c=bf16", {"head": "c=bf16,o=f32"})
    np.testing.assert_allclose(fast(params, x), [[-1.313, -0.313]], atol=1e-3)
    assert product_dtypes(fast, params, x) == ["bfloat16"]


HALF_SUMS = {
    "pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (32, 32), (32, 32), "VALID"),
    "scatter-add": lambda x: jnp.zeros(1, x.dtype).at[np.zeros(1024, int)].add(x.ravel()),
    "cumsum": lambda x: lax.cumsum(x.ravel())[-1:],
    "reduce_sum": lambda x: lax.reduce_sum(x, (0, 1))[None],
}


@pytest.mark.parametrize("name", HALF_SUMS)
def test_a_sum_that_was_traced_in_half_precision_runs_in_f32(name):
    fast, ones = mp.autocast(lambda x: HALF_SUMS[name](x) / 1024, "c=bf16"), np.ones((32, 32), jnp.bfloat16)
    assert fast(ones).dtype == jnp.bfloat16
    np.testing.assert_array_equal(fast(ones), 1)


def test_the_gradient_of_a_bf16_embedding_row_that_is_looked_up_4096_times():
    fast = mp.autocast(lambda table, ids: table[ids].astype(jnp.float32).sum(), "c=bf16")
    gradient = jax.jit(jax.grad(fast))(np.ones((2, 4), jnp.bfloat16), np.zeros(4096, int))
    np.testing.assert_array_equal(gradient[0], 4096)


@pytest.mark.parametrize("rule", ["c=bf16", "c=bf16,o=f32", "c=f16"])
@pytest.mark.parametrize("kind", ["ragged", "convolution"])
def test_ragged_dots_and_convolutions_take_half_precision_operands_and_sum_in_f32(kind, rule):
    def fn(p):
        if kind == "ragged":
            return lax.ragged_dot(p["x"][0], p["w"].swapaxes(1, 2), jnp.array([1, 1]))
        return lax.conv(p["x"], p["w"], (1,), "VALID")

    params = {"x": np.ones((1, 2, 4096), np.float32), "w": np.ones((2, 2, 4096), np.float32)}
    fast, policy = mp.autocast(fn, "f32", {"w": rule}), mp.get_policy(rule)
    gradient = jax.grad(lambda p: fast(p).astype(jnp.float32).sum())
    assert product_dtypes(gradient, params) == [np.dtype(policy.compute_dtype).name] * 3
    actual, expected = jax.jit(
        lambda p: [(f(p), jax.grad(lambda p, f=f: f(p).sum())(p)) for f in (fast, fn)]
    )(params)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [("vjp", jax.jit), ("jvp", jax.jit), ("vjp", lambda f: f), ("vjp in a scan", lambda f: f)],
)
def test_a_derivative_rule_that_closes_over_arrays_made_inside_the_function(kind, wrap):
    def fn(w, x):
        ramp, mask = jnp.arange(4.0), jnp.where(x > 0, 1.0, 0.0)
        peak = lax.stop_gradient(jnp.abs(w).max()) if kind == "vjp" else 1
        if kind == "jvp":
            f = jax.custom_jvp(lambda h: h * ramp)
            f.defjvp(lambda p, t: (p[0] * ramp, t[0] * mask))
        else:
            f = jax.custom_vjp(lambda h: h * ramp)
            f.defvjp(lambda h: (h * ramp, None), lambda _, g: (g * mask * peak,))
        if kind == "vjp in a scan":
            return lax.scan(lambda h, _: (f(h), None), x @ w, length=2)[0].sum()
        return f(x @ w).sum()

    x = np.round(A * 2)
    np.testing.assert_array_equal(
        wrap(jax.grad(mp.autocast(fn, "c=bf16")))(2 * EYE, x), jax.grad(fn)(2 * EYE, x)
    )


def test_keywords_keep_their_order():
    fast = mp.autocast(lambda **parts: jnp.concatenate(list(parts.values())), "c=bf16")
    np.testing.assert_array_equal(fast(z=np.zeros(1), a=np.ones(1)), [0, 1])


def test_a_result_that_is_not_a_pytree_is_refused():
    @dataclasses.dataclass
    class Output:
        logits: object

    with pytest.raises(TypeError, match=r"inside a Output, which is not a pytree.*register_dataclass"):
        mp.autocast(lambda x: {"out": Output([x @ EYE])}, "c=bf16")(A)
    assert mp.autocast(lambda x: Output("no arrays"), "c=bf16")(A) == Output("no arrays")


def test_the_recipe_for_a_half_precision_cache():
    def step(cache, x):
        return lax.dynamic_update_slice(cache, (x @ EYE).astype(cache.dtype), (1, 0))

    cache = mp.autocast(step, "c=bf16")(np.zeros((3, 4), jnp.bfloat16), np.ones((1, 4), np.float32))
    assert cache.dtype == jnp.bfloat16
    np.testing.assert_array_equal(cache[:, 0], [0, 1, 0])


@pytest.mark.parametrize("mode", [None, "clip", "fill", "promise_in_bounds"])
@pytest.mark.parametrize("index", [2, 20, -20])
def test_an_index_out_of_range_has_the_derivatives_that_jax_gives_it(index, mode):
    def fn(x):
        return (x @ EYE).at[jnp.array([index])].get(mode=mode)

    for derivative in (jax.jacrev, jax.jacfwd):
        np.testing.assert_array_equal(derivative(mp.autocast(fn, "c=bf16"))(A[0]), derivative(fn)(A[0]))


@pytest.mark.parametrize(
    "scale",
    [
        lambda h: h / np.nan,
        lambda h: h * (jnp.zeros(h.shape) / 0),
        lambda h: h / jnp.full(h.shape, -0.0),
        lambda h: h * (jnp.float32(1e30) * 1e30 / 1e30),
        lambda h: h * jnp.float32(1e5).astype(jnp.float16).astype(jnp.float32),
        lambda h: [jax.jit(jnp.divide)(h, zero) for zero in (0.0, -0.0)][1],
    ],
)
def test_a_scale_that_is_not_finite_or_is_zero(scale):
    def fn(a):
        return scale(a @ EYE)

    np.testing.assert_array_equal(mp.autocast(fn, "c=bf16")(A), fn(A))


def test_rules_that_close_over_activations_add_equations_in_proportion_to_the_depth():
    def model(w, x, layers):
        for _ in range(layers):
            x = jnp.tanh(x @ w)
            gated, gate = jax.custom_vjp(lambda h: h), lax.stop_gradient(x)
            gated.defvjp(lambda h: (h, None), lambda _, g, gate=gate: (g * gate,))
            x = gated(x)
        return x.sum()

    def gradient(layers):
        return jax.grad(lambda w: mp.autocast(model, "c=f16")(w, A, layers))

    assert len(equations(gradient(40), A)) <= 10.5 * len(equations(gradient(4), A))
    assert product_dtypes(gradient(4), A) == ["float16"] * 11
    np.testing.assert_allclose(gradient(2)(A), jax.grad(model)(A, A, 2), atol=5e-3)

"""What a wrapped model's methods take, return and keep, although they run in a trace."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import mp_core as mp
import mp_core.equinox
import mp_core.haiku
from mp_core.flax import with_policy
from tests.support.accuracy import assert_accurate, normal
from tests.support.backends import needs_nnx
from tests.support.frameworks import KEY

X = normal(0, (4, 8), np.float32)


class Methods:
    def closure(self):
        return lambda x: self.layer(x)

    def bound(self):
        return self.layer.__call__

    def generator(self):
        yield self.layer

    def branches(self, x):
        y = self.layer(x).astype(jnp.float32)
        return y if y.sum() > 0 else -y

    def doubled_gradient(self, x):
        call = jax.custom_vjp(lambda layer, x: layer(x))
        call.defvjp(
            lambda layer, x: jax.vjp(lambda layer, x: layer(x), layer, x), lambda pullback, g: pullback(2 * g)
        )
        return call(self.layer, x)


class InEquinox(Methods, eqx.Module):
    layer: eqx.nn.Linear


def in_equinox():
    return InEquinox(eqx.nn.Linear(8, 8, key=KEY)), mp_core.equinox.with_policy


def in_nnx():
    from flax import nnx

    class InNnx(Methods, nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(8, 8, rngs=nnx.Rngs(KEY))

    return InNnx(), with_policy


each_framework = pytest.mark.parametrize("build", [in_equinox, pytest.param(in_nnx, marks=needs_nnx)])


@each_framework
def test_a_method_may_return_a_closure_or_a_generator(build):
    plain, wrap = build()
    model = wrap(plain, "p=bf16")
    for layer in (model.closure(), model.bound(), *model.generator()):
        np.testing.assert_array_equal(layer(X[0]), model.layer(X[0]), strict=True)


@each_framework
def test_a_method_that_reads_values_returns_the_output_dtype(build):
    plain, wrap = build()
    assert wrap(plain, "c=f16").branches(X[0]).dtype == jnp.float16


@each_framework
def test_a_custom_derivative_may_call_a_module(build):
    plain, wrap = build()

    def gradient(model):
        return jax.grad(jax.jit(lambda x: model.doubled_gradient(x).sum()))(X[0])

    assert_accurate(gradient(wrap(plain, "c=f16,o=f32")), gradient(plain), bound=2e-3)


def test_a_custom_derivative_may_call_a_linen_module():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            call = nn.custom_vjp(
                lambda layer, x: layer(x),
                lambda layer, x: nn.vjp(lambda layer, x: layer(x), layer, x),
                lambda pullback, g: pullback(2 * g),
            )
            return call(nn.Dense(8), x).sum()

    variables = Model().init(KEY, X)
    got, want = (jax.grad(m.apply, 1)(variables, X) for m in (with_policy(Model(), "c=f16,o=f32"), Model()))
    assert_accurate(got, want, bound=2e-3)


def test_an_equinox_method_that_runs_again_can_use_its_state():
    class Counter(eqx.Module):
        index: eqx.nn.StateIndex

        def __call__(self, state):
            state = state.set(self.index, state.get(self.index) + 1)
            return int(state.get(self.index)), state

    plain, state = eqx.nn.make_with_state(Counter)(eqx.nn.StateIndex(jnp.zeros(())))
    assert mp_core.equinox.with_policy(plain, "c=f16")(state)[0] == 1


def test_a_linen_model_returns_the_ambient_output_dtype():
    model = with_policy(nn.Dense(2))
    with mp.use_policy("c=f16,o=f32"):
        variables = model.init(KEY, X)
        assert model.apply(variables, X).dtype == model.bind(variables)(X).dtype == jnp.float32


@pytest.mark.parametrize("container", [list, dict])
def test_a_child_may_write_to_a_container_that_holds_half_precision_arrays(container):
    class Writer(nn.Module):
        def __call__(self, x, cache):
            cache[0] = cache[0] + x

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            zeros = jnp.zeros(x.shape, jnp.bfloat16)
            cache = [zeros] if container is list else {0: zeros}
            Writer()(x, cache)
            return cache[0]

    np.testing.assert_array_equal(with_policy(Model(), "c=bf16,o=f32").apply({}, X), X)


def test_get_variable_and_put_variable_keep_a_cache_in_half_precision():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.variable("cache", "cached_key", jnp.zeros, x.shape)
            keys = jax.lax.dynamic_update_slice(self.get_variable("cache", "cached_key"), x, (0, 0))
            self.put_variable("cache", "cached_key", keys)

    model = with_policy(Model(), "c=bf16")
    _, state = model.apply(model.init(KEY, 0 * X), X, mutable=True)
    np.testing.assert_array_equal(state["cache"]["cached_key"], X.astype(jnp.bfloat16), strict=True)


@needs_nnx
def test_nnx_state_of_any_form_stays_in_half_precision():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            zeros = jnp.zeros(X.shape, jnp.bfloat16)
            self.cache, self.total = nnx.Cache({"keys": zeros, "sum": jnp.zeros(X.shape)}), nnx.data(zeros)

        def __call__(self, x):
            self.cache.set_value(jax.tree.map(lambda old: old + x, self.cache.get_value()))
            self.total += x

    model = with_policy(Model(), "c=bf16")
    model(X)
    for got, dtype in zip(jax.tree.leaves(model), [jnp.bfloat16, jnp.float32, jnp.bfloat16], strict=True):
        np.testing.assert_array_equal(got, X.astype(dtype), strict=True)


def test_no_tracer_outlives_a_call():
    linen = with_policy(nn.Sequential([nn.Dense(8), nn.BatchNorm(False)]), "c=bf16", {nn.Dense: "f32"})

    class Keeps(hk.Module):
        def __call__(self, x):
            self.w = hk.get_parameter("w", [8], init=jnp.ones)
            return x * self.w

    haiku = hk.transform(mp_core.haiku.with_policy(lambda x: Keeps()(x), "c=bf16"))
    with jax.checking_leaks():
        jax.eval_shape(lambda: linen.apply(linen.init(KEY, X), X, mutable=True))
        jax.eval_shape(haiku.init, KEY, X)


@pytest.mark.parametrize("rule", ["c=f16", "c=f32,o=f16"])
def test_a_rules_result_in_the_callers_compute_dtype_is_rounded_and_appears_as_f32(rule):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.Dense(8, kernel_init=lambda *_: jnp.eye(8))(x)
            return jax.lax.dynamic_update_slice(x, h * h, (0, 0))

    model, x = with_policy(Model(), "c=f16,o=f32", {nn.Dense: rule}), jnp.full((2, 8), 480.1)
    np.testing.assert_array_equal(model.apply(model.init(KEY, x), x), 480**2)

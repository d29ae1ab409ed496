"""What the backward pass of an autocast function keeps, and what it computes again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import mp_core as mp
from tests.support.accuracy import assert_accurate, normal
from tests.support.programs import equations, product_dtypes

X, W = normal(0, (32, 16), np.float32), normal(1, (16, 16), np.float32, scale=0.25)


def gated(w, x):
    return (jax.nn.silu(x @ w + 1) * jnp.exp(x @ w.T)) @ w


def residual(w, x):
    for _ in range(3):
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ w) @ w
    return x


def saved_dtypes(fn):
    """The dtypes of the arrays, at least as large as X, that the forward pass keeps."""
    saved = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(mp.autocast(fn, "c=bf16"), W, X)[1]))
    return [leaf.dtype.name for leaf in saved if leaf.size >= X.size]


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: lambda w, x: lax.scan(lambda h, _: (f(w, h), None), x, length=2)[0]],
)
def test_only_half_precision_values_are_kept(wrap):
    def fn(w, x):
        return wrap(lambda w, x: gated(w, x).astype(jnp.float32))(w, x)

    assert set(saved_dtypes(fn)) == {"bfloat16"}


def test_a_residual_stream_is_kept_once_for_each_norm():
    assert saved_dtypes(residual).count("float32") == 3


def test_no_product_is_computed_twice():
    for fn in (gated, residual):
        gradient = jax.grad(lambda *args, fn=fn: mp.autocast(fn, "c=bf16")(*args).sum(), (0, 1))
        assert len(product_dtypes(gradient, W, X)) == 3 * len(product_dtypes(fn, W, X))


def test_the_users_checkpoint_decides_what_is_kept_inside_it():
    assert saved_dtypes(jax.checkpoint(residual)) == ["float32"]
    fast = mp.autocast(jax.checkpoint(residual), "c=bf16")
    assert [eqn.primitive.name for eqn in equations(fast, W, X)].count("remat2") == 1


def test_a_checkpoint_around_autocast_decides_too():
    fast = jax.checkpoint(mp.autocast(residual, "c=bf16"))
    saved = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(fast, W, X)[1]))
    assert sum(leaf.size for leaf in saved) == W.size + X.size


@pytest.mark.slow
def test_forward_mode_second_derivatives_and_vmap():
    def derivatives(fn):
        def loss(w, x):
            return jax.nn.logsumexp(fn(w, x))

        gradient = jax.grad(loss)
        return (
            jax.jvp(lambda w: fn(w, X), (W,), (W,))[1],
            jax.jvp(lambda w: gradient(w, X), (W,), (W,))[1],
            jax.grad(lambda w: jnp.vdot(gradient(w, X), W))(W),
            jax.vmap(gradient, (None, 0))(W, X.reshape(2, 16, 16)),
        )

    def fn(w, x):
        return x + jnp.tanh(jax.nn.standardize(x @ w)) @ w

    actual, expected = jax.jit(lambda: (derivatives(mp.autocast(fn, "c=f16")), derivatives(fn)))()
    for a, b in zip(actual, expected, strict=True):
        assert_accurate(a, b, bound=5e-3)


def test_effects_run_once_and_in_order():
    seen = []

    def fn(w, x):
        h = jnp.tanh(x @ w)
        io_callback(lambda _: seen.append("first"), None, lax.stop_gradient(h), ordered=True)
        io_callback(lambda: seen.append("second"), None, ordered=True)
        return jnp.exp(h).sum()

    jax.jit(jax.grad(mp.autocast(fn, "c=bf16")))(W, X)
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_random_numbers_are_drawn_once():
    def fn(w, x, key):
        return jnp.where(jax.random.bernoulli(key, shape=x.shape), jnp.tanh(x @ w), 0).sum()

    found = equations(jax.grad(mp.autocast(fn, "c=bf16")), W, X, jax.random.key(0))
    assert [eqn.primitive.name for eqn in found].count("random_bits") == 1


@pytest.mark.parametrize(("axis", "mode"), [(1, "fill"), (1, "clip"), (0, "fill")])
def test_the_gradient_of_picked_logits_needs_no_scatter(axis, mode):
    labels = np.expand_dims(np.arange(X.shape[1 - axis]) * 3 - 2, axis)  # Some are negative or out of range.

    def fn(x):
        picked = jnp.take_along_axis(x @ jnp.eye(16), labels, axis, mode=mode)
        return (picked * jnp.arange(picked.size).reshape(picked.shape)).sum()

    gradient = jax.grad(mp.autocast(fn, "c=bf16"))
    assert "scatter-add" not in [eqn.primitive.name for eqn in equations(gradient, X)]
    np.testing.assert_array_equal(jax.jit(gradient)(X), jax.jit(jax.grad(fn))(X))

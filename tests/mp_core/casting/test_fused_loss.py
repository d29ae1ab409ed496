"""The losses that `autocast` replaces with `linear_cross_entropy`, and those that it must leave alone."""

import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.nn import log_softmax, logsumexp, one_hot

import mp_core as mp
from tests.support.accuracy import assert_accurate
from tests.support.losses import (
    CLASSES,
    LABELS,
    OTHERS,
    PARAMS,
    TOKENS,
    WEIGHTED_SUMS,
    W,
    integer_loss,
    model,
    with_metrics,
)
from tests.support.meshes import AUTO, EXPLICIT, make_mesh
from tests.support.programs import equations
from tests.support.slow import slow_except

BOUND = 2e-3


def step(fn):
    return jax.value_and_grad(fn, has_aux=True)


def assert_same(actual, expected, bound=BOUND):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == e.dtype
        assert_accurate(a.astype(np.float32), e, bound=bound)


def ops_of(fn, *args):
    return [row.op for row in mp.explain(fn, *args).rows]


@pytest.mark.parametrize(
    "name",
    slow_except(
        WEIGHTED_SUMS | OTHERS,
        *("optax with smoothing", "shifted, with a bias and weights", "z-loss and metrics", "by hand"),
        *("ignored labels", "soft cap", "preferences"),
    ),
)
def test_a_loss_is_fused_and_keeps_its_values_and_gradients(name):
    fn = model((WEIGHTED_SUMS | OTHERS)[name])
    fast = step(mp.autocast(fn, "c=f16"))
    ops = [op for op in ops_of(fast, PARAMS) if not op.startswith(("cross_entropy", "dot_general"))]
    forward, backward = ["linear_cross_entropy"], ["linear_cross_entropy_bwd"] * 2
    assert ops == forward * (1 if name in WEIGHTED_SUMS else 2) + backward
    assert_same(jax.jit(fast)(PARAMS), jax.jit(step(fn))(PARAMS))


LEFT_ALONE = {
    "returned": (lambda z, y, p: (integer_loss(z, y).mean(), z), "also returned or used elsewhere"),
    "entropy": (
        lambda z, y, p: (integer_loss(z, y) + (jax.nn.softmax(z) * log_softmax(z)).sum(-1)).mean(),
        "also returned or used elsewhere",
    ),
    "mixup": (lambda z, y, p: (integer_loss(z, y) + integer_loss(z, y[::-1])).mean(), "in several ways"),
    "own labels": (lambda z, y, p: integer_loss(z, z.argmax(-1)).mean(), "computed from its logits"),
    "two temperatures": (
        lambda z, y, p: (integer_loss(z, y) + logsumexp(z * 2, -1)).mean(),
        "different biases, factors or caps",
    ),
    "a negative factor": (lambda z, y, p: integer_loss(-z, y).mean(), "multiplied by -1"),
    "another token's logit": (
        lambda z, y, p: log_softmax(z[0])[jnp.arange(6)[::-1], y[1]].mean(),
        None,
    ),
    "soft targets": (lambda z, y, p: optax.softmax_cross_entropy(z, jax.nn.softmax(p["bias"])).mean(), None),
    "some classes": (lambda z, y, p: integer_loss(z[..., 1:], y).mean(), None),
}


@pytest.mark.parametrize("name", slow_except(LEFT_ALONE, "returned", "mixup", "another token's logit"))
def test_other_code_is_left_alone(name):
    loss, reason = LEFT_ALONE[name]
    fast = step(mp.autocast(model(loss), "c=f16"))
    rows = mp.explain(fast, PARAMS).rows
    assert not any("cross_entropy" in row.op for row in rows)
    assert [reason in row.reason for row in rows if row.op == "near miss"] == [True] * bool(reason)
    assert_same(jax.jit(fast)(PARAMS), jax.jit(step(model(loss)))(PARAMS))


def test_no_array_of_all_the_logits_is_left():
    fast = step(mp.autocast(model(with_metrics), "c=bf16"))
    shapes = {getattr(v.aval, "shape", ()) for eqn in equations(fast, PARAMS) for v in eqn.outvars}
    assert (*TOKENS, CLASSES) not in shapes


def test_what_is_not_finite_shows_where_it_would():
    def values(p, labels):
        logits = p["x"] @ p["w"] + p["bias"]
        losses = integer_loss(logits, labels)
        return jnp.where(p["weights"] > 0, losses, 0).mean(), losses, logits.argmax(-1)

    def by_one_hot(p, labels):
        return optax.softmax_cross_entropy(p["x"] @ p["w"] + p["bias"], one_hot(labels, CLASSES))

    params, labels = jax.tree.map(np.copy, PARAMS), LABELS.copy()
    params["x"][0, 2], params["bias"][7], labels[1, 2], labels[2, 2] = np.nan, -np.inf, 7, CLASSES
    for fn in (values, by_one_hot):
        fast = mp.autocast(fn, "c=f16")
        assert "linear_cross_entropy" in ops_of(fast, params, labels)
        for a, e in zip(*(jax.tree.leaves(jax.jit(f)(params, labels)) for f in (fast, fn)), strict=True):
            np.testing.assert_allclose(a, e, rtol=BOUND)


@pytest.mark.parametrize("with_z_loss", [False, True])
def test_a_token_that_is_sliced_off_has_no_effect(with_z_loss):
    def fn(p):
        logits = p["x"] @ p["w"] + p["bias"]
        z_loss = 0.01 * jnp.square(logsumexp(logits[:, 1:], -1)).mean() if with_z_loss else 0
        return (integer_loss(logits[:, 1:-1], LABELS[:, 2:]) * p["weights"][:, 2:]).mean() + z_loss, ()

    params = jax.tree.map(np.copy, PARAMS)
    params["x"][:, 0], params["bias"][0] = 6e4, -np.inf  # The first token's logits overflow in f16.
    fast = step(mp.autocast(fn, "c=f16"))
    assert "linear_cross_entropy" in ops_of(fast, params)
    assert_same(jax.jit(fast)(params), jax.jit(step(fn))(params))


def test_a_loss_that_is_summed_in_f16_gets_the_loss_scale_first():
    def fn(x):
        losses = integer_loss(x.astype(jnp.float16) @ W, LABELS)
        return 1e-8 * losses.astype(jnp.float32).sum()

    def gradient(fn):
        return jax.jit(jax.grad(lambda x: 2.0**24 * fn(x)))(PARAMS["x"])

    assert_accurate(gradient(mp.autocast(fn, "c=f16")), gradient(fn), bound=5 * BOUND)


def test_a_hidden_token_with_an_infinite_loss_has_no_tangent():
    def fn(p):
        losses = integer_loss(p["x"] @ p["w"] + p["bias"].at[LABELS[0, 0]].set(-np.inf), LABELS)
        return (jnp.where(LABELS[0, 0] != LABELS, losses, 0) * p["weights"]).sum()

    assert_same(
        *(jax.jit(lambda f=f: jax.jvp(f, (PARAMS,), (PARAMS,)))() for f in (mp.autocast(fn, "c=f16"), fn))
    )


@pytest.mark.slow
def test_a_long_chain_of_arithmetic_after_the_loss():
    def discounted(logits, labels, p):
        losses, total = integer_loss(logits, labels), 0.0
        for position in range(400):
            total = 0.99 * total + losses[:, position % 6]
        return total.mean()

    assert ops_of(step(mp.autocast(model(discounted), "c=f16")), PARAMS).count("linear_cross_entropy") == 1


@pytest.mark.slow
def test_every_process_gets_the_same_program():
    """Otherwise the persistent cache would miss, and the hosts of one job could disagree."""
    script = """
from tests.mp_core.casting.test_fused_loss import *
print(jax.jit(step(mp.autocast(model(with_metrics), "c=bf16"))).lower(PARAMS).as_text())"""
    programs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=pathlib.Path(__file__).parents[3],
        )
        for seed in "123"
    }
    assert len(programs) == 1


def test_a_sum_whose_weights_come_out_of_the_same_jitted_function():
    def fn(p):
        losses, mask = jax.jit(lambda z, y: (integer_loss(z, y), y > 0))(p["x"] @ p["w"], LABELS)
        return (losses * mask).sum() / mask.sum(), ()

    fast = step(mp.autocast(fn, "c=f16"))
    assert ops_of(fast, PARAMS).count("linear_cross_entropy") == 1
    assert_same(jax.jit(fast)(PARAMS), jax.jit(step(fn))(PARAMS))


def test_side_effects_between_the_losses_and_their_sum_keep_their_order():
    def fn(p):
        total = jax.new_ref(jnp.zeros(()))
        losses = integer_loss(p["x"] @ p["w"], LABELS)
        total[...] = lax.stop_gradient(losses.sum())
        # The write has to wait for the fused loss. This read has no operand that makes it wait too.
        stored = lax.stop_gradient(total[...])
        return losses.sum() / stored, ()

    assert_same(jax.jit(step(mp.autocast(fn, "c=f16")))(PARAMS), jax.jit(step(fn))(PARAMS))


def test_two_heads_in_one_loss():
    def fn(p):
        first, second = (integer_loss(x @ p["w"], LABELS) for x in (p["x"], p["x"][::-1]))
        return first.mean() + 0.3 * second.mean(), (first + second).sum()

    fast = step(mp.autocast(fn, "c=f16"))
    assert ops_of(fast, PARAMS).count("linear_cross_entropy") == 2
    assert_same(jax.jit(fast)(PARAMS), jax.jit(step(fn))(PARAMS))


TRANSFORMS = {
    "second derivative": lambda f: lambda p: jax.jvp(jax.grad(f), (p,), (PARAMS,)),
    "forward mode": lambda f: lambda p: jax.jvp(f, (p,), (PARAMS,)),
    "mapped": lambda f: jax.grad(
        lambda p: jax.vmap(lambda x: f(p | {"x": x}))(jnp.stack([p["x"]] * 2)).sum()
    ),
    "gradients of examples": lambda f: lambda p: jax.vmap(lambda x: jax.grad(f)(p | {"x": x}))(p["x"][None]),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", slow_except(TRANSFORMS, "second derivative"))
def test_transformations(name):
    def fn(p):
        logits = p["x"] @ p["w"] + p["bias"]
        return ((integer_loss(logits, LABELS) + 0.01 * logsumexp(logits, -1) ** 2) * p["weights"]).mean()

    assert_same(*(jax.jit(TRANSFORMS[name](f))(PARAMS) for f in (mp.autocast(fn, "c=f16"), fn)))


@pytest.mark.parametrize("kind", [pytest.param(AUTO, marks=pytest.mark.slow), EXPLICIT])
@pytest.mark.parametrize(
    "w_spec", [pytest.param(P("data"), marks=pytest.mark.slow), P(None, "model")], ids=str
)
def test_on_a_mesh(kind, w_spec):
    def fn(p, labels):
        sharding = P("data", None, w_spec[-1] if len(w_spec) > 1 else None) if kind is EXPLICIT else None
        logits = jnp.matmul(p["x"], p["w"], out_sharding=sharding)[:, :-1]
        losses = optax.softmax_cross_entropy(logits, one_hot(labels[:, 1:], CLASSES))
        return (losses + 0.01 * logsumexp(logits, -1) ** 2).mean(), logits.argmax(-1)

    with jax.set_mesh(make_mesh(kind)):
        args = jax.device_put(
            ({"x": PARAMS["x"], "w": PARAMS["w"]}, LABELS), ({"x": P("data"), "w": w_spec}, P("data"))
        )
        fast = step(mp.autocast(fn, "c=f16"))
        assert "linear_cross_entropy" in ops_of(fast, *args)
        assert_same(jax.jit(fast)(*args), jax.jit(step(fn))(*args))


@pytest.mark.parametrize("spec", [P("data"), pytest.param(P(), marks=pytest.mark.slow)], ids=str)
def test_logits_that_are_resharded_for_a_gather(spec):
    def fn(p, labels):
        logits, labels = jax.sharding.reshard((p["x"] @ p["w"], labels), spec)
        return integer_loss(logits[:, :-1], labels[:, 1:]).mean(), logits.argmax(-1)

    with jax.set_mesh(make_mesh(EXPLICIT)):
        specs = {"x": P("data"), "w": P(None, "model")}, P("data")
        args = jax.device_put(({"x": PARAMS["x"], "w": PARAMS["w"]}, LABELS), specs)
        fast = step(mp.autocast(fn, "c=f16"))
        assert "linear_cross_entropy" in ops_of(fast, *args)
        assert_same(jax.jit(fast)(*args), jax.jit(step(fn))(*args))


def test_inside_shard_map():
    def local(p, labels):
        return lax.pmean(integer_loss(p["x"] @ p["w"], labels).mean(), "data"), ()

    fn = jax.shard_map(
        local, mesh=make_mesh(AUTO), in_specs=({"x": P("data"), "w": P()}, P("data")), out_specs=P()
    )
    args = {"x": PARAMS["x"], "w": PARAMS["w"]}, LABELS
    fast = step(mp.autocast(fn, "c=f16"))
    assert ops_of(fast, *args).count("linear_cross_entropy") == 1
    assert_same(jax.jit(fast)(*args), jax.jit(step(fn))(*args))

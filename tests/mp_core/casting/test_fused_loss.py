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
from tests.support.accuracy import assert_accurate, normal
from tests.support.meshes import AUTO, EXPLICIT, make_mesh
from tests.support.programs import equations
from tests.support.slow import slow_except

CLASSES, TOKENS = 1024, (4, 6)
# These values are exact in f16, so the errors are those of rounding the logits and their gradient.
X, W = normal(0, (*TOKENS, 16), np.float16), normal(1, (16, CLASSES), np.float16, 0.25)
PARAMS = {"x": np.float32(X), "w": np.float32(W), "bias": normal(2, CLASSES, np.float32)}
PARAMS["weights"] = np.abs(normal(3, TOKENS, np.float32)) * (np.arange(6) != 2)
LABELS = np.random.default_rng(4).integers(CLASSES, size=TOKENS)
# Optax counts -100 from the end, and a one-hot of it is all zeros.
LABELS[0, 1] = -100
LABELS[1:3, 3] = (np.float32(X) @ np.float32(W)).argmax(-1)[1:3, 3]
BOUND = 2e-3

integer_loss = optax.softmax_cross_entropy_with_integer_labels


def picked(values, labels, **options):
    return jnp.take_along_axis(values, labels[..., None], -1, **options)[..., 0]


def with_metrics(logits, labels, p):
    accuracy = (logits.argmax(-1) == labels).mean()
    z = jnp.square(logsumexp(logits, -1)).mean()
    plain = integer_loss(logits, labels).mean()
    return plain + 0.01 * z, (accuracy, z, integer_loss(logits, labels).sum())


def flax_example(logits, labels, p):
    is_label = labels[..., None] == jnp.arange(CLASSES).reshape(1, 1, -1)
    targets = lax.select(is_label, jnp.full(is_label.shape, 0.9), jnp.full(is_label.shape, 0.1 / 1023))
    return ((-jnp.sum(targets * log_softmax(logits), -1) - 1.02) * p["weights"]).sum() / p["weights"].sum()


def by_hand(logits, labels, p):
    shifted = logits - logits.max(-1, keepdims=True)
    rows = (shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))).reshape(-1, CLASSES)
    return -rows[jnp.arange(len(rows)), labels.ravel()].mean()


def preferences(logits, labels, p):
    chosen, rejected = (picked(log_softmax(logits / 0.7), labels) * p["weights"]).sum(-1).reshape(2, -1)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


# Each takes the logits, the labels and the parameters. Their gradients need three products.
WEIGHTED_SUMS = {
    "optax": lambda z, y, p: integer_loss(z, y).mean(),
    "optax on a one-hot": lambda z, y, p: optax.softmax_cross_entropy(z, one_hot(y, CLASSES)).mean(),
    "optax with smoothing": lambda z, y, p: optax.softmax_cross_entropy(
        z, optax.smooth_labels(one_hot(y, CLASSES), 0.1)
    ).mean(),
    "shifted, with a bias and weights": lambda z, y, p: (
        jnp.vdot(integer_loss((z + p["bias"])[:, :-1], y[:, 1:]), p["weights"][:, 1:]) / p["weights"].sum()
    ),
    "shifted log-probabilities": lambda z, y, p: -picked(log_softmax(z)[:, 1::2], y[:, ::2]).sum(1).mean(),
    "flattened": lambda z, y, p: integer_loss(z[:, :-1].reshape(-1, CLASSES), y[:, 1:].ravel()).mean(),
    "last token": lambda z, y, p: integer_loss(z[:, -1], y[:, 0]).mean(),
    "classes first": lambda z, y, p: integer_loss(z.transpose(2, 1, 0), y.T, axis=0).mean(),
    "ignored labels": lambda z, y, p: jnp.where(
        y > 500, integer_loss(z, jnp.where(y > 500, y, 9999)), 0
    ).sum(),
    "clipped labels": lambda z, y, p: -picked(log_softmax(z), y * 2, mode="clip").mean(),
    "soft cap": lambda z, y, p: integer_loss(jnp.tanh((z + p["bias"]) / 2) * 2, y).mean(),
    "temperature and bias": lambda z, y, p: integer_loss(z / 0.7 + p["bias"], y).mean(),
    "one sum for everything": lambda z, y, p: (
        -jnp.sum(one_hot(y, CLASSES) * p["weights"][..., None] * log_softmax(z)) / y.size
    ),
    "a selected one-hot": lambda z, y, p: (
        logsumexp(z, -1) - jnp.where(one_hot(y, CLASSES, dtype=bool), z, 0).sum(-1)
    ).mean(),
    "smoothing by a mean": lambda z, y, p: (
        -(0.9 * picked(logp := log_softmax(z), y) + 0.1 * logp.mean(-1)).mean()
    ),
    "z-loss and metrics": with_metrics,
    "flax's examples": flax_example,
    "by hand": by_hand,
    "jitted": lambda z, y, p: jax.jit(lambda z, y: (integer_loss(z, y).mean(), z.argmax(-1)))(z, y),
    "mapped": lambda z, y, p: jax.vmap(lambda z, y: integer_loss(z, y).mean())(z, y).mean(),
    "a function of the mean": lambda z, y, p: jnp.sqrt(integer_loss(z, y).mean()),
}
# Here a token's weight depends on its loss, so the backward pass computes the logits again.
OTHERS = {
    "preferences": preferences,
    "focal": lambda z, y, p: ((loss := integer_loss(z, y)) * (1 - jnp.exp(-loss / 9)) ** 2).mean(),
    "weighted by accuracy": lambda z, y, p: (integer_loss(z, y) * (z.argmax(-1) != y)).mean(),
    "square of a sum": lambda z, y, p: integer_loss(z, y).mean() + jnp.square(logsumexp(z, -1).mean()),
}


def model(loss):
    def fn(p, labels=LABELS):
        result = loss(p["x"] @ p["w"], jnp.asarray(labels), p)
        return result if isinstance(result, tuple) else (result, ())

    return fn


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
        return losses.sum() / total[...], ()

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

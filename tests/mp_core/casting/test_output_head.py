"""An output head whose classes share a large part of their logits, as a trained GPT-2's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import mp_core as mp
from tests.support.accuracy import f64
from tests.support.programs import product_dtypes

CLASSES = 1024
_random = np.random.default_rng(0)
LABELS = _random.integers(CLASSES, size=(4, 8))
PLAIN_X = _random.normal(size=(4, 8, 32)).astype(np.float32)
PLAIN_W = _random.normal(size=(32, CLASSES), scale=0.2).astype(np.float32)
# The first feature adds about -1000 to every logit. There, bf16 has steps of 4 and f16 of 0.5.
X, W = PLAIN_X.copy(), PLAIN_W.copy()
X[..., 0], W[0] = 20, PLAIN_W[0] / 20 - 50

HEADS = {
    "kernel": lambda w, x: x @ w,
    "tied embedding": lambda w, x: jnp.einsum("btd,vd->btv", x, w.T),
    "weight first": lambda w, x: jax.vmap(jax.vmap(lambda row: w.T @ row))(x),
    "features first": lambda w, x: jnp.einsum("dbt,dv->btv", jnp.moveaxis(x, 2, 0), w),
    "bias": lambda w, x: x @ w + jnp.linspace(0, 1, CLASSES),
    "jit": jax.jit(lambda w, x: x @ w),
    "checkpoint": jax.checkpoint(lambda w, x: x @ w),
    "scan": lambda w, x: lax.map(lambda rows: rows @ w, x),
}


def cross_entropy(logits):
    """Two labels share each target, so this is not replaced with `linear_cross_entropy`."""
    targets = jax.nn.one_hot(np.stack([LABELS, LABELS // 2]), logits.shape[-1]).mean(0)
    return -(jax.nn.log_softmax(logits) * targets).sum(-1).mean()


def fused_cross_entropy(logits):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(LABELS, logits.shape[-1])).sum(-1).mean()


def loss(w, x):
    return cross_entropy(x @ w)


def gradients(fn, *args):
    return jax.jit(jax.grad(fn, (0, 1)))(*args)


def error(actual, expected):
    """The largest relative error of any leaf. Unlike the built-in `max`, `np.max` does not drop a NaN."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return np.max([np.linalg.norm(f64(a) - f64(b)) / np.linalg.norm(f64(b)) for a, b in pairs])


def is_centered(fn, *args):
    return any(row.op == "output head" for row in mp.explain(fn, *args).rows)


@pytest.mark.parametrize("of_logits", [cross_entropy, fused_cross_entropy])
@pytest.mark.parametrize("head", HEADS)
def test_gradients_are_as_accurate_as_without_the_shared_part(head, of_logits):
    def fn(w, x):
        return of_logits(HEADS[head](w, x))

    assert error(gradients(mp.autocast(fn, "c=bf16"), W, X), gradients(fn, W, X)) < 0.01


@pytest.mark.parametrize("policy", ["c=bf16", "c=f16", "c=fp8_emulated"])
def test_fuse_false_rounds_the_whole_logits(policy):
    expected = gradients(loss, W, X)
    centered, plain = (gradients(mp.autocast(loss, policy, fuse=fuse), W, X) for fuse in (True, False))
    assert error(centered, expected) < min(0.01, error(plain, expected) / 10)


def test_other_readers_of_the_logits_see_the_shared_part():
    def fn(w, x):
        logits = x @ w
        return cross_entropy(logits) + 1e-4 * jnp.square(jax.nn.logsumexp(logits, -1)).mean(), logits

    def run(fn):
        return jax.jit(jax.value_and_grad(fn, (0, 1), has_aux=True))(W, X)

    assert error(run(mp.autocast(fn, "c=bf16,o=f32")), run(fn)) < 0.01
    assert jax.eval_shape(mp.autocast(fn, "c=bf16"), W, X)[1].dtype == jnp.float32


def test_forward_mode_and_vmap():
    def run(fn):
        return jax.jit(jax.vmap(lambda w: jax.jvp(lambda w: fn(w, X), (w,), (PLAIN_W,))))(np.stack([W, -W]))

    assert error(run(mp.autocast(loss, "c=bf16")), run(loss)) < 0.01


@pytest.mark.parametrize("deviations", [0, 5])
def test_a_head_without_a_large_shared_part_gives_the_same_numbers(deviations):
    w = PLAIN_W + deviations * PLAIN_W.std()
    centered, plain = (mp.autocast(loss, "c=bf16", fuse=fuse) for fuse in (True, False))
    assert is_centered(centered, w, PLAIN_X) and not is_centered(plain, w, PLAIN_X)
    assert error(gradients(centered, w, PLAIN_X), gradients(plain, w, PLAIN_X)) < 1e-6


def test_an_infinite_weight_affects_only_its_own_class():
    def fn(w, x):
        return jax.nn.softmax(x @ w)

    w, x = W.copy(), X.copy()
    w[1, 5], x[..., 1] = -np.inf, 1
    actual = jax.jit(mp.autocast(fn, "c=bf16"))(w, x)
    assert not actual[..., 5].any() and error(actual, fn(w, x)) < 0.01


def test_no_product_is_added_and_the_logits_are_kept_in_half_precision():
    def fn(w, x):
        return jax.nn.logsumexp(x @ w, -1).sum()

    fast = mp.autocast(fn, "c=bf16")
    assert is_centered(fast, W, X)
    assert product_dtypes(jax.grad(fast, (0, 1)), W, X) == ["bfloat16"] * 3
    saved = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(fast, W, X)[1]))
    assert [leaf.dtype for leaf in saved if leaf.shape == (4, 8, CLASSES)] == [jnp.bfloat16]


@pytest.mark.parametrize(
    ("fn", "rules"),
    [
        (lambda p, x: jnp.tanh(x @ p["head"]).sum(), None),
        (lambda p, x: cross_entropy(x @ p["head"][:, :1000]), None),
        (lambda p, x: cross_entropy(x @ p["head"]), {"head": "f32"}),
    ],
    ids=["no softmax", "few classes", "f32 by a rule"],
)
def test_other_products_are_left_alone(fn, rules):
    assert not is_centered(mp.autocast(fn, "c=bf16", rules), {"head": W}, X)


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "spec", [jax.P(), jax.P(None, "model"), jax.P("data"), jax.P("data", "model")], ids=str
)
def test_sharded_weights(axis_type, spec):
    expected = gradients(loss, W, X)
    with jax.set_mesh(mesh_of(axis_type)):
        actual = gradients(mp.autocast(loss, "c=bf16"), *jax.device_put((W, X), (spec, jax.P("data"))))
    assert error(actual, expected) < 0.01


@pytest.mark.parametrize("inside", [False, True])
def test_classes_split_by_shard_map(inside):
    """Each shard removes another offset, so the logits agree only if each restores its own."""
    mesh, specs = mesh_of(AxisType.Explicit), (jax.P(None, "model"), jax.P("data"))
    w = np.concatenate([W, W + 0.01], axis=1)

    def shard(w, x):
        logits = x @ w
        top = lax.pmax(lax.stop_gradient(logits.max(-1, keepdims=True)), "model")
        weights = jnp.exp(logits - top)
        return weights / lax.psum(weights.sum(-1, keepdims=True), "model")

    def mapped(fn):
        return jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=jax.P("data", None, "model"))

    def run(fn):
        probabilities, pullback = jax.vjp(fn, *jax.device_put((w, X), specs))
        return probabilities, pullback(probabilities)[0]

    fast = mapped(mp.autocast(shard, "c=bf16")) if inside else mp.autocast(mapped(shard), "c=bf16")
    with jax.set_mesh(mesh):
        assert error(run(jax.jit(fast)), run(jax.jit(mapped(shard)))) < 0.02

"""Which products autocast's `rules` reach, in plain functions and in each framework."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import mp_core as mp
from tests.support.programs import product_dtypes

X, W, KEY = np.ones((4, 4), np.float32), np.eye(4, dtype=np.float32), jax.random.key(0)
BLOCK = {"up": W, "down": {"kernel": W, "bias": X}, "gain": X[0]}
PARAMS = {"embed": W, "blocks": [BLOCK, BLOCK]}


def in_f32(fn, rules, *args):
    """The positions of the products that run in f32 under these rules and the policy c=f16."""
    dtypes = product_dtypes(lambda: mp.autocast(fn, "c=f16", rules)(*args))
    return [i for i, dtype in enumerate(dtypes) if dtype == "float32"]


@jax.jit
def block(h, p):
    hidden = jnp.tanh((h * p["gain"]) @ p["up"])
    with jax.named_scope("out"):
        return h + hidden @ (0.5 * p["down"]["kernel"].T) + p["down"]["bias"][0]


def model(params, tokens):
    h = params["embed"][tokens]
    for i, p in enumerate(params["blocks"]):
        with jax.named_scope(f"layer{i}"):
            h = block(h, p)
    return h @ params["embed"].T


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"blocks/*/down": "f32"}, [1, 3]),
        ({"blocks/0": "f32"}, [0, 1]),
        ({"**/kernel": "f32"}, [1, 3]),
        ({"embed": "f32"}, [4]),
        ({"layer1": "f32"}, [2, 3]),
        ({"layer0/out": "f32"}, [1]),
        ({"blocks/1/up": "c=f16", "blocks": "f32"}, [0, 1, 3]),
        ({"blocks/*/up": "f32", "blocks/1/*": "c=f16"}, [0]),
    ],
)
def test_plain_functions(rules, expected):
    assert in_f32(model, rules, PARAMS, np.arange(4)) == expected


def test_a_rule_reaches_the_backward_products_and_works_in_a_decorator():
    fast = mp.autocast(policy="c=f16", rules={"blocks/1/up": "f32"})(lambda p: model(p, np.arange(4)).sum())
    assert product_dtypes(jax.grad(fast), PARAMS).count("float32") == 3


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))

READS = {
    "scan": lambda h, w: lax.scan(lambda h, w: (h @ w, None), h, jnp.stack([w, w]))[0],
    "cond": lambda h, w: lax.cond(h[0, 0] > 0, jnp.matmul, lambda h, _: h, h, w),
    "checkpoint": jax.checkpoint(jnp.matmul),
    "custom_vjp": custom,
    "experts": lambda h, w: jnp.einsum("ti,tij->tj", h, jnp.stack([w, w])[h.argmax(1) % 2]),
    "low-rank update": lambda h, w: h @ (w + jnp.tanh(h)),
}


@pytest.mark.parametrize("name", READS)
def test_a_path_follows_its_weight(name):
    def loss(params):
        return READS[name](X @ params["first"], params["second"]).sum()

    gradient = jax.grad(mp.autocast(loss, "c=f16", {"second": "f32"}))
    dtypes = product_dtypes(gradient, {"first": W, "second": W})
    assert (dtypes.count("float16"), dtypes.count("float32")) == (2, 3)


def test_keyword_and_partial_arguments_have_paths():
    assert in_f32(functools.partial(model, params=PARAMS, tokens=np.arange(4)), {"blocks/0/up": "f32"}) == [0]


def test_an_inner_autocast_beats_a_rule():
    inner = mp.autocast(jnp.matmul, "c=f16")
    assert in_f32(lambda p: inner(X, p["w"]), {"w": "f32"}, {"w": W}) == []


def test_mistakes():
    with pytest.raises(ValueError, match=r"'down' matches no product. Nearest paths: 'blocks/0/down'"):
        in_f32(model, {"down": "f32"}, PARAMS, np.arange(4))
    with pytest.raises(ValueError, match="'blocks/0/gain' matches no product"):
        in_f32(model, {"blocks/0/gain": "f32"}, PARAMS, np.arange(4))
    with pytest.raises(TypeError, match="rules must be a dict"):
        mp.autocast(model, "c=f16", ["head"])
    with pytest.raises(TypeError, match="key must be a path"):
        mp.autocast(model, "c=f16", {nn.Dense: "f32"})


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return self.mix(nn.Dense(4, name="up")(x))

    def mix(self, h):
        return nn.Dense(4, name="down")(h @ h.T)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="head")(LinenBlock(name="block")(x))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("head", [3]), ("params/head", [3]), ("LinenNet/head", [3]), ("block", [0, 1, 2]), ("block/down", [2])],
)
def test_linen(pattern, expected):
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(LinenNet().init, KEY, X))
    assert in_f32(LinenNet().apply, {pattern: "f32"}, variables, X) == expected
    if not pattern.startswith("params"):  # Scopes alone are enough, when the weights are in a closure.
        assert in_f32(lambda x: LinenNet().apply(variables, x), {pattern: "f32"}, X) == expected


class HaikuBlock(hk.Module):
    def __init__(self):
        super().__init__("block")
        self.up = hk.Linear(4, name="up")

    def __call__(self, x):
        h = self.up(x)
        return h @ h.T


@pytest.mark.parametrize(
    ("pattern", "expected"), [("head", [2]), ("block", [0, 1]), ("block/up", [0]), ("block/~/up", [0])]
)
def test_haiku(pattern, expected):
    net = hk.transform(lambda x: hk.Linear(4, name="head")(HaikuBlock()(x)))
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(net.init, KEY, X))
    assert in_f32(net.apply, {pattern: "f32"}, params, None, X) == expected


def test_equinox():
    net = eqx.nn.MLP(4, 4, 4, 2, key=KEY)
    for fn, args in [(net, [X[0]]), (net.__call__, [X[0]]), (lambda net, x: jax.vmap(net)(x), [net, X])]:
        assert in_f32(fn, {"layers/1": "f32"}, *args) == [1]


@pytest.mark.needs_nnx
def test_nnx():
    from flax import nnx

    first, shared = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))
    net = nnx.Sequential(first, shared, shared)
    for fn, args in [(net, [X]), (net.__call__, [X]), (lambda x, net: net(x), [X, net])]:
        assert in_f32(fn, {"layers/0/kernel": "f32"}, *args) == [0]
        assert in_f32(fn, {"layers/2": "f32"}, *args) == [1, 2]

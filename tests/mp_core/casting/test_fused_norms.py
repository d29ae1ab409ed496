"""The spellings of RMSNorm and LayerNorm that autocast replaces, and the near misses that it must not."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import mp_core as mp
from tests.support.accuracy import assert_accurate
from tests.support.backends import needs_nnx
from tests.support.fusion import (
    F16_ROUNDINGS,
    arrays,
    assert_fused,
    assert_left_alone,
    assert_matches_f32,
    fused_ops,
)
from tests.support.programs import our_ops
from tests.support.slow import slow_except

# All axes have the same length, so that taking one for another cannot fail on a shape.
ARGS = arrays((8, 8, 8), 8, 8)
EPS = 0.1  # This is large enough for a misplaced eps to show.
KEY = jax.random.key(0)


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def rms(x, g):
    return x * lax.rsqrt(mean(x * x) + EPS) * g


def haiku(layer):
    return lambda x, g, b: hk.transform(lambda x: layer()(x)).apply({"n": {"scale": g, "offset": b}}, None, x)


def equinox(layer):
    def apply(x, g, b):
        own = eqx.tree_at(lambda m: (m.weight, m.bias), layer(8, eps=EPS), (g, b))
        return jax.vmap(jax.vmap(own))(x)

    return apply


def linen(layer):
    return lambda x, g, b: layer.apply({"params": {"scale": g, "bias": b}}, x)


def nnx_layer(name):
    def apply(x, g, b):
        from flax import nnx

        return getattr(nnx, name)(8, epsilon=EPS, scale_init=lambda *_: g, rngs=nnx.Rngs(0))(x)

    return apply


RMS_NORMS = {
    "x * x and rsqrt": lambda x, g, b: rms(x, g),
    "square and sqrt": lambda x, g, b: g * (x / jnp.sqrt(EPS + jnp.square(x).mean(-1)[..., None])),
    "powers": lambda x, g, b: (x**2).sum(-1, keepdims=True).__mul__(1 / 8).__add__(EPS) ** -0.5 * g * x,
    "a reciprocal and 1 + scale": lambda x, g, b: x * (1 / jnp.sqrt(mean(x**2.0) + EPS)) * (1 + g),
    "a constant gain and no eps": lambda x, g, b: 3 * x * lax.rsqrt(mean(x * x)),
    "the input is a product": lambda x, g, b: rms(x * jnp.sin(x) * b, g),
    "a gate follows": lambda x, g, b: rms(x, g) * jnp.cos(x) + b,
    "a scale for each example": lambda x, g, b: x * (lax.rsqrt(mean(x * x) + EPS) * jnp.outer(b, g)[:, None]),
    "a scale along the rows": lambda x, g, b: rms(x, g[:, None]),
    "the unscaled rows are used too": lambda x, g, b: (lambda y: (y, y * g))(
        x * lax.rsqrt(mean(x * x) + EPS)
    ),
    "linen": linen(nn.RMSNorm(EPS)),
    "haiku": haiku(lambda: hk.RMSNorm(-1, EPS, name="n")),
    "equinox": equinox(eqx.nn.RMSNorm),
}
LAYER_NORMS = {
    "jnp.var": lambda x, g, b: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + EPS) * g + b,
    "centred first": lambda x, g, b: b + rms(x - mean(x), g),
    "standardize": lambda x, g, b: jax.nn.standardize(x, epsilon=EPS),
    "a mapped scale": lambda x, g, b: jax.vmap(lambda g: linen(nn.LayerNorm(EPS))(x[0], g, b))(
        jnp.outer(b, g)
    ),
    "linen": linen(nn.LayerNorm(EPS)),
    "linen, two passes": linen(nn.LayerNorm(EPS, use_fast_variance=False)),
    "haiku": haiku(lambda: hk.LayerNorm(-1, True, True, EPS, name="n")),
    "equinox": equinox(eqx.nn.LayerNorm),
}


@pytest.mark.parametrize("name", slow_except(RMS_NORMS, "x * x and rsqrt", "square and sqrt", "powers"))
def test_rms_norm(name):
    assert_fused("rms_norm", RMS_NORMS[name], *ARGS)


@pytest.mark.parametrize("name", slow_except(LAYER_NORMS, "linen", "haiku", "jnp.var"))
def test_layer_norm(name):
    assert_fused("layer_norm", LAYER_NORMS[name], *ARGS)


@needs_nnx
@pytest.mark.parametrize(("name", "op"), [("RMSNorm", "rms_norm"), ("LayerNorm", "layer_norm")])
def test_nnx(name, op):
    assert_fused(op, nnx_layer(name), *ARGS)


def test_casts_in_between():
    def norm(x, g):
        wide = x.astype(jnp.float32)
        return (g * (wide * lax.rsqrt(mean(wide * wide) + EPS)).astype(x.dtype)).astype(jnp.float32)

    assert_fused("rms_norm", norm, *(x.astype(np.float16) for x in ARGS[:2]), bound=F16_ROUNDINGS)


def test_a_residual_sum_joins_the_norm_unless_it_is_needed_before_it():
    def block(x, g, b):
        total = x + jnp.sin(x)
        return rms(total, 1 + g) + total

    def early(x, g, b):
        total = x + jnp.sin(x)
        return rms(total, total[0, 0]) + total

    assert_fused("add_rms_norm", block, *ARGS)
    assert_fused("rms_norm", early, *ARGS)


def test_a_norm_that_only_products_read_writes_half_precision_and_others_do_not():
    x, g, _ = ARGS
    assert ("dot_general", "float16", "float32") in our_ops(
        mp.autocast(lambda x: rms(x, g) @ x[0], "c=f16"), x
    )
    assert_fused("rms_norm", lambda x, g: jnp.log(1 + 1e-3 * jnp.abs(rms(x, g))), x, g)


def in_shard_map(fn):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))


@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        jax.checkpoint,
        in_shard_map,
        lambda fn: jax.vmap(fn, (1, None)),
        lambda fn: lambda x, g: lax.scan(lambda x, _: (fn(x, g), None), x, length=2)[0],
    ],
    ids=["jit", "checkpoint", "shard_map", "vmap", "scan"],
)
def test_inside_a_transformation(around):
    assert_fused("rms_norm", around(rms), *ARGS[:2])


def test_under_explicit_axes():
    fn = LAYER_NORMS["linen"]
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        args = jax.device_put(ARGS[0], jax.P("data")), *ARGS[1:]
        y = jax.jit(mp.autocast(fn, "c=f16"))(*args)
        assert fused_ops(mp.autocast(fn, "c=f16"), *args) == ["layer_norm"]
        assert jax.typeof(y).sharding.spec == jax.P("data", None, None)
    assert_accurate(y, fn(*ARGS))


NEAR_MISSES = {
    "another axis": ("last axis", lambda x, g, b: x * lax.rsqrt(mean(x * x, 1) + EPS) * g),
    "two axes": ("last axis", lambda x, g, b: x * lax.rsqrt(mean(x * x, (1, 2)) + EPS)),
    "no keepdims": ("last axis", lambda x, g, b: x * lax.rsqrt((x * x).mean(-1) + EPS)),
    "eps outside": ("outside", lambda x, g, b: (x - mean(x)) / (x.std(-1, keepdims=True) + EPS) * g + b),
    "unbiased": (
        "plain mean",
        lambda x, g, b: (x - mean(x)) * lax.rsqrt(x.var(-1, ddof=1, keepdims=True) + EPS),
    ),
    "a sum of squares": ("plain mean", lambda x, g, b: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPS)),
    "not centred": ("variance only", lambda x, g, b: x * lax.rsqrt(x.var(-1, keepdims=True) + EPS)),
    "returned statistics": (
        "elsewhere",
        lambda x, g, b: (lambda r: (x * r, r))(lax.rsqrt(mean(x * x) + EPS)),
    ),
}


@pytest.mark.parametrize("name", slow_except(NEAR_MISSES, "another axis", "eps outside", "unbiased"))
def test_a_near_miss_is_reported_and_stays_right(name):
    assert_left_alone(*NEAR_MISSES[name], *ARGS)


@jax.custom_jvp
def rsqrt_without_derivative(x):
    return lax.rsqrt(x)


rsqrt_without_derivative.defjvps(lambda tangent, *_: 0 * tangent)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, g, b: jnp.sin(x) * lax.rsqrt(mean(x * x) + EPS),
        lambda x, g, b: x.swapaxes(0, 1) * lax.rsqrt(mean(x * x) + EPS),
        lambda x, g, b: x * lax.rsqrt(mean(x * x.swapaxes(1, 2)) + 9),
        lambda x, g, b: x * lax.stop_gradient(lax.rsqrt(mean(x * x) + EPS)),
        lambda x, g, b: x * rsqrt_without_derivative(mean(x * x) + EPS),
        lambda x, g, b: x * lax.rsqrt(jnp.maximum(mean(x * x), 1.0) + EPS),
        lambda x, g, b: x * lax.rsqrt(mean(x * x) + g[0] ** 2),
        lambda x, g, b: x * jnp.sqrt(mean(x * x) + EPS),
        lambda x, g, b: (x - mean(x, 1)) * lax.rsqrt(x.var(-1, keepdims=True) + EPS),
    ],
)
def test_other_formulas_are_not_norms(fn):
    assert fused_ops(mp.autocast(fn, "c=f16"), *ARGS) == []
    assert_matches_f32(fn, *ARGS)


def test_an_inner_autocast_without_fusion_wins():
    assert fused_ops(mp.autocast(mp.autocast(rms, "c=f16", fuse=False), "c=f16"), *ARGS[:2]) == []

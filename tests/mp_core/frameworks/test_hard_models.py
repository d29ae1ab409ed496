"""`with_policy` on models whose own casts, caches, masks or state could make it silently wrong."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import mp_core.equinox
import mp_core.haiku
from mp_core.flax import with_policy
from tests.support.accuracy import assert_accurate, normal
from tests.support.backends import needs_nnx
from tests.support.frameworks import KEY
from tests.support.programs import equations, product_dtypes

X = normal(0, (4, 8), np.float32)
W = normal(1, (8, 8), np.float32)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def own_product(module, x, w):
    return jnp.asarray(x, module.dtype) @ jnp.asarray(w, module.dtype)


def haiku(forward, *args, **kwargs):
    return hk.without_apply_rng(hk.transform(mp_core.haiku.with_policy(forward, *args, **kwargs)))


class Conv1D(nn.Module):
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, x):
        self.variable("stats", "mean", jnp.zeros, (8,), self.dtype)
        return own_product(self, x, self.param("kernel", nn.initializers.normal(), (8, 8), self.dtype))


class OwnNorm(nn.Module):
    dtype: jnp.dtype = jnp.float32

    def __call__(self, x):
        x = x.astype(self.dtype)
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))


class Outer(nn.Module):
    dtype: jnp.dtype = jnp.float32

    def setup(self):
        self.first, self.second = Conv1D(self.dtype), Conv1D(self.dtype)
        self.norm, self.head = OwnNorm(self.dtype), nn.Dense(8, param_dtype=self.dtype)

    def __call__(self, x):
        return self.head(self.norm(self.second(self.first(x))))

    def encode(self, x):
        return self.first(x)


def test_a_linen_module_that_casts_to_its_own_dtype_follows_the_policy():
    model = with_policy(Outer(), "c=bf16", {"second": "f32"})
    variables, plain = jax.jit(lambda: (model.init(KEY, X), Outer().init(KEY, X)))()
    assert product_dtypes(model.apply, variables, X) == ["bfloat16", "float32", "bfloat16"]
    assert model.dtype == jnp.float32
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), variables, plain)


def test_a_norm_with_a_dtype_field_does_not_square_in_f16():
    y = with_policy(OwnNorm(jnp.float16), "c=f16").apply({}, np.full((1, 8), 300, np.float16))
    np.testing.assert_array_equal(y, 1)


@pytest.mark.parametrize("dtype", [jnp.int32, None, "tokens"])
def test_a_dtype_field_that_is_not_floating_is_left_alone(dtype):
    class Model(nn.Module):
        dtype: object

        def __call__(self):
            return [self.dtype]

    assert with_policy(Model(dtype), "c=bf16").apply({}) == [dtype]


def test_haiku_and_equinox_modules_that_cast_to_their_own_dtype():
    class InHaiku(hk.Module):
        def __init__(self):
            super().__init__()
            self.dtype = jnp.float32

        def __call__(self, x):
            hk.get_state("mean", (8,), self.dtype, jnp.zeros)
            return own_product(self, x, hk.get_parameter("w", (8, 8), self.dtype, jnp.ones))

    class InEquinox(eqx.Module):
        w: jax.Array
        dtype: jnp.dtype = eqx.field(static=True, default=jnp.float32)

        def __call__(self, x):
            return own_product(self, x, self.w)

    init = hk.transform_with_state(mp_core.haiku.with_policy(lambda x: InHaiku()(x), "c=bf16")).init
    assert product_dtypes(init, KEY, X) == ["bfloat16"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(jax.eval_shape(init, KEY, X))} == {"float32"}
    model = mp_core.equinox.with_policy(InEquinox(W), "c=bf16")
    assert product_dtypes(lambda x: model(x), X) == ["bfloat16"]


@needs_nnx
def test_an_nnx_module_with_its_own_dtype_and_plain_arrays_as_state():
    from flax import nnx

    class Counter(nnx.Module):
        def __init__(self):
            self.dtype, self.calls = jnp.float32, nnx.data(np.float32([256]))
            self.named = nnx.data({"w": nnx.Param(W), "calls": np.float32([256])})
            self.listed = nnx.List([nnx.Param(W), np.float32([256])])

        def __call__(self, x):
            self.calls = self.calls + 1
            self.named["calls"] = self.named["calls"] + 1
            self.listed[1] = self.listed[1] + 1
            return own_product(self, x, self.named["w"][...])

    model = with_policy(Counter(), "c=bf16")
    w = model.named["w"]
    model(X)
    nnx.jit(lambda model: model(X))(model)
    assert [model.calls, model.named["calls"], model.listed[1]] == [258] * 3
    assert model.named["w"] is w and w.dtype == model.listed[0].dtype == model.dtype == jnp.float32
    assert product_dtypes(lambda model: model(X), model) == ["bfloat16"]


def test_a_mistyped_linen_rule_warns_at_apply():
    variables = jax.eval_shape(Outer().init, KEY, X)

    def apply(rules, **options):
        model = with_policy(Outer(), "c=f16", rules)
        jax.eval_shape(lambda variables: model.apply(variables, X, **options), variables)

    for options in ({}, {"method": "encode"}):
        with pytest.warns(UserWarning, match=r"'haed' matches no module. Nearest paths: 'head'"):
            apply({"haed": "f32"}, **options)
    with pytest.warns(UserWarning, match=r"class \S+Conv matches no module"):
        apply({nn.Conv: "f32"})
    with pytest.warns(UserWarning, match="'frist' matches no module"):
        jax.eval_shape(lambda v: with_policy(Outer(), "c=f16", {"frist": "f32"}).bind(v)(X), variables)
    # These rules are for parts that exist but do not run.
    apply({"head": "f32", nn.Dense: "f32"}, method="encode")


def test_a_cached_trace_causes_no_warning():
    jitted = nn.jit(Outer)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted()(x)

    variables, model = jax.eval_shape(Model().init, KEY, X), with_policy(Model(), "c=f16", {OwnNorm: "f32"})
    for _ in range(2):
        assert jax.eval_shape(lambda v: model.apply(v, X), variables).dtype == jnp.float16


def test_a_mistyped_haiku_rule_warns_at_apply():
    def forward(x, whole=True):
        x = hk.Linear(8, name="body")(x)
        return hk.nets.MLP([2], name="head")(x) if whole else x

    params = jax.eval_shape(hk.transform(forward).init, KEY, X)
    with pytest.warns(UserWarning, match=r"'haed' matches no module. Nearest paths: 'head'"):
        jax.eval_shape(haiku(forward, "c=f16", {"haed": "f32"}).apply, params, X)
    jax.eval_shape(lambda p: haiku(forward, "c=f16", {"head": "f32"}).apply(p, X, whole=False), params)


def test_decoding_in_a_loop_with_the_cache_of_the_plain_model():
    plain = nn.MultiHeadDotProductAttention(2, decode=True)

    def decode(model):
        variables = plain.init(KEY, X[None])

        def step(cache, x):
            y, new = model.apply({**variables, "cache": cache}, x[None, None], mutable="cache")
            return new["cache"], y

        return jax.lax.scan(step, variables["cache"], X)[1]

    assert_accurate(*jax.jit(lambda: (decode(with_policy(plain, "c=f16")), decode(plain)))(), bound=2e-3)


def test_a_new_linen_cache_is_in_half_precision_and_is_updated_in_it():
    model = with_policy(nn.MultiHeadDotProductAttention(2, decode=True), "c=f16")
    variables = jax.eval_shape(model.init, KEY, X[None])
    assert variables["cache"]["cached_key"].dtype == jnp.float16
    step = equations(lambda variables: model.apply(variables, X[None, :1], mutable="cache"), variables)
    updates = [eqn.outvars[0].aval.dtype for eqn in step if eqn.primitive.name == "dynamic_update_slice"]
    assert updates == [jnp.float16] * 2


def test_average_pooling_sums_in_f32():
    ones = np.ones((32, 32, 1), np.float32)
    pooled = haiku(lambda x: hk.AvgPool((32, 32, 1), 1, "VALID")(x), "c=bf16").apply({}, ones)
    assert (pooled.dtype, pooled.item()) == (jnp.bfloat16, 1)
    pooled = mp_core.equinox.with_policy(eqx.nn.AvgPool2d(32), "c=bf16")(jnp.asarray(ones.T))
    assert (pooled.dtype, pooled.item()) == (jnp.bfloat16, 1)


class OwnAttention(nn.Module):
    """Like T5's attention, the first layer turns the mask into a bias that the later layers reuse."""

    dtype: jnp.dtype = jnp.float32

    def __call__(self, x, attention_mask, bias=None):
        if bias is None:
            bias = jnp.where(attention_mask, 0, jnp.finfo(self.dtype).min).astype(self.dtype)
        x = x[:, None]
        weights = nn.dot_product_attention_weights(x, -x, bias, dtype=self.dtype)
        return weights[0] @ x[:, 0], bias


@pytest.mark.parametrize("policy", ["c=f16", "c=bf16"])
def test_hand_written_attention_is_finite_on_a_fully_masked_row(policy):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            x, bias = OwnAttention()(x, mask)
            return OwnAttention()(x, mask, bias)[0]

    x = np.full((4, 8), 4, np.float32)  # Every score is -45.
    np.testing.assert_allclose(with_policy(Model(), policy).apply({}, x, np.zeros((4, 4), bool)), 4)


class Identity(nn.Module):
    def __call__(self, x):
        return x


@pytest.mark.parametrize(("policy", "overflow"), [("c=f16", -np.inf), ("c=bf16", -(2.0**17))])
def test_an_additive_mask_stays_finite_and_other_values_still_overflow(policy, overflow):
    values = np.float32([-1e9, np.finfo(np.float32).min, -(2.0**17), -np.inf, -1])
    cast = np.float32(with_policy(nn.Sequential([Identity()]), "f32", {Identity: policy}).apply({}, values))
    assert (cast[:2] < -3e4).all() and np.isfinite(cast[:2]).all()
    assert cast[2:].tolist() == [overflow, -np.inf, -1]


def test_the_inner_policy_wins_for_a_haiku_function_wrapped_twice():
    inner = mp_core.haiku.with_policy(lambda x: hk.Linear(8)(x), "c=f16")
    assert product_dtypes(haiku(inner, "c=bf16").init, KEY, X) == ["float16"]


def test_a_bf16_checkpoint_is_widened_unless_the_policy_keeps_it():
    layer = eqx.filter_eval_shape(eqx.nn.Linear, 8, 8, dtype=jnp.bfloat16, key=KEY)
    assert mp_core.equinox.with_policy(layer, "c=bf16").weight.dtype == jnp.float32
    assert mp_core.equinox.with_policy(layer, "p=bf16,c=bf16").weight.dtype == jnp.bfloat16

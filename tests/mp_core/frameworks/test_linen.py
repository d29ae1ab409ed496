"""`with_policy` on Flax linen."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import mp_core as mp
from mp_core.flax import with_policy
from tests.support.accuracy import assert_accurate, normal
from tests.support.frameworks import KEY
from tests.support.programs import our_ops, product_dtypes

X = normal(0, (4, 8), np.float32)


def products(model, *args, **kwargs):
    variables = jax.eval_shape(lambda: model.init(KEY, *args))
    return product_dtypes(lambda variables: model.apply(variables, *args, **kwargs), variables)


class Probe(nn.Module):
    """Records the dtypes of its input and its parameter, and the current policy."""

    depth: int

    @nn.compact
    def __call__(self, x, seen):
        gain = self.param("gain", nn.with_partitioning(nn.initializers.ones, (None,)), (8,))
        seen.append((x.dtype, gain.dtype, mp.current_policy()))
        x = self.helper(x.astype(jnp.float32))
        if self.depth:
            seen.append(Probe(self.depth - 1, name="child")(x, seen).dtype)
        return x

    def helper(self, x):
        assert x.dtype == jnp.float32  # A module's calls to itself are not cast.
        return x


def test_dtypes_in_the_root_a_child_and_a_module_with_a_rule():
    model, seen = with_policy(Probe(2), "p=bf16,c=bf16,o=f32", {"child/child": "p=f16,c=f32,o=f16"}), []
    y, variables = jax.eval_shape(lambda: model.init_with_output(KEY, X, seen))
    assert y.dtype == jnp.float32
    assert seen == [
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16,o=f32")),
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16")),
        (jnp.float32, jnp.float32, mp.get_policy("p=f16,c=f32,o=f16")),
        jnp.float16,
        jnp.float32,
    ]
    assert [leaf.dtype for leaf in jax.tree.leaves(variables)] == [jnp.float16, jnp.bfloat16, jnp.bfloat16]


class Pair(nn.Module):
    def setup(self):
        self.first, self.second = nn.Dense(8), nn.Dense(8)

    def __call__(self, x):
        return self.second(self.encode(x))

    def encode(self, x):
        return self.first(x)


def test_every_entry_point_applies_the_policy_and_the_original_is_unchanged():
    plain = Pair()
    model = pickle.loads(pickle.dumps(with_policy(plain, "c=f16", {"second": "c=bf16"})))
    assert isinstance(model, Pair)
    assert products(model, X) == ["float16", "bfloat16"]
    for method in ("encode", Pair.encode, model.encode, lambda m, x: m.first(x)):
        assert products(model, X, method=method) == ["float16"]
    assert product_dtypes(lambda: model.bind(plain.init(KEY, X))(X))[2:] == ["float16", "bfloat16"]
    assert products(plain, X) == ["float32"] * 2


def test_wrapping_again_replaces_and_a_wrapped_part_keeps_its_policy():
    inner = with_policy(Pair(), "c=f16", {"second": "f32"})
    assert products(with_policy(inner, "c=bf16"), X) == ["bfloat16"] * 2
    outer = nn.Sequential([nn.Dense(8), inner])
    assert products(outer, X) == ["float32", "float16", "float32"]
    assert products(with_policy(outer, "c=bf16"), X) == ["bfloat16", "float16", "float32"]


def test_layers_inherit_from_the_sequential_that_calls_them():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Sequential([nn.Dense(8), nn.relu])(nn.Dense(8)(x))

    assert products(with_policy(Model(), "c=f16", {nn.Sequential: "f32"}), X) == ["float16", "float32"]


@pytest.mark.parametrize("policy", ["c=f16", "bf16"])
def test_batch_norm_statistics_in_training_and_evaluation(policy):
    def run(model, x):
        _, statistics = model.apply(model.init(KEY, x, False), x, False, mutable=True)
        return statistics["batch_stats"], model.apply(statistics, x, True)

    x, plain = 5000 + 100 * X, nn.BatchNorm(momentum=0.0)
    (statistics, y), expected = (
        jax.jit(run, static_argnums=0)(m, x) for m in (with_policy(plain, policy), plain)
    )
    np.testing.assert_allclose(statistics["var"], expected[0]["var"], rtol=1e-6, strict=True)
    assert y.dtype.itemsize == 2
    assert_accurate(y, expected[1])


@pytest.mark.parametrize(
    "norm", [nn.RMSNorm(), nn.RMSNorm(use_scale=False), nn.RMSNorm(reduction_axes=(0, 1))]
)
def test_a_norm_neither_casts_its_input_down_nor_squares_in_f16(norm):
    run = jax.jit(lambda x: with_policy(norm, "c=f16").init_with_output(KEY, x)[0])
    for x in (np.full((4, 8), 9e4, np.float32), np.full((4, 8), 300, np.float16)):
        np.testing.assert_array_equal(run(x), np.ones((4, 8), np.float16), strict=True)


def test_dropout_uses_the_same_random_mask_as_the_plain_model():
    plain = nn.Dropout(0.5, deterministic=False)
    dropped = jax.jit(
        lambda: [m.apply({}, X, rngs={"dropout": KEY}) for m in (plain, with_policy(plain, "c=f16"))]
    )()
    np.testing.assert_array_equal(dropped[1], dropped[0].astype(jnp.float16), strict=True)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(8, name="down")(nn.RMSNorm()(x)), None


class Stack(nn.Module):
    carry_dtype: str

    @nn.compact
    def __call__(self, x):
        scanned = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return scanned(name="blocks")(x.astype(self.carry_dtype), None)[0]


@pytest.mark.parametrize(
    ("carry", "rules", "dtype"),
    [
        ("float32", {}, "float16"),
        ("float16", {"blocks/down": "c=bf16"}, "bfloat16"),
        ("float16", {Block: "f32"}, "float32"),
    ],
)
def test_scanned_and_rematerialised_layers(carry, rules, dtype):
    def gradient(model):
        return jax.grad(lambda v: model.apply(v, X).astype(jnp.float32).sum())(model.init(KEY, X))

    model = with_policy(Stack(carry), "c=f16", rules)
    assert set(product_dtypes(lambda: gradient(model))) == {dtype}
    if not rules:
        actual, expected = jax.jit(lambda: (gradient(model), gradient(Stack("float32"))))()
        jax.tree.map(lambda a, b: assert_accurate(a, b, bound=5e-3), actual, expected)


def test_jitted_layers_follow_each_set_of_rules():
    jitted = nn.jit(Block)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted(name="b")(jitted(name="a")(x)[0])[0]

    assert products(Model(), X) == ["float32"] * 2
    for _ in range(2):
        assert products(with_policy(Model(), "c=f16", {"*/down": "c=bf16"}), X) == ["bfloat16"] * 2
        assert products(with_policy(Model(), "c=f16"), X) == ["float16"] * 2
        assert products(with_policy(Model(), "c=f16", {"a/down": "f32"}), X) == ["float32", "float16"]
        assert products(with_policy(Model(), "c=f16", {"b/down": "f32"}), X) == ["float16", "float32"]


def test_jitted_layers_that_are_fields():
    class Model(nn.Module):
        layers: dict
        labels: dict

        def __call__(self, x):
            return self.layers["b"](self.layers["a"](x)[0])[0]

    jitted = nn.jit(Block)
    model = Model({"a": jitted(), "b": jitted()}, labels={0: "zero", "one": 1})
    assert products(with_policy(model, "c=f16", {"layers_b": "f32"}), X) == ["float16", "float32"]


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.OptimizedLSTMCell, nn.GRUCell])
def test_a_cell_in_a_loop_keeps_the_dtype_of_its_carry(cell):
    assert set(products(with_policy(nn.RNN(cell(4)), "c=f16"), X[None])) == {"float16"}
    model = with_policy(cell(4), "c=f16")
    carry = model.initialize_carry(KEY, X.shape)
    variables = jax.eval_shape(model.init, KEY, carry, X)
    carry, _ = jax.eval_shape(
        lambda v: jax.lax.scan(functools.partial(model.apply, v), carry, X[None]), variables
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(carry)} == {"float32"}


def test_other_layers_multiply_in_the_compute_dtype():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Einsum((8, 8), "ab,bc->ac")(nn.Conv(8, (3,), dtype=jnp.float32)(x))
            return nn.Dense(8)(nn.Embed(5, 8).attend(x) > 0)

    assert products(with_policy(Model(), "c=f16"), X) == ["float16"] * 4


@pytest.mark.parametrize("inside", [False, True])
def test_other_interceptors_keep_working(inside):
    seen = []

    def negate(next_fun, args, kwargs, context):
        if type(context.module) not in (nn.Dense, nn.RMSNorm) or context.method_name != "__call__":
            return next_fun(*args, **kwargs)
        seen.append(type(context.module))
        return -next_fun(*args, **kwargs)

    def passive(next_fun, args, kwargs, context):
        return next_fun(*args, **kwargs)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            with nn.intercept_methods(negate if inside else passive):
                return nn.RMSNorm()(x), nn.Dense(8)(x)

    def run(model):
        with nn.intercept_methods(passive if inside else negate):
            return jax.jit(lambda: model.init_with_output(KEY, X)[0])()

    actual = run(with_policy(Model(), "c=f16"))
    assert seen == [nn.RMSNorm, nn.Dense]
    jax.tree.map(lambda a, b: assert_accurate(a, b, bound=2e-3), actual, run(Model()))


@pytest.mark.parametrize("policy", ["c=f16", "p=f16,c=f16"])
def test_a_wrapped_submodule_keeps_its_state_and_the_plain_models_random_numbers(policy):
    class Part(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(nn.Dense(8)(x)))

    def run(wrap):
        model = nn.Sequential([wrap(Part())])
        return model.apply(model.init(KEY, X), X, rngs=KEY, mutable="batch_stats")

    actual, expected = jax.jit(
        lambda: (run(lambda part: with_policy(part, policy)), run(lambda part: part))
    )()
    jax.tree.map(lambda a, b: assert_accurate(a, b, bound=3e-3), actual, expected)


def test_an_initializer_multiplies_in_f32():
    plain = nn.Dense(8, kernel_init=lambda key, shape, dtype: (w := jax.random.normal(key, shape)) @ w)
    actual, expected = jax.jit(lambda: (with_policy(plain, "c=bf16").init(KEY, X), plain.init(KEY, X)))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def test_autocast_around_a_wrapped_model_fuses_its_loss_and_keeps_its_policy():
    model = with_policy(nn.Sequential([nn.Dense(8), nn.Dense(1024)]), "c=f16,o=f32", {"layers_0": "f32"})
    loss = mp.autocast(
        lambda v: -jax.nn.log_softmax(model.apply(v, X))[np.arange(4), np.arange(4)].mean(), "c=bf16"
    )
    ops = our_ops(loss, jax.eval_shape(model.init, KEY, X))
    assert [op[0] for op in ops] == ["dot_general", "linear_cross_entropy"]
    assert product_dtypes(loss, jax.eval_shape(model.init, KEY, X))[0] == "float32"


def test_invalid_arguments_are_refused():
    model = with_policy(Pair(), "c=f16", {"third": "f32"})
    with pytest.raises(ValueError, match="'third' matches no module"):
        jax.eval_shape(model.init, KEY, X)
    with pytest.raises(TypeError, match="only Flax NNX takes instance rules"):
        with_policy(Pair(), "c=f16", {nn.Dense(8): "f32"})
    with pytest.raises(TypeError, match="got the class Pair"):
        with_policy(Pair, "c=f16")
    with pytest.raises(ValueError, match="already bound"):
        with_policy(Pair().bind({}), "c=f16")


@pytest.mark.parametrize(
    ("norm", "options"), [(nn.WeightNorm, {}), (nn.SpectralNorm, {"update_stats": True})]
)
def test_a_normalised_weight_is_stored_in_the_param_dtype(norm, options):
    model = with_policy(norm(nn.Dense(4)), "bf16")
    params = jax.eval_shape(lambda: model.init(KEY, np.ones((2, 8), np.float32), **options))["params"]
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"bfloat16"}

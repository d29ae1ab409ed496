"""`with_policy` on Equinox."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from mp_core.equinox import with_policy
from tests.support.accuracy import assert_accurate, normal
from tests.support.frameworks import KEY
from tests.support.programs import product_dtypes

X = normal(0, (4, 8), np.float32)


def linear(key=KEY):
    return eqx.nn.Linear(8, 8, key=key)


def products(model):
    return product_dtypes(lambda x: jax.vmap(model)(x), X)


class Probe(eqx.Module):
    """Records the dtypes of its input and its parameter, and the current policy."""

    gains: dict
    child: eqx.Module | None

    def __init__(self, child=None):
        self.gains, self.child = {"gain": jnp.full(8, 1 / 3)}, child

    def __call__(self, x, seen):
        seen.append((x.dtype, self.gains["gain"].dtype, mp.current_policy()))
        x = self.helper(x.astype(jnp.float32))
        if self.child is not None:
            seen.append(self.child(x, seen).dtype)
        return x

    def helper(self, x):
        assert x.dtype == jnp.float32  # A module's calls to itself are not cast.
        return x

    def without_child(self):
        return eqx.tree_at(lambda probe: probe.child, self, None)


def test_dtypes_in_the_root_a_child_and_a_module_with_a_rule():
    model, seen = Probe(Probe(Probe())), []
    wrapped = with_policy(model, "p=bf16,c=bf16,o=f32", {"child/child": "p=f16,c=f32,o=f16"})
    assert wrapped(X, seen).dtype == jnp.float32
    assert seen == [
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16,o=f32")),
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16")),
        (jnp.float32, jnp.float32, mp.get_policy("p=f16,c=f32,o=f16")),
        jnp.float16,
        jnp.float32,
    ]
    assert [leaf.dtype for leaf in jax.tree.leaves(wrapped)] == [jnp.bfloat16, jnp.bfloat16, jnp.float16]
    assert eqx.tree_equal(model, Probe(Probe(Probe())), typematch=True)


def test_an_edited_copy_keeps_the_master_weights_and_the_policy():
    edited = with_policy(Probe(Probe()), "c=f16").without_child()
    assert edited.gains["gain"].dtype == jnp.float32
    assert edited(X, []).dtype == jnp.float16


def test_wrapping_again_replaces_and_a_wrapped_part_keeps_its_policy():
    inner = with_policy(eqx.nn.Sequential([linear(), linear()]), "c=f16", {"layers/1": "f32"})
    assert products(with_policy(inner, "c=bf16")) == ["bfloat16"] * 2
    assert products(with_policy(eqx.nn.Sequential([linear(), inner]), "c=bf16")) == [
        "bfloat16",
        "float16",
        "float32",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["batch", "ema"])
@pytest.mark.parametrize("policy", ["c=f16", "p=bf16,c=f16"])
def test_batch_norm_statistics_in_training_and_evaluation(mode, policy):
    def run(wrap, x):
        def make():
            return eqx.nn.Sequential([eqx.nn.BatchNorm(8, "batch", mode=mode)])

        def call(model, state):
            return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

        model, state = eqx.nn.make_with_state(make)()
        model = wrap(model)
        _, state = call(model, state)
        return jax.tree.leaves(state), call(eqx.nn.inference_mode(model), state)[0]

    x = 5000 + 1000 * X  # The variance overflows f16.
    state, y = eqx.filter_jit(run)(lambda model: with_policy(model, policy), x)
    expected_state, expected = eqx.filter_jit(run)(lambda model: model, x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, strict=True), state, expected_state)
    assert y.dtype == jnp.float16
    assert_accurate(y, expected)


@pytest.mark.parametrize("options", [{}, {"use_weight": False, "use_bias": False}])
def test_a_norm_neither_casts_its_input_down_nor_squares_in_f16(options):
    norm = eqx.filter_jit(with_policy(eqx.nn.RMSNorm((4, 8), **options), "c=f16"))
    for x in (np.full((4, 8), 9e4, np.float32), np.full((4, 8), 300, np.float16)):
        np.testing.assert_array_equal(norm(x), np.ones((4, 8), np.float16), strict=True)
    assert norm(X, "state")[1] == norm(X, state="state")[1] == "state"
    with pytest.raises(ValueError, match="shape"):
        norm(X[0])


def test_dropout_uses_the_same_random_mask_as_the_plain_model():
    plain = eqx.nn.Dropout(0.5)
    wrapped = with_policy(plain, "c=f16")
    np.testing.assert_array_equal(wrapped(X, key=KEY), plain(X, key=KEY).astype(jnp.float16), strict=True)
    assert eqx.nn.inference_mode(wrapped)(X).all()


class Stack(eqx.Module):
    layers: eqx.nn.Linear

    def __call__(self, x):
        def step(x, layer):
            return jax.vmap(eqx.filter_checkpoint(layer))(x), None

        return jax.lax.scan(step, x.astype(jnp.float32), self.layers)[0]


def test_scanned_and_rematerialised_layers():
    plain = Stack(eqx.filter_vmap(linear)(jax.random.split(KEY, 3)))
    wrapped, gradient = (
        with_policy(plain, "c=f16"),
        jax.grad(lambda model: model(X).astype(jnp.float32).sum()),
    )
    assert set(product_dtypes(gradient, wrapped)) == {"float16"}
    for a, b in zip(*(jax.tree.leaves(jax.jit(gradient)(model)) for model in (wrapped, plain)), strict=True):
        assert_accurate(a, b, bound=3e-3)


def test_a_cell_in_a_loop_keeps_the_dtype_of_its_carry():
    def run(hidden):
        gru, lstm = (with_policy(cell(8, 8, key=KEY), "c=f16") for cell in (eqx.nn.GRUCell, eqx.nn.LSTMCell))

        def step(carry, x):
            return (gru(x, hidden=carry[0]), lstm(x, carry[1])), None

        return jax.lax.scan(step, (hidden, (hidden, hidden)), X)[0]

    assert {y.dtype.name for y in jax.tree.leaves(jax.eval_shape(run, X[1]))} == {"float32"}
    assert set(product_dtypes(run, X[1])) == {"float16"}


def test_scalar_features_convolutions_and_shared_weights():
    def run():
        scalar = with_policy(eqx.nn.Linear("scalar", "scalar", key=KEY), "c=f16")
        conv = with_policy(eqx.nn.Conv1d(4, 4, 3, key=KEY), "c=f16")
        shared = eqx.nn.Shared((linear(), linear()), lambda pair: pair[1].weight, lambda pair: pair[0].weight)
        first, second = with_policy(shared, "c=f16")()
        return scalar(X[0, 0]), conv(X), second(first(X[0]))

    assert [y.shape for y in jax.eval_shape(run)] == [(), (4, 6), (8,)]
    assert product_dtypes(run) == ["float32", *["float16"] * 3]


def test_training_steps_are_traced_once_and_the_model_pickles():
    model, traces = with_policy(eqx.nn.Sequential([linear()]), "c=f16"), []

    @eqx.filter_jit
    def step(model):
        traces.append(None)
        loss, grads = eqx.filter_value_and_grad(lambda m: jax.vmap(m)(X).astype(jnp.float32).mean())(model)
        return loss, eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    first, model = step(model)
    assert step(pickle.loads(pickle.dumps(model)))[0] < first
    assert len(traces) == 1


def test_an_instance_rule_is_refused():
    class Head(eqx.Module):
        pass

    with pytest.raises(TypeError, match="only Flax NNX takes instance rules"):
        with_policy(Head(), "c=f16", {Head(): "f32"})


def test_an_abstract_model_gets_the_param_dtype():
    assert with_policy(eqx.filter_eval_shape(linear), "bf16").weight.dtype == jnp.bfloat16

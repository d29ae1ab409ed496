"""`with_policy` on Haiku, and our policies in Haiku's own mixed precision."""

import os
import subprocess
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from mp_core.haiku import with_policy
from tests.support.accuracy import assert_accurate, normal
from tests.support.frameworks import KEY
from tests.support.programs import product_dtypes

X = normal(0, (4, 8), np.float32)


def run(forward, *args):
    model = hk.transform_with_state(forward)
    params, state = model.init(KEY, *args)
    return params, *model.apply(params, state, KEY, *args)


def products(forward, *args):
    model = hk.transform(forward)
    return product_dtypes(model.apply, jax.eval_shape(model.init, KEY, *args), KEY, *args)


@pytest.mark.slow
def test_haikus_own_tests_pass_with_our_policies():
    # They need their own process, because they reload a Haiku module and leave policies set.
    script = """
import unittest
from haiku._src import mixed_precision_test
import mp_core
mixed_precision_test.jmp = mp_core
unittest.main(mixed_precision_test)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert output.returncode == 0, output.stderr
    assert "Ran 0 tests" not in output.stderr


class Probe(hk.Module):
    """Records the dtypes of its input and its parameter, and the current policy."""

    def __init__(self, depth):
        super().__init__(name="probe")
        self.gain = hk.get_parameter("gain", [8], init=jnp.ones)
        self.child = Probe(depth - 1) if depth else None

    def __call__(self, x, seen):
        seen.append((x.dtype, self.gain.dtype, mp.current_policy()))
        x = self.helper(x.astype(jnp.float32))
        if self.child:
            seen.append(self.child(x, seen).dtype)
        return x

    def helper(self, x):
        assert x.dtype == jnp.float32  # A module's calls to itself are not cast.
        return x


@pytest.mark.parametrize("path", ["probe/probe", "probe/~/probe"])
def test_dtypes_in_the_root_a_child_and_a_module_with_a_rule(path):
    seen = []

    def forward(x):
        seen[:] = [(x.dtype, hk.get_parameter("gain", [8], init=jnp.ones).dtype, mp.current_policy())]
        y = Probe(1)(x, seen)
        seen.append(y.dtype)
        return y

    wrapped = with_policy(forward, "p=bf16,c=bf16,o=f32", {path: "p=f16,c=f32,o=f16"})
    params, y, _ = jax.eval_shape(lambda: run(wrapped, X))
    assert y.dtype == jnp.float32
    assert seen == [
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16,o=f32")),
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16")),
        (jnp.float32, jnp.float32, mp.get_policy("p=f16,c=f32,o=f16")),
        jnp.float16,
        jnp.float32,
    ]
    stored = {name: values["gain"].dtype for name, values in params.items()}
    assert stored == {"~": jnp.bfloat16, "probe": jnp.bfloat16, "probe/~/probe": jnp.float16}


def test_a_seed_gives_the_plain_models_weights():
    def forward(x):
        return hk.nets.MLP([8, 3], b_init=hk.initializers.RandomNormal())(hk.Conv1D(8, 3)(hk.RMSNorm(-1)(x)))

    plain, wrapped = jax.jit(lambda: (run(forward, X), run(with_policy(forward, "c=f16"), X)))()
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), wrapped[0], plain[0])
    assert_accurate(wrapped[1], plain[1], bound=3e-3)


def test_class_rules_reach_subclasses_and_what_a_sequential_calls():
    class Wide(hk.Linear):
        pass

    def forward(x):
        return hk.Sequential([hk.Conv1D(8, 3)])(Wide(8)(hk.Conv1D(8, 3)(x)))

    wrapped = with_policy(forward, "c=f16", {hk.Linear: "c=bf16", hk.Sequential: "f32"})
    assert products(wrapped, X) == ["float16", "bfloat16", "float32"]


def test_a_wrapped_part_keeps_its_policy():
    inner = with_policy(lambda x: hk.Conv1D(8, 3)(x), "f32")
    assert products(with_policy(lambda x: hk.Linear(8)(inner(x)), "bf16"), X) == ["float32", "bfloat16"]


@pytest.mark.parametrize("rules", [{}, {hk.BatchNorm: "f32"}, {hk.BatchNorm: "bf16"}])
def test_batch_norm_statistics_in_training_and_evaluation(rules):
    def forward(x):
        norm = hk.BatchNorm(True, True, 0.9)
        return norm(x, is_training=True), norm(x, is_training=False)

    x = 5000 + 1000 * X  # The variance overflows f16.
    (_, ys, state), (_, expected_ys, expected_state) = (
        jax.jit(lambda x, f=f: run(f, x))(x) for f in (with_policy(forward, "c=f16", rules), forward)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, strict=True), state, expected_state)
    for y, expected in zip(ys, expected_ys, strict=True):
        assert_accurate(y, expected, bound=3e-3)


@pytest.mark.parametrize(
    "options", [{"axis": -1}, {"axis": slice(1, None), "create_scale": False}, {"axis": (0, 1)}]
)
def test_a_norm_neither_casts_its_input_down_nor_squares_in_f16(options):
    def forward(x):
        return hk.RMSNorm(**options)(x), hk.RMSNorm(**options)(x.astype(jnp.float32) * 300)

    _, ys, _ = jax.jit(lambda x: run(with_policy(forward, "c=f16"), x))(np.full((4, 8), 300, np.float32))
    np.testing.assert_array_equal(ys, np.ones((2, 4, 8), np.float16), strict=True)


def test_dropout_uses_the_same_random_mask_as_the_plain_model():
    def forward(x):
        return hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(8)(x)) == 0

    np.testing.assert_array_equal(
        *jax.jit(lambda: [run(f, X)[1] for f in (forward, with_policy(forward, "c=f16"))])()
    )


def test_attention_with_a_fully_masked_row_is_finite():
    def forward(x):
        attention = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.VarianceScaling())
        return attention(x, x, x, np.tril(np.ones((1, 4, 4), bool), -1))

    plain, wrapped = jax.jit(lambda: [run(f, X)[1] for f in (forward, with_policy(forward, "c=f16"))])()
    assert np.isfinite(wrapped).all()
    assert_accurate(wrapped[1:], plain[1:], bound=3e-3)


class Block(hk.Module):
    def __call__(self, x):
        return x + hk.Linear(8, name="down")(hk.RMSNorm(-1)(x))


@pytest.mark.parametrize(
    ("carry", "rules", "dtype"),
    [
        ("float32", {}, "float16"),
        ("float16", {"stack/block/down": "bf16"}, "bfloat16"),
        ("float16", {Block: "f32"}, "float32"),
    ],
)
def test_scanned_and_rematerialised_layers(carry, rules, dtype):
    def forward(x):
        stack = hk.layer_stack(3, name="stack")(lambda x: hk.remat(Block())(x))
        return stack(x.astype(carry)).astype(jnp.float32).sum()

    def gradient(forward):
        model = hk.transform(forward)
        return jax.grad(model.apply)(model.init(KEY, X), KEY, X)

    wrapped = with_policy(forward, "c=f16", rules)
    assert set(product_dtypes(lambda: gradient(wrapped))) == {dtype}
    if not rules:
        actual, expected = jax.jit(lambda: (gradient(wrapped), gradient(forward)))()
        jax.tree.map(lambda a, b: assert_accurate(a, b, bound=5e-3), actual, expected)


def test_an_f32_norm_in_a_scanned_function_does_not_widen_the_carry():
    def forward(x):
        return hk.layer_stack(2)(lambda x: x + hk.Linear(8)(hk.LayerNorm(-1, True, True)(x)))(x)

    assert set(products(with_policy(forward, "c=f16", {hk.LayerNorm: "f32"}), X)) == {"float16"}


@pytest.mark.parametrize("cell", [hk.LSTM, hk.GRU])
def test_a_cell_in_a_loop_keeps_the_dtype_of_its_carry(cell):
    def forward(x):
        core = cell(4)
        ys, state = hk.dynamic_unroll(core, x[None], core.initial_state(4))
        # During init, Haiku runs the first step outside the loop.
        assert hk.running_init() or {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32"}
        return ys

    for rules in ({}, {cell: "c=f16"}):
        assert set(products(with_policy(forward, "c=f16", rules), X)) == {"float16"}


def test_a_rules_result_can_feed_a_convolution_and_a_scanned_function():
    def forward(x):
        x = hk.Linear(8, name="first")(hk.Conv1D(8, 3)(hk.Linear(8, name="other")(x)))
        return hk.layer_stack(2)(lambda x: x + hk.Linear(8)(jax.nn.relu(hk.Linear(5)(x))))(x)

    wrapped = with_policy(forward, "c=f16", {"first": "c=f16", "other": "c=f16"})
    assert_accurate(*jax.jit(lambda: [run(f, X)[1] for f in (wrapped, forward)])(), bound=3e-3)


def test_tied_embeddings():
    def forward(tokens):
        embed = hk.Embed(5, 8)
        return embed(tokens) @ embed.embeddings.T

    assert products(with_policy(forward, "c=f16"), np.arange(4)) == ["float16"]


@pytest.mark.parametrize("inside", [False, True])
def test_other_interceptors_and_getters_keep_working(inside):
    seen = []

    def negate(next_f, args, kwargs, context):
        if context.method_name != "__call__":
            return next_f(*args, **kwargs)
        seen.append(type(context.module))
        return -next_f(*args, **kwargs)

    def intercepted(forward):
        def wrapper(x):
            with hk.intercept_methods(negate), hk.custom_getter(lambda get, value, _: get(2 * value)):
                return forward(x)

        return wrapper

    def forward(x):
        return hk.RMSNorm(-1)(x), hk.Linear(8)(x)

    wrapped = (
        with_policy(intercepted(forward), "c=f16") if inside else intercepted(with_policy(forward, "c=f16"))
    )
    actual = jax.jit(lambda: run(wrapped, X)[1])()
    assert seen == [hk.RMSNorm, hk.Linear] * 2
    assert products(wrapped, X) == ["float16"]
    expected = jax.jit(lambda: run(intercepted(forward), X)[1])()
    jax.tree.map(lambda a, b: assert_accurate(a, b, bound=2e-3), actual, expected)


def test_a_transformed_function_is_refused():
    with pytest.raises(TypeError, match=r"got Transformed.*hk.transform\(with_policy"):
        with_policy(hk.transform(lambda x: x), "c=f16")

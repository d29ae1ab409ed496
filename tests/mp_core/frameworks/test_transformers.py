"""Tests `with_policy` on the same transformer in every framework."""

import functools
import subprocess
import sys
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mp_core as mp
import mp_core.optax as mpo
from tests.support.accuracy import assert_accurate
from tests.support.backends import needs_nnx
from tests.support.frameworks import FRAMEWORKS, LAYERS, LENGTH, TOKENS, VOCAB
from tests.support.programs import our_ops, product_dtypes


@pytest.fixture(params=[pytest.param("nnx", marks=needs_nnx), *FRAMEWORKS])
def framework(request):
    if request.param == "nnx":
        from tests.support.nnx_framework import NNX

        return NNX
    return FRAMEWORKS[request.param]


def paths(params, dtype=None):
    leaves = jax.tree.leaves_with_path(params)
    return [jax.tree_util.keystr(path) for path, leaf in leaves if dtype is None or leaf.dtype == dtype]


def cross_entropy(apply, params, tokens, targets):
    logits = apply(params, tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def test_every_product_is_in_half_precision_and_our_ops_get_the_stored_weights(framework):
    params, apply = framework.build("c=f16")
    assert paths(params, jnp.float32) == paths(params)
    # NNX's attention is jax.nn.dot_product_attention, which itself mixes dtypes in half precision.
    with jax.numpy_dtype_promotion("strict" if framework in FRAMEWORKS.values() else "standard"):
        assert jax.eval_shape(apply, params, TOKENS).dtype == jnp.float16
    gradient = jax.grad(functools.partial(cross_entropy, apply))
    assert set(product_dtypes(gradient, params, TOKENS, TOKENS)) == {"float16"}
    ops = our_ops(apply, params, TOKENS)
    assert len([op for op in ops if op[0].endswith("_norm")]) == 2 * LAYERS
    assert [op[0] for op in ops].count("dot_product_attention") == LAYERS
    assert len([op for op in ops if not op[0].endswith("_norm") and "float32" in op[1:3]]) == 6 * LAYERS + 1


def test_checkpoint_keys_stay_the_same(framework):
    assert paths(framework.build(plain=True)[0]) == paths(framework.build("bf16", {"head": "f32"})[0])


@pytest.mark.slow
def test_checkpoints_load_both_ways(framework):
    shapes, plain_apply = framework.build(plain=True)
    wrapped_shapes, wrapped_apply = framework.build("c=f16", {"head": "f32"})
    rng = np.random.default_rng(0)
    plain = jax.tree.map(lambda s: jnp.asarray(rng.normal(0, 0.2, s.shape).astype(s.dtype)), shapes)
    blank = jax.tree.map(lambda s: jnp.asarray(np.zeros(s.shape, s.dtype)), (shapes, wrapped_shapes))
    wrapped = framework.through_checkpoint(plain, blank[1])
    logits = jax.jit(wrapped_apply)(wrapped, TOKENS)
    restored = framework.through_checkpoint(wrapped, blank[0])
    jax.tree.map(np.testing.assert_array_equal, restored, plain)
    assert_accurate(logits, jax.jit(plain_apply)(restored, TOKENS), bound=3e-3)


def test_half_precision_parameters_and_a_rule_for_one_layer(framework):
    params, apply = framework.build("p=bf16,o=f32", {framework.path("blocks/1/down"): "f32"})
    wide = paths(params, jnp.float32)
    assert len(wide) == 2
    assert all("down" in path and "1" in path for path in wide)
    assert len(paths(params, jnp.bfloat16)) == len(paths(params)) - 2
    assert product_dtypes(apply, params, TOKENS).count("float32") == 1
    assert jax.eval_shape(apply, params, TOKENS).dtype == jnp.float32


def test_a_path_beats_a_class_and_children_inherit(framework):
    rules = {"**/down": "f32", framework.path("blocks/0/down"): "c=f16", framework.block: "c=bf16"}
    params, apply = framework.build("c=f16", rules)
    dtypes = product_dtypes(apply, params, TOKENS)
    assert dtypes == [*["bfloat16"] * 7, "float16", *["bfloat16"] * 7, "float32", "float16"]


def test_a_rule_that_matches_nothing(framework):
    with pytest.raises(ValueError, match=rf"'down' matches no module.*'{framework.path('blocks/0/down')}'"):
        framework.build("c=f16", {"down": "f32"})


def test_no_policy_means_the_ambient_one_at_each_call(framework):
    with mp.use_policy("c=f16"):
        params, apply = framework.build(None, {"head": "f32"})
    jitted = jax.jit(apply)
    for dtype in ("float16", "bfloat16"):
        with mp.use_policy(f"c={dtype}"):
            assert product_dtypes(jitted, params, TOKENS) == [dtype] * 8 * LAYERS + ["float32"]
    with pytest.raises(ValueError, match=r"with_policy: .*no ambient policy"):
        jax.eval_shape(jitted, params, TOKENS)


def test_an_argument_that_is_not_a_model_is_refused(framework):
    with pytest.raises(TypeError, match=r"with_policy: .* must be .*, got dict"):
        framework.with_policy({}, "c=f16")


@pytest.mark.slow
def test_a_missing_framework_names_its_extra():
    script = """
import importlib, sys
sys.modules.update(flax=None, haiku=None, equinox=None)
for name in ("flax", "haiku", "equinox"):
    try:
        importlib.import_module(f"mp_core.{name}")
    except ImportError as error:
        print(error)
"""
    environment = {"PYTHONPATH": ":".join(sys.path), "JAX_PLATFORMS": "cpu"}
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    for extra in ("flax", "haiku", "equinox"):
        assert f"pip install 'mp-kernels[{extra}]'" in output.stdout, output.stderr


@pytest.mark.slow
def test_linen_works_where_nnx_does_not_import():
    script = """
import sys
sys.modules["flax.nnx"] = None
import jax, jax.numpy as jnp
from flax import linen
from mp_core.flax import with_policy
model = with_policy(linen.Dense(2), "c=bf16")
print(jax.eval_shape(lambda: model.init_with_output(jax.random.key(0), jnp.ones(2))[0]).dtype)
import mp_core.flax.nnx_models  # as loading the pickle of an NNX model does
"""
    environment = {"PYTHONPATH": ":".join(sys.path), "JAX_PLATFORMS": "cpu"}
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert output.stdout == "bfloat16\n", output.stderr
    assert output.stderr.splitlines()[-1].startswith("ImportError: NNX models need flax.nnx, which Flax")


def train(params, apply, batches, scaled):
    """Returns the loss of the last steps. Only the two lines that test `scaled` differ for f16."""
    tx = optax.adam(5e-3)
    tx = mpo.loss_scaled(tx, mp.DynamicLossScale()) if scaled else tx

    def step(carry, batch):
        params, state = carry

        def loss_fn(params):
            loss = cross_entropy(apply, params, batch[:, :-1], batch[:, 1:])
            return mpo.scale_backward(loss, state) if scaled else loss

        loss, grads = jax.value_and_grad(loss_fn)(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    losses = jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), batches)[1])(params)
    return float(losses[-20:].mean())


@pytest.mark.slow
def test_trains_in_f16(framework):
    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)
    frequencies = np.bincount(text, minlength=VOCAB) / text.size
    unigram_entropy = -np.sum(frequencies[frequencies > 0] * np.log(frequencies[frequencies > 0]))
    starts = np.random.default_rng(0).integers(text.size - LENGTH - 1, size=(150, 16, 1))
    batches = text[starts + np.arange(LENGTH + 1)].astype(np.int32)

    def run(init):
        return jax.jit(init)()

    full = train(*framework.build(plain=True, run=run), batches, scaled=False)
    half = train(*framework.build("c=f16", run=run), batches, scaled=True)
    print(f"f32 {full:.4f}, f16 {half:.4f}, unigram entropy {unigram_entropy:.4f}")
    assert half < unigram_entropy
    assert half == pytest.approx(full, rel=0.02)

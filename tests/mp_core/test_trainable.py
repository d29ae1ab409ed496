"""Frozen parameters, `was_finite`, and the warning for a `loss_scaled` that sees only some parameters."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mp_core as mp
import mp_core.optax as mpo
from tests.support.training import assert_trees_close, bits, poisoned, random_tree, stepper

PARAMS = random_tree(0)
PREFIX = {"layers": False, "bias": True, "gain": True}
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5))


def without_layers(tree):
    return {name: tree[name] for name in ("bias", "gain")}


@pytest.mark.parametrize(
    ("trainable", "accumulate"), [(PREFIX, 1), (lambda params: jax.tree.map(lambda p: p.ndim < 2, params), 2)]
)
def test_a_frozen_leaf_has_no_update_state_or_check(trainable, accumulate):
    tx = mpo.loss_scaled(CLIPPED_ADAMW, mp.StaticLossScale(4), accumulate, trainable=trainable)
    params, state, step = PARAMS, tx.init(PARAMS), stepper(tx)
    for _ in range(accumulate):
        params, state = step(params, state, poisoned(random_tree(1, 4)))
    rest = without_layers(PARAMS)
    expected, _ = stepper(CLIPPED_ADAMW)(rest, CLIPPED_ADAMW.init(rest), without_layers(random_tree(1)))
    assert_trees_close(without_layers(params), expected)
    assert bits(params["layers"]) == bits(PARAMS["layers"])
    assert all(leaf.ndim < 2 for leaf in jax.tree.leaves(state))
    for _ in range(accumulate):
        _, state = step(params, state, random_tree(1) | {"gain": np.array(np.nan, np.float32)})
    assert (mpo.stats(state).skipped, mpo.stats(state).nonfinite_paths) == (1, ("gain",))


@pytest.mark.parametrize("trainable", [{"base": False, "lora": True}, False])
def test_frozen_integer_weights_get_integer_zeros(trainable):
    params = {"base": np.int8([3]), "lora": np.float32([1])}
    tx = mpo.loss_scaled(optax.sgd(1.0), mp.NoOpLossScale(), trainable=trainable)
    grads = {"base": np.zeros(1, jax.dtypes.float0), "lora": np.float32([1])}
    new, _ = stepper(tx)(params, tx.init(params), grads)
    assert bits(new) == bits(params | {"lora": np.float32([0 if trainable else 1])})


def test_an_equinox_module_of_booleans_is_a_tree_and_not_a_function():
    model = eqx.nn.Sequential([eqx.nn.PReLU(1.0), eqx.nn.Lambda(jnp.sin), eqx.nn.PReLU(1.0)])
    trainable = eqx.tree_at(lambda m: m.layers[2].negative_slope, jax.tree.map(lambda _: False, model), True)
    inner = mpo.half_precision(optax.sgd(0.5), rounding="kahan")
    tx = mpo.loss_scaled(inner, mp.NoOpLossScale(), trainable=trainable)
    params = mp.get_policy("bf16").cast_to_param(eqx.filter(model, eqx.is_array))
    new, _ = stepper(tx)(params, tx.init(params), params)
    assert bits(jax.tree.leaves(new)) == bits([np.array(x, jnp.bfloat16) for x in (1, 0.5)])


@pytest.mark.needs_nnx
def test_an_nnx_optimizer_with_frozen_and_half_precision_parameters():
    from flax import nnx

    options = {"param_dtype": jnp.bfloat16, "kernel_init": nnx.initializers.ones}
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0), **options)
    inner = mpo.half_precision(optax.sgd(0.5, 0.9), rounding="kahan", state_dtype=jnp.bfloat16)
    tx = mpo.loss_scaled(inner, mp.DynamicLossScale(), trainable={"kernel": False, "bias": True})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: mpo.scale_backward(model(jnp.ones(2)).sum(), optimizer))(model)
        optimizer.update(model, grads)
        return mpo.was_finite(optimizer)

    assert step(model, optimizer)
    assert (model.kernel[...].tolist(), model.bias[...].tolist()) == ([[1, 1], [1, 1]], [-0.5, -0.5])


@pytest.mark.parametrize(
    ("trainable", "error", "message"),
    [
        (PREFIX | {"gain": "frozen"}, TypeError, r"Python booleans.*trainable\['gain'\] is 'frozen'"),
        (PREFIX | {"bias": np.ones(6, bool)}, TypeError, "Python booleans"),
        (PREFIX | {"gian": True}, ValueError, "an entry for 'gian', but the parameters don't"),
        (without_layers(PREFIX), ValueError, "no entry for the parameter 'layers/0/w'"),
        (lambda params: None, ValueError, "no entry for the parameter 'bias'"),
    ],
)
def test_mistakes_are_named(trainable, error, message):
    with pytest.raises(error, match=message):
        mpo.loss_scaled(optax.identity(), mp.NoOpLossScale(), trainable=trainable).init(PARAMS)


def test_loss_scaled_is_refused_inside_a_mask_but_not_around_one():
    scaled = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale())
    parts = {True: scaled, False: optax.sgd(0.1)}
    for tx in (optax.masked(scaled, PREFIX), optax.multi_transform(parts, PREFIX)):
        with pytest.raises(ValueError, match=r"around the whole optimizer.*trainable="):
            tx.init(PARAMS)
    mpo.loss_scaled(optax.masked(optax.sgd(0.1), PREFIX), mp.DynamicLossScale(), trainable=PREFIX).init(
        PARAMS
    )
    optax.masked(mpo.loss_scaled(optax.sgd(0.1), mp.NoOpLossScale()), PREFIX).init(PARAMS)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_was_finite_describes_the_last_call(accumulate):
    tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale(), accumulate)
    update, state = jax.jit(tx.update), tx.init(0.0)
    assert mpo.was_finite(state)
    for grad in np.float32([np.inf, 1, 1, 1, np.nan, 0, 0, 0, np.inf, 1, 1, 1, np.nan]):
        _, state = update(grad, state)
        assert mpo.was_finite(state) == np.isfinite(grad)
        assert mpo.stats(state).grad_norm >= 0


def test_was_finite_agrees_across_devices():
    tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale(), accumulate=2, axis_name="i")
    check = jax.vmap(lambda grad: mpo.was_finite(tx.update(grad, tx.init(0.0))[1]), axis_name="i")
    assert jax.jit(check)(np.float32([1, np.inf])).tolist() == [False, False]


def test_batch_statistics_of_an_overflowed_step_are_kept_out():
    from flax import linen

    model, x = linen.BatchNorm(use_running_average=False, momentum=0.5), np.float16([[1], [3]])
    variables = model.init(jax.random.key(0), x)
    tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale(4.0))

    @jax.jit
    def step(batch_stats, state, x):
        def loss(params):
            y, new = model.apply({"params": params, "batch_stats": batch_stats}, x, mutable="batch_stats")
            return mpo.scale_backward(jnp.mean(y**2), state), new["batch_stats"]

        grads, new_stats = jax.grad(loss, has_aux=True)(variables["params"])
        _, state = tx.update(grads, state)
        return mp.select_tree(mpo.was_finite(state), new_stats, batch_stats), state

    good, state = step(variables["batch_stats"], tx.init(variables["params"]), x)
    assert good["mean"].tolist() == [1]
    assert bits(step(good, state, np.float16([[1], [np.inf]]))[0]) == bits(good)

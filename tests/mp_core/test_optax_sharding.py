"""`loss_scaled` on four devices, with the overflow on just one of them."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import mp_core as mp
import mp_core.optax as mpo
from tests.support.training import assert_trees_close, bits, poisoned, random_tree, stepper

SCALE = 1024.0
PARAMS = random_tree(0)
SPECS = {"layers": [{"w": jax.P("data", "model")}], "bias": jax.P("model"), "gain": jax.P()}
GRADS = [random_tree(1, SCALE), random_tree(2, SCALE), poisoned(random_tree(3, SCALE)), random_tree(4, SCALE)]


def optimizer(accumulate=1, axis_name=None):
    return mpo.loss_scaled(optax.adamw(0.1), mp.DynamicLossScale(SCALE), accumulate, axis_name)


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


def state_specs(tx, state):
    return optax.tree_map_params(
        tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: jax.P()
    )


@functools.cache
def on_one_device(accumulate):
    tx = optimizer(accumulate)
    params, state, step = PARAMS, tx.init(PARAMS), stepper(tx)
    for grads in GRADS:
        params, state = step(params, state, grads)
    return params, state


def assert_as_on_one_device(params, state, accumulate):
    assert_trees_close((params, state), on_one_device(accumulate), rtol=1e-5)
    assert (mpo.stats(state).skipped, mpo.stats(state).nonfinite_paths) == (1, ("layers/0/w",))


@pytest.mark.parametrize("accumulate", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters(axis_type, accumulate):
    tx = optimizer(accumulate)
    with jax.set_mesh(make_mesh(axis_type)):
        params = jax.device_put(PARAMS, SPECS)
        state = tx.init(params)
        state = jax.device_put(state, state_specs(tx, state))
        step = stepper(tx).lower(params, state, params).compile()
        for grads in GRADS:
            params, state = step(params, state, jax.device_put(grads, SPECS))
    assert_as_on_one_device(params, state, accumulate)
    assert state.inner_state[0].mu["layers"][0]["w"].sharding.spec == SPECS["layers"][0]["w"]
    assert "all-gather" not in step.as_text()


@pytest.mark.parametrize("accumulate", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_shard_map(accumulate):
    tx = optimizer(accumulate, axis_name=("data", "model"))
    state = tx.init(PARAMS)
    specs = SPECS, state_specs(tx, state)
    with jax.set_mesh(make_mesh()):
        step = jax.jit(jax.shard_map(stepper(tx), in_specs=(*specs, SPECS), out_specs=specs))
        params, state = jax.device_put((PARAMS, state), specs)
        for grads in GRADS:
            params, state = step(params, state, jax.device_put(grads, SPECS))
    assert_as_on_one_device(params, state, accumulate)


def stack(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def test_pmap_replicas_skip_together():
    tx = optimizer(axis_name="replica")
    params, state = stack(*[(PARAMS, tx.init(PARAMS))] * 2)
    step = jax.pmap(stepper(tx), "replica", devices=jax.devices("cpu")[:2])
    after_params, after = step(params, state, stack(GRADS[0], poisoned(GRADS[0])))
    assert bits((after_params, after.inner_state)) == bits((params, state.inner_state))
    assert mpo.stats(after) == mpo.Stats(SCALE / 2, 1, 1, np.inf, ("layers/0/w",), False)


def test_stats_refuses_replicas_that_have_drifted_apart():
    tx = optimizer()
    step = jax.vmap(stepper(tx), in_axes=(None, None, 0))
    _, state = step(PARAMS, tx.init(PARAMS), stack(GRADS[0], poisoned(GRADS[0])))
    with pytest.raises(ValueError, match=r"members differ.*axis_name"):
        mpo.stats(state)

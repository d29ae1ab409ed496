"""Saving and restoring the optimizer state. Version 0.1.0 wrote the fixtures: never regenerate them."""

import functools
import pathlib
import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import mp_core as mp
import mp_core.flax
import mp_core.optax as mpo
from tests.support.training import bits

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
PARAMS = {"bias": np.zeros(2, np.float32), "layers": [np.zeros((1, 2), np.float32)]}
SCALES = {
    "dynamic": mp.DynamicLossScale(1024.0, period=100, factor=4, min_loss_scale=128.0),
    "static": mp.StaticLossScale(256),
    "none": mp.NoOpLossScale(),
}


def grads(value, layer_value=None):
    layer = np.full((1, 2), value if layer_value is None else layer_value, np.float32)
    return {"bias": np.full(2, value, np.float32), "layers": [layer]}


@functools.cache
def used_state(scale="dynamic", accumulate=2):
    """A skipped step, a good one, and with accumulation the first call of a third."""
    tx = mpo.loss_scaled(optax.trace(decay=0.5), SCALES[scale], accumulate)
    update, state = jax.jit(tx.update), tx.init(PARAMS)
    for call in [grads(1, np.nan)] * accumulate + [grads(512)] * accumulate + [grads(1024)]:
        _, state = update(call, state)
    return tx, update, state


def through_flax(state, target, _):
    return serialization.from_bytes(target, serialization.to_bytes(state))


def through_pickle(state, *_):
    return pickle.loads(pickle.dumps(state))


def through_orbax(state, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", jax.tree.map(ocp.utils.to_shape_dtype_struct, target))


@pytest.mark.parametrize("round_trip", [through_flax, through_pickle, through_orbax])
@pytest.mark.parametrize(("scale", "accumulate"), [("dynamic", 2), ("static", 1), ("none", 1)])
def test_a_restored_state_continues_bit_for_bit(round_trip, scale, accumulate, tmp_path):
    tx, update, state = used_state(scale, accumulate)
    restored = round_trip(state, tx.init(PARAMS), tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    assert mpo.stats(restored) == mpo.stats(state)
    assert bits(update(grads(3), restored)) == bits(update(grads(3), state))


def test_the_documented_paths():
    leaves = jax.tree.leaves_with_path(used_state()[2])
    assert {
        jax.tree_util.keystr(path, simple=True, separator="/"): str(leaf.dtype) for path, leaf in leaves
    } == {
        "loss_scale/loss_scale": "float32",
        "loss_scale/counter": "int32",
        "inner_state/trace/bias": "float32",
        "inner_state/trace/layers/0": "float32",
        "window/calls": "int32",
        "window/mean_grads/bias": "float32",
        "window/mean_grads/layers/0": "float32",
        "skipped": "int32",
        "consecutive_skips": "int32",
        "grad_norm": "float32",
        "stuck": "bool",
        "nonfinite": "bool",
        "leaf_paths": "uint8",
    }


@pytest.mark.parametrize("suffix", ["msgpack", "pickle"])
def test_a_state_saved_by_the_first_version_opens_and_continues(suffix):
    tx, update, _ = used_state()
    saved = (FIXTURES / f"loss_scaled_state.{suffix}").read_bytes()
    state = pickle.loads(saved) if suffix == "pickle" else serialization.from_bytes(tx.init(PARAMS), saved)
    assert mpo.stats(state) == mpo.Stats(256, 1, 0, 4, ("layers/0",), False)
    # The window's mean of 4 and 8, plus half the momentum of 2.
    updates, state = update(grads(2048), state)
    assert bits(updates) == bits(grads(7))
    assert state.loss_scale.counter == 2
    assert state.loss_scale.adjust(False).loss_scale == 128

"""`loss_scaled` inside each framework's own training loop: a good step, then one that overflows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training.train_state import TrainState

import mp_core as mp
import mp_core.optax as mpo
from tests.support.backends import needs_nnx
from tests.support.training import assert_trees_close, bits

GOOD = np.float32([1, 2, 3])
BAD = np.float32([1, np.inf, 3])

pytestmark = pytest.mark.parametrize("accumulate", [1, 2])


def optimizer(accumulate):
    # With momentum and no normalisation, a gradient that was left scaled would show.
    return mpo.loss_scaled(optax.sgd(0.5, momentum=0.9), mp.DynamicLossScale(), accumulate)


def test_flax_train_state(accumulate):
    @jax.jit
    def step(state, x):
        grads = jax.grad(lambda params: mpo.scale_backward(state.apply_fn(params, x).sum(), state))(
            state.params
        )
        return state.apply_gradients(grads=grads)

    layer = linen.Dense(1, kernel_init=linen.initializers.ones)
    state = TrainState.create(
        apply_fn=layer.apply, params=layer.init(jax.random.key(0), GOOD), tx=optimizer(accumulate)
    )
    for x in [GOOD] * accumulate + [BAD] * accumulate:
        state = step(state, x)
    assert_trees_close(state.params["params"]["kernel"][:, 0], 1 - GOOD / 2)
    assert (mpo.stats(state).scale, mpo.stats(state).nonfinite_paths) == (2**14, ("params/kernel",))


@needs_nnx
def test_nnx_optimizer(accumulate):
    from flax import nnx

    @nnx.jit
    def step(layer, opt, x):
        opt.update(layer, nnx.grad(lambda layer: mpo.scale_backward(layer(x).sum(), opt))(layer))

    layer = nnx.Linear(3, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    opt = nnx.Optimizer(layer, optimizer(accumulate), wrt=nnx.Param)
    for x in [GOOD] * accumulate + [BAD] * accumulate:
        step(layer, opt, x)
    assert_trees_close(layer.kernel[:, 0], 1 - GOOD / 2)
    assert (mpo.stats(opt).scale, mpo.stats(opt.opt_state).nonfinite_paths) == (2**14, ("kernel",))

    resumed = nnx.Optimizer(layer, optimizer(accumulate), wrt=nnx.Param)
    nnx.update(resumed, nnx.to_pure_dict(nnx.state(opt)))
    assert mpo.stats(resumed) == mpo.stats(opt)


class Layer(eqx.Module):
    weight: jax.Array
    order: jax.Array
    activation: object

    def __call__(self, x):
        return self.activation(self.weight @ x[self.order])


@pytest.mark.parametrize("is_parameter", [eqx.is_inexact_array, eqx.is_array])
def test_equinox(accumulate, is_parameter):
    @eqx.filter_jit
    def step(layer, state, x):
        grads = eqx.filter_grad(lambda layer: mpo.scale_backward(layer(x), state))(layer)
        updates, state = tx.update(grads, state, layer)
        return eqx.apply_updates(layer, updates), state

    layer, tx = Layer(jnp.ones(3), jnp.arange(3), jax.nn.relu), optimizer(accumulate)
    state = tx.init(eqx.filter(layer, is_parameter))
    for x in [GOOD] * accumulate + [BAD] * accumulate:
        layer, state = step(layer, state, x)
    assert bits((layer.weight, layer.order)) == bits((1 - GOOD / 2, jnp.arange(3)))
    assert (mpo.stats(state).scale, mpo.stats(state).nonfinite_paths) == (2**14, ("weight",))

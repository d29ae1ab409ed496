"""`autocast` writes changes to NNX variables back to the caller's model."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mp_core as mp
from tests.support.accuracy import normal

X = normal(0, (4, 8), np.float32)
NEAR_5000 = 5000 + normal(2, (16, 8), np.float32, scale=100)


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        self.last = nnx.Variable(jnp.zeros((16, 8)))

    def __call__(self, x):
        self.last[...] = x @ jnp.eye(8)
        return self.dropout(self.norm(self.last[...]))


CALLS = {
    "module": lambda model, x: mp.autocast(model, "c=f16")(x),
    "argument": lambda model, x: mp.autocast(lambda x, model: model(x), "c=f16")(x, model=model),
    "bound method": lambda model, x: mp.autocast(model.__call__, "c=f16")(x),
    "partial": lambda model, x: mp.autocast(functools.partial(Net.__call__, model), "c=f16")(x),
    "under nnx.jit": nnx.jit(lambda model, x: mp.autocast(model, "c=f16")(x)),
    "over nnx.jit": lambda model, x: mp.autocast(nnx.jit(Net.__call__), "c=f16")(model, x),
}


@pytest.mark.parametrize("how", CALLS)
def test_nnx_variables_are_written_back(how):
    model, plain, x = Net(), Net(), np.round(NEAR_5000 / 4) * 4
    for _ in range(2):
        np.testing.assert_allclose(CALLS[how](model, x), plain(x), atol=1e-2)
    for get in (lambda m: m.norm.mean, lambda m: m.norm.var, lambda m: m.last):
        np.testing.assert_allclose(get(model)[...], get(plain)[...], rtol=1e-3, strict=True)


def test_a_shared_nnx_variable_stays_shared():
    def bump(a, b):
        a[...] += 1
        b[...] *= 10

    count = nnx.Variable(jnp.ones(()))
    mp.autocast(bump, "c=f16")(count, count)
    assert count[...] == 20


def test_a_new_nnx_variable_is_refused_and_not_lost():
    with pytest.raises(ValueError, match=r"created the NNX variable \.seen"):
        mp.autocast(lambda model, x: setattr(model, "seen", nnx.Variable(x)), "c=f16")(Net(), X)

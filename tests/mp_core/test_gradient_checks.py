"""The gradient checks miss nothing, raise no false alarm, and compile to code of linear size."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mp_core as mp
import mp_core.optax as mpo

NAN = np.float32([1, np.nan])


@dataclasses.dataclass
class Plain:
    w: object


@dataclasses.dataclass(slots=True)
class Slotted:
    w: object


class CustomDict(dict):
    pass


@pytest.mark.parametrize("op", [mp.all_finite, mp.grad_stats, lambda tree: mp.unscale_and_check(tree, 2.0)])
def test_arrays_in_an_object_that_is_not_a_pytree_are_refused(op):
    nested = Plain({"layers": [Slotted(np.ones(2))]})
    for hidden in (
        Plain(NAN),
        Plain(np.nan),
        Slotted(NAN),
        CustomDict(w=NAN),
        types.SimpleNamespace(w=NAN),
        nested,
    ):
        with pytest.raises(TypeError, match=f"{type(hidden).__name__} is not a pytree"):
            op(hidden)
    with pytest.raises(TypeError, match=r"the Plain at \['b'\]"):
        op({"a": np.ones(2), "b": Plain(NAN)})


def test_settings_and_functions_are_still_ignored():
    cyclic = Plain(None)
    cyclic.w = [cyclic]
    tree = [
        np.ones(2),
        Plain(1e-6),
        Plain(np.arange(2)),
        cyclic,
        jax.nn.relu,
        "name",
        mp.get_policy("bf16"),
        3,
    ]
    assert mp.all_finite(tree)


@pytest.mark.parametrize("size", [1.0, 1e30])
def test_finite_gradients_raise_nothing_under_the_debug_flags(size):
    grads = {"w": jnp.array([3 * size, 4 * size])}
    tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale(1.0))
    with jax.debug_infs(True), jax.debug_nans(True):
        assert mp.grad_stats(grads).norm == pytest.approx(5 * size)
        assert mp.all_finite(grads) and mp.unscale_and_check(grads, 2.0)[1]
        assert mpo.stats(tx.update(grads, tx.init(grads))[1]).grad_norm == pytest.approx(5 * size)


@pytest.mark.slow
def test_the_compiled_update_grows_linearly_with_the_number_of_leaves():
    def instructions(leaves):
        tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale())
        grads = [np.ones(8 + i, np.float32) for i in range(leaves)]
        return jax.jit(tx.update).lower(grads, tx.init(grads)).compile().as_text().count(" = ")

    assert instructions(24) < 3.2 * instructions(8)

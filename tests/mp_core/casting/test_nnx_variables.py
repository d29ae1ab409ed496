"""`autocast` writes changes to NNX variables back to the caller's model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx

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


@pytest.mark.parametrize("transform", [lambda fn: fn, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("is_pytree", [True, False])
def test_a_sown_variable_is_kept(transform, is_pytree):
    class Model(nnx.Module, pytree=is_pytree):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", 2 * x)

    model = Model()
    for _ in range(2):
        transform(mp.autocast(lambda model, x: model(x), "c=f16"))(model, X)
    np.testing.assert_array_equal(nnx.pop(model, nnx.Intermediate)["seen"].get_value(), [2 * X] * 2)


def test_a_module_may_refer_to_its_parent():
    class Node(nnx.Module, pytree=False):
        def __init__(self, parent=None):
            self.parent, self.count = parent, nnx.Variable(jnp.zeros(()))
            self.child = Node(self) if parent is None else None

    def bump(root):
        root.child.parent.count[...] += 1

    mp.autocast(bump, "c=f16")(root := Node())
    assert root.count[...] == 1 and root.child.parent is root


class Stateful(nnx.Module):
    def __init__(self):
        self.totals = nnx.Variable({"calls": jnp.zeros(()), "rows": [jnp.zeros(8)]})
        self.array = jnp.zeros(8)
        self.data = nnx.data({"last": jnp.zeros(8)})
        self.cache = nnx.data(None)
        self.history = nnx.List([jnp.zeros(8)])
        self.label = "new"


def update_a_dict_in_a_variable(model, row):
    totals = model.totals.get_raw_value()
    totals["calls"] += 1
    totals["rows"][0] += row


UPDATES = {
    "a dict in a variable": update_a_dict_in_a_variable,
    "a variable's metadata": lambda model, row: model.totals.set_metadata(tag="seen"),
    "an array": lambda model, row: setattr(model, "array", model.array + row),
    "a data field": lambda model, row: setattr(model, "data", {"last": model.data["last"] + row}),
    "inside a data field": lambda model, row: model.data.update(last=model.data["last"] + row),
    "a field that was None": lambda model, row: setattr(model, "cache", row),
    "a new array": lambda model, row: setattr(model, "extra", row),
    "a list": lambda model, row: model.history.append(row),
    "a static field": lambda model, row: setattr(model, "label", model.label + "!"),
    "a deletion": lambda model, row: vars(model).pop("array", None),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("around", [lambda fn: fn, nnx.jit], ids=["eager", "under nnx.jit"])
def test_every_change_is_kept_as_in_a_plain_call(name, around):
    if name == "a variable's metadata":
        around = lambda fn: fn  # noqa: E731  # nnx.jit itself drops that change.

    def step(models, x):
        for model in models:  # Both are one module.
            UPDATES[name](model, (x @ jnp.eye(8))[0])

    model, plain, x = Stateful(), Stateful(), np.round(X * 4)
    variable = model.totals
    for _ in range(2):
        around(mp.autocast(step, "c=bf16"))([model, model], x)
        step([plain, plain], jnp.asarray(x))
    assert model.totals is variable and jax.tree.structure(model) == jax.tree.structure(plain)
    assert jax.tree.structure(model) != jax.tree.structure(Stateful()) or any(
        map(np.any, jax.tree.leaves(model))
    )
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), model, plain)


@pytest.mark.parametrize("name", ["a dict in a variable", "an array"])
def test_a_module_from_outside_a_jit_can_be_read_but_not_changed(name):
    model = Stateful()
    assert jax.jit(lambda x: mp.autocast(lambda model: model.array.sum() + x, "c=bf16")(model))(2.0) == 2
    with pytest.raises(errors.TraceContextError):
        jax.jit(lambda row: mp.autocast(UPDATES[name], "c=bf16")(model, row))(X[0])
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))


class Counted(nnx.Module):
    def __init__(self):
        self.first = self.second = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        self.calls = nnx.Variable(jnp.zeros(()))


def counted_step(model, x):
    model.calls[...] += 1
    return model, model.second(model.first(x))


def test_a_module_that_is_returned_is_the_callers_own_and_is_not_cast():
    model, step = Counted(), mp.autocast(counted_step, "c=bf16,o=f16")
    returned, y = step(model, X)
    assert returned is model and model.first is model.second
    assert (y.dtype, model.first.kernel.dtype, model.calls.dtype) == (jnp.float16, jnp.float32, jnp.float32)
    nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))(model, X)
    assert model.calls[...] == 1 + len(X)


def test_a_new_module_that_is_returned_keeps_what_it_shares():
    def build(old):
        new = Counted()
        new.calls = old.calls
        return new, new.first

    old = Counted()
    new, first = mp.autocast(build, "c=bf16")(old)
    assert new.first is new.second is first and new.calls is old.calls
    np.testing.assert_array_equal(first.kernel[...], old.first.kernel[...])


def test_explain_of_a_stateful_module_says_to_pass_it_as_an_argument():
    with pytest.raises(errors.TraceContextError, match="Pass the module as an argument"):
        mp.explain(mp.autocast(Net(), "c=bf16"), NEAR_5000)
    assert mp.explain(mp.autocast(lambda model, x: model(x), "c=bf16"), Net(), NEAR_5000).rows

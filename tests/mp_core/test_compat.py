"""Each test fails if JAX or Haiku changes a private detail that `mp_core.compat` reads.

Most of those functions would otherwise go on returning False, and autocast would change without an error.
"""

import itertools

import haiku as hk
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.extend.core import jaxprs_in_params

from mp_core import compat

X = np.eye(3, dtype=np.float32) + 1


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body)


def traced(fn, primitive):
    found = [eqn for eqn in equations(jax.make_jaxpr(fn)(X).jaxpr) if eqn.primitive.name == primitive]
    assert found
    return found


def answers(question, transform):
    """What `question` returns for the argument of a function that runs under `transform`."""
    seen = []

    def fn(x):
        seen.append(question(x))
        return x * 2

    transform(fn)(jnp.ones(()))
    return set(seen)


def mapped(fn):
    return lambda x: jax.vmap(fn)(x[None])[0]


def scanned(fn):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=2)[0]


def test_only_untransformed_code_is_eager():
    assert compat.is_eager()
    for transform in (jax.jit, jax.grad, mapped):
        assert answers(lambda _: compat.is_eager(), transform) == {False}


@pytest.mark.parametrize(
    ("transform", "depth"),
    [
        (jax.jit, 0),
        (scanned, 1),
        (lambda fn: scanned(mapped(scanned(fn))), 2),
        (lambda fn: lambda x: lax.fori_loop(0, 2, lambda _, x: fn(x), x), 1),
        (lambda fn: lambda x: lax.while_loop(lambda x: x < 3, fn, x), 1),
    ],
)
def test_loops_are_counted(transform, depth):
    assert answers(lambda _: compat.loop_depth(), transform) == {depth}


def test_a_tracer_stands_for_its_variable():
    atoms = []
    jaxpr = jax.make_jaxpr(lambda x: (y := jnp.sin(x), atoms.append(compat.jaxpr_atom(y)))[0])(X).jaxpr
    assert atoms == [jaxpr.eqns[0].outvars[0]]
    assert compat.jaxpr_atom(jnp.ones(2)) is None


def test_named_scopes_are_told_from_transformations():
    fn = jax.named_scope("transpose")(jax.named_scope("inner")(lambda x: jnp.sin(x @ x).sum()))
    forward, *backward = traced(jax.grad(lambda x: mapped(fn)(x)), "dot_general")
    assert len(backward) == 2
    assert all(compat.named_scopes(eqn) == ["transpose", "inner"] for eqn in (forward, *backward))
    assert not compat.is_transposed(forward)
    assert all(map(compat.is_transposed, backward))


def is_from_routine(eqn):
    return any(map(compat.holds_numerical_routines, compat.calling_files(eqn)))


@pytest.mark.parametrize(
    "routine",
    [
        jnp.linalg.pinv,
        jax.scipy.linalg.expm,
        lambda x: jnp.polyfit(x[0], x[1], 1),
        lambda x: jax.scipy.sparse.linalg.cg(x, x[0])[0],
        lambda x: odeint(lambda y, _: -y, x, jnp.arange(2.0)),
    ],
)
def test_the_products_of_numerical_routines_are_recognised(routine):
    def unrecognised(jaxpr):
        # Autocast does not enter a call that a routine makes.
        for eqn in itertools.filterfalse(is_from_routine, jaxpr.eqns):
            yield eqn.primitive.name
            for body in jaxprs_in_params(eqn.params):
                yield from unrecognised(body)

    assert traced(routine, "dot_general")
    assert "dot_general" not in unrecognised(jax.make_jaxpr(routine)(X).jaxpr)


def test_other_products_are_not_taken_for_those_of_routines():
    found = traced(lambda x: jnp.einsum("ij,jk", x @ x, jnp.tensordot(x, x, 1)), "dot_general")
    assert not any(map(is_from_routine, found))
    assert all(__file__ in compat.calling_files(eqn) for eqn in found)


def test_the_custom_derivative_of_softmax_is_told_from_others():
    @jax.custom_jvp
    def _softmax(x):
        return x

    _softmax.defjvps(lambda tangent, *_: tangent)
    with jax.softmax_custom_jvp(True):
        found = traced(lambda x: _softmax(jax.nn.relu(jax.nn.softmax(x))), "custom_jvp_call")
    assert list(map(compat.is_softmax, found)) == [True, False, False]


def test_a_forward_rule_may_close_over_a_tracer_of_its_own_trace():
    def fn(x):
        gate, custom = jnp.sin(x), jax.custom_vjp(lambda h: h)
        custom.defvjp(lambda h: (h, h * gate), lambda saved, g: (g * saved,))
        return custom(x)

    (eqn,) = traced(fn, "custom_vjp_call")
    compat.allow_closures_in_forward_rule(eqn)
    _, constants = eqn.params["fwd_jaxpr_thunk"].call_wrapped(True)
    assert [compat.jaxpr_atom(x).aval.shape for x in constants] == [X.shape]


def test_haikus_state_passes_through_a_transformation():
    def count():
        hk.set_state(
            "calls", hk.get_state("calls", (), init=jnp.zeros) + hk.get_parameter("step", (), init=jnp.ones)
        )

    model = hk.transform_with_state(lambda: compat.with_haiku_state(lambda body: jax.jit(body)(), count))
    assert model.apply(*model.init(jax.random.key(0)), None)[1] == {"~": {"calls": 1}}


def test_haikus_frames_and_lifts():
    def inner():
        assert compat.haiku_frames()[:-1] == outer_frames

    def model():
        outer_frames.extend(compat.haiku_frames())
        hk.lift(hk.transform(inner).init, name="lifted")(None)

    def record_prefix(method, args, kwargs, context):
        prefixes.add(compat.haiku_lift_prefix(context.module) if context.method_name == "__call__" else None)
        return method(*args, **kwargs)

    outer_frames, prefixes = [], set()
    with hk.intercept_methods(record_prefix):
        hk.transform(model).init(jax.random.key(0))
    assert len(outer_frames) == 1
    assert prefixes == {None, "lifted"}

"""`with_sharding_constraint` inside a norm or attention: they are fused, and stay sharded as written."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.lax import with_sharding_constraint

import mp_core as mp
from tests.support.fusion import F16_ROUNDINGS, arrays, assert_fused
from tests.support.meshes import AUTO, make_mesh
from tests.support.programs import equations

ROWS, HEADS = P("data", None, "model"), P("data", "model")


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(make_mesh(AUTO)):
        yield


def constraining(places):
    return lambda name, x, spec: with_sharding_constraint(x, spec) if name in places.split() else x


def layer_norm(at, x, scale):
    x = at("x", x, ROWS)
    centred = at("centred", x - at("mean", x.mean(-1, keepdims=True), P("data")), ROWS)
    variance = at("squares", centred * centred, ROWS).mean(-1, keepdims=True)
    return at("normalized", centred * jax.lax.rsqrt(variance + 1e-5), ROWS) * at("scale", scale, P())


def attention(at, q, k, v):
    k, v = (at("repeated", jnp.repeat(x, 2, 2), ROWS) for x in (k, v))
    scores = at("scores", jnp.einsum("bthd,bshd->bhts", at("query", q * 0.25, ROWS), k), HEADS)
    masked = at("masked", jnp.where(at("mask", jnp.tri(6, dtype=bool), P()), scores, -1e9), HEADS)
    return jnp.einsum("bhts,bshd->bthd", at("weights", jax.nn.softmax(masked), HEADS), v)


NORM_ARGS, ATTENTION_ARGS = arrays((2, 6, 16), (16,)), arrays((2, 6, 2, 8), *[(2, 6, 1, 8)] * 2)


def test_a_norm_with_constraints_everywhere():
    at = constraining("x centred mean squares normalized scale")
    assert_fused("layer_norm", lambda *args: layer_norm(at, *args), *NORM_ARGS)


def test_attention_with_constraints_everywhere():
    at = constraining("repeated query scores mask masked weights")
    assert_fused("dot_product_attention", lambda *a: attention(at, *a), *ATTENTION_ARGS, bound=F16_ROUNDINGS)


@pytest.mark.parametrize(
    "layer, args, place, spec",
    [
        (layer_norm, NORM_ARGS, "x", ROWS),
        (layer_norm, NORM_ARGS, "normalized", ROWS),
        (attention, ATTENTION_ARGS, "query", P("data", None, "model", None)),
        (attention, ATTENTION_ARGS, "weights", P("data", None, "model", P.UNCONSTRAINED)),
    ],
)
def test_the_constraint_of_an_array_that_is_fused_away_moves_to_the_operand(layer, args, place, spec):
    fn = mp.autocast(lambda *args: layer(constraining(place), *args), "c=bf16")
    constraints = [eqn for eqn in equations(fn, *args) if eqn.primitive.name == "sharding_constraint"]
    assert all(eqn.outvars[0].aval.shape != (2, 2, 6, 6) for eqn in constraints)
    assert spec in [
        eqn.params["sharding"].spec for eqn in constraints if eqn.outvars[0].aval.shape == args[0].shape
    ]

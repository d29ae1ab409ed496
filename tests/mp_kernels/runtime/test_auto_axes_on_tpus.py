"""Under Auto mesh axes, a TPU kernel runs only where the program states its operands' shardings."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.lax import with_sharding_constraint
from jax.sharding import AbstractMesh, NamedSharding

import mp_core as mp
from mp_kernels.core.chips import CHIPS
from mp_kernels.runtime import auto_axes
from tests.support.accuracy import assert_same, normal
from tests.support.backends import BF16, F32
from tests.support.meshes import AUTO, EXPLICIT, make_mesh, run, sharded_as
from tests.support.tracing import with_gradients


def _constrained(x, spec=None):
    return with_sharding_constraint(x * 2, spec or P("data"))


def _in_jit_with_shardings(x):
    return jax.jit(mp.rms_norm, in_shardings=jax.typeof(x).sharding.update(spec=P("model")))(x * 2)


def _written_out(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


ON_A_TPU = {
    # A program, and whether it states the sharding of the norm's operand.
    "an argument": (mp.rms_norm, True),
    "a cast argument": (lambda x: mp.rms_norm(x.astype(BF16)), True),
    "a computed operand": (lambda x: mp.rms_norm(x * 2), False),
    "a constraint": (lambda x: mp.rms_norm(_constrained(x)), True),
    "an open constraint": (lambda x: mp.rms_norm(_constrained(x, P("data", P.UNCONSTRAINED))), False),
    "an uneven constraint": (lambda x: mp.rms_norm(_constrained(x[1:])), False),
    "split rows": (lambda x: mp.rms_norm(_constrained(x, P(None, "model"))), False),
    "a nested jit": (lambda x: jax.jit(mp.rms_norm)(x) + 1, False),
    "a nested jit with shardings": (_in_jit_with_shardings, True),
    "a checkpoint": (lambda x: jax.checkpoint(mp.rms_norm)(x) + 1, False),
    "a scan": (
        lambda x: jax.lax.scan(lambda h, _: (mp.rms_norm(_constrained(h)), None), x, length=2)[0],
        True,
    ),
    "autocast": (mp.autocast(lambda x: _written_out(_constrained(x)), "c=bf16"), True),
    "a partly manual shard_map": (
        jax.shard_map(
            lambda x: mp.rms_norm(_constrained(x, P("model"))),
            in_specs=P("data"),
            out_specs=P("data"),
            axis_names={"data"},
        ),
        True,
    ),
}


@pytest.mark.parametrize("name", ON_A_TPU)
def test_a_tpu_kernel_runs_where_the_sharding_is_stated_and_explain_agrees(name):
    fn, is_stated = ON_A_TPU[name]
    device = CHIPS["v5e"].abstract_mesh().abstract_device
    mesh = AbstractMesh((2, 2), ("data", "model"), (AUTO, AUTO), abstract_device=device)
    x = jax.ShapeDtypeStruct((64, 128), F32, sharding=NamedSharding(mesh, P("data")))
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(fn).trace(x).lower(lowering_platforms=("tpu",)).as_text()
        (row,) = mp.explain(fn, x, target="v5e").rows
    assert ("tpu_custom_call" in text, row.backend == "mosaic_tpu") == (is_stated, is_stated)
    assert auto_axes.TARGET not in text


@pytest.mark.parametrize("kinds", [(AUTO,), (EXPLICIT, AUTO)], ids=["auto", "mixed"])
def test_tpu_kernels_give_the_unsharded_values(kinds):
    def norm(x, scale, backend):
        return mp.rms_norm(x, scale, backend=backend, interpret=backend != "jnp")

    args = normal(0, (16, 128), F32), normal(1, (16, 128), F32), normal(2, (128,), F32)
    mesh, spec = make_mesh(*kinds), P(("data", "model"))
    fn = with_gradients(functools.partial(norm, backend="mosaic_tpu"))
    results, moved, kernels = run(mesh, fn, args, (spec, spec, P()))
    assert kernels == {("rms_norm", "mosaic_tpu"), ("rms_norm_bwd", "mosaic_tpu")}
    assert set(moved) == {"all-reduce"} and sharded_as(results[0], mesh, spec)
    assert_same(results, with_gradients(functools.partial(norm, backend="jnp"))(*args), bound=1e-5)


def test_a_required_tpu_kernel_names_the_ways_out():
    def fn(x):
        return mp.rms_norm(x * 2, backend="mosaic_tpu", interpret=True)

    with pytest.raises(mp.UnsupportedError, match=r"(?s)Auto.*with_sharding_constraint.*Explicit.*shard_map"):
        run(make_mesh(AUTO), fn, (np.ones((8, 128), BF16),), (P("data"),))

"""The library's wrapper makes the Mosaic GPU interpreter a pure function that raises on a race."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.backends.mosaic_gpu import interpreter
from tests.support import hopper
from tests.support import kernel_cases as cases
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import Backend

pytestmark = hopper.needs_mosaic_gpu

X = np.arange(128, dtype=np.float32)


def double(x, forget=None):
    return interpreter.interpret(hopper.copy_through_shared_memory, (forget,), x)[0]


def test_it_has_no_effects_and_runs_under_scan_and_checkpoint():
    def eight_times(x):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(double)(x), None), x, length=3)[0]

    assert not jax.make_jaxpr(eight_times)(X).effects
    np.testing.assert_array_equal(jax.jit(eight_times)(X), 8 * X)


def test_independent_kernels_do_not_share_memory():
    many = jax.jit(lambda x: [double(x + i) for i in range(4)])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda i: np.asarray(many(X * i)), range(6)))
    np.testing.assert_array_equal(results, [[2 * (X * i + j) for j in range(4)] for i in range(6)])


def test_every_device_can_wait_for_a_kernel_of_three_warpgroups_at_once():
    # The CPU client needs a spare thread to copy operands this large, and callbacks could occupy them all.
    a, b = normal(0, (4 * 128, 512), jnp.bfloat16), normal(1, (512, 128), jnp.bfloat16)
    mesh = jax.make_mesh(
        (4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4]
    )

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    def product(a, b):
        return mp.matmul(a, b, backend="mosaic_gpu", interpret=True)

    assert_accurate(Backend("mosaic_gpu", interpret=True).run("matmul", product, a, b), f64(a) @ f64(b))


@pytest.mark.parametrize("forget", [pytest.param("wait", marks=pytest.mark.slow), "commit"])
def test_a_race_raises_and_the_next_kernel_is_unharmed(forget):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        jax.jit(double, static_argnums=1)(X, forget).block_until_ready()
    np.testing.assert_array_equal(double(X), 2 * X)


@pytest.mark.slow
def test_a_worker_that_died_is_replaced():
    double(X).block_until_ready()
    process = interpreter._worker._process
    process.kill()
    process.wait()
    np.testing.assert_array_equal(double(X), 2 * X)


def test_the_callers_settings_do_not_matter():
    problem = cases.norm(8, 128)
    arrays = cases.operands(problem)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        lowered = jax.jit(hopper.kernel(problem, interpret=True)).lower(*arrays)
        cases.assert_right(problem, arrays, lowered.compile()(*arrays))
    assert "rms_norm_mosaic_gpu" in lowered.as_text(debug_info=True)

"""The ambient policy and backend, and who beats whom."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jmp
import numpy as np
import pytest

import mp_core as mp
from tests.support.backends import BF16, F16, F32, GPU_BACKEND, kernels_in

X = np.ones((4, 4), F32)


@pytest.fixture(autouse=True)
def no_global_policy_afterwards():
    yield
    mp.set_global_policy(None)


def test_an_argument_beats_a_scope_which_beats_the_global_default():
    assert mp.matmul(X, X).dtype == F32
    mp.set_global_policy("mixed_float16")
    assert mp.matmul(X, X).dtype == F16
    with mp.use_policy("c=bf16"):
        assert mp.matmul(X, X).dtype == BF16
        assert mp.matmul(X, X, policy=jmp.get_policy("c=f16")).dtype == F16
        with mp.use_policy(None):
            assert mp.current_policy() is None
        assert mp.current_policy() == mp.get_policy("c=bf16")
    mp.set_global_policy(None)
    assert mp.current_policy() is None


def test_a_compiled_function_follows_a_change():
    fn = jax.jit(mp.rms_norm)
    assert fn(X).dtype == F32
    with mp.use_policy("c=bf16"):
        assert fn(X).dtype == BF16
    mp.set_global_policy("c=f16")
    assert fn(X).dtype == F16
    with mp.use_policy("c=bf16"), mp.use_backend("mosaic_tpu", interpret=True):
        assert kernels_in(fn.lower(X).as_text(debug_info=True)) == {("rms_norm", "mosaic_tpu")}


def test_a_scope_decorates_a_function_that_calls_itself_and_ends_on_an_error():
    @mp.use_policy("c=bf16")
    def recurse(depth):
        if depth == 0:
            raise KeyError(str(mp.current_policy()))
        recurse(depth - 1)

    with pytest.raises(KeyError, match="c=bf16"):
        recurse(2)
    assert mp.current_policy() is None


def test_other_threads_see_the_global_policy_but_not_a_scope():
    mp.set_global_policy("c=f16")
    with mp.use_policy("c=bf16"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(mp.current_policy).result() == mp.get_policy("c=f16")


def test_the_backward_pass_keeps_what_the_forward_pass_read():
    def loss(x):
        with mp.use_policy("c=bf16"), mp.use_backend("mosaic_tpu", interpret=True):
            return mp.matmul(x, x).astype(F32).sum()

    with mp.use_policy("c=f16"):
        rows = mp.explain(jax.grad(loss), X).rows
    assert [(row.op, row.backend) for row in rows] == [("matmul", "mosaic_tpu")] + [
        ("matmul_bwd", "mosaic_tpu")
    ] * 2
    assert {row.operands for row in rows} == {"bfloat16[4, 4] bfloat16[4, 4]"}


def test_precision_is_read_when_the_op_is_called():
    def fn(x):
        with jax.default_matmul_precision("highest"):
            return mp.matmul(x, x)

    assert "HIGHEST" in jax.jit(fn).lower(X).as_text()
    assert "HIGHEST" in jax.jit(lambda x: mp.matmul(x, x, precision="highest")).lower(X).as_text()
    assert "HIGHEST" not in jax.jit(mp.matmul).lower(X, X).as_text()


def test_backend_and_interpret_are_resolved_separately():
    def backend_of(**options):
        return mp.explain(lambda x: mp.rms_norm(x, **options), X).rows[0].backend

    with mp.use_backend(GPU_BACKEND, interpret=True):
        assert backend_of() == GPU_BACKEND
        assert backend_of(backend="mosaic_tpu") == "mosaic_tpu"
        assert backend_of(backend="jnp") == "jnp"
    with mp.use_backend("mosaic_tpu"):
        assert backend_of(interpret=True) == "mosaic_tpu"


@pytest.mark.parametrize("backend", [None, "auto", "jnp"])
def test_interpret_needs_a_kernel_backend(backend):
    with pytest.raises(ValueError, match=r"rms_norm.*'triton', 'mosaic_gpu', 'mosaic_tpu'"):
        mp.rms_norm(X, backend=backend, interpret=True)
    with pytest.raises(ValueError, match=r"use_backend.*'triton', 'mosaic_gpu', 'mosaic_tpu'"):
        mp.use_backend(backend, interpret=True)

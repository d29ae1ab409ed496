"""Run by CI outside the checkout, where only the wheel and its run-time dependencies are installed."""

import importlib.resources
import importlib.util

import jax
import jax.numpy as jnp

import mp_core as mp
from mp_kernels.compat import HAS_PALLAS_TRITON

assert "site-packages" in mp.__file__
assert importlib.util.find_spec("optax") is None
for package in ("mp_core", "mp_kernels"):
    assert (importlib.resources.files(package) / "py.typed").is_file()


def loss(w):
    return mp.rms_norm(mp.matmul(w, w), w[0]).astype(jnp.float32).sum()


for backend in ("auto", "mosaic_gpu", "mosaic_tpu", *["triton"] * HAS_PALLAS_TRITON):
    with mp.use_policy("c=bf16"), mp.use_backend(backend, interpret=backend != "auto"):
        w = jnp.ones((128, 128))
        expected = "jnp" if backend == "auto" else backend
        assert {row.backend for row in mp.explain(jax.grad(loss), w).rows} == {expected}
        gradient, finite = mp.unscale_and_check(jax.grad(loss)(w), 2)
        assert finite
        assert abs(gradient[0, 0] - 64) < 0.01
print("The installed wheel works.")

"""Which kernel backends this JAX and a given chip can run, according to `mp.explain`."""

from typing import Any, cast

import jax
import jax.numpy as jnp

import mp_core as mp
from mp_core.inspection.explain import Target
from mp_core.scope import Backend

KERNEL_BACKENDS = ("triton", "mosaic_gpu", "mosaic_tpu")


def refusal(
    backend: str, *, interpret: bool = False, target: str | None = None, dtype: Any = jnp.bfloat16
) -> str | None:
    """Why the backend can't run a simple op on `target` (by default, this device). None if it can."""
    x = jax.ShapeDtypeStruct((16, 8, 128) if backend == "cudnn" else (1024, 1024), dtype)

    def op(x: jax.Array) -> jax.Array:
        return mp.dot_product_attention(x, x, x) if backend == "cudnn" else mp.rms_norm(x)

    with mp.use_backend(cast(Backend, backend), interpret=interpret):
        (row,) = mp.explain(op, x, target=cast(Target | None, target)).rows
    return None if row.backend == backend else row.reason


def native_backends(target: str | None = None) -> list[str]:
    """The kernel backends that `target` (by default, this device) runs without an interpreter."""
    return [backend for backend in KERNEL_BACKENDS if refusal(backend, target=target) is None]


def quickest_interpreted_backend() -> str:
    """Mosaic GPU is never the answer: its interpreter simulates every memory access on the host."""
    return "triton" if refusal("triton", interpret=True) is None else "mosaic_tpu"

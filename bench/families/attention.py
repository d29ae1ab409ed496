"""`dot_product_attention`, value and gradients, against XLA's form of `jax.nn.dot_product_attention`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.workload import TOLERANCES, Workload, Workloads, op_workload, shaped

ORDER = 26

# The keyword arguments of each variant, given the batch size and the length. Together they reach every way in
# which cuDNN is called. Under the mask, the first sequence has fully masked rows.
_VARIANTS: dict[str, Callable[[int, int], dict[str, Any]]] = {
    "causal": lambda batch, length: {"is_causal": True},
    "window": lambda batch, length: {"is_causal": True, "local_window_size": (length // 4, 0)},
    "lengths": lambda batch, length: dict.fromkeys(
        ("query_seq_lengths", "key_value_seq_lengths"),
        jnp.arange(batch, dtype=jnp.int32) * (length // batch) + 3,
    ),
    "masked": lambda batch, length: {
        "is_causal": True,
        "bias": jnp.linspace(0, 4, length),
        "mask": (jnp.arange(length) >= jnp.arange(batch)[::-1, None] * 5)[:, None, None],
    },
}


def for_compile() -> Workloads:
    return {
        f"attention-{length}": functools.partial(workload, "causal", 2, length) for length in (1024, 8192)
    }


def for_ops(platform: str, quick: bool) -> Workloads:
    return _named(["causal"], *((1, 512) if platform == "cpu" else (4, 2048)))


def for_chip_checks(tiny: bool) -> Workloads:
    return _named(["masked"], 2, 8) if tiny else _named(list(_VARIANTS), 2, 330)


def _named(variants: list[str], batch: int, length: int) -> Workloads:
    return {
        f"attention-{name}-bf16-{batch}x{length}": functools.partial(workload, name, batch, length)
        for name in variants
    }


def workload(variant: str, batch: int, length: int) -> Workload:
    def with_options(attention: Any) -> Any:
        return lambda *args, **options: attention(*args, **_VARIANTS[variant](batch, length), **options)

    key = shaped("bf16", batch, length, 4, 64)
    return op_workload(
        "both",
        [shaped("bf16", batch, length, 16, 64), key, key],
        ours=with_options(mp.dot_product_attention),
        plain=with_options(jax.nn.dot_product_attention),
        exact=with_options(jax.nn.dot_product_attention),
        # The weights and their gradient are rounded before the products that use them.
        tolerance=2 * TOLERANCES["bf16"],
        title=f"causal attention, both, {batch} × {length} × 16 × 64",
        per_backend=False,
    )

"""The norm's sums on the CPU, a few rows at a time.

XLA's CPU backend writes out in full each f32 array that it sums, several times the size of a half-precision
input. One block's stay in the cache. What remains is elementwise, and XLA fuses that by itself.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mp_kernels.backend import F32
from mp_kernels.op import Arrays
from mp_kernels.rms_norm import reference

# The fastest of the powers of two from 8 Ki to 256 Ki, on 2 cores. XLA spreads each of a block's operations
# over the cores, so a block has one such share for each.
_ELEMENTS_A_CORE = 65536
_FEWEST_BLOCKS = 4  # below this, the whole array is about as near as a block
_FEWEST_STREAMED_ROWS = 4096  # the library leaves smaller arrays, such as the rows' sums, to others


def block_rows(x: jax.Array) -> int | None:
    """None where blocks would not pay."""
    if jax.export.is_symbolic_dim(x.size) or not x.size:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    block = max(_ELEMENTS_A_CORE * cores // x.shape[-1], 1)
    return block if math.prod(x.shape[:-1]) >= _FEWEST_BLOCKS * block else None


def row_inv_rms(x: jax.Array, eps: float, block: int) -> jax.Array:
    return _over_blocks(lambda x: ([reference.row_inv_rms(x, eps)], 0), [x], block, 0)[0][0]


def backward_sums(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, eps: float, block: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    row = None if multiplier is None else multiplier.reshape(1, -1)

    def sums(x: jax.Array, dy: jax.Array) -> tuple[Arrays, jax.Array]:
        *of_rows, dscale = reference.backward_sums(x, row, dy, eps, (0,))
        return of_rows, dscale

    (inv_rms, along), dscale = _over_blocks(sums, [x, dy], block, jnp.zeros(x.shape[-1], F32))
    return inv_rms, along, dscale


def _over_blocks(fn: Callable[..., Any], operands: Arrays, block: int, total: Any) -> tuple[Arrays, Any]:
    """`fn` takes blocks in f32. It returns columns, which are joined, and a term to add to `total`."""
    *outer, width = operands[0].shape
    rows = math.prod(outer)
    flat = [x.reshape(rows, width) for x in operands]

    def step(total: Any, start: Any, size: int = block) -> tuple[Any, Arrays]:
        columns, term = fn(*(jax.lax.dynamic_slice_in_dim(x, start, size).astype(F32) for x in flat))
        return total + term, columns

    tail = rows % block
    total, stacked = jax.lax.scan(step, total, jnp.arange(0, rows - tail, block))
    columns = [column.reshape(-1, 1) for column in stacked]
    if tail:
        total, last = step(total, rows - tail, tail)
        columns = [jnp.concatenate(pair) for pair in zip(columns, last, strict=True)]
    return [column.reshape(*outer, 1) for column in columns], total


def suits_library(x: jax.Array) -> bool:
    """XLA's CPU library streams a lone bf16 norm of this shape faster than blocks can."""
    concrete = not jax.export.is_symbolic_dim(x.size)
    return concrete and math.prod(x.shape[:-1]) >= _FEWEST_STREAMED_ROWS

"""Computes a norm's reductions on the CPU, one block of rows at a time.

XLA's CPU backend materialises every f32 array that it reduces, which takes several times the memory of a
half-precision input. The temporaries of a single block stay in the cache. The rest of the norm is
elementwise, and XLA fuses that well.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mp_kernels.core.arrays import F32
from mp_kernels.core.op import Arrays, Named
from mp_kernels.ops.norm import reference
from mp_kernels.ops.norm.reference import CotangentMeans, RowStatistics

# This was the fastest power of two from 8 Ki to 256 Ki, measured on 2 cores. XLA spreads each operation over
# all cores, so the block size is this number times the number of cores.
_ELEMENTS_PER_CORE = 65536
# With fewer blocks than this, the whole array stays in the cache about as well as one block does.
_MIN_BLOCKS = 4
# XLA does not hand smaller arrays, such as the row sums of a smaller input, to its CPU kernel library.
_MIN_LIBRARY_ROWS = 4096
# Up to this width, the sum of equal bf16 values is exact in f32.
WIDEST_EXACT_ROW = 2**16


def block_rows(x: jax.Array) -> int | None:
    """Returns the number of rows per block, or None if blocking would not be faster."""
    if jax.export.is_symbolic_dim(x.size) or not x.size:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    block = max(_ELEMENTS_PER_CORE * cores // x.shape[-1], 1)
    return block if math.prod(x.shape[:-1]) >= _MIN_BLOCKS * block else None


def row_statistics(x: jax.Array, eps: float, centred: bool, block: int) -> RowStatistics:
    return _over_blocks(lambda x: (reference.row_statistics(x, eps, centred), {}), [x], block, {})[0]


def rms_backward_sums(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, eps: float, block: int
) -> tuple[tuple[RowStatistics, CotangentMeans], Named]:
    row = None if multiplier is None else multiplier.reshape(1, -1)
    zeros = {"dscale": jnp.zeros(x.shape[-1], F32)}
    return _over_blocks(
        lambda x, dy: reference.backward_sums(x, row, dy, reference.row_statistics(x, eps, False), (0,)),
        [x, dy],
        block,
        zeros,
    )


def centred_backward(
    x: jax.Array, multiplier: jax.Array | None, dy: jax.Array, eps: float, dtype: Any, block: int
) -> Named:
    """LayerNorm's whole backward pass.

    `dx` is computed inside the loop too. Outside it, XLA would share the constants that centre the rows with
    the forward pass, and write each of them to memory as a full f32 array.
    """
    row = None if multiplier is None else multiplier.reshape(1, -1)

    def on_block(x: jax.Array, dy: jax.Array) -> tuple[jax.Array, Named]:
        sums, gradients = reference.backward_sums(x, row, dy, reference.row_statistics(x, eps, True), (0,))
        return reference.backward(x, row, dy, *sums).astype(dtype), gradients

    zeros = dict.fromkeys(("dscale", "dbias"), jnp.zeros(x.shape[-1], F32))
    dx, gradients = _over_blocks(on_block, [x, dy], block, zeros)
    return gradients | {"dx": dx}


def _over_blocks(fn: Callable[..., Any], operands: Arrays, block: int, totals: Named) -> tuple[Any, Named]:
    """Applies `fn` to each block of rows, cast to f32.

    `fn` returns a pytree of arrays with one row for each row, which are joined across blocks, and terms to
    add to `totals`.
    """
    *outer, width = operands[0].shape
    rows = math.prod(outer)
    flat = [x.reshape(rows, width) for x in operands]

    def step(totals: Named, start: Any, size: int = block) -> tuple[Named, Any]:
        columns, terms = fn(*(jax.lax.dynamic_slice_in_dim(x, start, size).astype(F32) for x in flat))
        return jax.tree.map(jnp.add, totals, terms), columns

    tail = rows % block
    totals, stacked = jax.lax.scan(step, totals, jnp.arange(0, rows - tail, block))
    columns = jax.tree.map(lambda column: column.reshape(-1, column.shape[-1]), stacked)
    if tail:
        totals, last = step(totals, rows - tail, tail)
        columns = jax.tree.map(lambda *pair: jnp.concatenate(pair), columns, last)
    return jax.tree.map(lambda column: column.reshape(*outer, -1), columns), totals


def suits_library(x: jax.Array) -> bool:
    """Returns whether XLA's CPU kernel library runs a standalone bf16 norm of `x` faster than blocks do."""
    concrete = not jax.export.is_symbolic_dim(x.size)
    return concrete and x.size > 0 and math.prod(x.shape[:-1]) >= _MIN_LIBRARY_ROWS


def layer_norm_of_bf16(
    x: jax.Array, multiplier: jax.Array | None, bias: jax.Array | None, eps: float
) -> jax.Array:
    """LayerNorm with one sum fewer than `reference` has, for bf16 values that have been cast to f32.

    A constant row has an exact sum, so a true division gives its exact mean. Any other row varies by far more
    than the mean's rounding error.
    """
    # Without the barrier, XLA multiplies by the rounded reciprocal.
    width = jax.lax.optimization_barrier(jnp.float32(x.shape[-1]))
    centred = x - x.sum(-1, keepdims=True) / width
    return reference.forward(centred, multiplier, bias, reference.row_statistics(centred, eps, False, "root"))

"""The norm on the CPU, a few rows at a time.

Left alone, XLA's CPU backend writes each f32 intermediate out in full, several times the size of a
half-precision input. One block's intermediates stay in the cache.
"""

import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels import compat
from mp_kernels.backend import BF16, F32
from mp_kernels.op import Arrays

# A block has about four f32 intermediates alive, which at this size fill a 512 KiB L2. XLA spreads each of
# its operations over the cores, so a block has one such share for each.
_ELEMENTS_A_CORE = 32768
_FEWEST_BLOCKS = 4  # below this, the whole array is about as near as a block


def block_rows(rows: int, width: int) -> int | None:
    """None where blocks would not pay."""
    if jax.export.is_symbolic_dim(rows * width) or not width:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    block = max(_ELEMENTS_A_CORE * cores // width, 1)
    return block if rows >= _FEWEST_BLOCKS * block else None


def in_blocks(
    fn: Callable[..., Arrays], operands: Arrays, block: int, dtypes: Sequence[np.dtype], with_sum: bool
) -> Arrays:
    """`fn` of `[rows, width]` operands. It gives rows in each of `dtypes`; then, `with_sum`, an f32 row."""
    rows, width = operands[0].shape
    carried = [np.dtype(np.uint16) if d == BF16 and compat.CPU_LOOPS_WIDEN_BF16 else d for d in dtypes]

    def step(start: jax.Array | int, size: int, results: Arrays) -> Arrays:
        pieces = fn(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in operands))
        updated = [
            jax.lax.dynamic_update_slice_in_dim(whole, piece.view(whole.dtype), start, 0)
            for whole, piece in zip(results[: len(dtypes)], pieces, strict=False)
        ]
        return [*updated, results[-1] + pieces[-1]] if with_sum else updated

    results: Arrays = [jax.lax.empty((rows, width), d) for d in carried] + [jnp.zeros(width, F32)] * with_sum
    results = jax.lax.fori_loop(0, rows // block, lambda i, r: step(i * block, block, r), results)
    if tail := rows % block:
        results = step(rows - tail, tail, results)
    return [*(r.view(d) for r, d in zip(results, dtypes, strict=False)), *results[len(dtypes) :]]

"""Decides which blocks of the scores a kernel visits, and in which of them it applies the masks.

This runs in XLA. Its tests are conservative: they may visit a block that has no weight, or apply masks that
remove nothing, but never the reverse.

A masked score is replaced by a finite one, so a row with no key of its own attends to all the masked ones.
The queries' block then skips nothing but the keys beyond the length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.backends.mosaic_gpu.common import divide
from mp_kernels.core.arrays import ceil_div
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.mosaic_gpu.operands import WORD, to_blocks
from mp_kernels.ops.attention.problem import AttentionProblem

SKIPPED, VISIBLE, PARTLY_VISIBLE = range(3)
# Additive masks use -inf or the lowest finite number. Such a key has no weight beside an ordinary one.
_HIDING_BIAS = -(2.0**100)


def block_kinds(
    problem: AttentionProblem, args: Named, for_scores: Named, block: tuple[int, int], size: tuple[int, int]
) -> jax.Array:
    """The kind of each block of the scores, as `[batch or 1, heads or 1, query blocks, key blocks]`.

    `args` holds the problem's operands, and `for_scores` the same ones as the kernels get them.
    """
    rows, columns = block
    top = jnp.arange(0, size[0], rows, dtype=np.int32).reshape(1, 1, -1, 1)
    left = jnp.arange(0, size[1], columns, dtype=np.int32).reshape(1, 1, 1, -1)
    queries, keys = _lengths(problem, args)
    bottom, right = jnp.minimum(top + rows, queries) - 1, jnp.minimum(left + columns, keys) - 1
    before, after = problem.reach
    # Whether some of a block's scores count, and whether no mask removes any of them.
    some = (top - right <= before) & (left - bottom <= after)
    every = (bottom - left <= before) & (right - top <= after)
    every &= (top + rows <= queries) & (left + columns <= keys)
    if "mask" in args:
        words = for_scores["mask"].swapaxes(2, 3)
        some &= _by_block(jnp.any, words != 0, rows, columns // WORD)
        every &= _by_block(jnp.all, words == -1, rows, columns // WORD)
    is_low = None
    if "bias" in args:
        is_hiding, is_low = _judge_bias(problem, args["bias"])
        some &= ~_by_block(jnp.all, to_blocks(is_hiding[:, 0], *size, fill=True), rows, columns)
    if "key_segments" in args:
        (low, high, bits), (key_low, key_high, key_bits) = (
            _segment_summary(for_scores[name], rows, columns) for name in ("query_segments", "key_segments")
        )
        some &= (low <= key_high) & (key_low <= high) & (bits & key_bits != 0)
        every &= (low == key_high) & (key_low == high)
    keyless = _may_have_no_key(problem, args, is_low)
    keyless = _by_block(jnp.any, to_blocks(keyless, *size), rows, 1)
    is_visited = (some | keyless) & (top < queries) & (left < keys)
    return jnp.where(is_visited, jnp.where(every, VISIBLE, PARTLY_VISIBLE), SKIPPED).astype(np.int32)


def _lengths(problem: AttentionProblem, args: Named) -> list[Any]:
    sizes = {"query_lengths": problem.queries, "key_lengths": problem.keys}
    return [args[name].reshape(-1, 1, 1, 1) if name in args else size for name, size in sizes.items()]


def _by_block(reduce: Callable[..., jax.Array], x: jax.Array, rows: int, columns: int) -> jax.Array:
    """Reduces each block of the last two axes, of which either may be broadcast."""
    counts = ceil_div(x.shape[2], rows), ceil_div(x.shape[3], columns)
    return reduce(x.reshape(*x.shape[:2], counts[0], x.shape[2] // counts[0], counts[1], -1), (3, 5))


def _segment_summary(ids: jax.Array, rows: int, columns: int) -> list[jax.Array]:
    """Each block's lowest id, highest id, and set of ids modulo 32. The set tells unsorted ids apart."""

    def union(bits: jax.Array, axes: Sequence[int]) -> jax.Array:
        return lax.reduce(bits, np.int32(0), lax.bitwise_or, axes)

    reductions: Any = (jnp.min, ids), (jnp.max, ids), (union, np.int32(1) << (ids & 31))
    return [_by_block(reduce, x, rows, columns) for reduce, x in reductions]


def _judge_bias(problem: AttentionProblem, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where the bias hides a key from all heads, and where in any head it may lose to a masked or hidden key.

    Taking the heads together means that a large bias is read only once for all the tables.
    """
    bias = bias.astype(np.float32)
    tests = bias <= _HIDING_BIAS, bias <= max(problem.replaced_score, _HIDING_BIAS) / 2
    is_hiding, is_low = lax.reduce(tests, (True, False), lambda a, b: (a[0] & b[0], a[1] | b[1]), (1, 2))
    return is_hiding[:, None, None], is_low[:, None, None]


def _may_have_no_key(problem: AttentionProblem, args: Named, is_low: jax.Array | None) -> jax.Array:
    """Which real rows may have no key that beats a masked one, as `[batch or 1, heads or 1, queries, 1]`."""
    positions = jnp.arange(problem.queries, dtype=np.int32)
    rows = positions.reshape(1, 1, -1, 1)
    queries, keys = _lengths(problem, args)
    if not problem.has_bias_or_mask and "key_segments" not in args:
        return (rows - problem.reach[0] >= keys) & (rows < queries)
    if not problem.has_bias_or_mask and problem.shares_segments:
        return (rows >= keys) & (rows < queries)  # Every other query sees the key at its own position.
    rules = [] if (allowed := problem.allowed(args, positions)) is None else [allowed]
    if is_low is not None:
        rules.append(~is_low)
    has_key = functools.reduce(jnp.logical_and, rules).any(-1, keepdims=True)
    return ~lax.collapse(has_key, 1, 3) & (rows < queries)


def table(kinds: jax.Array) -> jax.Array:
    """Lists the blocks to visit along the last axis.

    A row of the result starts with their number. Each entry after that is twice a block's index, plus one if
    the block is only partly visible. It grows with the square of the length, so it has 16 bits if it can.
    """
    rows = kinds.reshape(-1, kinds.shape[-1])
    is_visited, width = rows != SKIPPED, rows.shape[1] + 1
    ranks = jnp.cumsum(is_visited, 1, dtype=np.int32)
    entries = 2 * lax.broadcasted_iota(np.int32, rows.shape, 1) + (rows == PARTLY_VISIBLE).astype(np.int32)
    places = lax.broadcasted_iota(np.int32, rows.shape, 0), jnp.where(is_visited, ranks, width)
    dtype = np.int16 if 2 * width <= np.iinfo(np.int16).max else np.int32
    counts = jnp.broadcast_to(ranks[:, -1:].astype(dtype), (len(rows), width))
    listed = counts.at[places].set(entries.astype(dtype), mode="drop")
    return listed.reshape(*kinds.shape[:-1], width)


class Visits:
    """One row of a `table`, inside a kernel."""

    def __init__(self, table: Any, *index: Any) -> None:
        self._table = table
        self._row = [i if size > 1 else 0 for i, size in zip(index, table.shape, strict=False)]
        self.count = table[(*self._row, 0)].astype(np.int32)

    def at(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The index of the block to visit at this step, and whether it is only partly visible."""
        index, is_partial = divide(self._table[(*self._row, step + 1)].astype(np.int32), 2)
        return index, is_partial == 1

"""Helpers shared by the Mosaic TPU kernels. `geometry.py` defines "block" and "piece"."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from mp_kernels.backends.mosaic_tpu.geometry import LANES, SUBLANES
from mp_kernels.core.arrays import F32


def call(kernel: Callable[..., None], *operands: Any, **options: Any) -> Any:
    """Runs `pallas_call` with x64 disabled, because Mosaic has no 64-bit indices."""
    with jax.enable_x64(False):
        return pl.pallas_call(kernel, **options)(*operands)


def loop(length: int, piece: int, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
    """Runs `carry = body(span, carry)` for each slice of length `piece` along one axis of a block.

    Mosaic unrolls an operation over its whole operand, so working on a block at once would spill registers.
    """
    if length == piece:
        return body(pl.ds(0, piece), carry)

    def step(index: jax.Array, carry: Any) -> Any:
        return body(pl.ds(pl.multiple_of(index * piece, piece), piece), carry)

    return jax.lax.fori_loop(0, length // piece, step, carry)


def masked(values: jax.Array, axis: int, size: int, block: int, index: Any, offset: Any = 0) -> jax.Array:
    """Zeroes the elements past the end of an axis. `values` starts at `offset` in block number `index`."""
    if size % block == 0:
        return values
    # Subtracting in this order cannot overflow int32.
    left = size - index * block - offset
    inside = jax.lax.broadcasted_iota(jnp.int32, values.shape, axis) < left
    # Older TPUs support `select` only on 32-bit values.
    return jax.lax.select(inside, values.astype(F32), jnp.zeros(values.shape, F32)).astype(values.dtype)


def fold_lanes(values: jax.Array, combine: Callable[..., jax.Array] = jnp.add) -> jax.Array:
    """Reduces the columns to the width of one register, elementwise, so no data moves between lanes."""
    if values.shape[1] % LANES:
        return values
    return functools.reduce(combine, jnp.split(values, values.shape[1] // LANES, axis=1))


def fold_sublanes(values: jax.Array, reduce: Callable[..., jax.Array] = jnp.sum) -> jax.Array:
    """Reduces the rows to the height of one register, elementwise, so no data moves between sublanes."""
    if values.shape[0] % SUBLANES:
        return values
    return reduce(values.reshape(-1, SUBLANES, values.shape[1]), axis=0)


def spread_lanes(values: jax.Array, width: int) -> jax.Array:
    """Tiles values that are one register wide across `width` columns."""
    return values if width <= LANES else jnp.concatenate([values] * (width // LANES), axis=1)

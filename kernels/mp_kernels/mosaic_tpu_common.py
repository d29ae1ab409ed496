"""What the Mosaic TPU kernels share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from mp_kernels.backend import F32
from mp_kernels.mosaic_tpu_geometry import LANES, SUBLANES


def call(kernel: Callable[..., None], *operands: Any, **options: Any) -> Any:
    """`pallas_call`, traced without x64: Mosaic has no 64-bit indices."""
    with jax.enable_x64(False):
        return pl.pallas_call(kernel, **options)(*operands)


def loop(length: int, piece: int, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
    """`carry = body(span, carry)` for each piece of an axis of a block.

    Mosaic unrolls an operation over all of its operand, so a whole block at once would spill.
    """
    if length == piece:
        return body(pl.ds(0, piece), carry)

    def step(index: jax.Array, carry: Any) -> Any:
        return body(pl.ds(pl.multiple_of(index * piece, piece), piece), carry)

    return jax.lax.fori_loop(0, length // piece, step, carry)


def masked(values: jax.Array, axis: int, size: int, block: int, index: Any, offset: Any = 0) -> jax.Array:
    """Zeroes what lies past the end of an axis. `values` start at `offset` in block number `index`."""
    if size % block == 0:
        return values
    # In this order nothing overflows int32.
    left = size - index * block - offset
    inside = jax.lax.broadcasted_iota(jnp.int32, values.shape, axis) < left
    # Older chips select 32-bit values only.
    return jax.lax.select(inside, values.astype(F32), jnp.zeros(values.shape, F32)).astype(values.dtype)


def fold_lanes(values: jax.Array, combine: Callable[..., jax.Array] = jnp.add) -> jax.Array:
    """Combines a piece's columns down to one register's width, which moves nothing between lanes."""
    if values.shape[1] % LANES:
        return values
    return functools.reduce(combine, jnp.split(values, values.shape[1] // LANES, axis=1))


def fold_sublanes(values: jax.Array, reduce: Callable[..., jax.Array] = jnp.sum) -> jax.Array:
    """Reduces a piece's rows down to one register's height, which moves nothing between sublanes."""
    if values.shape[0] % SUBLANES:
        return values
    return reduce(values.reshape(-1, SUBLANES, values.shape[1]), axis=0)


def spread_lanes(values: jax.Array, width: int) -> jax.Array:
    """Repeats one register's width of columns across a piece."""
    return values if width <= LANES else jnp.concatenate([values] * (width // LANES), axis=1)

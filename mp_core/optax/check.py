"""Checks gradients for overflow before an optimizer step, with the same result on every device."""

import collections
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mp_core.ops.gradients import grad_stats


class Check(NamedTuple):
    finite: jax.Array
    norm: jax.Array  # This is inf if `finite` is false.
    nonfinite: jax.Array  # One flag per gradient.


def check_grads(grads: list[Any], params: list[Any], loss_scale: Any, axis_name: Hashable | None) -> Check:
    """Checks the gradients and computes their norm in one pass. `params[i]` goes with `grads[i]`."""
    if not grads:
        return Check(jnp.asarray(True), jnp.zeros((), jnp.float32), jnp.zeros(0, bool))
    mapped_axes = jax.tree.leaves(axis_name)
    # Inside `shard_map`, a gradient's squares must be summed only over the axes that shard its parameter, so
    # gradients are grouped by those axes. Outside `shard_map` there is a single group.
    groups: dict[tuple[Hashable, ...], dict[int, Any]] = collections.defaultdict(dict)
    for index, (grad, param) in enumerate(zip(grads, params, strict=True)):
        varying = jax.typeof(param).manual_axis_type.varying
        groups[tuple(axis for axis in mapped_axes if axis in varying)][index] = grad
    stats = {axes: grad_stats(group, loss_scale) for axes, group in groups.items()}

    finite = functools.reduce(jnp.logical_and, (group.finite for group in stats.values()))
    norm = functools.reduce(jnp.hypot, (_norm_across(axes, group.norm) for axes, group in stats.items()))
    peaks = {index: peak for group in stats.values() for index, peak in group.max_abs.items()}
    widest = max((peak.dtype for peak in peaks.values()), key=lambda dtype: dtype.itemsize)
    nonfinite = ~jnp.isfinite(jnp.stack([peaks[index].astype(widest) for index in range(len(grads))]))
    checked = Check(finite, jnp.where(finite, norm, jnp.inf), nonfinite)
    # One axis at a time: JAX rejects a collective over axes of which its operand varies along only some.
    return functools.reduce(_worst_across, mapped_axes, checked)


def _worst_across(checked: Check, axis: Hashable) -> Check:
    flags = jnp.append(checked.nonfinite, ~checked.finite).astype(jnp.float32)
    worst = jax.lax.pmax(jnp.append(flags, checked.norm), axis)
    return Check(finite=worst[-2] == 0, norm=worst[-1], nonfinite=worst[:-2] > 0)


def _norm_across(axes: tuple[Hashable, ...], norm: jax.Array) -> jax.Array:
    if not axes:
        return norm
    # Dividing by the largest norm first keeps the squares from overflowing.
    largest = jax.lax.pmax(norm, axes)
    share = jnp.where(norm < largest, norm / largest, 1)
    return largest * jnp.sqrt(jax.lax.psum(share * share, axes))

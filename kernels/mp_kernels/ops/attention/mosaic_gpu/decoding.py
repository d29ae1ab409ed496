"""Turns a few queries of all the heads that share a key head into the rows of one head.

One program then reads a block of the cache once for all of them.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core.op import Named
from mp_kernels.ops.attention.problem import AttentionProblem, zero_beyond


def with_heads_as_rows(
    attend: Callable[[AttentionProblem, Named], Named], problem: AttentionProblem, args: Named
) -> Named:
    batch, groups, repeats, queries = problem.batch, problem.groups, problem.repeats, problem.queries
    rows = repeats * queries

    def as_rows(x: jax.Array) -> jax.Array:
        if x.shape[2:4] == (1, 1):
            return x
        x = jnp.broadcast_to(x, (*x.shape[:2], repeats, queries, x.shape[4]))
        return x.reshape(*x.shape[:2], 1, rows, -1)

    folded: Named = {name: args[name] for name in ("key", "value", "key_lengths") if name in args}
    folded["query"] = args["query"].transpose(0, 3, 1, 2, 4).reshape(batch, rows, groups, 1, -1)
    folded |= {name: as_rows(args[name]) for name in ("bias", "dropout_mask") if name in args}
    # A row's index is no longer its position, so the rules that need that become a mask of these few rows.
    without_lengths = {name: arg for name, arg in args.items() if name != "key_lengths"}
    if (allowed := problem.allowed(without_lengths, jnp.arange(queries, dtype=np.int32))) is not None:
        folded["mask"] = as_rows(allowed)
    if "sinks" in args:
        folded["sinks"] = as_rows(args["sinks"][..., None, None])

    def shape_of(name: str) -> tuple[int, ...] | None:
        return (*folded[name].shape[:2], *folded[name].shape[3:]) if name in folded else None

    one_head = dataclasses.replace(
        problem,
        queries=rows,
        repeats=1,
        is_causal=False,
        window=None,
        operands=tuple(folded),
        bias_shape=shape_of("bias"),
        mask_shape=shape_of("mask"),
        dropout_shape=shape_of("dropout_mask"),
        shares_segments=False,
    )
    results = attend(one_head, folded)
    # The queries beyond their length were computed like the others, and may have given NaN.
    y = results["y"].reshape(batch, repeats, queries, groups, -1).transpose(0, 2, 3, 1, 4)
    logsumexp = results["logsumexp"].reshape(batch, groups, repeats, queries).transpose(0, 3, 1, 2)
    y, logsumexp = (zero_beyond(x, args.get("query_lengths")) for x in (y, logsumexp))
    return {"y": y, "logsumexp": logsumexp.transpose(0, 2, 3, 1)}

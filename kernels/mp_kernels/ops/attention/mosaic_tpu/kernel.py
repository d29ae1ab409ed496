"""Attention on JAX's splash attention, which skips the blocks that a causal mask or a window removes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from mp_kernels.backends.mosaic_tpu.geometry import LANES
from mp_kernels.core.arrays import F32
from mp_kernels.core.chips import Chip
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.problem import AttentionProblem, sum_like

_LARGEST_BLOCK = 512
_HEAD_SIZES = (64, 128, 192, 256)


@dataclasses.dataclass(frozen=True)
class SplashTiles:
    queries: int
    keys: int


def refusal(problem: AttentionProblem, chip: Chip) -> str | None:
    uses = {
        "a bias or a mask": problem.has_bias_or_mask,
        "a dropout mask": problem.dropout_shape is not None,
        "sequence lengths": bool({"query_lengths", "key_lengths"} & set(problem.operands)),
        "segment ids of 64 bits": problem.has_wide_segments,
    }
    if lacking := next((option for option, is_used in uses.items() if is_used), None):
        return f"does not take {lacking}"
    # Splash attention gives a row without a key another result than the op does.
    if "key_segments" in problem.operands and not problem.shares_segments:
        return "takes segment ids only as one array, which leaves every query a key"
    if problem.queries - problem.reach[0] > problem.keys:
        return "takes a window only if it leaves every query a key"
    if problem.queries % LANES or problem.keys % LANES:
        return f"needs sequence lengths that are multiples of {LANES}"
    if problem.head_dim not in _HEAD_SIZES or problem.value_dim not in _HEAD_SIZES:
        return f"needs head sizes among {_HEAD_SIZES}"
    return None


def candidates(problem: AttentionProblem, chip: Chip) -> Sequence[SplashTiles]:
    # `autotune` makes up the saved results, so it could not check the gradient of the sinks.
    blocks = [_LARGEST_BLOCK] if "dsinks" in problem.gradients else [_LARGEST_BLOCK, _LARGEST_BLOCK // 2]
    return list(
        dict.fromkeys(SplashTiles(math.gcd(problem.queries, n), math.gcd(problem.keys, n)) for n in blocks)
    )


def run(
    problem: AttentionProblem, tiles: SplashTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    args = dict(zip(problem.operands, arrays, strict=True))
    moving = {name: args[name] for name in ("query", "key", "value")}
    if "sinks" in args:
        moving["sinks"] = jnp.broadcast_to(
            args["sinks"].astype(F32), (problem.batch, *args["sinks"].shape[1:])
        )
    attend = jax.vmap(functools.partial(_attend, problem, tiles, interpret))
    # Mosaic has no 64-bit indices.
    with jax.enable_x64(False), jax.named_scope(f"attention{'_bwd' * bool(problem.gradients)}_mosaic_tpu"):
        if not problem.gradients:
            return [*attend(moving, args.get("key_segments")), *[args["key"]] * problem.centers_keys]
        # JAX offers the backward kernels only through `vjp`, which runs the forward kernel again.
        (gradients,) = jax.vjp(lambda moving: attend(moving, args.get("key_segments")), moving)[1](args["dy"])
    if "sinks" in args:
        gradients["sinks"] = _sinks_gradient(args)
    return [gradients[name[1:]] for name in problem.gradients]


def _sinks_gradient(args: Named) -> jax.Array:
    """Splash attention would round each term of this sum to bf16."""
    weights = jnp.exp(args["sinks"].astype(F32)[..., None] - args["logsumexp"])
    means = (args["dy"].astype(F32) * args["y"].astype(F32)).sum(-1)
    return -sum_like((weights * jnp.moveaxis(means, 1, -1)).sum(-1), args["sinks"])


def _attend(
    problem: AttentionProblem, tiles: SplashTiles, interpret: Any, args: Named, segments: jax.Array | None
) -> Any:
    """Returns `y` for one sequence, and in the forward pass also `logsumexp`."""
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([_mask(problem)] * problem.heads),
        block_sizes=splash.BlockSizes(
            block_q=tiles.queries,
            block_q_dkv=tiles.queries,
            block_q_dq=tiles.queries,
            block_kv=tiles.keys,
            block_kv_dkv=tiles.keys,
            block_kv_dq=tiles.keys,
        ),
        save_residuals=not problem.gradients,
        attn_logits_soft_cap=problem.softcap,
        interpret=interpret,
    )
    # Splash attention has no scale of its own.
    query = (lax.collapse(args["query"], 1, 3).astype(F32) * problem.scale).astype(problem.dtype)
    results = kernel(
        *(x.swapaxes(0, 1) for x in (query, args["key"], args["value"])),
        segment_ids=None if segments is None else splash.SegmentIds(segments, segments),
        sinks=args["sinks"].ravel() if "sinks" in args else None,
    )
    heads = problem.groups, problem.repeats
    y = (results if problem.gradients else results[0]).swapaxes(0, 1).reshape(problem.queries, *heads, -1)
    return y if problem.gradients else (y, results[1][0].reshape(*heads, -1))


def _mask(problem: AttentionProblem) -> Any:
    shape = problem.queries, problem.keys
    if problem.window is not None:
        return splash.LocalMask(shape, problem.reach, offset=0)
    return splash.CausalMask(shape) if problem.is_causal else splash.FullMask(shape)

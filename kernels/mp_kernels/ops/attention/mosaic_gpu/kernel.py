"""Our flash attention, as the runtime sees it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from mp_kernels.core.arrays import round_up
from mp_kernels.core.chips import KIB, Chip
from mp_kernels.ops.attention.mosaic_gpu import backward, decoding, forward, operands
from mp_kernels.ops.attention.mosaic_gpu import tiles as tiling
from mp_kernels.ops.attention.mosaic_gpu.scores import Units
from mp_kernels.ops.attention.mosaic_gpu.tiles import LARGEST_BLOCK, ROWS, WIDEST_HEAD, AttentionTiles
from mp_kernels.ops.attention.problem import FEW_QUERIES, AttentionProblem

_TOO_MANY_ELEMENTS = 2**31


def refusal(problem: AttentionProblem, chip: Chip) -> str | None:
    """Both passes get the same answer, because a backward pass needs the forward pass of its own backend."""
    if max(problem.head_dim, problem.value_dim) > WIDEST_HEAD:
        return f"takes head sizes up to {WIDEST_HEAD}"
    if problem.has_wide_segments:
        return "takes segment ids of at most 32 bits"
    passes = [dataclasses.replace(problem, gradients=gradients) for gradients in ((), ("dquery",))]
    if not all(tiling.candidates(one, chip) for one in passes):
        return f"needs more than {chip.fast_memory // KIB} KiB of shared memory for this head size"
    if max(_padded_sizes(passes[1])) >= _TOO_MANY_ELEMENTS:
        return "takes arrays of under 2³¹ elements, after padding them to whole blocks"
    return None


def _padded_sizes(problem: AttentionProblem) -> list[int]:
    queries, keys = (round_up(size, LARGEST_BLOCK) for size in (problem.queries, problem.keys))
    sizes = [
        problem.batch * max(queries * problem.heads, keys * problem.groups) * max(tiling.widths(problem))
    ]
    packings = (
        (problem.bias_shape, 1),
        (problem.mask_shape, operands.WORD),
        (problem.dropout_shape, operands.WORD),
    )
    for shape, per_element in packings:
        if shape is not None:
            lengths = [size if own > 1 else 1 for size, own in zip((queries, keys), shape[2:], strict=True)]
            sizes.append(math.prod((*shape[:2], *lengths)) // per_element)
            if problem.queries <= FEW_QUERIES and max(shape[1:3]) > 1:
                # In decoding, the heads that share a key head become rows.
                rows = round_up(problem.queries * problem.repeats, LARGEST_BLOCK)
                sizes.append(shape[0] * min(shape[1], problem.groups) * rows * lengths[1] // per_element)
    if (shape := problem.bias_shape) is not None:
        # Along an axis that the bias is broadcast along, its gradient is first summed to one block.
        lengths = [size if own > 1 else ROWS for size, own in zip((queries, keys), shape[2:], strict=True)]
        sizes.append(math.prod((*shape[:2], *lengths)))
    return sizes


def candidates(problem: AttentionProblem, chip: Chip) -> Sequence[AttentionTiles]:
    return tiling.candidates(problem, chip)


def padding(problem: AttentionProblem, tiles: AttentionTiles) -> str | None:
    """Describes the padding for `explain`, or returns None if there is none."""
    keys = (
        round_up(problem.keys, tiles.rows)
        if problem.gradients
        else operands.streamed_length(problem.keys, tiles.block)
    )
    queries = problem.queries if tiling.is_decoding(problem) else round_up(problem.queries, tiles.rows)
    sizes = zip(
        ("queries", "keys", "head size", "values' head size"),
        (problem.queries, problem.keys, problem.head_dim, problem.value_dim),
        (queries, keys, *tiling.widths(problem)),
        strict=True,
    )
    changes = [f"the {name} from {before} to {after}" for name, before, after in sizes if before != after]
    return f"pads {', '.join(changes)}" if changes else None


def run(
    problem: AttentionProblem, tiles: AttentionTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    args = operands.with_clipped_lengths(problem, dict(zip(problem.operands, arrays, strict=True)))
    if "sinks" in args:
        args["sinks"] = Units(problem).within_range(args["sinks"])
    if problem.gradients:
        gradients = backward.run(problem, args, tiles, interpret)
        return [gradients[name] for name in problem.gradients]
    attend = functools.partial(forward.run, tiles=tiles, interpret=interpret)
    shares_cache = tiling.is_decoding(problem) and problem.repeats > 1
    results = decoding.with_heads_as_rows(attend, problem, args) if shares_cache else attend(problem, args)
    # The backward pass corrects for the keys' offset by itself, so they are not centered.
    return [results["y"], results["logsumexp"], *[args["key"]] * problem.centers_keys]

"""The forward kernel. A program keeps a running softmax over the keys for a block of one head's queries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.mosaic_gpu.common import divide, store
from mp_kernels.core.arrays import F32, round_up
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.mosaic_gpu import operands, pipeline, visits
from mp_kernels.ops.attention.mosaic_gpu.pipeline import Blocks, Consumer, Place, Program, Refs
from mp_kernels.ops.attention.mosaic_gpu.products import Term, transposed
from mp_kernels.ops.attention.mosaic_gpu.scores import (
    LOWEST,
    Block,
    Rows,
    Units,
    full,
    length_of,
    spread,
    where,
)
from mp_kernels.ops.attention.mosaic_gpu.tiles import ROWS, AttentionTiles, forward_buffers, widths
from mp_kernels.ops.attention.problem import AttentionProblem


def run(problem: AttentionProblem, args: Named, tiles: AttentionTiles, interpret: Any) -> Named:
    batch, heads, splits = problem.batch, problem.heads, tiles.splits
    size = round_up(problem.queries, tiles.rows), round_up(problem.keys, tiles.block)
    head_dim, value_dim = widths(problem)
    arrays = operands.for_scores(problem, args, *size)
    arrays["visits"] = visits.table(
        visits.block_kinds(problem, args, arrays, (tiles.rows, tiles.block), size)
    )
    arrays["query"] = operands.as_rows(args["query"], size[0], head_dim)
    for name, width in (("key", head_dim), ("value", value_dim)):
        arrays[name] = operands.as_rows(
            args[name], operands.streamed_length(problem.keys, tiles.block), width
        )
        if "key_lengths" in args or arrays[name].shape[1] < size[1]:
            arrays[f"{name}_tail"] = operands.tail(
                arrays[name], args.get("key_lengths", problem.keys), tiles.block
            )
    per_row = ((batch, heads, splits * size[0], 1), F32)
    results = pipeline.launch(
        "attention_mosaic_gpu",
        problem,
        tiles,
        program=_program,
        buffers=forward_buffers,
        programs=batch * heads * splits * size[0] // tiles.rows,
        operands=arrays,
        results={"y": ((batch, splits * size[0], heads * value_dim), problem.dtype if splits == 1 else F32)}
        | dict.fromkeys(["logsumexp"] if splits == 1 else ["peak", "total"], per_row),
        interpret=interpret,
    )
    y, logsumexp = (results["y"], results["logsumexp"]) if splits == 1 else _merged(problem, splits, results)
    return {
        "y": operands.from_rows(y, (*args["query"].shape[:-1], problem.value_dim)),
        "logsumexp": logsumexp[:, :, : problem.queries].reshape(batch, problem.groups, problem.repeats, -1),
    }


def _merged(problem: AttentionProblem, splits: int, results: Named) -> tuple[jax.Array, jax.Array]:
    """Combines the results of the programs that shared a row's keys."""
    batch, heads, queries = problem.batch, problem.heads, problem.queries
    peaks, totals = (
        results[name].reshape(batch, heads, splits, -1)[..., :queries] for name in ("peak", "total")
    )
    peak = peaks.max(2)
    shares = totals * jnp.exp(peaks - peak[:, :, None])
    total = shares.sum(2)
    total = jnp.where(total == 0, 1, total)
    shares = (shares / total[:, :, None]).transpose(0, 2, 3, 1)[..., None]
    parts = results["y"].reshape(batch, splits, -1, heads, results["y"].shape[2] // heads)[:, :, :queries]
    return lax.collapse((parts * shares).sum(1).astype(problem.dtype), 2), peak + jnp.log(total)


def _program(problem: AttentionProblem, tiles: AttentionTiles, refs: Refs) -> Program:
    queries, units = refs["query"].shape[1], Units(problem)
    index, split = divide(lax.axis_index("program"), tiles.splits)
    batch, head, query_block = pipeline.query_block_of(index, problem, queries // tiles.rows)
    listed = visits.Visits(refs["visits"], batch, head, query_block)
    first, end = (divide(listed.count * share, tiles.splits)[0] for share in (split, split + 1))
    key_length = length_of(problem, refs, "key", batch)

    def streamed(step: jax.Array) -> dict[str, Place]:
        row = listed.at(first + step)[0] * tiles.block
        return dict.fromkeys(
            ("key", "value"), Place(batch, row, divide(head, problem.repeats)[0], key_length)
        )

    def compute(own: Consumer) -> None:
        rows, width = (
            Rows(problem, refs, batch, head, query_block * tiles.rows + own.offset),
            widths(problem)[1],
        )

        def add_block(step: jax.Array, blocks: Blocks, carry: Any) -> Any:
            peak, total, sums = carry
            key_block, is_partial = listed.at(first + step)
            block = Block(rows, key_block * tiles.block, tiles.block, is_partial)
            bias = block.bias()
            (products,) = own.products(Term(None, blocks("query"), transposed(blocks("key"))))
            scores = block.with_scores(products, bias, lambda scores: scores.values)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights, shrink = units.exp(scores - spread(new_peak, tiles.block)), units.exp(peak - new_peak)
            total = total * shrink + weights.sum(1)
            (kept,) = own.products.lhs(block.dropped(weights).astype(problem.dtype))
            (sums,) = own.products(Term(sums * spread(shrink, width), kept, blocks("value")))
            return new_peak, total, sums

        # A finite start keeps -inf minus -inf out of a row that has seen only padding.
        peak, total = full((ROWS,), LOWEST), full((ROWS,), 0)
        if "sinks" in refs:
            sinks = units.from_natural(rows.load("sinks"))
            peak = jnp.maximum(peak, sinks)
            total = units.exp(sinks - peak) * (split == 0).astype(F32)
        peak, total, sums = own.loop(add_block, (peak, total, full((ROWS, width), 0)))

        divisor = where(total != 0, total, 1)
        y = sums * spread(1 / (divisor * (1 - problem.dropout_rate)), width)
        y = where(spread(where(rows.are_real(), total, 0), width) != 0, y, 0)
        offset = split * queries
        store(refs["y"].at[batch, pl.ds(offset + rows.row, ROWS), pl.ds(head * width, width)], y)
        if tiles.splits == 1:
            rows.store("logsumexp", units.to_natural(peak) + jnp.log(divisor))
        else:
            rows.store("peak", units.to_natural(peak), offset)
            rows.store("total", total, offset)

    return Program(end - first, Place(batch, query_block * tiles.rows, head), streamed, compute)

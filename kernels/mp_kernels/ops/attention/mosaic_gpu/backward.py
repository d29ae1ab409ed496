"""The backward kernels: one for the queries' gradient, one for the keys' and values', and one for the bias's.

Each computes the scores again and owns the block that it writes. So none needs atomics, which would make a
gradient differ from run to run.

The gradient of a row's scores is `weights * (dweights - mean)`, where `mean` is the weighted mean of
`dweights`. The forward pass gives only estimates of both: `exp(scores - logsumexp)` is off if the scores are
large, and `sum(dy * y)` has the rounding error of `y`, which a common offset of the keys would magnify. The
queries' kernel sees whole rows, so it measures both errors, corrects its own result, and passes the true
values on to the other two.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.mosaic_gpu.common import divide, load, store
from mp_kernels.core.arrays import F32, round_up
from mp_kernels.core.op import Named
from mp_kernels.ops.attention.mosaic_gpu import operands, pipeline, visits
from mp_kernels.ops.attention.mosaic_gpu.pipeline import Blocks, Consumer, Place, Program, Refs
from mp_kernels.ops.attention.mosaic_gpu.products import LAYOUT, Term, transposed
from mp_kernels.ops.attention.mosaic_gpu.scores import (
    Block,
    Rows,
    Scores,
    Units,
    full,
    length_of,
    spread,
    where,
)
from mp_kernels.ops.attention.mosaic_gpu.tiles import (
    ROWS,
    AttentionTiles,
    dbias_buffers,
    dkey_buffers,
    dquery_buffers,
    parts,
    widths,
)
from mp_kernels.ops.attention.problem import AttentionProblem, sum_like


def run(problem: AttentionProblem, args: Named, tiles: AttentionTiles, interpret: Any) -> Named:
    batch, heads = problem.batch, problem.heads
    size = queries, keys = round_up(problem.queries, tiles.rows), round_up(problem.keys, tiles.rows)
    head_dim, value_dim = widths(problem)
    arrays = operands.for_scores(problem, args, *size)
    for_sinks = {"sinks": arrays.pop("sinks")} if "sinks" in arrays else {}
    shapes = {
        "query": (queries, head_dim),
        "dy": (queries, value_dim),
        "key": (keys, head_dim),
        "value": (keys, value_dim),
    }
    arrays |= {name: operands.as_rows(args[name], *shape) for name, shape in shapes.items()}
    arrays["logsumexp"] = operands.padded(args["logsumexp"].reshape(batch, heads, -1, 1), {2: queries})

    def kinds(rows: int, columns: int) -> jax.Array:
        return visits.block_kinds(problem, args, arrays, (rows, columns), size)

    def tails(side: str, names: tuple[str, str], block: int) -> Named:
        if (lengths := args.get(f"{side}_lengths")) is None:
            return {}
        return {f"{name}_tail": operands.tail(arrays[name], lengths, block) for name in names}

    def launch(name: str, own: Named, **options: Any) -> Named:
        name = f"attention_bwd_mosaic_gpu_{name}"
        return pipeline.launch(name, problem, tiles, operands=arrays | own, interpret=interpret, **options)

    per_row = ((batch, heads, queries, 1), F32)
    stats = launch(
        "dquery",
        {
            "visits": visits.table(kinds(tiles.rows, tiles.block)),
            "y": operands.as_rows(args["y"], queries, value_dim),
        }
        | tails("key", ("key", "value"), tiles.block)
        | for_sinks,
        program=_dquery_program,
        buffers=dquery_buffers,
        programs=batch * heads * queries // tiles.rows * parts(problem),
        results={"dquery": (arrays["query"].shape, problem.dtype), "factor": per_row, "mean": per_row},
    )
    gradients = {"dquery": operands.from_rows(stats.pop("dquery"), args["query"].shape)}
    if {"dkey", "dvalue"} & set(problem.gradients):
        by_key = launch(
            "dkey",
            {"visits": _dkey_table(problem, kinds(ROWS, tiles.rows))}
            | tails("query", ("query", "dy"), ROWS)
            | stats,
            program=_dkey_program,
            buffers=dkey_buffers,
            programs=batch * problem.groups * keys // tiles.rows * parts(problem),
            results={f"d{name}": (arrays[name].shape, problem.dtype) for name in ("key", "value")},
        )
        gradients |= {name: operands.from_rows(x, args[name[1:]].shape) for name, x in by_key.items()}
    if "dbias" in problem.gradients:
        owned, _ = _dbias_blocks(problem, tiles, arrays)
        dbias = launch(
            "dbias",
            {"visits": _dbias_table(problem, tiles, arrays, kinds(ROWS, tiles.block))} | stats,
            program=_dbias_program,
            buffers=dbias_buffers,
            programs=math.prod(owned),
            results={"dbias": ((*owned[:2], owned[2] * ROWS, owned[3] * tiles.block), F32)},
        )["dbias"]
        dbias = sum_like(dbias, arrays["bias"])[:, :, : problem.queries, : problem.keys]
        gradients["dbias"] = dbias.reshape(args["bias"].shape)
    if "dsinks" in problem.gradients:
        # A row that takes no part has a factor of zero, and its exponential may be anything.
        weights = jnp.exp(for_sinks["sinks"] - arrays["logsumexp"]) * stats["factor"]
        dsinks = -jnp.where(stats["factor"] == 0, 0, weights * stats["mean"]).sum((2, 3))
        gradients["dsinks"] = sum_like(dsinks.reshape(batch, problem.groups, -1), args["sinks"])
    return gradients


class _Gradients(NamedTuple):
    """A block's weights and the gradient of its scores. `through` takes a gradient back to the products."""

    weights: jax.Array
    dscores: jax.Array
    scores: Scores

    def allowed(self, values: jax.Array) -> jax.Array:
        return values if self.scores.allowed is None else where(self.scores.allowed, values, 0)

    def through(self, values: jax.Array) -> jax.Array:
        return self.allowed(values if self.scores.cap_slope is None else values * self.scores.cap_slope)


class _RowStats(NamedTuple):
    """A row's weights are `exp(scores - shift) * factor`."""

    shift: jax.Array
    mean: jax.Array
    factor: jax.Array | None

    @classmethod
    def of(cls, rows: Rows) -> "_RowStats":
        return cls(
            Units(rows.problem).from_natural(rows.load("logsumexp")), rows.load("mean"), rows.load("factor")
        )


def _with_gradients(
    own: Consumer, blocks: Blocks, block: Block, stats: _RowStats, use: Callable[[_Gradients], Any]
) -> Any:
    problem, columns = block.problem, block.columns
    products, dweights = own.products(
        Term(None, blocks("query"), transposed(blocks("key"))),
        Term(None, blocks("dy"), transposed(blocks("value"))),
    )

    def from_scores(scores: Scores) -> Any:
        weights = Units(problem).exp(scores.values - spread(stats.shift, columns))
        if stats.factor is not None:
            weights *= spread(stats.factor, columns)
        kept = block.dropped(dweights)
        if problem.dropout_rate:
            kept *= 1 / (1 - problem.dropout_rate)
        return use(_Gradients(weights, weights * (kept - spread(stats.mean, columns)), scores))

    return block.with_scores(products, block.bias(), from_scores)


def _part_of(problem: AttentionProblem, block: Any, part: jax.Array) -> Any:
    width = block.shape[1] // parts(problem)
    return block if parts(problem) == 1 else block.at[:, pl.ds(part * width, width)]


def _store_part(
    problem: AttentionProblem, ref: Any, place: Place, part: jax.Array, values: jax.Array
) -> None:
    width = values.shape[1]
    columns = pl.ds((place.head * parts(problem) + part) * width, width)
    store(ref.at[place.batch, pl.ds(place.row, ROWS), columns], values)


def _estimated_mean(rows: Rows) -> jax.Array:
    """`sum(dy * y)` for each row, a few columns at a time."""
    width = widths(rows.problem)[1]
    strip = math.gcd(width, 64)

    def add_strip(index: jax.Array, total: jax.Array) -> jax.Array:
        place = rows.batch, pl.ds(rows.row, ROWS), pl.ds(rows.head * width + index * strip, strip)
        dy, y = (load(rows.refs[name].at[place], LAYOUT).astype(F32) for name in ("dy", "y"))
        return total + (dy * y).sum(1)

    return lax.fori_loop(0, width // strip, add_strip, full((ROWS,), 0))


def _dquery_program(problem: AttentionProblem, tiles: AttentionTiles, refs: Refs) -> Program:
    index, part = divide(lax.axis_index("program"), parts(problem))
    batch, head, query_block = pipeline.query_block_of(index, problem, refs["query"].shape[1] // tiles.rows)
    listed, units = visits.Visits(refs["visits"], batch, head, query_block), Units(problem)
    key_length, width = length_of(problem, refs, "key", batch), widths(problem)[0] // parts(problem)

    def streamed(step: jax.Array) -> dict[str, Place]:
        place = Place(batch, listed.at(step)[0] * tiles.block, divide(head, problem.repeats)[0], key_length)
        return dict.fromkeys(("key", "value"), place)

    def compute(own: Consumer) -> None:
        rows = Rows(problem, refs, batch, head, query_block * tiles.rows + own.offset)
        stats = _RowStats(units.from_natural(rows.load("logsumexp")), _estimated_mean(rows), None)

        def summarize(block: _Gradients) -> Any:
            factors = [block.through(x).astype(problem.dtype) for x in (block.dscores, block.weights)]
            return block.weights.sum(1), block.dscores.sum(1), factors

        def add_block(step: jax.Array, blocks: Blocks, carry: Any) -> Any:
            total, excess, sums = carry
            key_block, is_partial = listed.at(step)
            block = Block(rows, key_block * tiles.block, tiles.block, is_partial)
            more, more_excess, factors = _with_gradients(own, blocks, block, stats, summarize)
            keys = _part_of(problem, blocks("key"), part)
            terms = (Term(x, lhs, keys) for x, lhs in zip(sums, own.products.lhs(*factors), strict=True))
            return total + more, excess + more_excess, own.products(*terms)

        # With exact estimates, a row's weights would add up to one, and the gradients of its scores to zero.
        total = excess = full((ROWS,), 0)
        if "sinks" in refs:
            total = units.exp(units.from_natural(rows.load("sinks")) - stats.shift)
            excess = -total * stats.mean
        total, excess, (dquery, mean_key) = own.loop(add_block, (total, excess, [full((ROWS, width), 0)] * 2))

        takes_part = rows.are_real() & (total != 0)
        factor = where(takes_part, 1 / total, 0)
        error = excess * factor
        dquery = (dquery - spread(error, width) * mean_key) * spread(factor * problem.scale, width)
        dquery = where(spread(factor, width) != 0, dquery, 0)
        _store_part(problem, refs["dquery"], Place(batch, rows.row, head), part, dquery)

        @pl.when(part == 0)
        def store_stats() -> None:
            rows.store("factor", factor)
            rows.store("mean", where(takes_part, stats.mean + error, 0))

    return Program(listed.count, Place(batch, query_block * tiles.rows, head), streamed, compute)


def _dkey_table(problem: AttentionProblem, kinds: jax.Array) -> jax.Array:
    """For each block of a head's keys, lists the blocks of queries that any of its query heads must visit."""
    batch, heads, *blocks = kinds.shape
    if heads > 1:
        by_group = kinds.reshape(batch, problem.groups, problem.repeats, *blocks)
        kinds = jnp.where((by_group == by_group[:, :, :1]).all(2), by_group[:, :, 0], visits.PARTLY_VISIBLE)
    return visits.table(kinds.swapaxes(2, 3))


def _dkey_program(problem: AttentionProblem, tiles: AttentionTiles, refs: Refs) -> Program:
    sizes = problem.batch, problem.groups, refs["key"].shape[1] // tiles.rows, parts(problem)
    batch, group, key_block, part = pipeline.unravel(lax.axis_index("program"), sizes)
    listed = visits.Visits(refs["visits"], batch, group, key_block)
    query_length = length_of(problem, refs, "query", batch)

    def queries_at(step: jax.Array) -> tuple[Place, jax.Array]:
        entry, repeat = divide(step, problem.repeats)
        query_block, is_partial = listed.at(entry)
        return Place(batch, query_block * ROWS, group * problem.repeats + repeat, query_length), is_partial

    def compute(own: Consumer) -> None:
        first_key = key_block * tiles.rows + own.offset

        def add_block(step: jax.Array, blocks: Blocks, sums: Any) -> Any:
            def stage(piece: Any) -> None:
                place, is_partial = queries_at(step)
                rows = Rows(problem, refs, batch, place.head, place.row)
                stats = _RowStats.of(rows)
                columns = pl.ds(piece * tiles.block, tiles.block)
                block = Block(rows, first_key + piece * tiles.block, tiles.block, is_partial)

                def of_piece(name: str) -> Any:
                    return blocks(name).at[columns] if name in ("key", "value") else blocks(name)

                def factors(x: _Gradients) -> Any:
                    return [y.astype(problem.dtype) for y in (x.through(x.dscores), block.dropped(x.weights))]

                own.products.stage(_with_gradients(own, of_piece, block, stats, factors), columns)

            stage(0) if tiles.block == ROWS else pl.loop(0, ROWS // tiles.block)(stage)
            staged = own.products.staged()
            terms = zip(sums, staged, (blocks("query"), blocks("dy")), strict=True)
            return own.products(*(Term(x, transposed(a), _part_of(problem, b, part)) for x, a, b in terms))

        zeros = [full((ROWS, width // parts(problem)), 0) for width in widths(problem)]
        dkey, dvalue = own.loop(add_block, zeros)
        place = Place(batch, first_key, group)
        _store_part(problem, refs["dkey"], place, part, dkey * problem.scale)
        _store_part(problem, refs["dvalue"], place, part, dvalue * (1 / (1 - problem.dropout_rate)))

    return Program(
        listed.count * problem.repeats,
        Place(batch, key_block * tiles.rows, group),
        lambda step: dict.fromkeys(("query", "dy"), queries_at(step)[0]),
        compute,
    )


def _dbias_blocks(
    problem: AttentionProblem, tiles: AttentionTiles, arrays: Refs
) -> tuple[list[int], list[int]]:
    """Along each axis of the scores, how many blocks have a program each, and how many a program adds up."""
    counts = (
        problem.batch,
        problem.heads,
        arrays["query"].shape[1] // ROWS,
        arrays["key"].shape[1] // tiles.block,
    )
    owned = [count if size > 1 else 1 for count, size in zip(counts, arrays["bias"].shape, strict=True)]
    return owned, [count // own for count, own in zip(counts, owned, strict=True)]


def _dbias_table(
    problem: AttentionProblem, tiles: AttentionTiles, arrays: Named, kinds: jax.Array
) -> jax.Array:
    owned, summed = _dbias_blocks(problem, tiles, arrays)
    # The programs along an axis share a row of the table if the kinds don't vary along it.
    owned = [min(own, size) for own, size in zip(owned, kinds.shape, strict=True)]
    kinds = jnp.broadcast_to(kinds, [own * more for own, more in zip(owned, summed, strict=True)])
    kinds = kinds.reshape([size for pair in zip(owned, summed, strict=True) for size in pair])
    return visits.table(kinds.transpose(0, 2, 4, 6, 1, 3, 5, 7).reshape(*owned, -1))


def _dbias_program(problem: AttentionProblem, tiles: AttentionTiles, refs: Refs) -> Program:
    owned, summed = _dbias_blocks(problem, tiles, refs)
    corner = pipeline.unravel(lax.axis_index("program"), owned)
    listed = visits.Visits(refs["visits"], *corner)

    def places_at(step: jax.Array) -> tuple[Place, Place, jax.Array]:
        index, is_partial = listed.at(step)
        batch, head, row, column = (
            a + b for a, b in zip(corner, pipeline.unravel(index, summed), strict=True)
        )
        group = divide(head, problem.repeats)[0]
        return Place(batch, row * ROWS, head), Place(batch, column * tiles.block, group), is_partial

    def streamed(step: jax.Array) -> dict[str, Place]:
        queries, keys, _ = places_at(step)
        return {"query": queries, "dy": queries, "key": keys, "value": keys}

    def compute(own: Consumer) -> None:
        def add_block(step: jax.Array, blocks: Blocks, sums: jax.Array) -> jax.Array:
            queries, keys, is_partial = places_at(step)
            rows = Rows(problem, refs, queries.batch, queries.head, queries.row)
            block = Block(rows, keys.row, tiles.block, is_partial)
            return sums + _with_gradients(
                own, blocks, block, _RowStats.of(rows), lambda x: x.allowed(x.dscores)
            )

        place = *corner[:2], pl.ds(corner[2] * ROWS, ROWS), pl.ds(corner[3] * tiles.block, tiles.block)
        store(refs["dbias"].at[place], own.loop(add_block, full((ROWS, tiles.block), 0)))

    return Program(listed.count, None, streamed, compute)

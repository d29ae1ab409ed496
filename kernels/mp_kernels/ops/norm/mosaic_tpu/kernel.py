"""RMSNorm and LayerNorm on a TPU, forward and backward.

The kernels process a block of rows in VMEM in rounds. A round sums along each row, and turns the sums into
per-row factors such as the inverse RMS. RMSNorm has one round, and LayerNorm has two more before it that
centre the rows. Then the results are written. Sums and factors are kept one register wide, so only the short
step between them moves data across lanes. Rows that are too wide for VMEM take one pass over their blocks for
each round, and one for the results.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mp_kernels.backends.mosaic_tpu.common import call, fold_lanes, fold_sublanes, loop, masked, spread_lanes
from mp_kernels.backends.mosaic_tpu.geometry import LANES, SUBLANES
from mp_kernels.core.arrays import F32, ceil_div, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.norm.formulas import centred, inverse_rms, mean_terms
from mp_kernels.ops.norm.mosaic_tpu.tiles import MosaicTpuTiles, mosaic_tpu_candidates, sums_per_row
from mp_kernels.ops.norm.problem import NormBackward, NormForward, NormProblem

candidates = mosaic_tpu_candidates

# The grid's axes. A split is a range of consecutive row blocks that one core processes in order.
_SPLIT, _STEP, _PASS, _COLUMN = 1, 2, 3, 4


@dataclasses.dataclass(frozen=True)
class _Grid:
    splits: int
    steps: int
    column_blocks: int
    passes: int


@dataclasses.dataclass(frozen=True)
class _Round:
    """`refs` first hold the sums of `terms(rows, columns)` along each row, and then `factors(*sums)`."""

    refs: Sequence[Any]
    terms: Callable[[Any, Any], Sequence[jax.Array]]
    factors: Callable[..., Sequence[jax.Array]] = lambda *sums: sums


def refusal(problem: NormProblem, chip: Chip) -> str | None:
    return None


def _grid(problem: NormProblem, tiles: MosaicTpuTiles) -> _Grid:
    row_blocks = ceil_div(problem.rows, tiles.block_rows)
    column_blocks = ceil_div(problem.width, tiles.block_columns)
    # A kernel cannot revisit an output block after leaving it. When rows span several column blocks, each row
    # block therefore writes its own partial sum of the scale's gradient.
    splits = math.gcd(row_blocks, tiles.cores) if column_blocks == 1 else row_blocks
    rounds = 3 if problem.centred else 1
    return _Grid(splits, row_blocks // splits, column_blocks, 1 if column_blocks == 1 else rounds + 1)


def _reduce_then_write(
    problem: NormProblem, tiles: MosaicTpuTiles, rounds: Sequence[_Round], write: Callable[..., None]
) -> None:
    """Runs the rounds, and then `write(rows, columns, *factors)` with the last round's factors."""
    grid = _grid(problem, tiles)
    column_block = pl.program_id(_COLUMN)
    for_each_column_piece = functools.partial(loop, tiles.block_columns, tiles.piece_columns)

    def sum_rows(this: _Round, rows: Any, _: None) -> None:
        def add_piece(columns: Any, _: None) -> None:
            where = (1, problem.width, tiles.block_columns, column_block, columns.start)
            # The sums are accumulated in VMEM, because the compiler spills sums that a loop carries.
            for ref, term in zip(this.refs, this.terms(rows, columns), strict=True):
                ref[rows, :] += fold_lanes(masked(term, *where))

        @pl.when(grid.passes == 1 or column_block == 0)
        def _clear() -> None:
            for ref in this.refs:
                ref[rows, :] = jnp.zeros((rows.size, ref.shape[1]), F32)

        for_each_column_piece(add_piece)

    def make_factors(this: _Round, rows: Any, _: None) -> None:
        sums = [jnp.sum(ref[rows, :], axis=1, keepdims=True) for ref in this.refs]
        for ref, factor in zip(this.refs, this.factors(*sums), strict=True):
            ref[rows, :] = jnp.broadcast_to(factor, (rows.size, ref.shape[1]))

    def write_rows(rows: Any, _: None) -> None:
        def write_piece(columns: Any, _: None) -> None:
            write(rows, columns, *_spread(tiles, rounds[-1].refs, rows))

        for_each_column_piece(write_piece)

    summing = [pl.program_id(_PASS) == index for index in range(len(rounds))]

    def in_pass(index: int) -> jax.Array:
        return summing[index] if index < len(rounds) else ~functools.reduce(operator.or_, summing)

    phases: list[tuple[jax.Array, int, Callable[..., None]]] = []
    for index, this in enumerate(rounds):
        sums, factors = functools.partial(sum_rows, this), functools.partial(make_factors, this)
        phases.append((in_pass(index), tiles.piece_rows, sums))
        phases.append((in_pass(index + 1) & (column_block == 0), tiles.factor_rows, factors))
    phases.append((in_pass(len(rounds)), tiles.piece_rows, write_rows))
    for should_run, rows, phase in phases:
        pl.when(grid.passes == 1 or should_run)(functools.partial(loop, tiles.block_rows, rows, phase))


def _spread(tiles: MosaicTpuTiles, refs: Sequence[Any], rows: Any) -> list[jax.Array]:
    """Reads per-row factors, and repeats them across the width of a piece."""
    return [spread_lanes(ref[rows, :], tiles.piece_columns) for ref in refs]


def _centring(
    problem: NormProblem, tiles: MosaicTpuTiles, refs: Sequence[Any], load: Callable[[Any, Any], jax.Array]
) -> tuple[list[_Round], Callable[[Any, Any], jax.Array]]:
    """Returns the rounds that centre the rows, and a function that reads a piece to normalise, in f32."""

    def wide(rows: Any, columns: Any) -> jax.Array:
        return load(rows, columns).astype(F32)

    if not problem.centred:
        return [], wide

    def centred_piece(rows: Any, columns: Any) -> jax.Array:
        mean, excess = _spread(tiles, refs, rows)
        return centred(wide(rows, columns), mean, excess, problem.width)

    return [
        _Round(refs[:1], lambda rows, columns: [mean_terms(wide(rows, columns), problem.width)]),
        _Round(refs[1:], lambda rows, columns: [wide(rows, columns) - _spread(tiles, refs[:1], rows)[0]]),
    ], centred_piece


def _scaled(problem: NormProblem, inputs: dict[str, Any], columns: Any, values: jax.Array) -> jax.Array:
    if "scale" not in inputs:
        return values
    scale = inputs["scale"][:, columns].astype(F32)
    return values * (scale + problem.scale_offset if problem.scale_offset else scale)


def _forward_kernel(
    problem: NormForward, tiles: MosaicTpuTiles, inputs: dict[str, Any], outputs: Any, row_refs: Any
) -> None:
    def load(rows: Any, columns: Any) -> jax.Array:
        x = inputs["x"][rows, columns]
        if "residual" not in inputs:
            return x
        residual = inputs["residual"][rows, columns]
        return (x.astype(F32) + residual.astype(F32)).astype(residual.dtype)

    centring, read = _centring(problem, tiles, row_refs[1:], load)

    def terms(rows: Any, columns: Any) -> list[jax.Array]:
        x = read(rows, columns)
        return [x * x]

    def factors(squares: jax.Array) -> list[jax.Array]:
        return [inverse_rms(squares, problem.width, problem.eps)]

    def write(rows: Any, columns: Any, inv_rms: jax.Array) -> None:
        x = load(rows, columns)
        y = _scaled(problem, inputs, columns, (read(rows, columns) if centring else x.astype(F32)) * inv_rms)
        if "bias" in inputs:
            y += inputs["bias"][:, columns].astype(F32)
        for ref, value in zip(outputs, (y, x), strict=False):
            ref[rows, columns] = value.astype(ref.dtype)

    _reduce_then_write(problem, tiles, [*centring, _Round(row_refs[:1], terms, factors)], write)


def _backward_kernel(
    problem: NormBackward,
    tiles: MosaicTpuTiles,
    inputs: dict[str, Any],
    outputs: Any,
    row_refs: Any,
    *running_sums: Any,
) -> None:
    grid = _grid(problem, tiles)
    step = pl.program_id(_STEP)
    row_block = pl.program_id(_SPLIT) * grid.steps + step
    for_each_column_piece = functools.partial(loop, tiles.block_columns, tiles.piece_columns)

    own_refs = row_refs[: 2 + problem.centred]
    centring, read = _centring(problem, tiles, row_refs[len(own_refs) :], lambda *piece: inputs["x"][piece])
    dx_refs, gradient_refs = outputs[: len(problem.dx_dtypes)], outputs[len(problem.dx_dtypes) :]

    def terms(rows: Any, columns: Any) -> list[jax.Array]:
        x, dy = read(rows, columns), inputs["dy"][rows, columns].astype(F32)
        squares, scaled_dy = x * x, _scaled(problem, inputs, columns, dy)
        return [squares, x * scaled_dy, scaled_dy][: len(own_refs)]

    def factors(squares: jax.Array, products: jax.Array, *dy_sums: jax.Array) -> list[jax.Array]:
        inv_rms = inverse_rms(squares, problem.width, problem.eps)
        projection = products * inv_rms * (1 / problem.width) * inv_rms
        return [inv_rms, projection, *(total * (1 / problem.width) for total in dy_sums)]

    def write(
        rows: Any, columns: Any, inv_rms: jax.Array, projection: jax.Array, *mean_dy: jax.Array
    ) -> None:
        x, dy = read(rows, columns), inputs["dy"][rows, columns].astype(F32)
        normed = x * inv_rms
        for name, running in zip(problem.parameter_gradients, running_sums, strict=True):
            term = dy * normed if name == "dscale" else dy
            term = masked(term, 0, problem.rows, tiles.block_rows, row_block, rows.start)
            running[:, columns] += fold_sublanes(term)
        scaled_dy = _scaled(problem, inputs, columns, dy)
        # Factoring out `inv_rms` would make a v4 run out of registers.
        dx = (scaled_dy - mean_dy[0] if mean_dy else scaled_dy) * inv_rms - normed * projection
        if "dsum" in inputs:
            dx += inputs["dsum"][rows, columns].astype(F32)
        for ref in dx_refs:
            ref[rows, columns] = dx.astype(ref.dtype)

    def clear_sums(columns: Any, _: None) -> None:
        for running in running_sums:
            running[:, columns] = jnp.zeros((running.shape[0], columns.size), F32)

    # One long chain of f32 additions loses accuracy, so a parameter's gradient is summed in two levels of
    # about equal length: every `period` steps, the running sum is added to the output and reset.
    period = max(math.isqrt(grid.steps * tiles.piece_rows // tiles.block_rows), 1)
    phase = jax.lax.rem(step, period)

    def write_sums(columns: Any, _: None) -> None:
        for running, gradient in zip(running_sums, gradient_refs, strict=True):
            so_far = jnp.where(step < period, 0.0, gradient[:, columns])
            gradient[:, columns] = so_far + jnp.sum(running[:, columns], axis=0, keepdims=True)

    writing = pl.program_id(_PASS) == grid.passes - 1
    if running_sums:
        pl.when(writing & (phase == 0))(lambda: for_each_column_piece(clear_sums))
    _reduce_then_write(problem, tiles, [*centring, _Round(own_refs, terms, factors)], write)
    if running_sums:
        should_run = (phase == period - 1) | (step == grid.steps - 1)
        pl.when(writing & should_run)(lambda: for_each_column_piece(write_sums))


def run(
    problem: NormForward | NormBackward, tiles: MosaicTpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    grid = _grid(problem, tiles)
    rows, columns = tiles.block_rows, tiles.block_columns

    def spec(shape: tuple[int | None, ...], row_index: Callable[..., Any], first_pass: bool) -> pl.BlockSpec:
        def index(group: Any, split: Any, step: Any, pass_: Any, column: Any) -> tuple[Any, ...]:
            # An array that only the last pass uses stays on block 0 until then, so it isn't copied.
            is_last = pass_ if grid.passes <= 2 else jax.lax.div(pass_, grid.passes - 1)
            return group, *row_index(split, step), column if first_pass else column * is_last

        return pl.BlockSpec((None, *shape, columns), index)

    def rows_spec(first_pass: bool) -> pl.BlockSpec:
        return spec((rows,), lambda split, step: [split * grid.steps + step], first_pass)

    names = problem.operands
    row_sums = pltpu.VMEM((rows, min(columns, LANES)), F32)
    scratch: list[Any]
    if isinstance(problem, NormForward):
        kernel = functools.partial(_forward_kernel, problem, tiles)
        name, scratch = f"{problem.name}_mosaic_tpu", [[row_sums] * sums_per_row(problem)]
        out_dtypes = [dtype for dtype in (problem.out_dtype, problem.residual_dtype) if dtype is not None]
    else:
        kernel = functools.partial(_backward_kernel, problem, tiles)
        name, scratch = f"{problem.name}_bwd_mosaic_tpu", [[row_sums] * sums_per_row(problem)]
        out_dtypes = list(problem.dx_dtypes)
    scale_spec = spec((1,), lambda split, step: [0], first_pass=True)
    in_specs = {
        name: scale_spec if name in ("scale", "bias") else rows_spec(name != "dsum") for name in names
    }
    results = [result((problem.groups, problem.rows, problem.width), dtype) for dtype in out_dtypes]
    out_specs = [rows_spec(first_pass=False)] * len(results)
    for _ in problem.parameter_gradients if isinstance(problem, NormBackward) else ():
        results.append(result((problem.groups, grid.splits, 1, problem.width), F32))
        out_specs.append(spec((None, 1), lambda split, step: [split, 0], first_pass=False))
        sublanes = tiles.piece_rows if tiles.piece_rows % SUBLANES else SUBLANES
        scratch.append(pltpu.VMEM((sublanes, columns), F32))

    (outputs,) = call(
        kernel,
        dict(zip(names, arrays, strict=True)),
        grid=(problem.groups, grid.splits, grid.steps, grid.passes, grid.column_blocks),
        in_specs=[in_specs],
        out_specs=[out_specs],
        out_shape=[results],
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary", "arbitrary", "arbitrary"),
            vmem_limit_bytes=tiles.vmem_bytes,
        ),
        interpret=interpret,
        name=name,
    )
    return [
        *outputs[: len(out_dtypes)],
        *(jnp.sum(partial, axis=1) for partial in outputs[len(out_dtypes) :]),
    ]

"""RMSNorm on a TPU, forward and backward.

Both work on a block of rows in VMEM in three phases: sum along each row, turn the sums into factors, and
write the results. Sums and factors are kept one register wide, so that only the short middle phase moves
anything between lanes. Rows too wide for VMEM take two passes over their blocks, the first for the sums.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mp_kernels.backend import F32, ceil_div, result
from mp_kernels.chips import Chip
from mp_kernels.mosaic_tpu_common import call, fold_lanes, fold_sublanes, loop, masked, spread_lanes
from mp_kernels.mosaic_tpu_geometry import LANES, SUBLANES
from mp_kernels.rms_norm.formulas import inverse_rms
from mp_kernels.rms_norm.problem import NormBackward, NormForward, NormProblem
from mp_kernels.rms_norm.tiles.mosaic_tpu import MosaicTpuTiles, mosaic_tpu_candidates

candidates = mosaic_tpu_candidates

# The grid's axes. A share is a run of row blocks that one core takes in order.
_SHARE, _STEP, _PASS, _COLUMN = 1, 2, 3, 4


@dataclasses.dataclass(frozen=True)
class _Grid:
    shares: int
    steps: int
    column_blocks: int

    @property
    def passes(self) -> int:
        return min(self.column_blocks, 2)


def refusal(problem: NormProblem, chip: Chip) -> str | None:
    return None


def _grid(problem: NormProblem, tiles: MosaicTpuTiles) -> _Grid:
    row_blocks = ceil_div(problem.rows, tiles.block_rows)
    column_blocks = ceil_div(problem.width, tiles.block_columns)
    # A block of the scale's gradient can't be returned to once left, so too-wide rows share none.
    shares = math.gcd(row_blocks, tiles.cores) if column_blocks == 1 else row_blocks
    return _Grid(shares, row_blocks // shares, column_blocks)


def _sweep(
    problem: NormProblem,
    tiles: MosaicTpuTiles,
    row_refs: Sequence[Any],
    terms: Callable[[Any, Any], Sequence[jax.Array]],
    factors: Callable[..., Sequence[jax.Array]],
    write: Callable[..., None],
) -> None:
    """The three phases. `row_refs` hold the sums of `terms`, and then the `factors` made from them."""
    grid = _grid(problem, tiles)
    column_block = pl.program_id(_COLUMN)
    each_rows = functools.partial(loop, tiles.block_rows, tiles.piece_rows)
    each_columns = functools.partial(loop, tiles.block_columns, tiles.piece_columns)

    def sum_rows(rows: Any, _: None) -> None:
        def add_piece(columns: Any, _: None) -> None:
            where = (1, problem.width, tiles.block_columns, column_block, columns.start)
            # Summed in VMEM: the compiler spills sums that the loop carries.
            for ref, term in zip(row_refs, terms(rows, columns), strict=True):
                ref[rows, :] += fold_lanes(masked(term, *where))

        @pl.when(grid.passes == 1 or column_block == 0)
        def _clear() -> None:
            for ref in row_refs:
                ref[rows, :] = jnp.zeros((rows.size, ref.shape[1]), F32)

        each_columns(add_piece)

    def make_factors(rows: Any, _: None) -> None:
        sums = [jnp.sum(ref[rows, :], axis=1, keepdims=True) for ref in row_refs]
        for ref, factor in zip(row_refs, factors(*sums), strict=True):
            ref[rows, :] = jnp.broadcast_to(factor, (rows.size, ref.shape[1]))

    def write_rows(rows: Any, _: None) -> None:
        def write_piece(columns: Any, _: None) -> None:
            write(rows, columns, *(spread_lanes(ref[rows, :], tiles.piece_columns) for ref in row_refs))

        each_columns(write_piece)

    first_pass = pl.program_id(_PASS) == 0
    phases = [
        (first_pass, lambda: each_rows(sum_rows)),
        (~first_pass & (column_block == 0), lambda: loop(tiles.block_rows, tiles.factor_rows, make_factors)),
        (~first_pass, lambda: each_rows(write_rows)),
    ]
    for due, phase in phases:
        pl.when(grid.passes == 1 or due)(phase)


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

    def terms(rows: Any, columns: Any) -> list[jax.Array]:
        x = load(rows, columns).astype(F32)
        return [x * x]

    def factors(squares: jax.Array) -> list[jax.Array]:
        return [inverse_rms(squares, problem.width, problem.eps)]

    def write(rows: Any, columns: Any, inv_rms: jax.Array) -> None:
        x = load(rows, columns)
        y = _scaled(problem, inputs, columns, x.astype(F32) * inv_rms)
        for ref, value in zip(outputs, (y, x), strict=False):
            ref[rows, columns] = value.astype(ref.dtype)

    _sweep(problem, tiles, row_refs, terms, factors, write)


def _backward_kernel(
    problem: NormBackward,
    tiles: MosaicTpuTiles,
    inputs: dict[str, Any],
    outputs: Any,
    row_refs: Any,
    dscale_sum_ref: Any = None,
) -> None:
    grid = _grid(problem, tiles)
    step = pl.program_id(_STEP)
    row_block = pl.program_id(_SHARE) * grid.steps + step
    each_columns = functools.partial(loop, tiles.block_columns, tiles.piece_columns)

    def terms(rows: Any, columns: Any) -> list[jax.Array]:
        x, dy = (inputs[name][rows, columns].astype(F32) for name in ("x", "dy"))
        return [x * x, x * _scaled(problem, inputs, columns, dy)]

    def factors(squares: jax.Array, products: jax.Array) -> list[jax.Array]:
        inv_rms = inverse_rms(squares, problem.width, problem.eps)
        return [inv_rms, products * inv_rms * (1 / problem.width) * inv_rms]

    def write(rows: Any, columns: Any, inv_rms: jax.Array, projection: jax.Array) -> None:
        x, dy = (inputs[name][rows, columns].astype(F32) for name in ("x", "dy"))
        normed = x * inv_rms
        if problem.with_dscale:
            dscale = masked(dy * normed, 0, problem.rows, tiles.block_rows, row_block, rows.start)
            dscale_sum_ref[:, columns] += fold_sublanes(dscale)
        # With `inv_rms` taken out as a common factor, a v4 runs out of registers.
        dx = _scaled(problem, inputs, columns, dy) * inv_rms - normed * projection
        if "dsum" in inputs:
            dx += inputs["dsum"][rows, columns].astype(F32)
        for ref in outputs[: len(problem.dx_dtypes)]:
            ref[rows, columns] = dx.astype(ref.dtype)

    def clear_dscale(columns: Any, _: None) -> None:
        dscale_sum_ref[:, columns] = jnp.zeros((dscale_sum_ref.shape[0], columns.size), F32)

    # The scale's gradient is summed in two levels of about equal length, since one long chain of f32
    # additions drifts: the running sum is emptied into the result every `period` steps.
    period = max(math.isqrt(grid.steps * tiles.piece_rows // tiles.block_rows), 1)
    phase = jax.lax.rem(step, period)

    def write_dscale(columns: Any, _: None) -> None:
        so_far = jnp.where(step < period, 0.0, outputs[-1][:, columns])
        outputs[-1][:, columns] = so_far + jnp.sum(dscale_sum_ref[:, columns], axis=0, keepdims=True)

    writing = pl.program_id(_PASS) == grid.passes - 1
    if problem.with_dscale:
        pl.when(writing & (phase == 0))(lambda: each_columns(clear_dscale))
    _sweep(problem, tiles, row_refs, terms, factors, write)
    if problem.with_dscale:
        due = (phase == period - 1) | (step == grid.steps - 1)
        pl.when(writing & due)(lambda: each_columns(write_dscale))


def run(
    problem: NormForward | NormBackward, tiles: MosaicTpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    grid = _grid(problem, tiles)
    rows, columns = tiles.block_rows, tiles.block_columns

    def spec(shape: tuple[int | None, ...], row_index: Callable[..., Any], first_pass: bool) -> pl.BlockSpec:
        def index(group: Any, share: Any, step: Any, pass_: Any, column: Any) -> tuple[Any, ...]:
            # An array that the first pass has no use for waits on its first block, and so isn't moved.
            return group, *row_index(share, step), column if first_pass else column * pass_

        return pl.BlockSpec((None, *shape, columns), index)

    def rows_spec(first_pass: bool) -> pl.BlockSpec:
        return spec((rows,), lambda share, step: [share * grid.steps + step], first_pass)

    names = ["x"] + ["scale"] * (problem.scale_dtype is not None)
    row_sums = pltpu.VMEM((rows, min(columns, LANES)), F32)
    scratch: list[Any]
    if isinstance(problem, NormForward):
        kernel = functools.partial(_forward_kernel, problem, tiles)
        name, scratch = "rms_norm_mosaic_tpu", [[row_sums]]
        names += ["residual"] * (problem.residual_dtype is not None)
        out_dtypes = [dtype for dtype in (problem.out_dtype, problem.residual_dtype) if dtype is not None]
    else:
        kernel = functools.partial(_backward_kernel, problem, tiles)
        name, scratch = "rms_norm_bwd_mosaic_tpu", [[row_sums, row_sums]]
        names += ["dy"] + ["dsum"] * (problem.dsum_dtype is not None)
        out_dtypes = list(problem.dx_dtypes)
    scale_spec = spec((1,), lambda share, step: [0], first_pass=True)
    in_specs = {name: scale_spec if name == "scale" else rows_spec(name != "dsum") for name in names}
    results = [result((problem.groups, problem.rows, problem.width), dtype) for dtype in out_dtypes]
    out_specs = [rows_spec(first_pass=False)] * len(results)
    with_dscale = isinstance(problem, NormBackward) and problem.with_dscale
    if with_dscale:
        results.append(result((problem.groups, grid.shares, 1, problem.width), F32))
        out_specs.append(spec((None, 1), lambda share, step: [share, 0], first_pass=False))
        sublanes = tiles.piece_rows if tiles.piece_rows % SUBLANES else SUBLANES
        scratch.append(pltpu.VMEM((sublanes, columns), F32))

    (outputs,) = call(
        kernel,
        dict(zip(names, arrays, strict=True)),
        grid=(problem.groups, grid.shares, grid.steps, grid.passes, grid.column_blocks),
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
    return [*outputs[:-1], jnp.sum(outputs[-1], axis=1)] if with_dscale else outputs

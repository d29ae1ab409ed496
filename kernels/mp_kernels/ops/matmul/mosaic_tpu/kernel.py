"""Computes `activation(a @ b + bias)` on a TPU. Transposed operands are read in place, without a copy."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mp_kernels.backends.mosaic_tpu.common import call, loop, masked
from mp_kernels.core.arrays import F32, ceil_div, result
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.mosaic_tpu.tiles import MosaicTpuTiles, mosaic_tpu_candidates
from mp_kernels.ops.matmul.problem import MatmulProblem

candidates = mosaic_tpu_candidates


def refusal(problem: MatmulProblem, chip: Chip) -> str | None:
    return None


def _kernel(problem: MatmulProblem, tiles: MosaicTpuTiles, inputs: Any, outputs: Any, *scratch: Any) -> None:
    a_ref, b_ref, *bias_refs = inputs
    step, steps = pl.program_id(3), ceil_div(problem.k, tiles.block_k)
    a_axis, b_axis = int(not problem.transpose_a), int(problem.transpose_b)

    def finish(rows: Any, total: jax.Array) -> None:
        for bias_ref in bias_refs:
            total += bias_ref[...].astype(F32)
        for ref, value in zip(outputs, activate(problem.activation, total), strict=False):
            ref[rows, :] = value.astype(ref.dtype)

    def multiply(rows: Any, _: None) -> None:
        # Both operands are masked along K, because out-of-bounds values may be NaN and NaN × 0 is NaN.
        # Out-of-bounds rows and columns need no mask: they only affect results that are never stored.
        a = a_ref[:, rows] if problem.transpose_a else a_ref[rows, :]
        a = masked(a, a_axis, problem.k, tiles.block_k, step)
        b = masked(b_ref[...], b_axis, problem.k, tiles.block_k, step)
        # Left unset, the precision would follow `jax.default_matmul_precision`, which Mosaic may reject.
        product = jax.lax.dot_general(
            a, b, (((a_axis,), (b_axis,)), ((), ())), jax.lax.Precision.DEFAULT, preferred_element_type=F32
        )
        if steps == 1:
            finish(rows, product)
            return
        (total_ref,) = scratch
        # Unlike a branch, a select lets the additions overlap with the MXU's work.
        total_ref[rows, :] = product + jnp.where(step == 0, 0.0, total_ref[rows, :])
        pl.when(step == steps - 1)(lambda: finish(rows, total_ref[rows, :]))

    loop(tiles.block_m, tiles.piece_m, multiply)


def _operand_spec(rows: int, columns: int, index: Any, transposed: bool) -> pl.BlockSpec:
    order = -1 if transposed else 1
    return pl.BlockSpec((None, *(rows, columns)[::order]), lambda batch, *at: (batch, *index(*at)[::order]))


def run(
    problem: MatmulProblem, tiles: MosaicTpuTiles, *arrays: jax.Array, interpret: Any
) -> Sequence[jax.Array]:
    m, n, k = tiles.block_m, tiles.block_n, tiles.block_k
    steps = ceil_div(problem.k, k)
    in_specs = [
        _operand_spec(m, k, lambda row, column, step: (row, step), problem.transpose_a),
        _operand_spec(k, n, lambda row, column, step: (step, column), problem.transpose_b),
    ]
    if problem.bias_dtype is not None:
        in_specs.append(pl.BlockSpec((None, 1, n), lambda batch, row, column, step: (batch, 0, column)))
    out_spec = pl.BlockSpec((None, m, n), lambda batch, row, column, step: (batch, row, column))
    out_dtypes = [problem.out_dtype] + [problem.dtype] * problem.with_slope
    results = [result((problem.batch, problem.m, problem.n), dtype) for dtype in out_dtypes]
    moved: list[Any] = [*arrays, *results]
    (outputs,) = call(
        functools.partial(_kernel, problem, tiles),
        list(arrays),
        grid=(problem.batch, ceil_div(problem.m, m), ceil_div(problem.n, n), steps),
        in_specs=[in_specs],
        out_specs=[[out_spec] * len(results)],
        out_shape=[results],
        scratch_shapes=[pltpu.VMEM((m, n), F32)] if steps > 1 else [],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "parallel", "arbitrary"),
            vmem_limit_bytes=tiles.vmem_bytes,
        ),
        # XLA overlaps its prefetches and collectives with a kernel only if it has a cost estimate.
        cost_estimate=pl.CostEstimate(
            flops=2 * problem.batch * problem.m * problem.n * problem.k,
            transcendentals=0,
            bytes_accessed=sum(array.size * array.dtype.itemsize for array in moved),
        ),
        interpret=interpret,
        name="matmul_mosaic_tpu",
    )
    return outputs

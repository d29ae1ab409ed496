"""Products in which m, n or k is 1. They are memory-bound, so they use no tensor cores and run on any GPU.

A program is one warpgroup that loads straight from global memory into registers. It writes a part of the
result that no other program touches, so no synchronisation is needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from mp_kernels.backends.mosaic_gpu.common import WARPGROUP, Block, apply, divide, load, program_grid, store
from mp_kernels.core.arrays import F32, result
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.mosaic_gpu.blocks import result_dtypes
from mp_kernels.ops.matmul.mosaic_gpu.tiles import MosaicGpuVectorTiles
from mp_kernels.ops.matmul.problem import MatmulProblem

# Computes one program's part of the result. It takes the program's index within a batch entry, and that
# entry of `a`, `b` and the bias (or None). It returns the f32 sums with the bias added, and their index in
# the `[m, n]` result.
_Part = Callable[[jax.Array, Any, Any, Any], tuple[jax.Array, Any]]


def launch(
    name: str,
    problem: MatmulProblem,
    tiles: MosaicGpuVectorTiles,
    a: jax.Array,
    b: jax.Array,
    *bias: jax.Array,
) -> Sequence[jax.Array]:
    batch, m, n, k, b_is_transposed = problem.batch, problem.m, problem.n, problem.k, problem.transpose_b
    if n == 1:
        # Compute the transposed product, so that the result's long axis is last. This copies nothing.
        a, b, m, n, b_is_transposed = b, a, 1, m, not problem.transpose_a
    if k == 1:
        b_shape, (parts, part) = (1, n), _outer(m, n, tiles) if n > 1 else (1, _scalars)
    elif b_is_transposed or n == 1:
        b_shape, (parts, part) = (n, k), _dot_with_rows(n, k, tiles)
    else:
        b_shape, (parts, part) = (k, n), _sum_of_rows(n, k, tiles)

    def kernel(a: Any, b: Any, *refs: Any) -> None:
        entry, index = divide(lax.axis_index("program"), parts)
        z, where = part(index, a.at[entry], b.at[entry], refs[0].at[entry] if bias else None)
        for target, value in zip(
            refs[len(bias) :], apply(lambda z: activate(problem.activation, z), z), strict=False
        ):
            store(target.at[entry, *where], value)

    results = program_grid(
        name,
        kernel,
        batch * parts,
        out_type=[result((batch, m, n), dtype) for dtype in result_dtypes(problem)],
    )(a.reshape(batch, 1, m * k), b.reshape(batch, *b_shape), *bias)
    return [array.reshape(batch, problem.m, problem.n) for array in results]


def _add_bias(z: jax.Array, bias: Any, read: Callable[[], jax.Array]) -> jax.Array:
    if bias is None:
        return z
    # If n was 1, `launch` transposed the product, and a single bias applies to all of its columns.
    return z + (bias[0, 0].astype(F32) if bias.shape[1] == 1 else read())


def _scalars(index: jax.Array, a: Any, b: Any, bias: Any) -> tuple[jax.Array, Any]:
    """m = n = k = 1: the product of two scalars."""
    z = a[0, 0].astype(F32) * b[0, 0].astype(F32)
    return z if bias is None else z + bias[0, 0].astype(F32), (0, 0)


def _outer(m: int, n: int, tiles: MosaicGpuVectorTiles) -> tuple[int, _Part]:
    """k = 1: the outer product of `a[m]` and `b[1, n]`. Returns the number of parts, and their function."""
    block = Block(1, math.gcd(n, 1024), WARPGROUP) if m == 1 else Block(tiles.block_elements // 128, 128, 16)

    def part(index: jax.Array, a: Any, b: Any, bias: Any) -> tuple[jax.Array, Any]:
        down, across = divide(index, n // block.columns)
        rows, columns = pl.ds(down * block.rows, block.rows), pl.ds(across * block.columns, block.columns)
        z = block.spread(block.load_per_row(a.at[0, rows])) * block.load_row(b.at[:, columns])
        return _add_bias(z, bias, lambda: block.load_row(bias.at[:, columns])), (rows, columns)

    return (m // block.rows) * (n // block.columns), part


def _dot_with_rows(n: int, k: int, tiles: MosaicGpuVectorTiles) -> tuple[int, _Part]:
    """m = 1: the dot product of `a[1, k]` with each row of `b[n, k]`."""
    if n == 1:
        block = Block(1, math.gcd(k, tiles.block_elements), WARPGROUP)
    else:
        columns = math.gcd(k, tiles.block_elements // 8)
        block = Block(tiles.block_elements // columns, columns, 16)

    def part(index: jax.Array, a: Any, b: Any, bias: Any) -> tuple[jax.Array, Any]:
        rows = pl.ds(index * block.rows, block.rows)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            depth = pl.ds(step * block.columns, block.columns)
            return sums + block.load_row(a.at[:, depth]) * block.load(b.at[rows, depth])

        z = block.row_sums(lax.fori_loop(0, k // block.columns, add_step, block.zeros()))
        return _add_bias(z, bias, lambda: block.load_per_row(bias.at[0, rows])), (0, rows if n > 1 else 0)

    return n // block.rows, part


def _sum_of_rows(n: int, k: int, tiles: MosaicGpuVectorTiles) -> tuple[int, _Part]:
    """m = 1: the sum of the rows of `b[k, n]`, weighted by `a[1, k]`."""
    # Only n is divided among programs, so narrow blocks keep more SMs busy.
    columns = tiles.block_elements // 128
    # Mosaic GPU sums across warps only in vectors of up to four f32.
    block = Block(128, columns, columns // 4, widest_vector=4)

    def part(index: jax.Array, a: Any, b: Any, bias: Any) -> tuple[jax.Array, Any]:
        across = pl.ds(index * columns, columns)

        def add_step(step: jax.Array, sums: jax.Array) -> jax.Array:
            depth = pl.ds(step * block.rows, block.rows)
            return sums + block.spread(block.load_per_row(a.at[0, depth])) * block.load(b.at[depth, across])

        def load_bias() -> jax.Array:
            return load(bias.at[0, across], block.layout.reduce(0)).astype(F32)

        z = jnp.sum(lax.fori_loop(0, k // block.rows, add_step, block.zeros()), axis=0)
        return _add_bias(z, bias, load_bias), (0, across)

    return n // columns, part

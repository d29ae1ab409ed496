"""The Mosaic GPU matmul: pads the operands with zeros where necessary, and runs one of four kernels.

Padding cannot change a result, even if the data holds NaN or infinity. Along k both operands are padded, so a
padded zero is only ever multiplied by another one. Along m and n it only reaches results that are dropped.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mp_kernels.backends.mosaic_gpu.common import start
from mp_kernels.core.arrays import F32, ceil_div
from mp_kernels.core.chips import Chip
from mp_kernels.ops.matmul.activations import activate
from mp_kernels.ops.matmul.mosaic_gpu import mma, tcgen05, vector, wgmma
from mp_kernels.ops.matmul.mosaic_gpu.blocks import result_dtypes, stored
from mp_kernels.ops.matmul.mosaic_gpu.ring_tiles import MosaicGpuTiles, split_along_k, without_epilogue
from mp_kernels.ops.matmul.mosaic_gpu.tiles import (
    MosaicGpuVectorTiles,
    Tiles,
    axis_to_split,
    mosaic_gpu_candidates,
    padded,
)
from mp_kernels.ops.matmul.problem import MatmulProblem

_RESULT_AXES = ("batch", "m", "n")


def refusal(problem: MatmulProblem, chip: Chip) -> str | None:
    return None


def candidates(problem: MatmulProblem, chip: Chip) -> Sequence[Tiles]:
    return mosaic_gpu_candidates(problem, chip)


def padding(problem: MatmulProblem, tiles: Tiles) -> str | None:
    """Describes the padding for `explain`, or returns None if there is none."""
    full = padded(problem, tiles)
    if full == problem:
        return None
    before, after = (f"{p.m} × {p.k} × {p.n}" for p in (problem, full))
    text = f"operands are padded from {before} to {after} (m × k × n)"
    if split := axis_to_split(problem, tiles):
        text += f", and split along {split[0]} to stay under 2³¹ elements"
    return text


def run(problem: MatmulProblem, tiles: Tiles, *arrays: jax.Array, interpret: Any) -> Sequence[jax.Array]:
    if split := axis_to_split(problem, tiles):
        return _run_in_parts(problem, tiles, *split, arrays, interpret)
    name, launch = kernel_for("matmul", tiles, interpret)
    full = padded(problem, tiles)
    operands = padded_operands(full, arrays)
    if isinstance(tiles, MosaicGpuTiles) and tiles.splits > 1:
        parts = split_along_k(full, tiles.splits)
        factors = [x.reshape(parts.batch, parts.k, -1) for x in operands[:2]]
        (sums,) = start(name, launch, parts, tiles, factors, interpret)
        results = _finish(full, sums.reshape(full.batch, tiles.splits, full.m, full.n).sum(1), operands[2:])
    else:
        results = start(name, launch, full, tiles, operands, interpret)
    return [result[:, : problem.m, : problem.n] for result in results]


def _finish(problem: MatmulProblem, sums: jax.Array, biases: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Applies the bias, if there is one, and the activation in XLA, to sums that were computed in parts."""
    values = activate(problem.activation, sum((bias.astype(F32) for bias in biases), sums))
    return [value.astype(dtype) for value, dtype in zip(values, result_dtypes(problem), strict=False)]


def kernel_for(op: str, tiles: Tiles, interpret: Any) -> tuple[str, Callable[..., Sequence[jax.Array]]]:
    """The name and the launch function of the kernel that these tiles are for."""
    if isinstance(tiles, MosaicGpuTiles) and tiles.schedule == "tcgen05":
        return f"{op}_mosaic_gpu_tcgen05", tcgen05.launch
    if isinstance(tiles, MosaicGpuTiles):
        return f"{op}_mosaic_gpu", wgmma.launch
    if isinstance(tiles, MosaicGpuVectorTiles):
        return f"{op}_mosaic_gpu_vector", vector.launch
    return f"{op}_mosaic_gpu_mma", mma.launch_interpreted if interpret else mma.launch


def padded_operands(full: MatmulProblem, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Pads `a`, `b` and the bias, if there is one, to the sizes m, n and k of `full`."""
    return [
        _pad(array, {i: getattr(full, axis) for i, axis in enumerate(axes) if axis and axis != "batch"})
        for array, axes in zip(arrays, _operand_axes(full), strict=False)
    ]


def _operand_axes(problem: MatmulProblem) -> list[tuple[str | None, ...]]:
    """The names of the axes of `a`, `b` and the bias."""
    a, b = stored(problem.transpose_a, "m", "k"), stored(problem.transpose_b, "k", "n")
    return [("batch", *a), ("batch", *b), ("batch", None, "n")]


def _pad(array: jax.Array, sizes: dict[int, int]) -> jax.Array:
    """Appends zeros until the given axes have the given sizes."""
    widths = [(0, sizes.get(i, size) - size, 0) for i, size in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), widths) if any(map(any, widths)) else array


def _run_in_parts(
    problem: MatmulProblem, tiles: Tiles, axis: str, size: int, arrays: Sequence[jax.Array], interpret: Any
) -> Sequence[jax.Array]:
    """Runs the product in a loop over parts that are `size` long on `axis`, and pads one part at a time."""
    count = ceil_div(getattr(problem, axis), size)
    part = dataclasses.replace(problem, **{axis: size})  # type: ignore[arg-type]
    if isinstance(tiles, MosaicGpuTiles):
        # A part need not divide into the clusters that were chosen for the whole, nor a part of k into the
        # splits. Other parts keep their splits, because those tiles leave no shared memory for an epilogue.
        tiles = dataclasses.replace(tiles, cluster=None, splits=1 if axis == "k" else tiles.splits)
    operands = list(zip(arrays, _operand_axes(problem), strict=False))
    if axis == "k":
        part, operands = without_epilogue(part), operands[:2]
    operands = [
        (_pad(x, {axes.index(axis): count * size}) if axis in axes else x, axes) for x, axes in operands
    ]

    def run_part(index: jax.Array) -> Sequence[jax.Array]:
        slices = [
            lax.dynamic_slice_in_dim(x, index * size, size, axes.index(axis)) if axis in axes else x
            for x, axes in operands
        ]
        return run(part, tiles, *slices, interpret=interpret)

    stacks = lax.map(run_part, jnp.arange(count))
    if axis == "k":
        return _finish(problem, stacks[0].sum(0), arrays[2:])
    position = _RESULT_AXES.index(axis)
    joined = [lax.collapse(jnp.moveaxis(stack, 0, position), position, position + 2) for stack in stacks]
    return [result[: problem.batch, : problem.m, : problem.n] for result in joined]

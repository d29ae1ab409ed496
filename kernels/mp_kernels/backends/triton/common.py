"""Helpers shared by the Pallas Triton kernels: launching, masked loads and stores, and int32 loops.

JAX before 0.12 does not mask blocks that extend past the end of an array, so every access that can go out of
bounds is masked explicitly.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from mp_kernels.core.arrays import F32

Carry = TypeVar("Carry")
Mask = jax.Array | None  # None means that the whole block is in bounds.


def launch(
    kernel: Callable[..., None],
    name: str,
    operands: Mapping[str, tuple[Any, pl.BlockSpec]],
    results: Mapping[str, tuple[Any, pl.BlockSpec]],
    *,
    grid: Sequence[int],
    warps: int,
    stages: int = 1,
    aliases: Mapping[str, str] | None = None,
    interpret: Any,
) -> dict[str, jax.Array]:
    """Calls `kernel(refs)` on the grid, where `refs` maps each operand's and result's name to its block.

    `operands` pairs arrays with their block specs, and `results` does the same for shapes and dtypes.
    `aliases` maps an operand to the result that reuses its buffer. The first grid axis varies fastest. Pallas
    folds the other axes into it if they exceed CUDA's limit.
    """
    names = [*operands, *results]
    position = {name: i for side in (operands, results) for i, name in enumerate(side)}
    call = pl.pallas_call(
        lambda *refs: kernel(dict(zip(names, refs, strict=True))),
        out_shape=[shape for shape, _ in results.values()],
        grid=tuple(grid),
        in_specs=[spec for _, spec in operands.values()],
        out_specs=[spec for _, spec in results.values()],
        input_output_aliases={position[old]: position[new] for old, new in (aliases or {}).items()},
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name=name,
    )
    return dict(zip(results, call(*(array for array, _ in operands.values())), strict=True))


def inside(index: Any, block: int, size: int, axis: int) -> Mask:
    """Returns the mask of the elements of block number `index` whose position is below `size`.

    The mask is a column for `axis=0` and a row for `axis=1`. Block sizes are powers of two, so the positions
    cannot overflow int32 as long as the start of the block does not.
    """
    if size % block == 0:
        return None
    lanes = index * block + lax.iota(np.int32, block)
    return lax.expand_dims(lanes, (1 - axis,)) < size


def both(*masks: Mask) -> Mask:
    """Returns the logical AND of the masks that are not None."""
    needed = [mask for mask in masks if mask is not None]
    return functools.reduce(jnp.logical_and, needed) if needed else None


def load(ref: Any, mask: Mask) -> jax.Array:
    """Loads `ref`, with zeros where `mask` is false."""
    return plt.load(ref, mask=mask, other=None if mask is None else np.zeros((), ref.dtype))


def load_f32(ref: Any, mask: Mask) -> jax.Array:
    return lax.convert_element_type(load(ref, mask), F32)


def store(ref: Any, values: jax.Array, mask: Mask) -> jax.Array:
    """Rounds `values` to the dtype of `ref`, stores them, and returns what was stored."""
    rounded = lax.convert_element_type(values, ref.dtype)
    plt.store(ref, rounded, mask=mask)
    return rounded


def window(ref: Any, rows: tuple[Any, int], columns: tuple[Any, int]) -> Any:
    """Returns a view of one block of a 2-D ref. Each axis is given as (block number, block size)."""
    # Both offsets are cast to int32. In x64 mode the interpreter would mix int32 with an int64 zero.
    return ref.at[tuple(pl.ds(jnp.int32(index) * block, block) for index, block in (rows, columns))]


def loop(steps: Any, body: Callable[[jax.Array, Carry], Carry], carry: Carry) -> Carry:
    """Runs `fori_loop` from 0 to `steps`, with a counter that is int32 even in x64 mode."""
    if isinstance(steps, int) and steps == 1:
        return body(jnp.int32(0), carry)
    return lax.fori_loop(np.int32(0), np.int32(steps) if isinstance(steps, int) else steps, body, carry)

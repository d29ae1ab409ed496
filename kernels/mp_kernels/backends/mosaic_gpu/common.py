"""Helpers shared by the Mosaic GPU kernels: launching, loads and stores, and register layouts."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import jaxpr_as_fun

from mp_kernels import compat
from mp_kernels.backends.mosaic_gpu import interpreter
from mp_kernels.core.arrays import F32

WARPGROUP = 128  # CUDA threads ("lanes") in a warpgroup, which is what one Pallas thread runs on.
_WARP = 32


def start(
    name: str,
    launch: Callable[..., Sequence[jax.Array]],
    problem: Any,
    tiles: Any,
    arrays: Sequence[jax.Array],
    interpret: Any,
) -> Sequence[jax.Array]:
    """Calls `launch(name, problem, tiles, *arrays)`, with its kernels compiled or interpreted."""
    # The kernels take no 64-bit values, and with x64 enabled their loop counters would become int64.
    with jax.enable_x64(False), jax.named_scope(name):
        if interpret:
            return interpreter.interpret(launch, (name, problem, tiles), *arrays, params=interpret)
        return launch(name, problem, tiles, *arrays)


def program_grid(name: str, body: Callable[..., None], programs: int, **options: Any) -> Any:
    """Returns `plgpu.kernel` on a grid whose only axis is "program". CUDA limits the other axes to 65535."""
    return plgpu.kernel(body, grid=(programs,), grid_names=("program",), kernel_name=name, **options)


def lane_lowering() -> Any:
    """Returns compiler parameters that select Mosaic GPU's "lane" lowering instead of its default.

    This lowering uses the register layouts that the kernel names, and leaves shared memory untiled, as plain
    bulk copies need. It also synchronises the warpgroup before and after every store, scalar ones included.
    Kernels rely on that wherever one lane reads an element that another lane writes.
    """
    return plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


def apply(formula: Callable[[jax.Array], Any], values: jax.Array) -> Any:
    """Returns `formula(values)` inside a kernel, where `values` may be a scalar.

    Under a mesh, `full_like` of a scalar reshards a constant, which Mosaic GPU cannot lower. For a scalar,
    the formula is therefore traced without the mesh.
    """
    if values.ndim:
        return formula(values)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, types = jax.make_jaxpr(formula, return_shape=True)(jax.ShapeDtypeStruct((), values.dtype))
    return jax.tree.unflatten(jax.tree.structure(types), jaxpr_as_fun(jaxpr)(values))


def load(ref: Any, layout: Any) -> jax.Array:
    """Loads all of `ref` into registers with the given layout."""
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]  # as JAX 0.10 types it


def store(ref: Any, values: jax.Array) -> None:
    """Rounds `values` to the dtype of `ref`, and stores them there."""
    if values.ndim and compat.MOSAIC_GPU_NEEDS_STORE:
        plgpu.store(ref, values.astype(ref.dtype), optimized=False)  # type: ignore[attr-defined]
    else:
        ref[...] = values.astype(ref.dtype)


def swizzle_transforms(columns: int, dtype: np.dtype) -> tuple[Any, Any]:
    """The layout in shared memory that lets a block of this width be accessed without bank conflicts."""
    swizzle = min(128, columns * dtype.itemsize)
    tiled = plgpu.TilingTransform((8, swizzle // dtype.itemsize))  # type: ignore[abstract]
    return tiled, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def divide(index: Any, size: int) -> tuple[Any, Any]:
    """Returns `divmod(index, size)` for a non-negative index, without the sign handling of `//` and `%`."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def turns(program: jax.Array, programs: int, jobs: Any) -> jax.Array:
    """Returns how many jobs `program` gets when `jobs` are dealt round-robin to `programs` programs."""
    return divide(jobs - 1 - program + programs, programs)[0]


@dataclasses.dataclass(frozen=True)
class Block:
    """The layout of a `[rows, columns]` array in the registers of one warpgroup.

    Each row is split over `lanes` lanes, a power of two that divides `columns`. There are three cases:

    - `lanes` is 128, and the block is a single row.
    - `lanes` is at most 32, so that a row stays within one warp, and `rows` is a multiple of `128 / lanes`.
    - `lanes` is at most 32 and the block is a single row. The remaining lanes hold copies of that row.

    Mosaic GPU has no masked loads, so a block must lie wholly inside its array. Each lane loads `vector`
    neighbouring elements at once, and such loads must be aligned: the block's first column and the length of
    the array's rows must be multiples of `vector`.

    A value for each row is a `[rows]` array, or a scalar if the block is a single row. A 1 × 1 block is
    itself a scalar.
    """

    rows: int
    columns: int
    lanes: int
    widest_vector: int = 8  # Eight half-precision values make one 128-bit load.

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def vector(self) -> int:
        return math.gcd(self.columns // self.lanes, self.widest_vector)

    @property
    def layout(self) -> Any:
        if self.lanes == WARPGROUP:
            return plgpu.Layout.WG_STRIDED(self.shape, vec_size=self.vector)
        # Mosaic GPU accepts only the simplest spelling of a layout: no axis of size 1 is given to lanes.
        span, rows_in_warp = self.lanes * self.vector, _WARP // self.lanes
        tiles: tuple[tuple[int, ...], ...]
        warp_dim: Any
        lane_dims: tuple[Any, ...]
        if self.rows == 1:
            tiles, warp_dim = ((1, span), (self.vector,)), plgpu.Replicated(4)
            lane_dims = (plgpu.Replicated(rows_in_warp), -2) if rows_in_warp > 1 else (-2,)
        elif rows_in_warp == 1:
            tiles, warp_dim, lane_dims = ((4, span), (self.vector,)), -3, (-2,)
        else:
            tiles, warp_dim = ((4 * rows_in_warp, span), (rows_in_warp, self.vector)), -4
            lane_dims = (-2, -3) if self.lanes > 1 else (-2,)
        tiling = plgpu.Tiling(tiles)
        return plgpu.Layout.TILED(tiling, warp_dims=(warp_dim,), lane_dims=lane_dims, vector_dim=-1)

    def zeros(self) -> jax.Array:
        if self.shape == (1, 1):
            return jnp.zeros((), F32)
        return plgpu.layout_cast(jnp.zeros(self.shape, F32), self.layout)

    def zero_per_row(self) -> jax.Array:
        if self.rows == 1:
            return jnp.zeros((), F32)
        return plgpu.layout_cast(jnp.zeros(self.rows, F32), self.layout.reduce(1))

    def load(self, ref: Any) -> jax.Array:
        """Loads a `[rows, columns]` reference as f32."""
        return (ref[0, 0] if self.shape == (1, 1) else load(ref, self.layout)).astype(F32)

    def store(self, ref: Any, values: jax.Array) -> None:
        """Rounds the block's values and stores them to a `[rows, columns]` reference."""
        store(ref.at[0, 0] if self.shape == (1, 1) else ref, values)

    def load_row(self, ref: Any) -> jax.Array:
        """Loads a `[1, columns]` reference as f32, repeated for every row of the block."""
        if self.rows == 1:
            return self.load(ref)
        row = load(ref.at[0], self.layout.reduce(0)).astype(F32)
        return plgpu.layout_cast(lax.broadcast_in_dim(row, self.shape, (1,)), self.layout)

    def load_per_row(self, ref: Any) -> jax.Array:
        """Loads a `[rows]` reference as f32, in the same layout as the result of `row_sums`."""
        if self.rows == 1:
            return ref[0].astype(F32)
        return load(ref, self.layout.reduce(1)).astype(F32)

    def row_sums(self, values: jax.Array) -> jax.Array:
        return self.reduce_rows(jnp.sum, values)

    def reduce_rows(self, reduction: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
        """Reduces each row with `reduction`, such as `jnp.sum` or `jnp.max`.

        If `lanes` is 128, the result passes through shared memory that all warpgroups of a program have in
        common. Only a program with a single warpgroup may ask for that.
        """
        if self.shape == (1, 1):
            return values
        if self.lanes == WARPGROUP:
            return reduction(values)
        per_row = reduction(values, axis=1)  # Mosaic GPU reduces a tiled layout one axis at a time.
        return reduction(per_row) if self.rows == 1 else per_row

    def spread(self, per_row: jax.Array) -> jax.Array:
        """Broadcasts a value for each row across the block's columns."""
        if self.rows == 1:
            return per_row
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, self.shape, (0,)), self.layout)

    def zero_first(self, values: jax.Array, count: Any, axis: int) -> jax.Array:
        """Returns `values` with zeros in the first `count` rows (axis 0) or columns (axis 1)."""
        index = plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)
        return lax.select(index >= count, values, self.zeros())

"""What the Mosaic GPU kernels share: how they start, and how a block lies in a warpgroup's registers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import jaxpr_as_fun

from mp_kernels import compat, mosaic_gpu_interpreter
from mp_kernels.backend import F32

WARPGROUP = 128  # lanes; a Pallas thread is one warpgroup
_WARP = 32


def start(
    name: str,
    launch: Callable[..., Sequence[jax.Array]],
    problem: Any,
    tiles: Any,
    arrays: Sequence[jax.Array],
    interpret: Any,
) -> Sequence[jax.Array]:
    """`launch(name, problem, tiles, *arrays)`, on the chip or in the interpreter."""
    # No 64-bit value reaches a kernel, and without this its loop counters would become int64.
    with jax.enable_x64(False), jax.named_scope(name):
        if interpret:
            return mosaic_gpu_interpreter.interpret(launch, (name, problem, tiles), *arrays, params=interpret)
        return launch(name, problem, tiles, *arrays)


def program_grid(name: str, body: Callable[..., None], programs: int, **options: Any) -> Any:
    """`plgpu.kernel` on a grid with the one axis "program"; CUDA's other axes end at 65535."""
    return plgpu.kernel(body, grid=(programs,), grid_names=("program",), kernel_name=name, **options)


def apply(formula: Callable[[jax.Array], Any], values: jax.Array) -> Any:
    """One of the shared formulas, on values that may be a scalar.

    Under a mesh, `full_like` of a scalar reshards a constant, and Mosaic GPU cannot lower that. So the
    formula is traced for a type that has no mesh.
    """
    if values.ndim:
        return formula(values)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, types = jax.make_jaxpr(formula, return_shape=True)(jax.ShapeDtypeStruct((), values.dtype))
    return jax.tree.unflatten(jax.tree.structure(types), jaxpr_as_fun(jaxpr)(values))


def load(ref: Any, layout: Any) -> jax.Array:
    """`ref[...]`, into registers of the given layout."""
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]  # as JAX 0.10 types it


def store(ref: Any, values: jax.Array) -> None:
    """`ref[...] = values`, rounded."""
    if values.ndim and compat.MOSAIC_GPU_NEEDS_STORE:
        plgpu.store(ref, values.astype(ref.dtype), optimized=False)  # type: ignore[attr-defined]
    else:
        ref[...] = values.astype(ref.dtype)


def divide(index: Any, size: int) -> tuple[Any, Any]:
    """`divmod` of an index that is never negative, without the sign fix-ups of `//` and `%`."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def turns(program: jax.Array, programs: int, jobs: int) -> jax.Array:
    """How many of the jobs fall to a program that takes every `programs`-th."""
    return divide(jobs - 1 - program + programs, programs)[0]


@dataclasses.dataclass(frozen=True)
class Block:
    """A `[rows, columns]` block in registers: `lanes` lanes share a row, and each moves whole vectors.

    Either all 128 lanes share a block's only row, or a row stays within one warp. Mosaic GPU has no masked
    loads, so a block lies wholly inside its array. Vectors must also be aligned: a block's first
    column, and the length of the array's rows, must be multiples of `vector`.
    """

    rows: int
    columns: int
    lanes: int
    widest_vector: int = 8  # 128 bits of half precision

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
        span, rows_in_warp = self.lanes * self.vector, _WARP // self.lanes
        if rows_in_warp == 1:
            tiling = plgpu.Tiling(((4, span), (self.vector,)))
            return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
        tiling = plgpu.Tiling(((4 * rows_in_warp, span), (rows_in_warp, self.vector)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2, -3), vector_dim=-1)

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, F32), self.layout)

    def zero_per_row(self) -> jax.Array:
        if self.lanes == WARPGROUP:
            return jnp.zeros((), F32)
        return plgpu.layout_cast(jnp.zeros(self.rows, F32), self.layout.reduce(1))

    def load(self, ref: Any) -> jax.Array:
        """A `[rows, columns]` reference, in f32."""
        return load(ref, self.layout).astype(F32)

    def load_row(self, ref: Any) -> jax.Array:
        """A `[1, columns]` reference, in f32 and repeated down the block."""
        if self.lanes == WARPGROUP:
            return self.load(ref)
        row = load(ref.at[0], self.layout.reduce(0)).astype(F32)
        return plgpu.layout_cast(lax.broadcast_in_dim(row, self.shape, (1,)), self.layout)

    def load_per_row(self, ref: Any) -> jax.Array:
        """A `[rows]` reference, in f32 and laid out as `row_sums` are."""
        if self.lanes == WARPGROUP:
            return ref[0].astype(F32)
        return load(ref, self.layout.reduce(1)).astype(F32)

    def row_sums(self, values: jax.Array) -> jax.Array:
        """One sum a row; a scalar where the warpgroup shares one row.

        That scalar passes through shared memory which Mosaic GPU gives to all warpgroups of a program alike,
        so only programs of a single warpgroup may ask for it.
        """
        return jnp.sum(values) if self.lanes == WARPGROUP else jnp.sum(values, axis=1)

    def spread(self, per_row: jax.Array) -> jax.Array:
        """One value a row, repeated across the block."""
        if self.lanes == WARPGROUP:
            return per_row
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, self.shape, (0,)), self.layout)

"""The matrix products of the attention kernels, on wgmma, on `mma`, or in JAX's interpreter.

Both instructions leave their sums in the same register layout, so the code between the products is shared.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.core.arrays import F32
from mp_kernels.ops.attention.mosaic_gpu.tiles import MMA_STRIP

LAYOUT = plgpu.Layout.WGMMA


class Term(NamedTuple):
    """`sums + a @ b`, where `sums` may be None. `b` is in shared memory. `a` is too, or is from `lhs`."""

    sums: jax.Array | None
    a: Any
    b: Any


def transposed(block: Any) -> Any:
    return block.transpose((1, 0))


@dataclasses.dataclass(frozen=True)
class Products:
    wgmma: bool
    is_interpreted: bool
    staging: Sequence[Any]

    def lhs(self, *values: jax.Array) -> Sequence[Any]:
        """Makes half-precision values left operands. Mosaic GPU can't convert them in place for `mma`."""
        if self.wgmma:
            return values
        self.stage(values)
        return self.staged()

    def stage(self, values: Sequence[jax.Array], columns: Any = slice(None)) -> None:
        """Puts values into shared memory, from where they can also be read transposed.

        The warpgroup synchronizes before and after each store, so no warp is still reading the old values.
        """
        for block, value in zip(self.staging, values, strict=True):
            block[:, columns] = value

    def staged(self) -> Sequence[Any]:
        if self.wgmma:
            plgpu.commit_smem()  # wgmma reads through another proxy than the stores wrote through.
        return self.staging

    def __call__(self, *terms: Term) -> list[jax.Array]:
        """Computes the terms. When this returns, their operands are no longer being read."""
        if self.is_interpreted:
            return [_in_interpreter(term) for term in terms]
        return _on_wgmma(terms) if self.wgmma else [_on_mma(term) for term in terms]


def _shape(term: Term) -> tuple[int, int]:
    return term.a.shape[0], term.b.shape[1]


def _on_wgmma(terms: Sequence[Term]) -> list[jax.Array]:
    def multiply(*accumulators: Any) -> list[jax.Array]:
        for accumulator, term in zip(accumulators, terms, strict=True):
            if term.sums is not None:
                accumulator[...] = term.sums
        for accumulator, term in zip(accumulators, terms, strict=True):
            plgpu.wgmma(accumulator, term.a, term.b)
        return [accumulator[...] for accumulator in accumulators]  # Reading waits for the products.

    return pl.run_scoped(multiply, *(plgpu.ACC(_shape(term), F32) for term in terms))


def _on_mma(term: Term) -> jax.Array:
    layouts: Any = plgpu.Layout
    sums = plgpu.layout_cast(jnp.zeros(_shape(term), F32), LAYOUT) if term.sums is None else term.sums
    step = math.gcd(term.a.shape[1], MMA_STRIP)

    def add_strip(index: jax.Array, sums: jax.Array) -> jax.Array:
        # Without the barrier, the addresses of all strips would be computed first, and spill.
        depth = pl.ds(lax.optimization_barrier(index) * step, step)
        a = plgpu.load(term.a.at[:, depth], layout=layouts.MMA_LHS(term.a.dtype))  # type: ignore[call-arg]
        b = plgpu.load(term.b.at[depth, :], layout=layouts.MMA_RHS(term.b.dtype))  # type: ignore[call-arg]
        return plgpu.mma(sums, a, b)  # type: ignore[attr-defined]

    return lax.fori_loop(0, term.a.shape[1] // step, add_strip, sums)


def _in_interpreter(term: Term) -> jax.Array:
    """The interpreter has no `mma`, and no wgmma from registers. It checks only ordinary loads for races."""
    product = jnp.dot(term.a[...].astype(F32), term.b[...].astype(F32))
    return product if term.sums is None else term.sums + product

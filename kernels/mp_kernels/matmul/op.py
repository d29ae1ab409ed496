"""`matmul`, `dot_general` and `linear` as one op. It is bilinear, so its transposes are the same op."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from mp_kernels import compat, partition
from mp_kernels.backend import BF16, F16, F32, widened
from mp_kernels.matmul import reference
from mp_kernels.matmul.problem import MatmulProblem
from mp_kernels.matmul.reference import Shield, cast, positions
from mp_kernels.op import Arrays, Avals, Axes, Call, Labels, Launch, Op, Shards, is_live, zero_tangent


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The labels behind each of a kernel's axes."""

    swapped: bool  # the kernel's first operand is the op's second
    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    transpose_a: bool
    transpose_b: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dot(Op):
    """Operands: two factors, then a bias if it has labels. A second result is the activation's slope.

    The factors are cast to `compute` inside the op, so that a cotangent is written straight to the dtype that
    its factor came in.
    """

    lhs: Axes
    rhs: Axes
    result: Axes
    compute: np.dtype
    precision: Any
    bias: Axes | None = None  # some of the labels that `rhs` shares with `result`
    activation: str | None = None
    out_spec: PartitionSpec | None = None

    family: ClassVar[str] = "matmul"

    def labels(self) -> Labels:
        operands = (self.lhs, self.rhs) if self.bias is None else (self.lhs, self.rhs, self.bias)
        return Labels(operands, (self.result,) * len(self.out_dtypes))

    def prepare(self, *args: jax.Array) -> Arrays:
        return [cast(args[0], self.compute), cast(args[1], self.compute), *args[2:]]

    def reference(self, *args: jax.Array) -> Arrays:
        return self._in_jnp(args, self._sum_dtype, self._shield(jax.default_backend()))

    def with_jax_types(self, *args: jax.Array) -> Arrays:
        result = partition.result_avals(self, [jax.typeof(arg) for arg in args])[0]
        sharding = result.sharding if result.sharding.mesh.explicit_axes else None
        return self._in_jnp(args, self._sum_dtype, self._shield(jax.default_backend()), sharding)

    def in_xla(self, *args: jax.Array, platform: str, alone: bool, split_sums: bool) -> Arrays:
        # These GEMMs sum in f32 and round as they write. Asking one for f32 would cost a second pass to
        # round, so that is done only where something comes between the sum and the rounding.
        rounds = self.compute in {"cuda": (BF16, F16), "tpu": (BF16, F16), "cpu": (BF16,)}.get(platform, ())
        direct = rounds and self.out_dtypes[0] == self.compute and not split_sums and not self._has_epilogue
        if direct:
            return self._in_jnp(args, self.compute, None)
        return self._in_jnp(args, self._sum_dtype, self._shield(platform, alone))

    def _shield(self, platform: str, alone: bool = True) -> Shield | None:
        if compat.CPU_FAILS_ON_MIXED_DOTS and platform == "cpu" and self.compute == BF16:
            return "widen" if alone else "fence"
        return None

    def _in_jnp(
        self, args: Arrays, sum_dtype: np.dtype, shield: Shield | None, sharding: Any = None
    ) -> Arrays:
        a, b, *bias = self.prepare(*args)
        labels = self.lhs, self.rhs, self.result
        sums = reference.product(a, b, labels, self.precision, sum_dtype, sharding, shield)
        return self._finish(sums, bias)

    def _finish(self, sums: jax.Array, bias: Arrays) -> Arrays:
        spread = None
        if self.bias is not None:
            spread = partition.aligned(reference.spread(bias[0], self.bias, self.result), jax.typeof(sums))
        return reference.epilogue(sums, spread, self.activation, self.out_dtypes)

    @property
    def _has_epilogue(self) -> bool:
        return self.bias is not None or self.activation is not None

    @property
    def _sum_dtype(self) -> np.dtype:
        out = self.out_dtypes[0]
        if not jnp.issubdtype(self.compute, jnp.inexact):
            return widened(out)
        return out if self.compute == F32 and out == np.float64 else widened(self.compute)

    def _bare(self, dtype: np.dtype) -> "Dot":
        return dataclasses.replace(self, bias=None, activation=None, out_dtypes=(dtype,))

    # Kernels.

    def _layout(self) -> _Layout:
        # The kernel writes rows of n, so the factor that has the result's last axis goes second.
        swapped = self.bias is None and bool(self.result) and self.result[-1] not in self.rhs
        first, second = (self.rhs, self.lhs) if swapped else (self.lhs, self.rhs)
        batch = tuple(label for label in self.result if label in first and label in second)
        m = tuple(label for label in self.result if label not in second)
        n = tuple(label for label in self.result if label not in first)
        k = tuple(label for label in first if label not in self.result)
        transpose_a = bool(m and k) and first.index(m[-1]) > first.index(k[-1])
        transpose_b = bool(n and k) and second.index(k[-1]) > second.index(n[-1])
        return _Layout(swapped, batch, m, n, k, transpose_a, transpose_b)

    def problem(self, avals: Avals, taken: Sequence[bool]) -> MatmulProblem:
        layout, extent = self._layout(), partition.label_sizes(self, avals)
        batch, m, n, k = (
            math.prod(extent[label] for label in group)
            for group in (layout.batch, layout.m, layout.n, layout.k)
        )
        return MatmulProblem(
            batch,
            m,
            n,
            k,
            self.compute,
            _at_most_f32(self.out_dtypes[0]),
            layout.transpose_a,
            layout.transpose_b,
            None if self.bias is None else _at_most_f32(avals[2].dtype),
            self.activation,
            with_slope=len(self.out_dtypes) == 2,
        )

    def in_kernel(self, launch: Launch, taken: Sequence[bool], *args: jax.Array) -> Arrays:
        layout, extent = self._layout(), partition.label_sizes(self, args)
        batch, m, n, k = layout.batch, layout.m, layout.n, layout.k

        def merged(x: jax.Array, axes: Axes, *groups: Axes) -> jax.Array:
            x = x.transpose(positions(axes, sum(groups, ())))
            return x.reshape([math.prod(extent[label] for label in group) for group in groups])

        a, b, *bias = self.prepare(*args)
        first, second = ((b, self.rhs), (a, self.lhs)) if layout.swapped else ((a, self.lhs), (b, self.rhs))
        operands = [
            merged(*first, batch, *((k, m) if layout.transpose_a else (m, k))),
            merged(*second, batch, *((n, k) if layout.transpose_b else (k, n))),
        ]
        if self.bias is not None:
            full = reference.spread(bias[0].astype(_at_most_f32(bias[0].dtype)), self.bias, batch + n)
            full = jnp.broadcast_to(full, [extent[label] for label in batch + n])
            operands.append(merged(full, batch + n, batch, (), n))
        order = batch + m + n
        return [
            y.reshape([extent[label] for label in order])
            .transpose(positions(order, self.result))
            .astype(dtype)
            for y, dtype in zip(launch(*operands), self.out_dtypes, strict=True)
        ]

    # Meshes.

    def wanted_specs(self) -> Sequence[PartitionSpec | None]:
        return [self.out_spec] * len(self.out_dtypes)

    def may_widen(self, operand: int) -> bool:
        return True

    def may_scatter(self) -> bool:
        return not self._has_epilogue

    def partial(self, shards: Shards) -> Op:
        return self._bare(self._sum_dtype) if shards.axes(0) else self

    def on_shard(self, call: Call, shards: Shards, *args: jax.Array) -> Arrays:
        if not shards.axes(0):
            return call(self, *args)
        (sums,) = call(self.partial(shards), *args[:2])
        return self._finish(shards.sum(sums, 0), args[2:])

    # Transformations.

    def as_dot(self) -> Any:
        return reference.dimension_numbers(self.lhs, self.rhs, self.result)

    def batched(self, mapped: Sequence[bool], mesh_axes: Any) -> tuple["Dot", Sequence[bool]]:
        # A kernel's bias runs along the second factor's axes, so that factor gets the bias's new axis too.
        needed = [mapped[0], any(mapped[1:]), *mapped[2:]]
        new = (f"v{len({*self.lhs, *self.rhs})}",)
        spec = self.out_spec
        return dataclasses.replace(
            self,
            lhs=new * needed[0] + self.lhs,
            rhs=new * needed[1] + self.rhs,
            bias=None if self.bias is None else new * needed[2] + self.bias,
            result=new + self.result,
            out_spec=None if spec is None else spec.update(partitions=(mesh_axes, *spec.partitions)),
        ), needed

    def jvp(self, call: Call, primals: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, Sequence[Any]]:
        if len(self.out_dtypes) == 2:
            return super().jvp(call, primals, tangents)
        # Cast here, the factors are saved for the backward pass in the compute dtype.
        a, b, *bias = self.prepare(*primals)
        slope_dtype = () if self.activation is None else (self.compute,)
        y, *slope = call(dataclasses.replace(self, out_dtypes=self.out_dtypes + slope_dtype), a, b, *bias)
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            return [y], [zero_tangent(y)]
        (da, db), moves_bias = tangents[:2], self.bias is not None and is_live(tangents[2])
        bare = self._bare(self._sum_dtype if slope or moves_bias else y.dtype)
        terms: list[jax.Array] = []
        if is_live(da) and is_live(db):
            # Typed like the primal result, whatever the tangents' own shardings suggest.
            typed = dataclasses.replace(bare, out_spec=partition.explicit_spec(jax.typeof(y)))
            both = DotTangent(name=f"{self.name}_jvp", out_dtypes=bare.out_dtypes, dot=typed)
            terms += call(both, da, b, a, db)
        elif is_live(da) or is_live(db):
            terms += call(bare, *((da, b) if is_live(da) else (a, db)))
        if moves_bias:
            spread = reference.spread(tangents[2].astype(self._sum_dtype), self.bias or (), self.result)
            terms.append(partition.broadcast_like(spread, jax.typeof(y)))
        tangent = functools.reduce(jnp.add, terms)
        if slope:
            times = TimesSlope(name=f"{self.name}_jvp", out_dtypes=(tangent.dtype,), axes=self.result)
            (tangent,) = call(times, tangent, slope[0])
        return [y], [tangent.astype(y.dtype)]

    def transpose(self, call: Call, cotangents: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        if self._has_epilogue:
            return super().transpose(call, cotangents, args)
        (g,), (a, b) = cotangents, args
        if not is_live(g):
            return None, None

        def backward(lhs: Axes, rhs: Axes, result: Axes, aval: Any) -> Dot:
            return dataclasses.replace(
                self,
                name=self.name.removesuffix("_bwd") + "_bwd",
                lhs=lhs,
                rhs=rhs,
                result=result,
                out_dtypes=(aval.dtype,),
                out_spec=partition.explicit_spec(aval),
            )

        if ad.is_undefined_primal(a):
            return call(backward(self.result, self.rhs, self.lhs, a.aval), g, b)[0], None
        return None, call(backward(self.lhs, self.result, self.rhs, b.aval), a, g)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DotTangent(Op):
    """`da @ b + a @ db`. As one op, its cotangent is cast, and gathered, once for both products."""

    dot: Dot

    def labels(self) -> Labels:
        return Labels((self.dot.lhs, self.dot.rhs) * 2, (self.dot.result,))

    def wanted_specs(self) -> Sequence[PartitionSpec | None]:
        return self.dot.wanted_specs()

    def reference(self, *args: jax.Array) -> Arrays:
        return self._sum_of(Dot.reference, args)

    def with_jax_types(self, *args: jax.Array) -> Arrays:
        return self._sum_of(Dot.with_jax_types, args)

    def _sum_of(self, product: Call, args: Arrays) -> Arrays:
        wide = self.dot._bare(self.dot._sum_dtype)
        return [cast(product(wide, *args[:2])[0] + product(wide, *args[2:])[0], self.out_dtypes[0])]

    def batched(self, mapped: Sequence[bool], mesh_axes: Any) -> tuple[Op, Sequence[bool]]:
        dot, needed = self.dot.batched([any(mapped[::2]), any(mapped[1::2])], mesh_axes)
        return dataclasses.replace(self, dot=dot), [*needed, *needed]

    def transpose(self, call: Call, cotangents: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        rounded = [cast(g, self.dot.compute) if is_live(g) else g for g in cotangents]
        return [
            cotangent
            for pair in (args[:2], args[2:])
            for cotangent in (
                self.dot.transpose(call, rounded, pair)
                if any(map(ad.is_undefined_primal, pair))
                else (None, None)
            )
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimesSlope(Op):
    """A tangent times the slope. As an op, it has the backward pass keep the slope and not its f32 copy."""

    axes: Axes

    def labels(self) -> Labels:
        return Labels((self.axes, self.axes), (self.axes,))

    def reference(self, *args: jax.Array) -> Arrays:
        tangent, slope = args
        return [tangent * slope.astype(tangent.dtype)]


def _at_most_f32(dtype: np.dtype) -> np.dtype:
    """A kernel's sums are f32, so f64 beside half-precision factors is only a cast away."""
    return F32 if dtype == np.float64 else np.dtype(dtype)

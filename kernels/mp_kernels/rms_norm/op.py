"""`rms_norm` and `add_rms_norm` as three ops: the forward pass, its tangent, and that tangent's transpose.

The tangent op exists so that `jax.jvp` works, which `custom_vjp` would forbid. Under `jax.grad` it never
runs: it is transposed into the fused backward op.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.interpreters import ad

from mp_kernels import compat
from mp_kernels.backend import BF16, F16, F32
from mp_kernels.op import Arrays, Avals, Call, Labels, Launch, Op, is_live, zero_tangent
from mp_kernels.rms_norm import cpu, reference
from mp_kernels.rms_norm.problem import NormBackward, NormForward
from mp_kernels.rms_norm.reference import Guard

# Operands and results with these names are shaped like the scale; the others are shaped like `x`.
_LIKE_SCALE = ("scale", "dscale")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Norm(Op):
    operands: tuple[str, ...]  # the first is "x"
    results: tuple[str, ...]
    grouped: tuple[bool, ...]  # for each leading axis of `x`, whether the scale has it too
    eps: float
    scale_offset: float

    def labels(self) -> Labels:
        rows = (*(f"r{i}" for i in range(len(self.grouped))), "d")
        scale = tuple(label for label, has in zip(rows, (*self.grouped, True), strict=True) if has)
        operands, results = (
            tuple(scale if name in _LIKE_SCALE else rows for name in names)
            for names in (self.operands, self.results)
        )
        return Labels(operands, results, whole=("d",))

    def may_widen(self, operand: int) -> bool:
        return self.operands[operand] == "scale"

    def batched(self, mapped: Sequence[bool], mesh_axes: Any) -> tuple[Op, Sequence[bool]]:
        # The new axis folds into the rows, unless each index of it has a scale, or a gradient, of its own.
        scale_mapped = any(m for m, name in zip(mapped, self.operands, strict=True) if name in _LIKE_SCALE)
        grouped = scale_mapped or "dscale" in self.results
        needed = [grouped or name not in _LIKE_SCALE for name in self.operands]
        return dataclasses.replace(self, grouped=(grouped, *self.grouped)), needed

    def _named(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.operands, args, strict=True))

    @property
    def _row_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, grouped in enumerate(self.grouped) if not grouped)

    def _widened(self, args: Arrays) -> dict[str, jax.Array]:
        """The operands in f32 (or f64), broadcast against `x`, with the offset added to the scale."""
        wide = np.dtype(np.float64) if any(arg.dtype == np.float64 for arg in args) else F32
        named = {
            name: jax.lax.expand_dims(arg.astype(wide), self._row_axes if name in _LIKE_SCALE else ())
            for name, arg in self._named(args).items()
        }
        if "scale" in named and self.scale_offset:
            named["scale"] += self.scale_offset
        return named

    def _rounded(self, **values: jax.Array) -> Arrays:
        return [values[name].astype(dtype) for name, dtype in zip(self.results, self.out_dtypes, strict=True)]

    def _derived(self, kind: type["_Norm"], suffix: str, operands: Any, results: dict[str, Any]) -> "_Norm":
        return kind(
            name=self.name.removesuffix("_jvp") + suffix,
            operands=tuple(operands),
            results=tuple(results),
            out_dtypes=tuple(results.values()),
            grouped=self.grouped,
            eps=self.eps,
            scale_offset=self.scale_offset,
        )

    def _sizes(self, x: Any) -> tuple[int, int, int]:
        rows = math.prod(x.shape[axis] for axis in self._row_axes)
        groups = math.prod(n for n, grouped in zip(x.shape, self.grouped, strict=False) if grouped)
        return groups, rows, x.shape[-1]

    def _cpu_block(self, args: Arrays) -> int | None:
        """How many rows at a time the CPU should sum; None for all."""
        plain = not any(self.grouped) and all(arg.dtype != np.float64 for arg in args)
        return cpu.block_rows(args[0]) if plain else None

    def _common_fields(self, avals: Avals) -> tuple[Any, ...]:
        scale = _dtype_of(self._named(avals), "scale")
        return (*self._sizes(avals[0]), self.eps, self.scale_offset, avals[0].dtype, scale)

    def in_kernel(self, launch: Launch, taken: Sequence[bool], *args: jax.Array) -> Arrays:
        x = args[0]
        groups, rows, width = self._sizes(x)
        group_axes = [axis for axis, grouped in enumerate(self.grouped) if grouped]
        order = [*group_axes, *self._row_axes, x.ndim - 1]

        def merged(name: str, arg: jax.Array) -> jax.Array:
            if name in _LIKE_SCALE:
                return arg.reshape(groups, 1, width)
            return arg.transpose(order).reshape(groups, rows, width)

        def split(name: str, result: jax.Array) -> jax.Array:
            if name in _LIKE_SCALE:
                return result.reshape(*(x.shape[axis] for axis in group_axes), width)
            return result.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order))

        results = launch(*(merged(name, arg) for name, arg in self._named(args).items()))
        return self._rounded(**{name: split(name, r) for name, r in zip(self.results, results, strict=True)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(_Norm):
    """Operands: x, [scale], [residual]. Results: y, [sum]."""

    family: ClassVar[str] = "rms_norm"

    def in_xla(self, *args: jax.Array, platform: str, alone: bool, split_sums: bool) -> Arrays:
        if platform != "cpu" or not alone:
            return self.reference(*args, guard="remainder" if platform in ("cuda", "rocm") else "select")
        x = args[0]
        if "residual" in self.operands:
            # The sum is written out anyway, and a lone norm of it has the faster forms below.
            total = jax.lax.optimization_barrier(self.reference(*args)[1])
            lone = dataclasses.replace(
                self, operands=self.operands[:-1], results=("y",), out_dtypes=self.out_dtypes[:1]
            )
            return [*lone.in_xla(total, *args[1:-1], platform=platform, alone=True, split_sums=False), total]
        streams = {x.dtype, *self.out_dtypes} == {BF16} and cpu.suits_library(x)
        if streams and self.eps >= reference.LEAST_EPS_FOR_ROOT:
            # Fenced, or it would share its casts with the backward pass, and they would be written out.
            return self.reference(*jax.lax.optimization_barrier(args), guard="root")
        spares_a_copy = x.dtype == F16 or (x.dtype == BF16 and not compat.CPU_LOOPS_WIDEN_BF16)
        return self.reference(*args, block=self._cpu_block(args) if spares_a_copy else None)

    def reference(self, *args: jax.Array, guard: Guard = "select", block: int | None = None) -> Arrays:
        wide = self._widened(args)
        rows, x = args[0], wide["x"]
        if "residual" in wide:
            rows, x = reference.rounded_sum(x, args[-1], x.dtype)
        inv_rms = (
            cpu.row_inv_rms(rows, self.eps, block) if block else reference.row_inv_rms(x, self.eps, guard)
        )
        return self._rounded(y=reference.forward(x, wide.get("scale"), inv_rms), sum=rows)

    def problem(self, avals: Avals, taken: Sequence[bool]) -> NormForward:
        residual = _dtype_of(self._named(avals), "residual")
        return NormForward(*self._common_fields(avals), self.out_dtypes[0], residual)  # type: ignore[call-arg]

    def jvp(self, call: Call, primals: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, Sequence[Any]]:
        results = call(self, *primals)
        # What the backward pass keeps: the rows that were normalised, and the scale.
        operands = {"x": results[1] if "sum" in self.results else primals[0]}
        if "scale" in self.operands:
            operands["scale"] = primals[1]
        operands |= {f"d{name}": t for name, t in self._named(tangents).items() if is_live(t)}
        outputs = {"dy": self.out_dtypes[0]}
        if "sum" in self.results and ("dx" in operands or "dresidual" in operands):
            outputs["dsum"] = self.out_dtypes[1]
        moved = call(self._derived(NormTangent, "_jvp", operands, outputs), *operands.values())
        return results, [*moved, *map(zero_tangent, results[len(moved) :])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormTangent(_Norm):
    """Operands: x, [scale], then any of dx, dscale, dresidual. Results: dy, [dsum]."""

    def reference(self, *args: jax.Array) -> Arrays:
        wide = self._widened(args)
        terms = [wide[name] for name in ("dx", "dresidual") if name in wide]
        dsum = sum(terms[1:], terms[0]) if terms else None
        dy = reference.tangent(wide["x"], wide.get("scale"), dsum, wide.get("dscale"), self.eps)
        return self._rounded(dy=dy, dsum=dy if dsum is None else dsum)

    def transpose(self, call: Call, cotangents: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        named = self._named(args)
        wanted = {name: arg.aval.dtype for name, arg in named.items() if ad.is_undefined_primal(arg)}
        given = {name: c for name, c in zip(self.results, cotangents, strict=True) if is_live(c)}
        if "dy" not in given:
            through = {name: dtype for name, dtype in wanted.items() if given and name != "dscale"}
            return [given["dsum"].astype(through[name]) if name in through else None for name in named]
        # `x` and the residual have one gradient, which is written once in each dtype that is wanted.
        row_dtypes = [dtype for name, dtype in wanted.items() if name != "dscale"] or [args[0].dtype]
        results = dict(zip(("dx", "dresidual"), dict.fromkeys(row_dtypes), strict=False))
        if "dscale" in wanted:
            results["dscale"] = wanted["dscale"]
        operands = {name: named[name] for name in ("x", "scale") if name in named} | given
        gradients = call(self._derived(NormGradient, "_bwd", operands, results), *operands.values())
        by_dtype = {g.dtype: g for name, g in zip(results, gradients, strict=True) if name != "dscale"}
        return [
            None if name not in wanted else gradients[-1] if name == "dscale" else by_dtype[wanted[name]]
            for name in named
        ]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormGradient(_Norm):
    """Operands: x, [scale], dy, [dsum]. Results: dx, [dresidual: the same in another dtype], [dscale]."""

    family: ClassVar[str] = "rms_norm"

    def in_xla(self, *args: jax.Array, platform: str, alone: bool, split_sums: bool) -> Arrays:
        return self.reference(*args, block=self._cpu_block(args) if platform == "cpu" and alone else None)

    def reference(self, *args: jax.Array, block: int | None = None) -> Arrays:
        wide = self._widened(args)
        x, scale, dy = wide["x"], wide.get("scale"), wide["dy"]
        if block:
            inv_rms, along, dscale = cpu.backward_sums(
                args[0], scale, self._named(args)["dy"], self.eps, block
            )
        else:
            inv_rms, along, dscale = reference.backward_sums(x, scale, dy, self.eps, self._row_axes)
        dx = reference.backward(x, scale, dy, inv_rms, along)
        if "dsum" in wide:
            dx += wide["dsum"]
        return self._rounded(dx=dx, dresidual=dx, dscale=dscale)

    def problem(self, avals: Avals, taken: Sequence[bool]) -> NormBackward:
        named, with_dscale = self._named(avals), "dscale" in self.results
        dx_dtypes = self.out_dtypes[:-1] if with_dscale else self.out_dtypes
        own = (named["dy"].dtype, dx_dtypes, with_dscale, _dtype_of(named, "dsum"))
        return NormBackward(*self._common_fields(avals), *own)  # type: ignore[call-arg]


def _dtype_of(named: dict[str, Any], name: str) -> np.dtype | None:
    return named[name].dtype if name in named else None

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
from mp_kernels.backend import BF16, F32
from mp_kernels.op import Arrays, Avals, Call, Labels, Launch, Op, is_live, zero_tangent
from mp_kernels.rms_norm import cpu, reference
from mp_kernels.rms_norm.problem import NormBackward, NormForward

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

    def _by_blocks(self, args: Arrays) -> Arrays:
        """`reference`, over blocks of rows that fit the CPU's cache."""
        _, rows, width = self._sizes(args[0])
        block = cpu.block_rows(rows, width)
        if block is None or any(self.grouped) or any(arg.dtype == np.float64 for arg in args):
            return self.reference(*args)
        named, with_dscale = self._named(args), "dscale" in self.results
        row_dtypes = self.out_dtypes[:-1] if with_dscale else self.out_dtypes
        flat = dataclasses.replace(self, grouped=(False,), out_dtypes=row_dtypes + (F32,) * with_dscale)
        like_x = {name: arg.reshape(rows, width) for name, arg in named.items() if name != "scale"}

        def on_block(*pieces: jax.Array) -> Arrays:
            return flat.reference(*(named | dict(zip(like_x, pieces, strict=True))).values())

        results = cpu.in_blocks(on_block, list(like_x.values()), block, row_dtypes, with_dscale)
        shaped = [r.reshape(args[0].shape) for r in results[: len(row_dtypes)]] + [
            *results[len(row_dtypes) :]
        ]
        return self._rounded(**dict(zip(self.results, shaped, strict=True)))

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
        dtypes = {args[0].dtype, *self.out_dtypes}
        # On the CPU, XLA streams a lone bf16 norm through the cache by itself.
        if platform != "cpu" or (dtypes == {BF16} and "residual" not in self.operands):
            return self.reference(*args, platform=platform)
        pays = args[0].dtype.itemsize == 2 and not (BF16 in dtypes and compat.CPU_LOOPS_WIDEN_BF16)
        return self._by_blocks(args) if pays and alone else self.reference(*args)

    def reference(self, *args: jax.Array, platform: str | None = None) -> Arrays:
        wide, results = self._widened(args), {}
        x = wide["x"]
        if "residual" in wide:
            results["sum"], x = reference.rounded_sum(x, args[-1], x.dtype)
        return self._rounded(y=reference.forward(x, wide.get("scale"), self.eps, platform), **results)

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
        return self._by_blocks(args) if platform == "cpu" and alone else self.reference(*args)

    def reference(self, *args: jax.Array) -> Arrays:
        wide = self._widened(args)
        dx, dscale = reference.backward(wide["x"], wide.get("scale"), wide["dy"], self.eps, self._row_axes)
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

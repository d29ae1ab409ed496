"""The ops behind the norms: the forward pass, its tangent and its gradient.

The tangent op exists so that `jax.jvp` works, which `custom_vjp` would forbid. Under `jax.grad` it never
runs, because JAX transposes it into the gradient op, which has the fused backward kernels.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from mp_kernels import compat
from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.family import Family
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import (
    Avals,
    Call,
    Dtypes,
    KernelOp,
    Launch,
    Named,
    Op,
    XlaTarget,
)
from mp_kernels.ops.norm import cpu, reference
from mp_kernels.ops.norm.family import FAMILY
from mp_kernels.ops.norm.problem import NormBackward, NormForward
from mp_kernels.ops.norm.reference import OverflowCheck

# Operands and results with these names are shaped like the scale. All others are shaped like `x`.
_LIKE_SCALE = ("scale", "dscale", "bias", "dbias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NormOp(Op):
    """What the three ops share.

    Attributes:
        operands: The operands' names, in the order that the kernels take them. The first is "x".
        grouped: For each leading axis of `x`, whether the scale has that axis too. Only `vmap` adds those.
        centred: True for LayerNorm, which subtracts each row's mean.
    """

    operands: tuple[str, ...]
    grouped: tuple[bool, ...]
    eps: float
    scale_offset: float
    centred: bool = False

    widenable: ClassVar[tuple[str, ...]] = ("scale", "bias")

    def labels(self) -> Labels:
        rows = (*(f"r{i}" for i in range(len(self.grouped))), "d")
        scale = tuple(label for label, has in zip(rows, (*self.grouped, True), strict=True) if has)
        operands, results = (
            {name: scale if name in _LIKE_SCALE else rows for name in names}
            for names in (self.operands, self.out_dtypes)
        )
        sums = {name: Reduction.SUM for name in results if name in _LIKE_SCALE}
        return Labels(operands, results, sums, unsplittable=("d",))

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        # The new axis is merged into the rows, unless each index has its own parameters or their gradients.
        grouped = any(name in _LIKE_SCALE for name in (*mapped, *self.out_dtypes))
        needs_axis = [name for name in self.operands if grouped or name not in _LIKE_SCALE]
        return dataclasses.replace(self, grouped=(grouped, *self.grouped)), needs_axis

    @property
    def _row_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, grouped in enumerate(self.grouped) if not grouped)

    def _widened(self, args: Named) -> Named:
        """The operands in f32 (or f64), broadcastable against `x`, with the offset added to the scale."""
        dtype = np.dtype(np.float64) if _has_f64(args) else F32
        wide = {
            name: jax.lax.expand_dims(args[name].astype(dtype), self._row_axes if name in _LIKE_SCALE else ())
            for name in self.operands
        }
        if "scale" in wide and self.scale_offset:
            wide["scale"] += self.scale_offset
        return wide

    def _rounded(self, **values: jax.Array) -> Named:
        """Selects the op's results from `values`, and rounds them to their dtypes."""
        return {name: values[name].astype(dtype) for name, dtype in self.out_dtypes.items()}

    def _derived(self, kind: type["_NormOp"], suffix: str, operands: Named, results: Dtypes) -> "_NormOp":
        """The tangent or gradient op that belongs to this op."""
        return kind(
            name=self.name.removesuffix("_jvp") + suffix,
            operands=tuple(operands),
            out_dtypes=results,
            grouped=self.grouped,
            eps=self.eps,
            scale_offset=self.scale_offset,
            centred=self.centred,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NormKernelOp(_NormOp, KernelOp):
    """What the forward and the gradient op share: kernels that see `[groups, rows, width]`."""

    row_mesh_axes: Axes = ()  # In the op that one device runs, the mesh axes that split each row.

    family: ClassVar[Family] = FAMILY

    def across_devices(self, splits: Mapping[str, Axes]) -> Op:
        return dataclasses.replace(self, row_mesh_axes=splits.get("d", ()))

    def _sizes(self, x: Any) -> tuple[int, int, int]:
        rows = math.prod(x.shape[axis] for axis in self._row_axes)
        groups = math.prod(n for n, grouped in zip(x.shape, self.grouped, strict=False) if grouped)
        return groups, rows, x.shape[-1]

    def _cpu_block(self, args: Named) -> int | None:
        """How many rows the CPU should sum at a time, or None for all of them."""
        return None if any(self.grouped) or _has_f64(args) else cpu.block_rows(args["x"])

    def _common_fields(self, avals: Avals) -> dict[str, Any]:
        sizes = dict(zip(("groups", "rows", "width"), self._sizes(avals["x"]), strict=True))
        options = {"eps": self.eps, "scale_offset": self.scale_offset, "centred": self.centred}
        return sizes | options | {"x_dtype": avals["x"].dtype, "scale_dtype": _dtype_of(avals, "scale")}

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        x = args["x"]
        groups, rows, width = self._sizes(x)
        group_axes = [axis for axis, grouped in enumerate(self.grouped) if grouped]
        order = [*group_axes, *self._row_axes, x.ndim - 1]

        def merged(name: str) -> jax.Array:
            if name in _LIKE_SCALE:
                return args[name].reshape(groups, 1, width)
            return args[name].transpose(order).reshape(groups, rows, width)

        def split(name: str, result: jax.Array) -> jax.Array:
            if name in _LIKE_SCALE:
                return result.reshape(*(x.shape[axis] for axis in group_axes), width)
            return result.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order))

        results = zip(self.out_dtypes, launch(*map(merged, self.operands)), strict=True)
        return self._rounded(**{name: split(name, result) for name, result in results})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm(_NormKernelOp):
    """Takes `x`, and optionally `scale`, `bias` and `residual`. Returns `y`, and with a residual `sum`."""

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        if target.platform != "cpu" or not target.single_device:
            return self.reference(
                args, check="remainder" if target.platform in ("cuda", "rocm") else "select"
            )
        x = args["x"]
        if "residual" in args:
            # The sum has to be written anyway, and normalizing it separately allows the faster forms below.
            total = jax.lax.optimization_barrier(self.reference(args)["sum"])
            rest = {name: args[name] for name in self.operands if name != "residual"} | {"x": total}
            plain = dataclasses.replace(self, operands=tuple(rest), out_dtypes=Dtypes(y=self.out_dtypes["y"]))
            return plain.in_xla(rest, target) | {"sum": total}
        library_is_faster = {x.dtype, *self.out_dtypes.values()} == {BF16} and cpu.suits_library(x)
        if library_is_faster and self.eps >= reference.LEAST_EPS_FOR_ROOT:
            # Without the barrier, XLA shares the casts with the backward pass and writes them to memory.
            args = jax.lax.optimization_barrier(args)
            if not self.centred or x.shape[-1] > cpu.WIDEST_EXACT_ROW:
                return self.reference(args, check="root")
            wide = self._widened(args)
            return self._rounded(
                y=cpu.layer_norm_of_bf16(wide["x"], wide.get("scale"), wide.get("bias"), self.eps)
            )
        blocks_avoid_a_copy = x.dtype == F16 or (x.dtype == BF16 and not compat.CPU_LOOPS_WIDEN_BF16)
        return self.reference(args, block=self._cpu_block(args) if blocks_avoid_a_copy else None)

    def reference(self, args: Named, check: OverflowCheck = "select", block: int | None = None) -> Named:
        wide = self._widened(args)
        rows, x = args["x"], wide["x"]
        if "residual" in wide:
            rows, x = reference.rounded_sum(x, args["residual"], x.dtype)
        if block:
            statistics = cpu.row_statistics(rows, self.eps, self.centred, block)
        else:
            statistics = reference.row_statistics(x, self.eps, self.centred, check, self.row_mesh_axes)
        y = reference.forward(x, wide.get("scale"), wide.get("bias"), statistics)
        return self._rounded(y=y, sum=rows)

    def problem(self, avals: Avals) -> NormForward:
        return NormForward(
            **self._common_fields(avals),
            out_dtype=self.out_dtypes["y"],
            residual_dtype=_dtype_of(avals, "residual"),
            bias_dtype=_dtype_of(avals, "bias"),
        )

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        results = call(self, primals)
        # The backward pass keeps only the rows that were normalized, and the scale.
        operands = {"x": results.get("sum", primals["x"])}
        if "scale" in primals:
            operands["scale"] = primals["scale"]
        operands |= {f"d{name}": tangent for name, tangent in tangents.items()}
        moving = ("y", "sum") if "x" in tangents or "residual" in tangents else ("y",)
        dtypes = Dtypes({f"d{name}": dtype for name, dtype in self.out_dtypes.items() if name in moving})
        out = call(self._derived(NormTangent, "_jvp", operands, dtypes), operands)
        return results, {name.removeprefix("d"): tangent for name, tangent in out.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormTangent(_NormOp):
    """Takes `x`, optionally `scale`, and any of `dx`, `dscale`, `dbias` and `dresidual`.

    Returns `dy`, and optionally `dsum`.
    """

    def reference(self, args: Named) -> Named:
        wide = self._widened(args)
        terms = [wide[name] for name in ("dx", "dresidual") if name in wide]
        dsum = sum(terms[1:], terms[0]) if terms else None
        x, scale = wide["x"], wide.get("scale")
        statistics = reference.row_statistics(x, self.eps, self.centred)
        dy = reference.tangent(x, scale, dsum, wide.get("dscale"), wide.get("dbias"), statistics)
        return self._rounded(dy=dy, dsum=dy if dsum is None else dsum)

    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        rows = {name: aval.dtype for name, aval in linear.items() if name not in _LIKE_SCALE}
        if "dy" not in cotangents:
            return {name: cotangents["dsum"].astype(dtype) for name, dtype in rows.items()}
        # `x` and the residual have the same gradient, which is written once for each distinct dtype.
        dtypes = dict.fromkeys(rows.values() or [known["x"].dtype])
        result_of = dict(zip(dtypes, ("dx", "dresidual"), strict=False))
        results = {name: dtype for dtype, name in result_of.items()}
        results |= {name: aval.dtype for name, aval in linear.items() if name in _LIKE_SCALE}
        operands = {name: known[name] for name in ("x", "scale") if name in known} | cotangents
        gradients = call(self._derived(NormGradient, "_bwd", operands, Dtypes(results)), operands)
        return {name: gradients[result_of[rows[name]] if name in rows else name] for name in linear}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormGradient(_NormKernelOp):
    """Takes `x`, optionally `scale`, `dy`, and optionally `dsum`.

    Returns `dx`, and optionally `dresidual` (the same values in another dtype), `dscale` and `dbias`.
    """

    def may_pad(self, label: str) -> bool:
        # Without eps, a row of zeros would add NaN to the scale's gradient.
        return label not in self.labels().unsplittable and self.eps >= float(np.finfo(np.float32).tiny)

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        on_one_cpu = target.platform == "cpu" and target.single_device
        return self.reference(args, block=self._cpu_block(args) if on_one_cpu else None)

    def reference(self, args: Named, block: int | None = None) -> Named:
        wide = self._widened(args)
        x, scale, dy = wide["x"], wide.get("scale"), wide["dy"]
        if block and self.centred:
            dtype = self.out_dtypes["dx"]
            return self._rounded(**cpu.centred_backward(args["x"], scale, args["dy"], self.eps, dtype, block))
        if block:
            sums, gradients = cpu.rms_backward_sums(args["x"], scale, args["dy"], self.eps, block)
        else:
            rows = reference.row_statistics(x, self.eps, self.centred, mesh_axes=self.row_mesh_axes)
            sums, gradients = reference.backward_sums(x, scale, dy, rows, self._row_axes)
        dx = reference.backward(x, scale, dy, *sums)
        if "dsum" in wide:
            dx += wide["dsum"]
        return self._rounded(dx=dx, dresidual=dx, **gradients)

    def problem(self, avals: Avals) -> NormBackward:
        return NormBackward(
            **self._common_fields(avals),
            dy_dtype=avals["dy"].dtype,
            dx_dtypes=tuple(dtype for name, dtype in self.out_dtypes.items() if name not in _LIKE_SCALE),
            with_dscale="dscale" in self.out_dtypes,
            dsum_dtype=_dtype_of(avals, "dsum"),
            with_dbias="dbias" in self.out_dtypes,
        )


def _dtype_of(avals: Avals, name: str) -> np.dtype | None:
    return avals[name].dtype if name in avals else None


def _has_f64(args: Named) -> bool:
    return any(arg.dtype == np.float64 for arg in args.values())

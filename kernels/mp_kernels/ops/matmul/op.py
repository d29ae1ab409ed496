"""The op behind `matmul`, `dot_general` and `linear`. It is bilinear, so its transposes are the same op."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from mp_kernels import compat
from mp_kernels.core import sharding
from mp_kernels.core.arrays import BF16, F16, F32, cast, widened
from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal
from mp_kernels.core.family import Family
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import (
    Avals,
    Call,
    Contraction,
    Dtypes,
    Launch,
    Named,
    Op,
    Shards,
    XlaTarget,
)
from mp_kernels.ops.matmul import fp8, reference
from mp_kernels.ops.matmul.family import FAMILY
from mp_kernels.ops.matmul.fp8 import Fp8
from mp_kernels.ops.matmul.problem import MatmulProblem
from mp_kernels.ops.matmul.reference import CpuWorkaround, positions

# For these operand dtypes, each platform's GEMM sums in f32 even when it writes a half-precision result.
_SUMMED_IN_F32 = {"cuda": (BF16, F16), "tpu": (BF16, F16), "cpu": (BF16,)}


@dataclasses.dataclass(frozen=True)
class _KernelAxes:
    """The labels that are merged into each of a kernel's axes."""

    swapped: bool  # True if the kernel's first operand is `rhs`.
    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    transpose_a: bool
    transpose_b: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dot(Contraction):
    """`y = activation(lhs @ rhs + bias)`. Under `grad`, it also returns the activation's `derivative`.

    The fields `lhs`, `rhs`, `bias` and `result` hold the labels of those arrays. The bias has some of the
    labels that `rhs` shares with the result. The factors are cast to `compute` inside the op, so that the
    backward pass writes each gradient directly in the dtype that its factor came in.

    `fp8` applies only to the compiled product. `reference` stays in `compute`, so that it can be
    differentiated.
    """

    bias: Axes | None = None
    activation: str | None = None
    fp8: Fp8 | None = None
    why_not_fp8: str = ""  # for `explain`, if the caller has decided against an fp8 policy

    family: ClassVar[Family] = FAMILY
    widenable: ClassVar[tuple[str, ...]] = ("lhs", "rhs", "bias")

    def labels(self) -> Labels:
        operands = {"lhs": self.lhs, "rhs": self.rhs} | ({} if self.bias is None else {"bias": self.bias})
        # `combine` sums the partial products before it applies the bias and the activation.
        sums = dict.fromkeys(self.out_dtypes, Reduction.SUM)
        return Labels(operands, dict.fromkeys(self.out_dtypes, self.result), sums)

    def reference(self, args: Named) -> Named:
        return self._in_jnp(args, self._sum_dtype, self._cpu_workaround(jax.default_backend()))

    def sharded_reference(self, args: Named) -> Named:
        y = sharding.result_types(self, {name: jax.typeof(arg) for name, arg in args.items()})["y"]
        out_sharding = sharding.explicit_sharding(y)
        return self._in_jnp(args, self._sum_dtype, self._cpu_workaround(jax.default_backend()), out_sharding)

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        if self.fp8 is not None and not self.fp8_refusal(args, target.chip):
            if not self.fp8.emulated:
                return self._with_barrier(self._in_fp8(self.fp8, args, target.devices))
            args = args | {name: self.rounded_to_fp8(name, args[name]) for name in ("lhs", "rhs")}
        # An f32 result costs a second pass to round it, so the GEMM is asked for one only if something has to
        # happen between the sum and the rounding.
        gemm_rounds = self.compute in _SUMMED_IN_F32.get(target.platform, ())
        needs_sums = target.may_split_reductions or self._has_epilogue
        if gemm_rounds and self.out_dtypes["y"] == self.compute and not needs_sums:
            return self._in_jnp(args, self.compute, None)
        narrow_bias = "bias" in args and args["bias"].dtype != self._sum_dtype
        if narrow_bias and target.platform == "cuda" and compat.GEMM_FUSES_COMPUTED_BIAS:
            # Without the barrier, XLA moves the cast behind the broadcast, and then can't fuse the addition.
            args = args | {"bias": jax.lax.optimization_barrier(args["bias"].astype(self._sum_dtype))}
        results = self._in_jnp(
            args, self._sum_dtype, self._cpu_workaround(target.platform, target.single_device)
        )
        return self._with_barrier(results)

    @staticmethod
    def _with_barrier(results: Named) -> Named:
        # Without it, XLA computes the derivative in the backward pass, and keeps the f32 sums for that.
        return jax.lax.optimization_barrier(results) if "derivative" in results else results

    def _cpu_workaround(self, platform: str, single_device: bool = True) -> CpuWorkaround | None:
        if compat.CPU_FAILS_ON_MIXED_DOTS and platform == "cpu" and self.compute == BF16:
            return "widen" if single_device else "barrier"
        return None

    def _in_jnp(
        self, args: Named, sum_dtype: np.dtype, workaround: CpuWorkaround | None, out_sharding: Any = None
    ) -> Named:
        args, labels = self.cast_operands(args), (self.lhs, self.rhs, self.result)
        factors = args["lhs"], args["rhs"]
        sums = reference.product(*factors, labels, self.precision, sum_dtype, out_sharding, workaround)
        return self._epilogue(sums, args)

    def _epilogue(self, sums: jax.Array, args: Named) -> Named:
        bias = None
        if self.bias is not None:
            bias = reference.expand_bias(args["bias"], self.bias, self.result)
            bias = sharding.reshard_to_broadcast(bias, jax.typeof(sums))
        return reference.epilogue(sums, bias, self.activation, self.out_dtypes)

    @property
    def _has_epilogue(self) -> bool:
        return self.bias is not None or self.activation is not None

    @property
    def _sum_dtype(self) -> np.dtype:
        out = self.out_dtypes["y"]
        if not jnp.issubdtype(self.compute, jnp.inexact):
            return widened(out)
        return out if self.compute == F32 and out == np.float64 else widened(self.compute)

    def _without_epilogue(self, dtype: np.dtype) -> "Dot":
        return dataclasses.replace(self, bias=None, activation=None, out_dtypes=Dtypes(y=dtype))

    # fp8.

    def in_f32(self) -> Self:
        return dataclasses.replace(super().in_f32(), fp8=None)

    def fp8_refusal(self, avals: Avals, chip: Chip) -> str | None:
        """Why the product does not use fp8 although its policy asks for it, or None."""
        if self.fp8 is None:
            return self.why_not_fp8 or None
        return self.fp8.refusal((self.lhs, self.rhs, self.result), self.labels().label_sizes(avals), chip)

    def remark(self, avals: Avals, chip: Chip) -> str:
        if reason := self.fp8_refusal(avals, chip):
            return f"runs in bf16, because {reason}"
        return "" if self.fp8 is None else "runs in emulated fp8" if self.fp8.emulated else "runs in fp8"

    def refusal_of_all_kernels(self) -> Refusal | None:
        return None if self.fp8 is None else Refusal("has no fp8 kernel", "policy='c=bf16'")

    def rounded_to_fp8(self, name: str, factor: jax.Array) -> jax.Array:
        assert self.fp8 is not None
        axes = fp8.scaled_axes(getattr(self, name), self.result)
        return fp8.rounded(cast(factor, self.compute), self.fp8.dtype(name), axes)

    def _in_fp8(self, options: Fp8, args: Named, devices: int) -> Named:
        factors, scales = [], []
        for name, labels in (("lhs", self.lhs), ("rhs", self.rhs)):
            axes = fp8.scaled_axes(labels, self.result)
            values, scale = fp8.quantized(cast(args[name], self.compute), options.dtype(name), axes)
            own = tuple(label for axis, label in enumerate(labels) if axis not in axes)
            factors.append(values)
            scales.append(reference.expand_bias(jax.lax.squeeze(scale, axes), own, self.result))
        # A power of two is exact in bf16, and XLA moves a factor of the result's dtype into its GEMM.
        dtype = self.compute if self.out_dtypes["y"] == self.compute and not self._has_epilogue else F32
        axes_of_all = self.lhs, self.rhs, self.result
        precision = fp8.precision(axes_of_all, self.labels().label_sizes(args), devices)
        sums = reference.product(factors[0], factors[1], axes_of_all, precision, dtype, None, None)
        return self._epilogue(sums * (scales[0] * scales[1]).astype(dtype), args)

    # Kernels.

    def _kernel_axes(self) -> _KernelAxes:
        # The kernel writes rows of length n, so the factor that has the result's last axis goes second.
        swapped = self.bias is None and bool(self.result) and self.result[-1] not in self.rhs
        first, second = (self.rhs, self.lhs) if swapped else (self.lhs, self.rhs)
        batch = tuple(label for label in self.result if label in first and label in second)
        m = tuple(label for label in self.result if label not in second)
        n = tuple(label for label in self.result if label not in first)
        k = tuple(label for label in first if label not in self.result)
        transpose_a = bool(m and k) and first.index(m[-1]) > first.index(k[-1])
        transpose_b = bool(n and k) and second.index(k[-1]) > second.index(n[-1])
        return _KernelAxes(swapped, batch, m, n, k, transpose_a, transpose_b)

    def problem(self, avals: Avals) -> MatmulProblem:
        axes, sizes = self._kernel_axes(), self.labels().label_sizes(avals)
        groups = axes.batch, axes.m, axes.n, axes.k
        batch, m, n, k = (math.prod(sizes[label] for label in group) for group in groups)
        return MatmulProblem(
            batch,
            m,
            n,
            k,
            self.compute,
            _at_most_f32(self.out_dtypes["y"]),
            axes.transpose_a,
            axes.transpose_b,
            None if self.bias is None else _at_most_f32(avals["bias"].dtype),
            self.activation,
            with_slope="derivative" in self.out_dtypes,
        )

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        axes, sizes = self._kernel_axes(), self.labels().label_sizes(args)
        batch, m, n, k = axes.batch, axes.m, axes.n, axes.k

        def merged(x: jax.Array, labels: Axes, *groups: Axes) -> jax.Array:
            x = x.transpose(positions(labels, sum(groups, ())))
            return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

        args = self.cast_operands(args)
        factors = [(args["lhs"], self.lhs), (args["rhs"], self.rhs)]
        first, second = reversed(factors) if axes.swapped else factors
        operands = [
            merged(*first, batch, *((k, m) if axes.transpose_a else (m, k))),
            merged(*second, batch, *((n, k) if axes.transpose_b else (k, n))),
        ]
        if self.bias is not None:
            bias = args["bias"].astype(_at_most_f32(args["bias"].dtype))
            bias = reference.expand_bias(bias, self.bias, batch + n)
            bias = jnp.broadcast_to(bias, [sizes[label] for label in batch + n])
            operands.append(merged(bias, batch + n, batch, (), n))
        order = batch + m + n
        shape, permutation = [sizes[label] for label in order], positions(order, self.result)
        return {
            name: result.reshape(shape).transpose(permutation).astype(dtype)
            for (name, dtype), result in zip(self.out_dtypes.items(), launch(*operands), strict=True)
        }

    # Sharding.

    def gains_from_shards(self) -> bool:
        # The GEMM can round its own result unless the contraction is split, which only the shards show.
        is_rounded = self.compute in (BF16, F16) and self.out_dtypes["y"] == self.compute
        return is_rounded and not self._has_epilogue and self.fp8 is None

    def can_reduce_scatter(self) -> bool:
        return not self._has_epilogue

    def per_device(self, shards: Shards) -> Op:
        return self._without_epilogue(self._sum_dtype) if shards.axes("y") else self

    def combine(self, partial: Named, shards: Shards, args: Named) -> Named:
        return self._epilogue(shards.combine(partial["y"], "y"), args) if shards.axes("y") else partial

    # Transformations.

    def dimension_numbers(self) -> Any:
        return reference.dimension_numbers(self.lhs, self.rhs, self.result)

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple["Dot", Collection[str]]:
        # A kernel's bias runs along the axes of `rhs`, so a mapped bias gives `rhs` the new axis too.
        needs_axis = [*mapped, "rhs"] if "bias" in mapped and "rhs" not in mapped else mapped
        new = (f"{fp8.MAPPED}{len({*self.lhs, *self.rhs})}",)
        spec = self.out_spec
        return dataclasses.replace(
            self,
            lhs=new * ("lhs" in needs_axis) + self.lhs,
            rhs=new * ("rhs" in needs_axis) + self.rhs,
            bias=None if self.bias is None else new * ("bias" in needs_axis) + self.bias,
            result=new + self.result,
            out_spec=None if spec is None else spec.update(partitions=(mesh_axes, *spec.partitions)),
        ), needs_axis

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        if "derivative" in self.out_dtypes:
            return super().jvp(call, primals, tangents)
        # The factors are cast here so that the backward pass keeps them in the compute dtype.
        primals = self.cast_operands(primals)
        derivative = {} if self.activation is None else {"derivative": self.compute}
        results = call(dataclasses.replace(self, out_dtypes=Dtypes(self.out_dtypes | derivative)), primals)
        y, factors = results["y"], {name: primals[name] for name in ("lhs", "rhs")}
        if not jnp.issubdtype(y.dtype, jnp.inexact):
            return {"y": y}, {}
        product = self._without_epilogue(self._sum_dtype if derivative or "bias" in tangents else y.dtype)
        moving = {name: tangents[name] for name in factors if name in tangents}
        terms = []
        if len(moving) == 2:
            # The tangent is sharded like the result, whatever the tangents' own shardings suggest.
            product = dataclasses.replace(product, out_spec=sharding.explicit_spec(jax.typeof(y)))
            both = DotTangent(name=f"{self.name}_jvp", out_dtypes=product.out_dtypes, dot=product)
            terms.append(call(both, factors | {f"d{name}": t for name, t in moving.items()})["y"])
        elif moving:
            terms.append(call(product, factors | moving)["y"])
        if "bias" in tangents:
            bias = reference.expand_bias(
                tangents["bias"].astype(self._sum_dtype), self.bias or (), self.result
            )
            terms.append(sharding.broadcast_like(bias, jax.typeof(y)))
        tangent = functools.reduce(jnp.add, terms)
        if derivative:
            dtypes = Dtypes(y=tangent.dtype)
            times = TimesDerivative(name=f"{self.name}_jvp", out_dtypes=dtypes, axes=self.result)
            tangent = call(times, {"tangent": tangent, "derivative": results["derivative"]})["y"]
        return {"y": y}, {"y": tangent.astype(y.dtype)}

    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        if self._has_epilogue:
            return super().transpose(call, cotangents, known, linear)
        ((name, aval),) = linear.items()
        backward = self.gradient_of(name, aval.dtype, sharding.explicit_spec(aval))
        if self.fp8 is not None:
            backward = dataclasses.replace(backward, fp8=dataclasses.replace(self.fp8, cotangent=name))
        return {name: call(backward, known | {name: cotangents["y"]})["y"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DotTangent(Op):
    """`y = dlhs @ rhs + lhs @ drhs`. As one op, it casts and gathers its cotangent once for both products."""

    dot: Dot

    # For each of the two products, which operand here is which factor.
    _TERMS: ClassVar = ({"lhs": "dlhs", "rhs": "rhs"}, {"lhs": "lhs", "rhs": "drhs"})

    def labels(self) -> Labels:
        lhs, rhs = self.dot.lhs, self.dot.rhs
        operands = {"dlhs": lhs, "rhs": rhs, "lhs": lhs, "drhs": rhs}
        return Labels(operands, {"y": self.dot.result}, {"y": Reduction.SUM})

    def result_spec(self) -> PartitionSpec | None:
        return self.dot.out_spec

    def casts(self) -> Mapping[str, np.dtype]:
        return dict.fromkeys(self.labels().operands, self.dot.compute)

    def in_f32(self) -> Self:
        return dataclasses.replace(super().in_f32(), dot=self.dot.in_f32())

    def reference(self, args: Named) -> Named:
        return self._sum_of(Dot.reference, args)

    def sharded_reference(self, args: Named) -> Named:
        return self._sum_of(Dot.sharded_reference, args)

    def _sum_of(self, product: Callable[[Dot, Named], Named], args: Named) -> Named:
        wide = self.dot._without_epilogue(self.dot._sum_dtype)
        first, second = (product(wide, _renamed(args, term))["y"] for term in self._TERMS)
        return {"y": cast(first + second, self.out_dtypes["y"])}

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        dot, factors = self.dot.batched(sorted({name.removeprefix("d") for name in mapped}), mesh_axes)
        return dataclasses.replace(self, dot=dot), [*factors, *(f"d{name}" for name in factors)]

    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        rounded = {"y": cast(cotangents["y"], self.dot.compute)}
        out: Named = {}
        for term in self._TERMS:
            if wanted := _renamed(linear, term):
                gradients = self.dot.transpose(call, rounded, _renamed(known, term), wanted)
                out |= {term[factor]: gradient for factor, gradient in gradients.items()}
        return out


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimesDerivative(Op):
    """`y = tangent * derivative`. As one op, it saves the derivative for `grad` without an f32 copy."""

    axes: Axes

    def labels(self) -> Labels:
        return Labels({"tangent": self.axes, "derivative": self.axes}, {"y": self.axes})

    def reference(self, args: Named) -> Named:
        return {"y": args["tangent"] * args["derivative"].astype(args["tangent"].dtype)}


def _renamed(values: Avals, names: dict[str, str]) -> dict[str, Any]:
    return {new: values[old] for new, old in names.items() if old in values}


def _at_most_f32(dtype: np.dtype) -> np.dtype:
    """A kernel sums in f32, so an f64 bias or result only needs a cast outside the kernel."""
    return F32 if dtype == np.float64 else np.dtype(dtype)

"""The op behind `ragged_dot`. It is bilinear, so its transposes are the same op with other labels."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core import sharding
from mp_kernels.core.arrays import F32, cast, widened
from mp_kernels.core.chips import Chip
from mp_kernels.core.family import Family
from mp_kernels.core.gradient import IgnoresShardings
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import (
    Avals,
    Call,
    Contraction,
    Dtypes,
    Launch,
    Named,
    XlaTarget,
)
from mp_kernels.ops.matmul.op import Dot
from mp_kernels.ops.matmul.reference import positions
from mp_kernels.ops.ragged_dot import axes, cpu, reference, tpu
from mp_kernels.ops.ragged_dot.axes import GROUPS, ROWS
from mp_kernels.ops.ragged_dot.family import FAMILY
from mp_kernels.ops.ragged_dot.problem import RaggedProblem

_FACTORS = ("lhs", "rhs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedDot(Contraction, IgnoresShardings):
    """A product in which each group of consecutive rows meets only its own matrix of a stack.

    The fields `lhs`, `rhs`, `group_sizes` and `result` hold the labels of those arrays, which the module
    `axes` describes. If the stack is the result, each of its matrices is a sum over one group's rows. As in
    `Dot`, the factors are cast to `compute` inside the op, so each gradient is rounded only to its own dtype.
    """

    group_sizes: Axes
    wants_fp8: bool = False  # for `explain`

    family: ClassVar[Family] = FAMILY
    widenable: ClassVar[tuple[str, ...]] = _FACTORS

    def labels(self) -> Labels:
        operands = {"lhs": self.lhs, "rhs": self.rhs, "group_sizes": self.group_sizes}
        # A row's group depends on its position among all rows, and on the sizes of all earlier groups.
        return Labels(operands, {"y": self.result}, {"y": Reduction.SUM}, unsplittable=(ROWS, GROUPS))

    def needs_shards(self) -> bool:
        # The rows of a batch are sorted together, so XLA would send all of them to every device.
        return self._axes.rows != (ROWS,)

    def gains_from_shards(self) -> bool:
        return self.needs_shards()

    def remark(self, avals: Avals, chip: Chip) -> str:
        return "runs in bf16, because ragged dots have no fp8 GEMM" if self.wants_fp8 else ""

    def reference(self, args: Named) -> Named:
        return self._in_jnp(reference, functools.partial(self._multiply, Dot.reference), args)

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        if target.platform == "tpu":
            return self._in_jnp(tpu, self.precision, args, in_sum_dtype=target.may_split_reductions)
        multiply = functools.partial(self._multiply, functools.partial(Dot.in_xla, target=target))
        is_symbolic = any(jax.export.is_symbolic_dim(size) for arg in args.values() for size in arg.shape)
        # In a loop over sharded rows, every turn would gather them.
        form = cpu if target.platform == "cpu" and target.single_device and not is_symbolic else reference
        return self._in_jnp(form, multiply, args)

    def _in_jnp(self, form: Any, multiply: Any, args: Named, in_sum_dtype: bool = False) -> Named:
        """`form` is a module that has `product` and `sums`, and `multiply` is their first argument."""
        out, plain_axes = self.out_dtypes["y"], self._axes
        sizes = self.labels().label_sizes(args)
        if 0 in sizes.values():
            return {"y": jnp.zeros([sizes[label] for label in self.result], out)}
        if plain_axes.sums_rows:
            plain = functools.partial(form.sums, multiply, dtype=self._sum_dtype)
        else:
            dtype = self._sum_dtype if in_sum_dtype or out != self.compute else out
            plain = functools.partial(form.product, multiply, transposed=plain_axes.transposed, dtype=dtype)
        return self._through(plain, args)

    def _multiply(
        self, run: Callable[..., Named], a: jax.Array, b: jax.Array, labels: Any, dtype: np.dtype
    ) -> jax.Array:
        lhs, rhs, result = labels
        options = {"compute": self.compute, "precision": self.precision}
        dot = Dot(name=self.name, out_dtypes=Dtypes(y=dtype), lhs=lhs, rhs=rhs, result=result, **options)
        return run(dot, {"lhs": a, "rhs": b})["y"]

    def _through(self, plain: axes.Plain, args: Named) -> Named:
        args, labels = self.cast_operands(args), self.labels()
        operands = [(args[name], own) for name, own in labels.operands.items()]
        y = axes.apply(plain, operands, self.result, labels.label_sizes(args))
        return {"y": cast(y, self.out_dtypes["y"])}

    @property
    def _axes(self) -> axes.PlainAxes:
        return axes.plain_axes(self.lhs, self.rhs, self.result)

    @property
    def _sum_dtype(self) -> np.dtype:
        out = self.out_dtypes["y"]
        if not jnp.issubdtype(self.compute, jnp.inexact):
            return widened(out)
        return out if self.compute == F32 and out == np.float64 else widened(self.compute)

    def _returning(self, dtype: np.dtype) -> "RaggedDot":
        return dataclasses.replace(self, out_dtypes=Dtypes(y=dtype))

    # Kernels.

    def problem(self, avals: Avals) -> RaggedProblem:
        plain = self._axes
        rows, groups, k, n = plain.lengths(self.labels().label_sizes(avals))
        # A kernel sums in f32, so an f64 result only needs a cast outside the kernel.
        out = F32 if self.out_dtypes["y"] == np.float64 else self.out_dtypes["y"]
        if plain.sums_rows:
            return RaggedProblem(groups, k, n, rows, self.compute, out, transpose_a=True)
        return RaggedProblem(groups, rows, n, k, self.compute, out, transpose_b=plain.transposed)

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        def plain(x: jax.Array, other: jax.Array, ends: jax.Array) -> jax.Array:
            if self._axes.sums_rows:
                return launch(x[None], other[None], ends)[0]
            return launch(x[None], other, ends)[0][0]

        return self._through(plain, args)

    # Transformations.

    def dimension_numbers(self) -> Any:
        shared = [label for label in self.lhs if label in self.rhs]
        kinds = ([label for label in shared if (label in self.result) == kept] for kept in (False, True))
        return tuple((positions(self.lhs, labels), positions(self.rhs, labels)) for labels in kinds)

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple["RaggedDot", Collection[str]]:
        operands = self.labels().operands
        # Each set of sizes divides rows of its own.
        with_rows = [name for name, own in operands.items() if ROWS in own and "group_sizes" in mapped]
        needs_axis = [name for name in operands if name in mapped or name in with_rows]
        new, spec = f"mapped{len({*self.lhs, *self.rhs, *self.result})}", self.out_spec
        changed: dict[str, Any] = {name: (new, *operands[name]) for name in needs_axis}
        out_spec = None if spec is None else spec.update(partitions=(mesh_axes, *spec.partitions))
        return dataclasses.replace(self, **changed, result=(new, *self.result), out_spec=out_spec), needs_axis

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        # The factors are cast here so that the backward pass keeps them in the compute dtype.
        primals = self.cast_operands(primals)
        y = call(self, primals)["y"]
        moving = [name for name in _FACTORS if name in tangents]
        if not moving or not jnp.issubdtype(y.dtype, jnp.inexact):
            return {"y": y}, {}
        # The tangent is sharded like the result, whatever the tangents' own shardings suggest.
        term = dataclasses.replace(self, out_spec=sharding.explicit_spec(jax.typeof(y)))
        term = term._returning(self._sum_dtype if len(moving) > 1 else y.dtype)
        terms = [call(term, primals | {name: tangents[name]})["y"] for name in moving]
        return {"y": y}, {"y": cast(functools.reduce(jnp.add, terms), y.dtype)}

    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        ((name, aval),) = linear.items()
        backward = self.gradient_of(name, aval.dtype, sharding.explicit_spec(aval))
        return {name: call(backward, known | {name: cotangents["y"]})["y"]}

"""Gives an op a backward pass of its own, without forbidding `jax.jvp` as `custom_vjp` would."""

import abc
import dataclasses
from typing import ClassVar, Self

import jax

from mp_kernels.core import sharding
from mp_kernels.core.labels import Labels
from mp_kernels.core.op import Avals, Call, Dtypes, Named, Op


class IgnoresShardings(Op):
    """An op whose `reference` is not written for sharded types. XLA partitions it as under Auto axes."""

    def sharded_reference(self, args: Named) -> Named:
        types = sharding.result_types(self, {name: jax.typeof(arg) for name, arg in args.items()})
        mesh = sharding.mesh_of(types.values())
        if not mesh.explicit_axes:
            return self.reference(args)
        shardings = {name: aval.sharding for name, aval in types.items()}
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(self.reference, axes=mesh.explicit_axes, out_sharding=shardings)(
                args
            )


class CustomGradient(IgnoresShardings):
    """An op with one differentiable result, "y". `grad` keeps its operands and `saved_results`."""

    saved_results: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def gradient(self, call: Call, saved: Named, dy: jax.Array, wanted: Avals) -> Named:
        """Returns the gradients of the operands in `wanted`, which gives their types."""

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        results = call(self, primals)
        return results, self.tangent(call, primals, results, tangents)

    def tangent(self, call: Call, primals: Named, results: Named, tangents: Named) -> Named:
        """Returns the tangent of "y", in a form whose transpose is `gradient`."""
        dtypes = Dtypes(y=self.out_dtypes["y"])
        tangent = _Tangent(name=f"{self.name}_jvp", out_dtypes=dtypes, op=self, moving=tuple(tangents))
        saved = primals | {name: results[name] for name in self.saved_results}
        return call(tangent, saved | {f"d{name}": value for name, value in tangents.items()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tangent(IgnoresShardings):
    """The tangent of `op`. Under `jax.grad` it never runs, because JAX transposes it into `op.gradient`."""

    op: CustomGradient
    moving: tuple[str, ...]

    def labels(self) -> Labels:
        own = self.op.labels()
        operands = {**own.operands, **{name: own.results[name] for name in self.op.saved_results}}
        operands |= {f"d{name}": own.operands[name] for name in self.moving}
        reductions = {name: kind for name, kind in own.reductions.items() if name == "y"}
        return dataclasses.replace(
            own, operands=operands, results={"y": own.results["y"]}, reductions=reductions
        )

    def reference(self, args: Named) -> Named:
        primals = {name: args[name] for name in self.op.labels().operands}
        moving, tangents = ({name: args[prefix + name] for name in self.moving} for prefix in ("", "d"))
        return {
            "y": jax.jvp(lambda moving: self.op.reference(primals | moving)["y"], [moving], [tangents])[1]
        }

    def rounds_inside(self) -> bool:
        return self.op.rounds_inside()

    def in_f32(self) -> Self:
        return dataclasses.replace(super().in_f32(), op=self.op.in_f32())

    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        wanted = {name.removeprefix("d"): aval for name, aval in linear.items()}
        saved = {name: known[name] for name in (*self.op.labels().operands, *self.op.saved_results)}
        gradients = self.op.gradient(call, saved, cotangents["y"], wanted)
        return {f"d{name}": gradients[name].astype(aval.dtype) for name, aval in wanted.items()}

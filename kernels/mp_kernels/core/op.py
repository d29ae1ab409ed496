"""The contract between an op and the runtime.

An op subclasses `Op` and defines `labels` and `reference`. That alone works under every JAX transformation
and on every mesh. It overrides any other method only where it can do better than the default.
"""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from mp_kernels.core.arrays import cast, widened, without_half
from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal
from mp_kernels.core.family import Family, Problem
from mp_kernels.core.labels import Axes, Labels, Reduction

Arrays = Sequence[jax.Array]
# Operands or results by name.
Named = dict[str, jax.Array]
# Operands by name, where only their shapes and dtypes are needed.
Avals = Mapping[str, Any]
# Runs a kernel on the operands of a problem, in the order that the problem documents.
Launch = Callable[..., Arrays]
# Applies another op with the backend request of the present one.
Call = Callable[["Op", Named], Named]


class Dtypes(dict[str, np.dtype]):
    """Result dtypes by name. It is hashable because an op is a parameter of a primitive; do not modify it."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclasses.dataclass(frozen=True)
class XlaTarget:
    """What the `jnp` backend is being compiled for.

    Attributes:
        chip: The target chip.
        single_device: True if no operand is sharded.
        may_split_reductions: True if XLA may split a reduced axis between devices.
        devices: The number of devices that XLA may spread the op over.
    """

    chip: Chip
    single_device: bool = True
    may_split_reductions: bool = False
    devices: int = 1

    @property
    def platform(self) -> str:
        return self.chip.platform


class Shards(Protocol):
    """The devices that hold the other parts of an op's operands."""

    def axes(self, result: str) -> Axes:
        """The mesh axes along which devices hold partial values of this result."""

    def splitting(self, operand: str, axis: int) -> Axes:
        """The mesh axes that split this axis of this operand."""

    def copies(self, operand: str, result: str) -> int:
        """How many of the devices along those axes hold the same part of this operand."""

    def combine(self, value: jax.Array, result: str) -> jax.Array:
        """Combines the partial values with the reduction that the op's labels declare for this result."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """An operation whose dtypes and options are fixed. Subclasses are frozen dataclasses too."""

    name: str
    out_dtypes: Dtypes

    # Operands that give the same results if they are first cast to f32. Inside `shard_map`, the runtime
    # casts them, so that their gradients are summed across devices in f32.
    widenable: ClassVar[tuple[str, ...]] = ()
    # Whether `autocast` and `audit` count the op as a matrix product, or as a layer that contains some.
    has_products: ClassVar[bool] = False
    # Whether `expand` applies other ops. They take this one's backend request, and `explain` lists them.
    is_composite: ClassVar[bool] = False

    @abc.abstractmethod
    def labels(self) -> Labels:
        """The names and the axes of the operands and the results."""

    @abc.abstractmethod
    def reference(self, args: Named) -> Named:
        """The op's definition in jnp, and the source of its default derivatives."""

    @property
    def leaves(self) -> Sequence[str]:
        """For an op on a pytree, the operands that are its leaves.

        Each leaf has its own sharding, and a kernel accepts or refuses each leaf separately. A leaf in a
        narrower floating dtype must give the same results as its f32 copy.
        """
        return ()

    def remark(self, avals: Avals, chip: Chip) -> str:
        """Anything that `explain` should say about the op besides its backend."""
        return ""

    # The `jnp` backend. These forms compute the same results as `reference`, and are never differentiated.

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        """The formula that XLA compiles best."""
        return self.reference(args)

    def expand(self, call: Call, args: Named, target: XlaTarget) -> Named:
        """What runs if no kernel does. A composite op builds it from other ops."""
        return self.in_xla(args, target)

    # Precision.

    def casts(self) -> Mapping[str, np.dtype]:
        """The operands that the op casts before it multiplies them, each with its new dtype."""
        return {}

    def cast_operands(self, args: Named) -> Named:
        """Applies `casts`. The runtime does this before the operands move between devices."""
        return args | {name: cast(args[name], dtype) for name, dtype in self.casts().items()}

    def rounds_inside(self) -> bool:
        """Whether it rounds values between its products, besides its operands and its results."""
        return self.has_products

    def in_f32(self) -> Self:
        """The same op with f32 in place of half precision and fp8, and products of the highest precision."""
        dtypes = Dtypes({name: without_half(dtype) for name, dtype in self.out_dtypes.items()})
        return dataclasses.replace(self, out_dtypes=dtypes)

    # Transformations. Tangents and cotangents that are zero are left out, in both directions.

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple["Op", Collection[str]] | None:
        """Returns the op with a new leading axis on every result, and the operands that must have that axis.

        `mapped` names the operands that have the axis already, and the runtime broadcasts the other ones
        that need it. `mesh_axes` is the new axis's entry in a partition spec. Given None, `vmap` maps
        `reference`.
        """
        return None

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        """Returns the results and their tangents."""
        moving = {name: primals[name] for name in tangents}
        _, out = jax.jvp(lambda moving: self.sharded_reference(primals | moving), [moving], [tangents])
        return call(self, primals), {name: t for name, t in out.items() if t.dtype != jax.dtypes.float0}

    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        """Returns the cotangents of the `linear` operands, given the `known` ones and some `cotangents`."""
        # The op is linear in these operands, so its derivative at zero is the op itself.
        zeros = {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in linear.items()}

        def used_results(zeros: Named) -> Named:
            results = self.sharded_reference(known | zeros)
            return {name: results[name] for name in cotangents}

        return jax.vjp(used_results, zeros)[1](cotangents)[0]

    # Sharding.

    def result_spec(self) -> PartitionSpec | None:
        """The sharding of every result, as `out_sharding` in jnp, or None to derive it from the operands."""
        return None

    def sharded_reference(self, args: Named) -> Named:
        """Like `reference`, for operands whose types may carry a sharding over Explicit mesh axes."""
        return self.reference(args)

    def gains_from_shards(self) -> bool:
        """Whether the jnp form does less work on a GPU if it is traced for each device's shards.

        Under Auto mesh axes the runtime then partitions the op as it would a kernel, and XLA does not.
        """
        return self.is_composite

    def needs_shards(self) -> bool:
        """Whether XLA can't split the jnp form, so that under Explicit axes it is traced for each shard."""
        return self.is_composite

    def may_pad(self, label: str) -> bool:
        """Whether zeros at the end of this axis change nothing else. It can then be split unevenly."""
        labels = self.labels()
        return label not in labels.unsplittable and all(label in own for own in labels.results.values())

    def per_device(self, shards: Shards) -> "Op":
        """The op that each device applies to its shards. It may take fewer operands."""
        # Partial sums are added in f32, and are rounded once afterwards.
        sums = [name for name, kind in self.labels().reductions.items() if kind is Reduction.SUM]
        wide = {name: widened(self.out_dtypes[name]) for name in sums if shards.axes(name)}
        return dataclasses.replace(self, out_dtypes=Dtypes(self.out_dtypes | wide))

    def combine(self, partial: Named, shards: Shards, args: Named) -> Named:
        """Computes the results from those of `per_device` and from this device's operands."""
        names = self.labels().results
        return {name: shards.combine(partial[name], name).astype(self.out_dtypes[name]) for name in names}


class KernelOp(Op):
    """An op that has kernels."""

    family: ClassVar[Family]

    @abc.abstractmethod
    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        """It has no default here, because mapping `reference` would silently lose the kernels."""

    @abc.abstractmethod
    def problem(self, avals: Avals) -> Problem:
        """What a kernel has to do for one device's operands."""

    @abc.abstractmethod
    def in_kernel(self, launch: Launch, args: Named) -> Named:
        """Reshapes the operands to the problem's axes, calls `launch`, and reshapes the results back."""

    def refusal_of_all_kernels(self) -> Refusal | None:
        """Why no kernel can run the op with its present options, or None."""
        return None

    def across_devices(self, splits: Mapping[str, Axes]) -> Op | None:
        """The op for a device that holds only a part of its `unsplittable` labels, or None if there is none.

        `splits` gives the mesh axes of each label that is split. That op's `reference` uses collectives.
        """
        return None

    def with_accepted(self, leaves: Sequence[str]) -> Self:
        """Returns the op whose kernel takes only these leaves. It computes the others in jnp."""
        return self

    def with_donated(self, leaves: Collection[str]) -> Self:
        """Returns the op, informed that it may overwrite the buffers of these leaves."""
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contraction(KernelOp):
    """A matrix product of "lhs" and "rhs". A `jax.checkpoint` policy sees it as a `dot_general`."""

    lhs: Axes
    rhs: Axes
    result: Axes
    compute: np.dtype
    precision: Any
    out_spec: PartitionSpec | None = None

    has_products: ClassVar[bool] = True

    @abc.abstractmethod
    def dimension_numbers(self) -> Any:
        """The product's axes, in the form that `lax.dot_general` takes."""

    def result_spec(self) -> PartitionSpec | None:
        return self.out_spec

    def gradient_of(self, factor: str, dtype: np.dtype, spec: PartitionSpec | None) -> Self:
        """The product in which the cotangent takes the place of `factor`, and `factor` that of the result."""
        return dataclasses.replace(
            self,
            name=self.name.removesuffix("_bwd") + "_bwd",
            lhs=self.result if factor == "lhs" else self.lhs,
            rhs=self.result if factor == "rhs" else self.rhs,
            result=self.lhs if factor == "lhs" else self.rhs,
            out_dtypes=Dtypes(y=dtype),
            out_spec=spec,
        )

    def casts(self) -> Mapping[str, np.dtype]:
        return dict.fromkeys(("lhs", "rhs"), self.compute)

    def rounds_inside(self) -> bool:
        return False

    def in_f32(self) -> Self:
        compute = without_half(self.compute)
        return dataclasses.replace(super().in_f32(), compute=compute, precision=lax.Precision.HIGHEST)

    def may_pad(self, label: str) -> bool:
        return True

    def can_reduce_scatter(self) -> bool:
        """Whether the result can be finished if each device receives only its slice of the sum."""
        return True

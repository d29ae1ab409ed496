"""The contract between an op and the runtime.

An op subclasses `Op` and defines `labels` and `reference`. That alone works under every JAX transformation
and on every mesh. Each of the other classes here is an optional capability that an op adds by inheriting it.
"""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import jax
import numpy as np
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal
from mp_kernels.core.family import Family, Problem
from mp_kernels.core.labels import Axes, Labels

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """An operation whose dtypes and options are fixed. Subclasses are frozen dataclasses too."""

    name: str
    out_dtypes: Dtypes

    # Operands that give the same results if they are first cast to f32. Inside `shard_map`, the runtime
    # casts them, so that their gradients are summed across devices in f32.
    widenable: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def labels(self) -> Labels:
        """The names and the axes of the operands and the results."""

    @abc.abstractmethod
    def reference(self, args: Named) -> Named:
        """The op's definition in jnp. It is also the `jnp` backend and the source of default derivatives."""

    def cast_operands(self, args: Named) -> Named:
        """Casts operands to the dtypes that the op computes with, before they move between devices."""
        return args

    def gains_from_shards(self) -> bool:
        """Whether the jnp form does less work on a GPU if it is traced for each device's shards.

        Under Auto mesh axes the runtime then partitions the op as it would a kernel, and XLA does not.
        """
        return False

    def may_pad(self, label: str) -> bool:
        """Whether zeros at the end of this axis change nothing else. It can then be split unevenly."""
        labels = self.labels()
        return label not in labels.unsplittable and all(label in own for own in labels.results.values())

    def remark(self, avals: Avals, chip: Chip) -> str:
        """Anything that `explain` should say about the op besides its backend."""
        return ""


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


class XlaForm(Op):
    """An op that XLA compiles better in another form than `reference`."""

    @abc.abstractmethod
    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        """Computes the same results as `reference`. This form is never differentiated."""


class Composite(Op):
    """An op that is built from other ops. They take its backend request, and `explain` lists them."""

    @abc.abstractmethod
    def expand(self, call: Call, args: Named, target: XlaTarget) -> Named:
        """Computes the same results as `reference`. This form is never differentiated."""

    def gains_from_shards(self) -> bool:
        return True


class Batchable(Op):
    """An op that stays one op under `vmap`. For any other op, `vmap` maps `reference`."""

    @abc.abstractmethod
    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        """Returns the op with a new leading axis on every result, and the operands that must have that axis.

        `mapped` names the operands that have the axis already, and the runtime broadcasts the other ones
        that need it. `mesh_axes` is the new axis's entry in a partition spec.
        """


class CustomJvp(Op):
    """An op with its own derivative. For any other op, JAX differentiates `reference`."""

    @abc.abstractmethod
    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        """Returns the results and their tangents. Tangents that are zero are left out, in both directions."""


class CustomTranspose(Op):
    """A linear op with its own transpose. For any other op, JAX transposes `reference`."""

    @abc.abstractmethod
    def transpose(self, call: Call, cotangents: Named, known: Named, linear: Avals) -> Named:
        """Returns the cotangents of the `linear` operands, given the values of the `known` ones.

        Cotangents that are zero are left out, in both directions. At least one is given.
        """


class KernelOp(Batchable):
    """An op on a few arrays that has kernels."""

    family: ClassVar[Family]

    def refusal_of_all_kernels(self) -> Refusal | None:
        """Why no kernel can run the op with its present options, or None."""
        return None

    def across_devices(self, splits: Mapping[str, Axes]) -> Op | None:
        """The op for a device that holds only a part of its `unsplittable` labels, or None if there is none.

        `splits` gives the mesh axes of each label that is split. That op's `reference` uses collectives.
        """
        return None

    @abc.abstractmethod
    def problem(self, avals: Avals) -> Problem:
        """What a kernel has to do for one device's operands."""

    @abc.abstractmethod
    def in_kernel(self, launch: Launch, args: Named) -> Named:
        """Reshapes the operands to the problem's axes, calls `launch`, and reshapes the results back."""


class TreeOp(Batchable):
    """An op on the leaves of a pytree that has kernels.

    Each leaf has its own sharding, and a kernel accepts or refuses each leaf separately. A leaf in a narrower
    floating dtype must give the same results as its f32 copy.
    """

    family: ClassVar[Family]

    @property
    @abc.abstractmethod
    def leaves(self) -> Sequence[str]:
        """The names of the operands that are leaves."""

    @abc.abstractmethod
    def problem(self, avals: Avals, leaves: Sequence[str]) -> Problem:
        """What a kernel has to do for these of one device's leaves."""

    @abc.abstractmethod
    def in_kernel(self, launch: Launch, leaves: Sequence[str], args: Named) -> Named:
        """Calls `launch` for these leaves, and computes the others in jnp."""

    def with_donated(self, donated: Collection[str]) -> Self:
        """Returns the op, informed that it may overwrite the buffers of these operands."""
        return self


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


class CustomShards(Op):
    """An op whose partial results need more than the reductions that its labels declare."""

    @abc.abstractmethod
    def per_device(self, shards: Shards) -> Op:
        """The op that each device applies to its shards. It may take fewer operands."""

    @abc.abstractmethod
    def combine(self, partial: Named, shards: Shards, args: Named) -> Named:
        """Computes the results from those of `per_device` and from this device's operands."""


class ShardedResults(Op):
    """An op whose results can be given a sharding, as with `out_sharding` in jnp."""

    @abc.abstractmethod
    def result_spec(self) -> PartitionSpec | None:
        """The sharding of every result, or None to derive it from the operands."""

    @abc.abstractmethod
    def sharded_reference(self, args: Named) -> Named:
        """Like `reference`, for operands whose types carry a sharding over Explicit mesh axes."""


class Contraction(Op):
    """A matrix product of the first two operands. A `jax.checkpoint` policy sees it as a `dot_general`."""

    def may_pad(self, label: str) -> bool:
        return True

    @abc.abstractmethod
    def dimension_numbers(self) -> Any:
        """The product's axes, in the form that `lax.dot_general` takes."""

    def can_reduce_scatter(self) -> bool:
        """Whether the result can be finished if each device receives only its slice of the sum."""
        return True


def typed_reference(op: Op, args: Named) -> Named:
    """Calls the form of `reference` that accepts operands with sharded types."""
    return op.sharded_reference(args) if isinstance(op, ShardedResults) else op.reference(args)


def reference_jvp(op: Op, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
    """The default derivative: the op computes the results, and `reference` gives their tangents."""
    moving = {name: primals[name] for name in tangents}
    _, out = jax.jvp(lambda moving: typed_reference(op, primals | moving), [moving], [tangents])
    return call(op, primals), {name: t for name, t in out.items() if t.dtype != jax.dtypes.float0}


def reference_transpose(op: Op, cotangents: Named, known: Named, linear: Avals) -> Named:
    """The default transpose, derived from `reference`."""
    # The op is linear in these operands, so its derivative at zero is the op itself.
    zeros = {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in linear.items()}

    def used_results(zeros: Named) -> Named:
        results = typed_reference(op, known | zeros)
        return {name: results[name] for name in cotangents}

    return jax.vjp(used_results, zeros)[1](cotangents)[0]

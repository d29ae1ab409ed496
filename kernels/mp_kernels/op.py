"""What the shared wrapper needs to know about an op. Each family's `op.py` fills it in."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from mp_kernels.backend import widened

Axes = tuple[str, ...]
Avals = Sequence[Any]  # anything with a shape and a dtype
Arrays = Sequence[jax.Array]
# Runs a kernel on the operands of a problem.
Launch = Callable[..., Arrays]
# `call(op, *operands)`: binds another op under the same backend request.
Call = Callable[..., Arrays]


@dataclasses.dataclass(frozen=True)
class Labels:
    """An op's axes, named as in einsum. A label that a result lacks is summed over."""

    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]
    whole: Axes = ()  # labels that a kernel must see all of
    fixed: tuple[tuple[str, int], ...] = ()  # sizes of the labels that no operand has


class Shards(Protocol):
    """The devices that hold the other parts of an op's operands."""

    def axes(self, result: int) -> Axes:
        """The mesh axes over which this result is still partial."""

    def copies(self, operand: int, result: int) -> int:
        """How many of the devices along those axes hold the same part of this operand."""

    def sum(self, value: jax.Array, result: int) -> jax.Array:
        """The sum of the partial results."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op:
    """An op with its dtypes and options settled. The defaults here lean on `reference` alone."""

    name: str
    out_dtypes: tuple[np.dtype, ...]

    family: ClassVar[str | None] = None  # the package that holds its kernels
    independent_operands: ClassVar[bool] = False  # a tree: each leaf has its own mesh axes and backend

    def labels(self) -> Labels:
        raise NotImplementedError

    def reference(self, *args: jax.Array) -> Arrays:
        """The op's definition, in jnp."""
        raise NotImplementedError

    def in_xla(self, *args: jax.Array, platform: str, alone: bool, split_sums: bool) -> Arrays:
        """The `jnp` backend: `reference`, in the form that XLA compiles best.

        `alone`: the operands are one device's. `split_sums`: XLA may split a sum between devices.
        """
        return self.reference(*args)

    def with_jax_types(self, *args: jax.Array) -> Arrays:
        """`reference`, for operands whose types carry their sharding."""
        return self.reference(*args)

    # Kernels.

    def parts(self, avals: Avals) -> Sequence[Hashable]:
        """The problems that a kernel may take or refuse one by one."""
        return [self.problem(avals, (True,))]

    def problem(self, avals: Avals, taken: Sequence[bool]) -> Hashable:
        """The one problem that stands for the parts that were taken."""
        raise NotImplementedError

    def in_kernel(self, launch: Launch, taken: Sequence[bool], *args: jax.Array) -> Arrays:
        """Merges the operands' axes into the problem's, launches, and splits the results' again."""
        raise NotImplementedError

    def with_donated(self, donated: Sequence[bool]) -> Self:
        """The op, told which operands' buffers it may overwrite."""
        return self

    # Meshes.

    def prepare(self, *args: jax.Array) -> Arrays:
        """Casts that are best done before operands travel between devices."""
        return args

    def wanted_specs(self) -> Sequence[PartitionSpec | None]:
        """The results' shardings, where the caller has named them."""
        return [None] * len(self.out_dtypes)

    def sources(self, result: int, operands: int) -> Sequence[int]:
        """The operands that a result depends on."""
        return range(operands)

    def may_widen(self, operand: int) -> bool:
        """Whether this operand may arrive in f32 with no change to the results."""
        return False

    def may_scatter(self) -> bool:
        """Whether `on_shard` can end with each device holding only its slice of a sum."""
        return False

    def partial(self, shards: Shards) -> "Op":
        """What one device computes, from the first of the operands. Partial sums stay in f32."""
        dtypes = tuple(widened(d) if shards.axes(i) else d for i, d in enumerate(self.out_dtypes))
        return dataclasses.replace(self, out_dtypes=dtypes)

    def on_shard(self, call: Call, shards: Shards, *args: jax.Array) -> Arrays:
        """One device's work, and its sums with the others."""
        results = call(self.partial(shards), *args)
        return [shards.sum(r, i).astype(self.out_dtypes[i]) for i, r in enumerate(results)]

    # Transformations.

    def batched(self, mapped: Sequence[bool], mesh_axes: Any) -> tuple["Op", Sequence[bool]] | None:
        """The op with one more leading axis on its results, and the operands that must have that axis.

        `mesh_axes` is that axis's entry in a partition spec. None: map `reference` instead.
        """
        return None

    def as_dot(self) -> Any:
        """If this is a product, its `dimension_numbers`: a checkpoint policy then sees it as a dot."""
        return None

    def jvp(self, call: Call, primals: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, Sequence[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if is_live(tangent)]
        _, out = jax.jvp(
            lambda *xs: list(self.with_jax_types(*replaced(primals, moving, xs))),
            [primals[i] for i in moving],
            [tangents[i] for i in moving],
        )
        results = call(self, *primals)
        return results, [
            t if jnp.issubdtype(r.dtype, jnp.inexact) else zero_tangent(r)
            for r, t in zip(results, out, strict=True)
        ]

    def transpose(self, call: Call, cotangents: Sequence[Any], args: Sequence[Any]) -> Sequence[Any]:
        linear = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
        # The op is linear in these operands, so its derivative at zero is the op itself.
        zeros = [ad.instantiate_zeros(ad.Zero(args[i].aval)) for i in linear]
        _, pull = jax.vjp(lambda *xs: list(self.with_jax_types(*replaced(args, linear, xs))), *zeros)
        return replaced([None] * len(args), linear, pull([ad.instantiate_zeros(c) for c in cotangents]))


def is_live(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero


def zero_tangent(primal: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def replaced(values: Sequence[Any], indices: Sequence[int], new: Sequence[Any]) -> list[Any]:
    by_index = dict(zip(indices, new, strict=True))
    return [by_index.get(i, value) for i, value in enumerate(values)]


def describe(aval: Any) -> str:
    """An array's type as errors and reports print it: `float16[64, 512]`."""
    return f"{aval.dtype}[{', '.join(map(str, aval.shape))}]"

"""The ops behind `unscale_and_check`, `grad_stats` and `all_finite`."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core.family import Family
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import (
    Arrays,
    Avals,
    KernelOp,
    Launch,
    Named,
    Op,
    Shards,
    XlaTarget,
)
from mp_kernels.ops.unscale import reference
from mp_kernels.ops.unscale.family import FAMILY
from mp_kernels.ops.unscale.formulas import SHIFTS
from mp_kernels.ops.unscale.problem import StatsProblem, TreeProblem, UnscaleProblem

FLAG = np.dtype(np.int32)


@functools.lru_cache(maxsize=64)
def leaf_names(count: int) -> tuple[str, ...]:
    """The operand names of a tree's leaves."""
    return tuple(f"leaf{i}" for i in range(count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GradientOp(KernelOp):
    """Takes `inv_scale`, the reciprocal of the loss scale, and the leaves.

    The result `flag` is nonzero if any value is not finite.
    """

    ranks: tuple[int, ...]
    mapped_axes: int = 0  # The number of leading axes that `vmap` has added to every operand and result.
    accepted: tuple[str, ...] | None = None  # The leaves that the kernel takes, or None for all.

    family: ClassVar[Family] = FAMILY

    @property
    def leaves(self) -> Sequence[str]:
        return leaf_names(len(self.ranks))

    def with_accepted(self, leaves: Sequence[str]) -> Self:
        return dataclasses.replace(self, accepted=tuple(leaves))

    @property
    def _kernel_leaves(self) -> Sequence[str]:
        return self.leaves if self.accepted is None else self.accepted

    @property
    def _other_leaves(self) -> list[str]:
        accepted = set(self._kernel_leaves)
        return [leaf for leaf in self.leaves if leaf not in accepted]

    @property
    def _mapped(self) -> Axes:
        return tuple(f"g{axis}" for axis in range(self.mapped_axes))

    def _operand_labels(self) -> dict[str, Axes]:
        mapped = self._mapped
        return {"inv_scale": mapped} | {
            leaf: (*mapped, *(f"{leaf}_{axis}" for axis in range(rank)))
            for leaf, rank in zip(self.leaves, self.ranks, strict=True)
        }

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return dataclasses.replace(self, mapped_axes=self.mapped_axes + 1), ("inv_scale", *self.leaves)

    def problem(self, avals: Avals) -> TreeProblem:
        return StatsProblem(*self._common_fields(avals))

    def _common_fields(self, avals: Avals) -> tuple[Any, Any, int | None]:
        leaves = self._kernel_leaves
        return (
            tuple(avals[leaf].shape[self.mapped_axes :] for leaf in leaves),
            tuple(avals[leaf].dtype for leaf in leaves),
            math.prod(avals["inv_scale"].shape) if self.mapped_axes else None,
        )

    def _launch(self, launch: Launch, args: Named) -> Arrays:
        """Runs the kernel on its leaves, with all the mapped axes merged into one."""
        operands = [args[name] for name in ("inv_scale", *self._kernel_leaves)]
        if self.mapped_axes < 2:
            return launch(*operands)
        results = launch(*(x.reshape(-1, *x.shape[self.mapped_axes :]) for x in operands))
        return [result.reshape(*args["inv_scale"].shape, *result.shape[1:]) for result in results]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unscale(_GradientOp):
    """Returns each leaf times `inv_scale`, under the leaf's name, and the `flag`."""

    donated: tuple[str, ...] = ()

    def labels(self) -> Labels:
        operands = self._operand_labels()
        results = {leaf: operands[leaf] for leaf in self.leaves} | {"flag": self._mapped}
        sources = {leaf: ("inv_scale", leaf) for leaf in self.leaves}
        return Labels(operands, results, {"flag": Reduction.SUM}, sources=sources)

    def with_donated(self, leaves: Collection[str]) -> Self:
        return dataclasses.replace(self, donated=tuple(leaves))

    def reference(self, args: Named) -> Named:
        return self._in_jnp(args, self.leaves)

    def _in_jnp(self, args: Named, leaves: Sequence[str]) -> Named:
        pairs = [_unscale_leaf(args[leaf], args["inv_scale"], self.out_dtypes[leaf]) for leaf in leaves]
        values, finite = zip(*pairs, strict=True)
        return dict(zip(leaves, values, strict=True)) | {"flag": _flag(finite)}

    def problem(self, avals: Avals) -> UnscaleProblem:
        leaves, donated = self._kernel_leaves, set(self.donated)
        out_dtypes = tuple(self.out_dtypes[leaf] for leaf in leaves)
        in_place = tuple(leaf in donated and avals[leaf].dtype == self.out_dtypes[leaf] for leaf in leaves)
        return UnscaleProblem(*self._common_fields(avals), out_dtypes, in_place)

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        results = dict(zip((*self._kernel_leaves, "flag"), self._launch(launch, args), strict=True))
        if not (others := self._other_leaves):
            return results
        rest = self._in_jnp(args, others)
        return results | rest | {"flag": results["flag"] | rest["flag"]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats(_GradientOp):
    """Returns each leaf's largest magnitude as `peaks[leaves]`, `squares[leaves, 3]`, and the `flag`.

    `squares` holds the three sums of `formulas.scaled_squares`.
    """

    def labels(self) -> Labels:
        mapped = self._mapped
        return Labels(
            self._operand_labels(),
            {"peaks": (*mapped, "leaf"), "squares": (*mapped, "leaf", "shift"), "flag": mapped},
            {"peaks": Reduction.MAX, "squares": Reduction.SUM, "flag": Reduction.SUM},
            sizes={"leaf": len(self.ranks), "shift": len(SHIFTS)},
        )

    def reference(self, args: Named) -> Named:
        return self._in_jnp(args, self.leaves)

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        return self._in_jnp(args, self.leaves, on_cpu=target.platform == "cpu" and target.single_device)

    def _in_jnp(self, args: Named, leaves: Sequence[str], on_cpu: bool = False) -> Named:
        measure = _leaf_stats_on_cpu if on_cpu else _leaf_stats
        peaks, squares, finite = zip(
            *(measure(args[leaf], args["inv_scale"]) for leaf in leaves), strict=True
        )
        return {
            "peaks": jnp.stack([peak.astype(self.out_dtypes["peaks"]) for peak in peaks], -1),
            "squares": jnp.stack(squares, -2),
            "flag": _flag(finite),
        }

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        peaks, squares = self._launch(launch, args)
        results = {"peaks": peaks.astype(self.out_dtypes["peaks"]), "squares": squares}
        flag = _flag_of_peaks(peaks)
        if not (others := self._other_leaves):
            return results | {"flag": flag}
        rest, axis = self._in_jnp(args, others), self.mapped_axes
        position = {leaf: i for i, leaf in enumerate([*self._kernel_leaves, *others])}
        order = np.array([position[leaf] for leaf in self.leaves], np.int32)
        joined = {
            name: jnp.concatenate([x, rest[name]], axis).take(order, axis) for name, x in results.items()
        }
        return joined | {"flag": flag | rest["flag"]}

    def per_device(self, shards: Shards) -> Op:
        return self

    def combine(self, partial: Named, shards: Shards, args: Named) -> Named:
        if not shards.axes("squares"):
            return partial
        # A leaf that is replicated along one of these axes would be counted once for each copy.
        shares = np.array([[1 / shards.copies(leaf, "squares")] for leaf in self.leaves], np.float32)
        squares = partial["squares"] * jnp.broadcast_to(shares, partial["squares"].shape)
        return {name: shards.combine(x, name) for name, x in (partial | {"squares": squares}).items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AllFinite(_GradientOp):
    """Returns only the `flag`. It uses the kernel of `Stats`, with an `inv_scale` of 1."""

    def labels(self) -> Labels:
        return Labels(self._operand_labels(), {"flag": self._mapped}, {"flag": Reduction.SUM})

    def reference(self, args: Named) -> Named:
        return {"flag": _flag_in_jnp(args, self.leaves)}

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        flag, others = _flag_of_peaks(self._launch(launch, args)[0]), self._other_leaves
        return {"flag": flag | _flag_in_jnp(args, others) if others else flag}


# These are jitted so that leaves of the same shape are traced only once.
_inlined = functools.partial(jax.jit, inline=True)
_unscale_leaf = _inlined(reference.unscale, static_argnums=2)
_leaf_stats = _inlined(reference.stats)
_leaf_stats_on_cpu = _inlined(reference.stats_on_cpu)
_leaf_is_finite = _inlined(reference.is_finite)


def _flag(finite: Arrays) -> jax.Array:
    # Negate before reducing. XLA turns the reduction of a bare stack into a chain of scalar ops, and on the
    # CPU copies that chain into every fusion that reads the flag, which makes compile time quadratic.
    return (~jnp.stack(finite)).any(0).astype(FLAG)


def _flag_in_jnp(args: Named, leaves: Sequence[str]) -> jax.Array:
    return _flag([_leaf_is_finite(args[leaf], args["inv_scale"]) for leaf in leaves])


def _flag_of_peaks(peaks: jax.Array) -> jax.Array:
    return (peaks == jnp.inf).any(-1).astype(FLAG)

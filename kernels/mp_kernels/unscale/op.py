"""`unscale_and_check`, `grad_stats` and `all_finite` as ops on the reciprocal of a scale and many leaves."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.op import Arrays, Avals, Axes, Call, Labels, Launch, Op, Shards, replaced
from mp_kernels.unscale import reference
from mp_kernels.unscale.formulas import SHIFTS
from mp_kernels.unscale.problem import StatsProblem, TreeProblem, UnscaleProblem

FLAG = np.dtype(np.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tree(Op):
    """Operands: `inv_scale`, then the leaves. The last result is nonzero if a value is not finite."""

    ranks: tuple[int, ...]
    mapped_axes: int = 0  # leading axes from `vmap`, on every operand and result

    family: ClassVar[str] = "unscale"
    independent_operands: ClassVar[bool] = True

    @property
    def _mapped(self) -> Axes:
        return tuple(f"g{axis}" for axis in range(self.mapped_axes))

    @property
    def _leaf_labels(self) -> tuple[Axes, ...]:
        mapped = self._mapped
        return tuple((*mapped, *(f"l{i}_{axis}" for axis in range(n))) for i, n in enumerate(self.ranks))

    def batched(self, mapped: Sequence[bool], mesh_axes: Any) -> tuple[Op, Sequence[bool]]:
        return dataclasses.replace(self, mapped_axes=self.mapped_axes + 1), [True] * len(mapped)

    def parts(self, avals: Avals) -> Sequence[TreeProblem]:
        return [self._problem_of(avals, [i]) for i in range(len(self.ranks))]

    def problem(self, avals: Avals, taken: Sequence[bool]) -> TreeProblem:
        return self._problem_of(avals, _indices(taken))

    def _problem_of(self, avals: Avals, leaves: Sequence[int]) -> TreeProblem:
        return StatsProblem(*self._common_fields(avals, leaves))

    def _common_fields(self, avals: Avals, leaves: Sequence[int]) -> tuple[Any, Any, int | None]:
        return (
            tuple(avals[i + 1].shape[self.mapped_axes :] for i in leaves),
            tuple(avals[i + 1].dtype for i in leaves),
            math.prod(avals[0].shape) if self.mapped_axes else None,
        )

    def _launch(self, launch: Launch, taken: Sequence[bool], args: Arrays) -> Arrays:
        """Runs the kernel on the leaves that it took, with all mapped axes merged into one."""
        operands = [args[0], *(args[i + 1] for i in _indices(taken))]
        if self.mapped_axes < 2:
            return launch(*operands)
        results = launch(*(x.reshape(-1, *x.shape[self.mapped_axes :]) for x in operands))
        return [r.reshape(*args[0].shape, *r.shape[1:]) for r in results]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unscale(_Tree):
    """Results: the unscaled leaves, then the flag."""

    donated: frozenset[int] = frozenset()

    def labels(self) -> Labels:
        leaves = self._leaf_labels
        return Labels((self._mapped, *leaves), (*leaves, self._mapped))

    def sources(self, result: int, operands: int) -> Sequence[int]:
        return range(operands) if result == len(self.ranks) else (0, result + 1)

    def with_donated(self, donated: Sequence[bool]) -> Self:
        return dataclasses.replace(self, donated=frozenset(_indices(donated[1:])))

    def reference(self, *args: jax.Array) -> Arrays:
        leaves, finite = self._in_jnp(args, range(len(self.ranks)))
        return [*leaves, _flag(finite)]

    def _in_jnp(self, args: Arrays, leaves: Sequence[int]) -> tuple[Arrays, Arrays]:
        pairs = [_unscale_leaf(args[i + 1], args[0], self.out_dtypes[i]) for i in leaves]
        return [leaf for leaf, _ in pairs], [finite for _, finite in pairs]

    def _problem_of(self, avals: Avals, leaves: Sequence[int]) -> UnscaleProblem:
        out_dtypes = tuple(self.out_dtypes[i] for i in leaves)
        in_place = tuple(i in self.donated and avals[i + 1].dtype == self.out_dtypes[i] for i in leaves)
        return UnscaleProblem(*self._common_fields(avals, leaves), out_dtypes, in_place)

    def in_kernel(self, launch: Launch, taken: Sequence[bool], *args: jax.Array) -> Arrays:
        *fused, flag = self._launch(launch, taken, args)
        if all(taken):
            return [*fused, flag]
        left = _indices(taken, False)
        leaves, finite = self._in_jnp(args, left)
        return [*replaced(taken, [*_indices(taken), *left], [*fused, *leaves]), flag | _flag(finite)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats(_Tree):
    """Results: each leaf's largest magnitude, `[leaves]`; its sums of squares, `[leaves, 3]`; the flag."""

    def labels(self) -> Labels:
        mapped = self._mapped
        return Labels(
            (mapped, *self._leaf_labels),
            ((*mapped, "leaf"), (*mapped, "leaf", "shift"), mapped),
            whole=("leaf", "shift"),
            fixed=(("leaf", len(self.ranks)), ("shift", len(SHIFTS))),
        )

    def reference(self, *args: jax.Array) -> Arrays:
        return self._in_jnp(args, range(len(self.ranks)))

    def in_xla(self, *args: jax.Array, platform: str, alone: bool, split_sums: bool) -> Arrays:
        return self._in_jnp(args, range(len(self.ranks)), on_cpu=platform == "cpu" and alone)

    def _in_jnp(self, args: Arrays, leaves: Sequence[int], on_cpu: bool = False) -> Arrays:
        measure = _leaf_stats_on_cpu if on_cpu else _leaf_stats
        peaks, sums, finite = zip(*(measure(args[i + 1], args[0]) for i in leaves), strict=True)
        return [
            jnp.stack([peak.astype(self.out_dtypes[0]) for peak in peaks], -1),
            jnp.stack(sums, -2),
            _flag(finite),
        ]

    def in_kernel(self, launch: Launch, taken: Sequence[bool], *args: jax.Array) -> Arrays:
        peaks, sums = self._launch(launch, taken, args)
        fused = [peaks.astype(self.out_dtypes[0]), sums, _flag_of_peaks(peaks)]
        if all(taken):
            return fused
        left = _indices(taken, False)
        rest = self._in_jnp(args, left)
        order = np.argsort([*_indices(taken), *left]).astype(np.int32)
        axis = self.mapped_axes
        stacked = [jnp.concatenate([fused[i], rest[i]], axis).take(order, axis) for i in (0, 1)]
        return [*stacked, fused[2] | rest[2]]

    def on_shard(self, call: Call, shards: Shards, *args: jax.Array) -> Arrays:
        peaks, sums, flag = call(self, *args)
        if not shards.axes(0):
            return peaks, sums, flag
        # A leaf that is not split along one of these axes would be counted once for each of its copies.
        shares = np.array([[1 / shards.copies(i + 1, 1)] for i in range(len(self.ranks))], np.float32)
        sums = sums * jnp.broadcast_to(shares, sums.shape)
        return jax.lax.pmax(peaks, shards.axes(0)), shards.sum(sums, 1), shards.sum(flag, 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AllFinite(_Tree):
    """The flag alone, of the leaves as they are: `inv_scale` is 1. Its kernel is that of `Stats`."""

    def labels(self) -> Labels:
        return Labels((self._mapped, *self._leaf_labels), (self._mapped,))

    def reference(self, *args: jax.Array) -> Arrays:
        return [_flag([_leaf_is_finite(leaf, args[0]) for leaf in args[1:]])]

    def in_kernel(self, launch: Launch, taken: Sequence[bool], *args: jax.Array) -> Arrays:
        flag = _flag_of_peaks(self._launch(launch, taken, args)[0])
        left = [args[i + 1] for i in _indices(taken, False)]
        return [flag | self.reference(args[0], *left)[0] if left else flag]


# Jitted, so that leaves of one shape are traced once.
_inlined = functools.partial(jax.jit, inline=True)
_unscale_leaf = _inlined(reference.unscale, static_argnums=2)
_leaf_stats = _inlined(reference.stats)
_leaf_stats_on_cpu = _inlined(reference.stats_on_cpu)
_leaf_is_finite = _inlined(reference.is_finite)


def _indices(flags: Sequence[bool], value: bool = True) -> list[int]:
    return [i for i, flag in enumerate(flags) if flag == value]


def _flag(finite: Arrays) -> jax.Array:
    return (~jnp.stack(finite).all(0)).astype(FLAG)


def _flag_of_peaks(peaks: jax.Array) -> jax.Array:
    return (peaks == jnp.inf).any(-1).astype(FLAG)

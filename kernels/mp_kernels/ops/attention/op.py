"""The ops behind `dot_product_attention`: the forward pass and its gradient."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from mp_kernels.core import sharding
from mp_kernels.core.family import Family
from mp_kernels.core.gradient import CustomGradient, IgnoresShardings
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import Avals, Call, Dtypes, KernelOp, Launch, Named, Op, XlaTarget
from mp_kernels.ops.attention.family import FAMILY
from mp_kernels.ops.attention.problem import AttentionProblem
from mp_kernels.ops.attention.reference import InJnp

# After the batch axes come: t, the queries; s, the keys; g, the key heads; r, the query heads that share one
# of them; h, the features of a query or a key; and v, those of a value.
AXES = {
    **dict.fromkeys(("query", "dquery"), tuple("tgrh")),
    **dict.fromkeys(("y", "dy"), tuple("tgrv")),
    **dict.fromkeys(("key", "centered_key", "dkey"), tuple("sgh")),
    **dict.fromkeys(("value", "dvalue"), tuple("sgv")),
    **dict.fromkeys(("bias", "mask", "dropout_mask", "dbias"), tuple("grts")),
    **dict.fromkeys(("sinks", "dsinks"), tuple("gr")),
    **dict.fromkeys(("query_lengths", "key_lengths"), ()),
    "query_segments": ("t",),
    "key_segments": ("s",),
    "logsumexp": tuple("grt"),
}
_MAY_BROADCAST = ("bias", "mask", "dropout_mask", "sinks")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AttentionOp(KernelOp, IgnoresShardings):
    """What both ops share.

    Attributes:
        batch: The labels of the batch axes.
        operands: Each operand's name and labels. An operand lacks the axes that it is broadcast along.
    """

    batch: Axes
    operands: tuple[tuple[str, Axes], ...]
    scale: float
    is_causal: bool
    window: tuple[int, int] | None
    masked_score: float
    bias_may_mask: bool
    adds_masks: bool
    softcap: float | None
    dropout_rate: float
    shares_segments: bool
    precision: Any

    family: ClassVar[Family] = FAMILY
    widenable: ClassVar[tuple[str, ...]] = ("bias", "sinks")
    has_products: ClassVar[bool] = True

    def labels(self) -> Labels:
        operands = dict(self.operands)
        results = {
            name: operands[name[1:]] if name in ("dbias", "dsinks") else self.batch + AXES[name]
            for name in self.out_dtypes
        }
        sums = {name: Reduction.SUM for name in results if name != "centered_key"}
        # The keys do not depend on the queries, so the query heads that share a key head can be split.
        unused = "query", "sinks", "dropout_mask", "query_segments"
        sources = {"centered_key": tuple(name for name in operands if name not in unused)}
        return Labels(operands, results, sums, unsplittable=("t", "s", "h", "v"), sources=sources)

    def in_f32(self) -> Self:
        return dataclasses.replace(super().in_f32(), precision=jax.lax.Precision.HIGHEST)

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        new = (f"b{len(self.batch)}",)
        needs_axis = [
            name
            for name, _ in self.operands
            if name not in _MAY_BROADCAST or name in mapped or f"d{name}" in self.out_dtypes
        ]
        operands = tuple((name, new * (name in needs_axis) + labels) for name, labels in self.operands)
        return dataclasses.replace(self, batch=new + self.batch, operands=operands), needs_axis

    def problem(self, avals: Avals) -> AttentionProblem:
        sizes = self.labels().label_sizes(avals)
        operands = dict(self.operands)
        batch = math.prod(sizes[label] for label in self.batch)

        def against_scores(name: str) -> tuple[int, ...] | None:
            if name not in operands:
                return None
            full = (
                (self.batch, batch),
                ("gr", sizes["g"] * sizes["r"]),
                ("t", sizes["t"]),
                ("s", sizes["s"]),
            )
            return tuple(size if set(axes) & set(operands[name]) else 1 for axes, size in full)

        return AttentionProblem(
            batch=batch,
            queries=sizes["t"],
            keys=sizes["s"],
            groups=sizes["g"],
            repeats=sizes["r"],
            head_dim=sizes["h"],
            value_dim=sizes["v"],
            dtype=avals["query"].dtype,
            scale=self.scale,
            is_causal=self.is_causal,
            window=self.window,
            masked_score=self.masked_score,
            bias_may_mask=self.bias_may_mask,
            adds_masks=self.adds_masks,
            operands=tuple(operands),
            gradients=tuple(name for name in self.out_dtypes if name.startswith("d")),
            softcap=self.softcap,
            dropout_rate=self.dropout_rate,
            bias_shape=against_scores("bias"),
            mask_shape=against_scores("mask"),
            dropout_shape=against_scores("dropout_mask"),
            shares_segments=self.shares_segments,
            has_wide_segments="key_segments" in avals and avals["key_segments"].dtype.itemsize > 4,
            centers_keys="centered_key" in self.out_dtypes,
        )

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        return self._with_one_batch_axis(
            lambda merged: dict(zip(self.out_dtypes, launch(*merged.values()), strict=True)), args
        )

    def _with_one_batch_axis(self, compute: Callable[[Named], Named], args: Named) -> Named:
        """Calls `compute` with the operands in the shapes that `AttentionProblem` describes."""
        labels = self.labels()
        sizes = labels.label_sizes(args)
        batch = [sizes[label] for label in self.batch]

        def merged(name: str) -> jax.Array:
            own = labels.operands[name]
            lacking = [axis for axis, label in enumerate(self.batch + AXES[name]) if label not in own]
            values = jax.lax.expand_dims(args[name], lacking)
            if set(own) & set(self.batch):
                values = jnp.broadcast_to(values, (*batch, *values.shape[len(batch) :]))
            return jax.lax.collapse(values, 0, len(batch))

        def split(name: str, values: jax.Array) -> jax.Array:
            own = labels.results[name]
            if set(own) & set(self.batch):
                values = values.reshape(*batch, *values.shape[1:])
                values = values.sum([axis for axis, label in enumerate(self.batch) if label not in own])
            return values.reshape([sizes[label] for label in own]).astype(self.out_dtypes[name])

        results = compute({name: merged(name) for name in labels.operands})
        return {name: split(name, results[name]) for name in self.out_dtypes}

    def reference(self, args: Named) -> Named:
        return self.in_xla(args, None)

    def in_xla(self, args: Named, target: XlaTarget | None) -> Named:
        in_jnp = InJnp(self.problem(args), self.precision, target)
        return self._with_one_batch_axis(in_jnp.backward if "dy" in args else in_jnp.forward, args)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(_AttentionOp, CustomGradient):
    """Takes `query`, `key`, `value`, and any of the other operands that `AttentionProblem` describes.

    Returns `y`, and `logsumexp` for the backward pass. Under `grad` it also returns `centered_key`, which
    gives the same attention as `key`. The backward pass keeps that in place of `key`, because `logsumexp`
    belongs to exactly those values.
    """

    saved_results: ClassVar[tuple[str, ...]] = ("y", "logsumexp")

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        dtypes = Dtypes(self.out_dtypes | {"centered_key": primals["key"].dtype})
        results = call(dataclasses.replace(self, out_dtypes=dtypes), primals)
        key = results["centered_key"]
        out = self.tangent(call, primals | {"key": key}, results, tangents)
        if "centered_key" in self.out_dtypes and "key" in tangents:
            # This is a second derivative. No result depends on the offset, so it counts as a constant.
            out["centered_key"] = sharding.reshard_to_broadcast(tangents["key"], jax.typeof(key))
        return results, out

    def gradient(self, call: Call, saved: Named, dy: jax.Array, wanted: Avals) -> Named:
        more = tuple((name, self.batch + AXES[name]) for name in (*self.saved_results, "dy"))
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        dtypes = Dtypes({f"d{name}": aval.dtype for name, aval in wanted.items()})
        own: dict[str, Any] = {
            "name": f"{self.name}_bwd",
            "operands": self.operands + more,
            "out_dtypes": dtypes,
        }
        gradients = call(AttentionGradient(**shared | own), saved | {"dy": dy})
        return {name: gradients[f"d{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionGradient(_AttentionOp):
    """Takes the operands and results of `Attention`, and `dy`. Returns the gradients of some operands."""

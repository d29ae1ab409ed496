"""The ops behind `dot_product_attention`: the forward pass and its gradient."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from mp_kernels.core import sharding
from mp_kernels.core.arrays import F16
from mp_kernels.core.family import Family
from mp_kernels.core.gradient import CustomGradient, IgnoresShardings
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import Avals, Call, Dtypes, KernelOp, Launch, Named, Op, XlaForm, XlaTarget
from mp_kernels.ops.attention.problem import AttentionProblem
from mp_kernels.ops.attention.reference import InJnp

# After the batch axes come: t, the queries; s, the keys; g, the key heads; r, the query heads that share one
# of them; and h, the features of a head.
QUERY_AXES, KEY_AXES, SCORE_AXES = tuple("tgrh"), tuple("sgh"), tuple("grts")
_FULL_AXES = {
    **dict.fromkeys(("query", "y", "dy", "dquery"), QUERY_AXES),
    **dict.fromkeys(("key", "centered_key", "value", "dkey", "dvalue"), KEY_AXES),
    **dict.fromkeys(("bias", "mask", "dbias"), SCORE_AXES),
    **dict.fromkeys(("query_lengths", "key_lengths"), ()),
    "logsumexp": SCORE_AXES[:3],
}
_MAY_BROADCAST = ("bias", "mask")


def _auto_refusal(backend: str, problem: AttentionProblem) -> str | None:
    if backend == "cudnn" and problem.dtype == F16 and problem.bias_varies_by_query:
        return "lowers a masked score by only 32,768 in float16, and the bias or mask differs between queries"
    return None


# Timing the two passes separately could pair cuDNN's backward pass with a forward pass in jnp. Its
# `logsumexp` would then be wrong, because cuDNN's includes a shift of the bias.
FAMILY = Family(
    modules={"cudnn": "mp_kernels.ops.attention.cudnn"},
    defaults=lambda op_name, problem, chip: ("cudnn",) if chip.platform == "cuda" else (),
    auto_refusal=_auto_refusal,
    is_tunable=False,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _AttentionOp(KernelOp, XlaForm, IgnoresShardings):
    """What both ops share.

    Attributes:
        batch: The labels of the batch axes.
        operands: Each operand's name and labels. A bias or a mask lacks the axes that it is broadcast along.
    """

    batch: Axes
    operands: tuple[tuple[str, Axes], ...]
    scale: float
    is_causal: bool
    window: tuple[int, int] | None
    masked_score: float
    bias_may_mask: bool
    precision: Any

    family: ClassVar[Family] = FAMILY
    widenable: ClassVar[tuple[str, ...]] = ("bias",)

    def labels(self) -> Labels:
        operands = dict(self.operands)
        results = {
            name: operands["bias"] if name == "dbias" else self.batch + _FULL_AXES[name]
            for name in self.out_dtypes
        }
        sums = {name: Reduction.SUM for name in results if name != "centered_key"}
        # The keys do not depend on the queries, so the query heads that share a key head can be split.
        sources = {"centered_key": tuple(name for name in operands if name != "query")}
        return Labels(operands, results, sums, unsplittable=("t", "s", "h"), sources=sources)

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
        bias_shape, varies_by_query = None, False
        if operands.keys() & _MAY_BROADCAST:
            varying = {label for name in (*_MAY_BROADCAST, "key_lengths") for label in operands.get(name, ())}
            heads = sizes["g"] * sizes["r"] if varying & {"g", "r"} else 1
            bias_shape = batch if varying & set(self.batch) else 1, heads, sizes["t"], sizes["s"]
            varies_by_query = bool(varying & {"t", "r"}) or self.is_causal or self.window is not None
        return AttentionProblem(
            batch=batch,
            queries=sizes["t"],
            keys=sizes["s"],
            groups=sizes["g"],
            repeats=sizes["r"],
            head_dim=sizes["h"],
            dtype=avals["query"].dtype,
            scale=self.scale,
            is_causal=self.is_causal,
            window=self.window,
            masked_score=self.masked_score,
            bias_may_mask=self.bias_may_mask,
            operands=tuple(operands),
            gradients=tuple(name for name in self.out_dtypes if name.startswith("d")),
            bias_shape=bias_shape,
            bias_varies_by_query=varies_by_query,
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
            lacking = [axis for axis, label in enumerate(self.batch + _FULL_AXES[name]) if label not in own]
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
    """Takes `query`, `key`, `value`, and any of `bias`, `mask`, `query_lengths` and `key_lengths`.

    Returns `y`, and `logsumexp` for cuDNN's backward pass. Under `grad` it also returns `centered_key`, which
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
        more = tuple((name, self.batch + _FULL_AXES[name]) for name in (*self.saved_results, "dy"))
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

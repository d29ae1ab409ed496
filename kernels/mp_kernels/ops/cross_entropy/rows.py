"""The op between the loss's products: it takes a chunk of logits, and returns their sums and gradient."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core.arrays import F32, round_up
from mp_kernels.core.chips import Chip
from mp_kernels.core.family import Family
from mp_kernels.core.labels import Axes, Labels
from mp_kernels.core.op import Avals, KernelOp, Launch, Named, Op, XlaTarget
from mp_kernels.ops.cross_entropy import reference
from mp_kernels.ops.cross_entropy.family import FAMILY
from mp_kernels.ops.cross_entropy.problem import ROW_MULTIPLE, RowsProblem
from mp_kernels.ops.cross_entropy.reference import Loss, RowSums, Slopes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rows(KernelOp):
    """Takes `z[tokens, width]`, `labels`, and optionally `bias[width]` and `slopes[tokens, 4]`.

    Returns `sums[tokens, 4]`, and any of `argmax`, `dz` and `dbias`. It is never differentiated.

    Attributes:
        classes: The number of columns that are not padding.
        on_a_mesh: Whether XLA may still split the vocabulary, in which case `in_jnp` takes this op's place.
        mapped_axes: The number of leading axes that `vmap` has added to every operand and result.
    """

    loss: Loss
    classes: int
    operands: tuple[str, ...]
    on_a_mesh: bool = False
    mapped_axes: int = 0

    family: ClassVar[Family] = FAMILY

    def labels(self) -> Labels:
        own = dict.fromkeys(("z", "dz"), "tv") | dict.fromkeys(("bias", "dbias"), "v")
        own |= dict.fromkeys(("labels", "argmax"), "t") | {"slopes": "ts", "sums": "tk"}
        mapped = tuple(f"g{axis}" for axis in range(self.mapped_axes))
        operands, results = (
            {n: (*mapped, *own[n]) for n in names} for names in (self.operands, self.out_dtypes)
        )
        return Labels(operands, results, unsplittable=("v",), sizes={"k": len(RowSums._fields)})

    def remark(self, avals: Avals, chip: Chip) -> str:
        return "jnp runs if the vocabulary is split between devices" * (
            self.on_a_mesh and chip.platform == "cuda"
        )

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return dataclasses.replace(self, mapped_axes=self.mapped_axes + 1), self.operands

    def reference(self, args: Named) -> Named:
        return self.in_jnp(args)

    def in_xla(self, args: Named, target: XlaTarget) -> Named:
        return self.in_jnp(args, one_pass=target.platform == "cuda" and target.single_device)

    def in_jnp(self, args: Named, one_pass: bool = False, vocabulary_axes: Axes = ()) -> Named:
        """With `one_pass`, the logits are read once for all their sums, which is quicker on a GPU.

        Inside a `shard_map`, `vocabulary_axes` names the mesh axes that split the vocabulary.
        """
        loss, wide = self.loss, self.out_dtypes["sums"]
        z = args["z"][..., : self.classes].astype(wide)
        if args["z"].dtype != wide:
            # XLA may skip a cast down and up again for some readers and not for others.
            z = lax.reduce_precision(z, jnp.finfo(wide).nexp, jnp.finfo(args["z"].dtype).nmant)
        values = loss.before_gain(z + args["bias"][..., None, : self.classes] if "bias" in args else z)
        first_class: Any = lax.axis_index(vocabulary_axes) * self.classes if vocabulary_axes else 0
        is_label, is_class = reference.is_label(values, args["labels"] - first_class), None
        if self.classes * math.prod(map(lax.axis_size, vocabulary_axes)) > loss.vocabulary:
            # The vocabulary is split unevenly, and the last device's part has been padded.
            is_class = (
                lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1) < loss.vocabulary - first_class
            )
            values = jnp.where(is_class, values, -jnp.inf)
        sums = (reference.row_sums_in_one_pass if one_pass else reference.row_sums)(loss, values, is_label)
        if vocabulary_axes:
            sums = reference.across_devices(loss, sums, vocabulary_axes)
        results = {"sums": jnp.stack(sums, -1)}
        if "argmax" in self.out_dtypes and vocabulary_axes:
            results["argmax"] = reference.argmax_across_devices(values, first_class, vocabulary_axes)
        elif "argmax" in self.out_dtypes:
            results["argmax"] = values.argmax(-1)
        if "slopes" in args:
            slopes = Slopes(*jnp.unstack(args["slopes"], axis=-1))
            per_token = sums.peak, loss.softmax_factor(slopes, sums), slopes.label, slopes.uniform
            dz = loss.derivative(values, is_label, *(x[..., None] for x in per_token))
            results["dz"] = padded(
                dz if is_class is None else jnp.where(is_class, dz, 0), -1, args["z"].shape[-1]
            )
            results["dbias"] = results["dz"].sum(-2)
        return {name: results[name].astype(dtype) for name, dtype in self.out_dtypes.items()}

    def problem(self, avals: Avals) -> RowsProblem:
        *groups, rows, width = avals["z"].shape
        return RowsProblem(
            groups=math.prod(groups),
            rows=rows,
            classes=self.classes,
            width=round_up(width, ROW_MULTIPLE),
            dtype=avals["z"].dtype,
            dz_dtype=self.out_dtypes.get("dz"),
            has_bias="bias" in avals,
            terms=self.loss.terms,
            softcap=self.loss.softcap,
            scale=self.loss.scale,
            with_argmax="argmax" in self.out_dtypes,
        )

    def in_kernel(self, launch: Launch, args: Named) -> Named:
        problem, (*tokens, width) = self.problem(args), args["z"].shape
        shapes = {"z": (problem.rows, -1), "labels": (-1,), "bias": (1, -1), "slopes": (problem.rows, -1)}
        merged = {name: args[name].reshape(problem.groups, *shapes[name]) for name in self.operands}
        merged |= {name: padded(merged[name], -1, problem.width) for name in ("z", "bias") if name in merged}
        sums, *dz = (result.reshape(*tokens, -1) for result in launch(*merged.values()))
        results = {"sums": sums[..., :-1], "argmax": sums[..., -1].astype(np.int32)}
        if dz:
            results["dz"] = dz[0][..., :width]
            results["dbias"] = results["dz"].sum(-2, F32)
        return {name: results[name] for name in self.out_dtypes}


def padded(values: jax.Array, axis: int, size: int) -> jax.Array:
    """Appends zeros to an axis until it has this size."""
    widths = [(0, 0)] * values.ndim
    widths[axis] = 0, size - values.shape[axis]
    return values if size == values.shape[axis] else jnp.pad(values, widths)

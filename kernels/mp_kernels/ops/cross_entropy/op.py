"""The ops behind `linear_cross_entropy`: the loss, and the loss together with its gradients."""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core import sharding
from mp_kernels.core.arrays import widened
from mp_kernels.core.gradient import CustomGradient, IgnoresShardings
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import (
    Avals,
    Batchable,
    Call,
    Composite,
    CustomShards,
    Dtypes,
    Named,
    Op,
    Shards,
    XlaTarget,
)
from mp_kernels.ops.cross_entropy import chunks, reference
from mp_kernels.ops.cross_entropy.reference import IGNORED, Loss
from mp_kernels.ops.matmul.op import Dot

_PARAMETERS = ("w", "bias", "dw", "dbias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LossOp(Batchable, Composite, CustomShards, IgnoresShardings):
    """What both ops share. They take `x`, `w`, `labels`, `weights` and optionally `bias`.

    Attributes:
        grouped: For each axis of `labels`, whether `w` and `bias` have that axis too. Only `vmap` adds those.
        w_axes: "dv" if `w` is `[width, vocabulary]`, and "vd" if it is the transpose.
        vocabulary_axes: In the op that one device runs, the mesh axes that split the vocabulary.
    """

    loss: Loss
    compute: np.dtype
    precision: Any
    chunk_size: int | None
    has_bias: bool
    grouped: tuple[bool, ...]
    w_axes: str
    vocabulary_axes: Axes = ()

    widenable: ClassVar[tuple[str, ...]] = ("w", "bias")

    @property
    def _token_labels(self) -> Axes:
        return tuple(f"t{axis}" for axis in range(len(self.grouped)))

    @property
    def _group_axes(self) -> list[int]:
        return [axis for axis, grouped in enumerate(self.grouped) if grouped]

    def _operand_labels(self) -> dict[str, Axes]:
        tokens = self._token_labels
        groups = tuple(tokens[axis] for axis in self._group_axes)
        operands = {"x": (*tokens, "d"), "w": (*groups, *self.w_axes), "labels": tokens, "weights": tokens}
        return operands | ({"bias": (*groups, "v")} if self.has_bias else {})

    def _labels(self, results: dict[str, Axes]) -> Labels:
        return Labels(
            self._operand_labels(), results, dict.fromkeys(results, Reduction.SUM), unsplittable=("d",)
        )

    def _with_new_axis(self, grouped: bool) -> tuple[Op, Collection[str]]:
        needs_axis = [name for name in self._operand_labels() if grouped or name not in _PARAMETERS]
        return dataclasses.replace(self, grouped=(grouped, *self.grouped)), needs_axis

    def _dot(self, suffix: str, labels: tuple[Any, Any, Any]) -> Dot:
        lhs, rhs, result = map(tuple, labels)
        name, dtypes = self.name.removesuffix("_bwd") + suffix, Dtypes(y=widened(self.compute))
        return Dot(
            name=name,
            out_dtypes=dtypes,
            lhs=lhs,
            rhs=rhs,
            result=result,
            compute=self.compute,
            precision=self.precision,
        )

    def _reference_losses(self, args: Named) -> jax.Array:
        labels, operands = args["labels"], self._operand_labels()
        dot = self._dot("", (operands["x"], operands["w"], (*self._token_labels, "v")))
        factors = {"lhs": jnp.where((labels == IGNORED)[..., None], 0, args["x"]), "rhs": args["w"]}
        if self.has_bias:
            dot, factors = dataclasses.replace(dot, bias=operands["bias"]), factors | {"bias": args["bias"]}
        logits = self.loss.capped(dot.reference(factors)["y"])
        return self.loss.of_rows(reference.row_sums(logits, reference.is_label(logits, labels)), labels)

    def _in_chunks(self, call: Call, args: Named, target: XlaTarget, gradients: Collection[str]) -> Named:
        """Flattens the token axes and runs the chunks, mapped over the axes that `w` shares with `labels`."""

        def product(suffix: str, a: jax.Array, b: jax.Array, labels: tuple[str, str, str]) -> jax.Array:
            return call(self._dot(suffix, labels), {"lhs": a, "rhs": b})["y"]

        size = self.chunk_size or chunks.default_size(target)
        one_pass = target.platform == "cuda" and target.single_device
        chunked = chunks.Chunked(
            self.loss, product, self.compute, self.w_axes, size, one_pass, self.vocabulary_axes
        )
        run = functools.partial(chunked.run, gradients=gradients)
        groups = self._group_axes
        leading = list(range(len(groups)))
        for _ in groups:
            run = jax.vmap(run)
        shape = jnp.moveaxis(args["labels"], groups, leading).shape

        def merged(values: jax.Array) -> jax.Array:
            values = jnp.moveaxis(values, groups, leading)
            return values.reshape(
                *shape[: len(groups)], math.prod(shape[len(groups) :]), *values.shape[len(shape) :]
            )

        def split(values: jax.Array) -> jax.Array:
            return jnp.moveaxis(values.reshape(*shape, *values.shape[len(groups) + 1 :]), leading, groups)

        results = run({name: arg if name in _PARAMETERS else merged(arg) for name, arg in args.items()})
        return {name: result if name in _PARAMETERS else split(result) for name, result in results.items()}

    def cast_operands(self, args: Named) -> Named:
        return args | {name: args[name].astype(self.compute) for name in ("x", "w")}

    def per_device(self, shards: Shards) -> Op:
        return dataclasses.replace(
            self, vocabulary_axes=shards.splitting("w", len(self._group_axes) + self.w_axes.index("v"))
        )

    def combine(self, partial: Named, shards: Shards, args: Named) -> Named:
        # The devices that share a vocabulary have already combined their losses.
        done = shards.splitting("w", len(self._group_axes) + self.w_axes.index("v"))
        pending = {
            name: tuple(a for a in shards.axes(name) if name == "dx" or a not in done) for name in partial
        }
        return {
            name: lax.psum(value, pending[name]) if pending[name] else value
            for name, value in partial.items()
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropy(_LossOp, CustomGradient):
    """`y` is the tokens' losses times their weights, summed over the last `summed` axes."""

    summed: int

    @property
    def _kept(self) -> int:
        return len(self.grouped) - self.summed

    def labels(self) -> Labels:
        return self._labels({"y": self._token_labels[: self._kept]})

    def _total(self, losses: jax.Array, weights: jax.Array) -> jax.Array:
        return (losses * weights).sum(range(self._kept, losses.ndim))

    def reference(self, args: Named) -> Named:
        return {"y": self._total(self._reference_losses(args), args["weights"])}

    def expand(self, call: Call, args: Named, target: XlaTarget) -> Named:
        return {"y": self._total(self._in_chunks(call, args, target, ())["losses"], args["weights"])}

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return self._with_new_axis(any(name in _PARAMETERS for name in mapped))

    def _with_gradients(self, call: Call, args: Named, wanted: Collection[str]) -> Named:
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(_LossOp)}
        names = ["losses", *(f"d{name}" for name in ("x", "w", "bias") if name in wanted)]
        own: dict[str, Any] = {
            "name": f"{self.name}_bwd",
            "out_dtypes": Dtypes(dict.fromkeys(names, self.out_dtypes["y"])),
        }
        return call(CrossEntropyGradient(**shared | own), args)

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        if not all(self.grouped[: self._kept]):
            # Several results share `w`, and their cotangents are not known yet. The logits are recomputed
            # then.
            return super().jvp(call, primals, tangents)
        # Each result has its own gradients, which the backward pass only has to scale. So they are computed
        # now, while each chunk's logits are at hand.
        results = self._with_gradients(call, primals, tangents)
        terms = []
        for name, tangent in tangents.items():
            gradient = results["losses" if name == "weights" else f"d{name}"]
            gradient = sharding.reshard_to_broadcast(gradient, jax.typeof(tangent))
            terms.append((gradient * tangent.astype(gradient.dtype)).sum(range(self._kept, tangent.ndim)))
        weights = sharding.reshard_to_broadcast(primals["weights"], jax.typeof(results["losses"]))
        return {"y": self._total(results["losses"], weights)}, {"y": functools.reduce(jnp.add, terms)}

    def gradient(self, call: Call, saved: Named, dy: jax.Array, wanted: Avals) -> Named:
        dy = lax.expand_dims(dy, range(dy.ndim, dy.ndim + self.summed))
        weights = saved["weights"] * sharding.reshard_to_broadcast(dy, jax.typeof(saved["weights"]))
        results = self._with_gradients(call, saved | {"weights": weights}, wanted)
        return {name: results["losses"] * dy if name == "weights" else results[f"d{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropyGradient(_LossOp):
    """Returns the tokens' unweighted `losses`, and any of `dx`, `dw` and `dbias` of their weighted sum."""

    @property
    def _gradients(self) -> list[str]:
        return [name for name in self.out_dtypes if name != "losses"]

    def labels(self) -> Labels:
        operands = self._operand_labels()
        return self._labels(
            {"losses": self._token_labels} | {name: operands[name[1:]] for name in self._gradients}
        )

    def reference(self, args: Named) -> Named:
        wide = {name[1:]: args[name[1:]].astype(self.out_dtypes[name]) for name in self._gradients}
        losses, pullback = jax.vjp(lambda wide: self._reference_losses(args | wide), wide)
        return {"losses": losses} | {
            f"d{name}": value for name, value in pullback(args["weights"])[0].items()
        }

    def expand(self, call: Call, args: Named, target: XlaTarget) -> Named:
        return self._in_chunks(call, args, target, self._gradients)

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return self._with_new_axis(any(name in _PARAMETERS for name in (*mapped, *self.out_dtypes)))

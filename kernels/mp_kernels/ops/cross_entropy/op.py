"""The ops behind `linear_cross_entropy`: the tokens' losses, and those together with their gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core import sharding
from mp_kernels.core.arrays import widened, without_half
from mp_kernels.core.gradient import CustomGradient, IgnoresShardings
from mp_kernels.core.labels import Axes, Labels, Reduction
from mp_kernels.core.op import (
    Avals,
    Call,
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
class _LossOp(IgnoresShardings):
    """What both ops share. They take `x`, `w`, `labels`, and optionally `bias` and `weights`.

    Each token has one value and one weight for each of `loss.terms`, along a last axis.

    Attributes:
        rounds_logits: True to store `x @ w` in the compute dtype, and False to keep it in f32.
        grouped: For each axis of `labels`, whether `w` and `bias` have that axis too. Only `vmap` adds those.
        w_axes: "dv" if `w` is `[width, vocabulary]`, and "vd" if it is the transpose.
        vocabulary_axes: In the op that one device runs, the mesh axes that split the vocabulary.
    """

    loss: Loss
    compute: np.dtype
    precision: Any
    chunk_size: int | None
    rounds_logits: bool
    has_bias: bool
    has_weights: bool
    grouped: tuple[bool, ...]
    w_axes: str
    vocabulary_axes: Axes = ()

    widenable: ClassVar[tuple[str, ...]] = ("w", "bias")
    has_products: ClassVar[bool] = True
    is_composite: ClassVar[bool] = True

    @property
    def _token_labels(self) -> Axes:
        return tuple(f"t{axis}" for axis in range(len(self.grouped)))

    @property
    def _group_axes(self) -> list[int]:
        return [axis for axis, grouped in enumerate(self.grouped) if grouped]

    def _operand_labels(self) -> dict[str, Axes]:
        tokens = self._token_labels
        groups = tuple(tokens[axis] for axis in self._group_axes)
        operands = {"x": (*tokens, "d"), "w": (*groups, *self.w_axes), "labels": tokens}
        operands |= {"weights": (*tokens, "k")} if self.has_weights else {}
        return operands | ({"bias": (*groups, "v")} if self.has_bias else {})

    def _labels(self, more: dict[str, Axes]) -> Labels:
        tokens = self._token_labels
        known = {"y": (*tokens, "k"), "argmax": tokens} | more
        results = {name: known[name] for name in self.out_dtypes}
        sums, sizes = dict.fromkeys(results, Reduction.SUM), {"k": len(self.loss.terms)}
        return Labels(self._operand_labels(), results, sums, unsplittable=("d",), sizes=sizes)

    def _with_new_axis(self, grouped: bool) -> tuple[Op, Collection[str]]:
        needs_axis = [name for name in self._operand_labels() if grouped or name not in _PARAMETERS]
        return dataclasses.replace(self, grouped=(grouped, *self.grouped)), needs_axis

    def _dot(self, suffix: str, labels: tuple[Any, Any, Any], dtype: np.dtype) -> Dot:
        lhs, rhs, result = map(tuple, labels)
        name, dtypes = self.name.removesuffix("_bwd") + suffix, Dtypes(y=dtype)
        return Dot(
            name=name,
            out_dtypes=dtypes,
            lhs=lhs,
            rhs=rhs,
            result=result,
            compute=self.compute,
            precision=self.precision,
        )

    def _per_token(self, args: Named) -> Named:
        labels, operands = args["labels"], self._operand_labels()
        dot = self._dot("", (operands["x"], operands["w"], (*self._token_labels, "v")), self.out_dtypes["y"])
        factors = {"lhs": jnp.where((labels == IGNORED)[..., None], 0, args["x"]), "rhs": args["w"]}
        if self.has_bias:
            dot, factors = dataclasses.replace(dot, bias=operands["bias"]), factors | {"bias": args["bias"]}
        values = self.loss.before_gain(dot.reference(factors)["y"])
        sums = reference.row_sums(self.loss, values, reference.is_label(values, labels))
        return {"y": self.loss.of_rows(sums, labels), "argmax": lax.argmax(values, labels.ndim, np.int32)}

    def _in_chunks(self, call: Call, args: Named, target: XlaTarget) -> Named:
        """Flattens the token axes and runs the chunks, mapped over the axes that `w` shares with `labels`."""

        def product(suffix: str, a: jax.Array, b: jax.Array, labels: Any, dtype: np.dtype) -> jax.Array:
            return call(self._dot(suffix, labels, dtype), {"lhs": a, "rhs": b})["y"]

        run: Callable[[Named], Named] = chunks.Chunked(
            loss=self.loss,
            call=call,
            product=product,
            compute=self.compute,
            stored=self.compute if self.rounds_logits else widened(self.compute),
            w_axes=self.w_axes,
            size=self.chunk_size,
            target=target,
            vocabulary_axes=self.vocabulary_axes,
            results=tuple(self.out_dtypes),
        ).run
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

    def casts(self) -> Mapping[str, np.dtype]:
        return dict.fromkeys(("x", "w"), self.compute)

    def in_f32(self) -> Self:
        compute = without_half(self.compute)
        return dataclasses.replace(super().in_f32(), compute=compute, precision=lax.Precision.HIGHEST)

    def may_pad(self, label: str) -> bool:
        # The padding gets logits of -inf, which only the mean over all classes would notice.
        return "uniform" not in self.loss.terms if label == "v" else super().may_pad(label)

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
    """Returns each token's terms as `y`, and optionally the `argmax` of its logits.

    With `weights`, it also returns `total`: the terms times their weights, summed over the last `summed` axes
    of the tokens. The gradient of `total` takes two more products, and that of `y` takes three.
    """

    summed: int = 0

    @property
    def _kept(self) -> int:
        return len(self.grouped) - self.summed

    def labels(self) -> Labels:
        return self._labels({"total": self._token_labels[: self._kept]})

    def _total(self, terms: jax.Array, weights: jax.Array) -> jax.Array:
        weights = sharding.reshard_to_broadcast(weights, jax.typeof(terms))
        return (terms * weights).sum(range(self._kept, terms.ndim))

    def _with_total(self, results: Named, args: Named) -> Named:
        total = {"total": self._total(results["y"], args["weights"])} if self.has_weights else {}
        return {name: (results | total)[name] for name in self.out_dtypes}

    def reference(self, args: Named) -> Named:
        return self._with_total(self._per_token(args), args)

    def expand(self, call: Call, args: Named, target: XlaTarget) -> Named:
        return self._with_total(self._in_chunks(call, args, target), args)

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return self._with_new_axis(any(name in _PARAMETERS for name in mapped))

    def _with_gradients(self, call: Call, args: Named, wanted: Collection[str]) -> Named:
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(_LossOp)}
        dtypes = {name: dtype for name, dtype in self.out_dtypes.items() if name != "total"}
        dtypes |= {f"d{name}": dtypes["y"] for name in ("x", "w", "bias") if name in wanted}
        own: dict[str, Any] = {"name": f"{self.name}_bwd", "out_dtypes": Dtypes(dtypes), "has_weights": True}
        return call(CrossEntropyGradient(**shared | own), args)

    def jvp(self, call: Call, primals: Named, tangents: Named) -> tuple[Named, Named]:
        moving = {name: tangent for name, tangent in tangents.items() if name != "weights"}
        # If each total has its own gradients, the backward pass only has to scale them. So they are computed
        # now, while each chunk's logits are at hand. Otherwise the backward pass computes the logits again.
        is_early = self.has_weights and bool(moving) and all(self.grouped[: self._kept])
        gradients = self._with_gradients(call, primals, moving) if is_early else {}
        results = self._with_total(gradients, primals) if is_early else call(self, primals)
        out = self.tangent(call, primals, results, moving) if moving else {}
        if not self.has_weights:
            return results, out
        parts = []
        if "weights" in tangents:
            # A token without weight may have an infinite loss, which a tangent of zero would turn into NaN.
            weights = sharding.reshard_to_broadcast(primals["weights"], jax.typeof(results["y"]))
            terms = jnp.where((weights == 0) & ~jnp.isfinite(results["y"]), 0, results["y"])
            parts.append(self._total(terms, tangents["weights"]))
        if moving and not is_early:
            parts.append(self._total(out["y"], primals["weights"]))
        for name, tangent in moving.items() if is_early else ():
            gradient = sharding.reshard_to_broadcast(gradients[f"d{name}"], jax.typeof(tangent))
            parts.append((gradient * tangent.astype(gradient.dtype)).sum(range(self._kept, tangent.ndim)))
        return results, out | {"total": functools.reduce(jnp.add, parts)}

    def gradient(self, call: Call, saved: Named, dy: jax.Array, wanted: Avals) -> Named:
        results = self._with_gradients(call, saved | {"weights": dy}, wanted)
        return {name: results[f"d{name}"] for name in wanted}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropyGradient(_LossOp):
    """Returns `y`, optionally `argmax`, and any of `dx`, `dw` and `dbias` of the sum of `y * weights`."""

    def labels(self) -> Labels:
        return self._labels({f"d{name}": own for name, own in self._operand_labels().items()})

    def reference(self, args: Named) -> Named:
        names = [name for name in ("x", "w", "bias") if f"d{name}" in self.out_dtypes]
        wide = {name: args[name].astype(self.out_dtypes[f"d{name}"]) for name in names}

        def terms(wide: Named) -> tuple[jax.Array, Named]:
            results = self._per_token(args | wide)
            return results["y"], results

        _, pullback, results = jax.vjp(terms, wide, has_aux=True)
        results |= {f"d{name}": value for name, value in pullback(args["weights"])[0].items()}
        return {name: results[name] for name in self.out_dtypes}

    def expand(self, call: Call, args: Named, target: XlaTarget) -> Named:
        return self._in_chunks(call, args, target)

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return self._with_new_axis(any(name in _PARAMETERS for name in (*mapped, *self.out_dtypes)))

"""Computes the tokens' terms, and the gradients if they are wanted, one chunk of tokens at a time."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core.arrays import F16, ceil_div, round_up, widened
from mp_kernels.core.op import Call, Dtypes, Named, XlaTarget
from mp_kernels.ops.cross_entropy.problem import ROW_MULTIPLE
from mp_kernels.ops.cross_entropy.reference import IGNORED, Loss, RowSums, Slopes
from mp_kernels.ops.cross_entropy.rows import Rows, padded

# Every chunk reads `w` twice and updates its f32 gradient, so an accelerator takes chunks as large as memory
# reasonably allows. A chunk's logits and their gradient get this many bytes,
_LEAST_BYTES = 2**30
# or for a large `w` this many bytes for each of its elements, which is a little over twice its gradient.
_BYTES_PER_WEIGHT = 9
# A CPU multiplies slowly enough for those passes not to matter.
_CPU_TOKENS = 256
# In f16, the logits' gradient is scaled until its largest possible value is just below this power of two.
_F16_EXPONENT = 15

# Multiplies two arrays, given a name suffix, the labels of both and of the result, and the result's dtype.
Product = Callable[[str, jax.Array, jax.Array, tuple[str, str, str], np.dtype], jax.Array]


@dataclasses.dataclass(frozen=True)
class Chunked:
    """The computation for `x[tokens, width]`, `labels[tokens]`, `w`, and any `bias` and `weights`.

    Attributes:
        loss: The options of the loss.
        call: Applies the op that takes the logits, and `product` runs the matrix products.
        compute: The dtype of the products' operands.
        stored: The dtype in which the logits are stored.
        w_axes: "dv" if `w` is `[width, vocabulary]`, and "vd" if it is the transpose.
        size: The most tokens in a chunk, or None to choose that from the sizes.
        vocabulary_axes: The mesh axes that split the vocabulary, inside a `shard_map`.
        results: The names of the results: "y" for the terms, and any of "argmax", "dx", "dw" and "dbias".
    """

    loss: Loss
    call: Call
    product: Product
    compute: np.dtype
    stored: np.dtype
    w_axes: str
    size: int | None
    target: XlaTarget
    vocabulary_axes: tuple[str, ...]
    results: Collection[str]

    def run(self, args: Named) -> Named:
        """The gradients are those of the sum of the terms times their weights."""
        axis = self.w_axes.index("v")
        classes = width = args["w"].shape[axis]
        if self.target.platform == "cuda" and self.target.single_device and isinstance(classes, int):
            # GEMMs and the kernel want aligned rows, and `w` is far cheaper to pad than the logits.
            width = round_up(classes, ROW_MULTIPLE)
        args = args | {"w": padded(args["w"].astype(self.compute), axis, width)}
        if "bias" in args:
            args["bias"] = padded(args["bias"].astype(widened(self.compute)), 0, width)
        results = self._in_chunks(args, classes)
        for name, own_axis in (("dw", axis), ("dbias", 0)):
            if name in results:
                results[name] = lax.slice_in_dim(results[name], 0, classes, axis=own_axis)
        return results

    def _default_size(self, w: jax.Array) -> Any:
        if self.target.platform == "cpu" or jax.export.is_symbolic_dim(w.size):
            return _CPU_TOKENS * self.target.devices
        bytes_per_token = w.shape[self.w_axes.index("v")] * (self.stored.itemsize + self.compute.itemsize)
        return max(max(_LEAST_BYTES, _BYTES_PER_WEIGHT * w.size) // bytes_per_token, 1) * self.target.devices

    def _in_chunks(self, args: Named, classes: int) -> Named:
        per_token = {name: args[name] for name in ("x", "labels", "weights") if name in args}
        tokens, most = args["labels"].shape[0], self.size or self._default_size(args["w"])
        if jax.export.is_symbolic_dim(tokens) or tokens <= most:
            rows, sums = self._chunk(args, classes)
            return rows | sums
        count = ceil_div(tokens, most)
        size = ceil_div(tokens, count)
        if self.size is None and self.target.platform != "cpu":
            size = round_up(size, ROW_MULTIPLE)  # The tokens are the contracted axis of the gradient of `w`.

        # Chunk j takes every `count`-th token, starting at j. If the tokens are split between devices, every
        # device then has its share of every chunk.
        def stacked(name: str, values: jax.Array) -> jax.Array:
            padding = [(0, count * size - tokens)] + [(0, 0)] * (values.ndim - 1)
            values = jnp.pad(values, padding, constant_values=IGNORED if name == "labels" else 0)
            return values.reshape(size, count, *values.shape[1:]).swapaxes(0, 1)

        def step(totals: Named, chunk: Named) -> tuple[Named, Named]:
            rows, sums = self._chunk(args | chunk, classes)
            return jax.tree.map(jnp.add, totals, sums), rows

        # The first chunk starts the sums, which saves writing zeros of the size of `w` and reading them back.
        chunks = {name: stacked(name, values) for name, values in per_token.items()}
        first, totals = self._chunk(args | {name: values[0] for name, values in chunks.items()}, classes)
        # The barrier makes the next chunk wait. XLA unrolls a loop of one step, and would overlap the two.
        later = {name: values[1:] for name, values in chunks.items()}
        first, totals, later = lax.optimization_barrier((first, totals, later))
        totals, rest = lax.scan(step, totals, later)
        rows = {name: jnp.concatenate([first[name][None], rest[name]]) for name in first}
        return totals | {
            name: values.swapaxes(0, 1).reshape(count * size, *values.shape[2:])[:tokens]
            for name, values in rows.items()
        }

    def _chunk(self, args: Named, classes: int) -> tuple[Named, Named]:
        """Returns the results that have a row for each token, and those that are sums over the tokens."""
        labels, w, wide = args["labels"], args["w"], widened(self.compute)
        x = jnp.where((labels == IGNORED)[:, None], 0, args["x"].astype(self.compute))
        operands = {"z": self.product("", x, w, ("td", self.w_axes, "tv"), self.stored), "labels": labels}
        operands |= {"bias": args["bias"]} if "bias" in args else {}
        dtypes, scale = {"argmax": np.dtype(np.int32)} if "argmax" in self.results else {}, 1
        if not {"dx", "dw", "dbias"}.isdisjoint(self.results):
            slopes = self.loss.slopes(args["weights"], labels)
            scale = self._f16_scale(slopes, operands, classes) if self.compute == F16 else 1
            operands["slopes"] = jnp.stack(slopes, -1) * scale
            dtypes |= {"dz": self.compute} | ({"dbias": wide} if "dbias" in self.results else {})
        row_sums, results = self._rows(operands, classes, dtypes)
        rows, sums = {"y": self.loss.of_rows(row_sums, labels)}, {}
        if "argmax" in self.results:
            rows["argmax"] = results["argmax"]
        if "dx" in self.results:
            rows["dx"] = self.product("_bwd", results["dz"], w, ("tv", self.w_axes, "td"), wide) * (1 / scale)
        if "dw" in self.results:
            sums["dw"] = self.product("_bwd", x, results["dz"], ("td", "tv", self.w_axes), wide) * (1 / scale)
        if "dbias" in self.results:
            sums["dbias"] = results["dbias"] * (1 / scale)
        return rows, sums

    def _rows(self, operands: Named, classes: int, dtypes: dict[str, np.dtype]) -> tuple[RowSums, Named]:
        op = Rows(
            name="cross_entropy_bwd" if "dz" in dtypes else "cross_entropy",
            out_dtypes=Dtypes({"sums": widened(self.compute)} | dtypes),
            loss=self.loss,
            classes=classes,
            operands=tuple(operands),
            on_a_mesh=not self.target.single_device,
        )
        if self.vocabulary_axes:
            results = op.in_jnp(operands, self.target.platform == "cuda", self.vocabulary_axes)
        else:
            results = self.call(op, operands)
        return RowSums(*jnp.unstack(results["sums"], axis=-1)), results

    def _f16_scale(self, slopes: Slopes, operands: Named, classes: int) -> Any:
        """A power of two that lifts the logits' gradient, which is far too small for f16, into its range."""
        softmax = slopes.base
        if "squared" in self.loss.terms:
            softmax += slopes.growth * self.loss.logsumexp(self._rows(operands, classes, {})[0])
        bound = (jnp.abs(softmax) + jnp.abs(slopes.label) + jnp.abs(slopes.uniform)) * self.loss.scale
        _, exponent = jnp.frexp(jnp.where(jnp.isfinite(bound), bound, 0).max(initial=0))
        return jnp.ldexp(jnp.ones((), bound.dtype), jnp.clip(_F16_EXPONENT - exponent, -126, 126))

"""Attention in jnp. It works on blocks of queries, and its backward pass recomputes their scores."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_kernels.core.arrays import ceil_div, rounded_product, widened
from mp_kernels.core.op import Dtypes, Named, XlaTarget
from mp_kernels.ops.attention.problem import (
    MASKED_SCORE,
    AttentionProblem,
    sum_like,
    without_padding,
    zero_beyond,
)
from mp_kernels.ops.matmul.op import Dot

# With a fixed number of queries in a block, memory grows linearly with the length of the sequence.
_BLOCK_QUERIES = 256
# The position of the queries' axis in each array that has one.
_QUERY_AXIS = {
    "query": 1,
    "y": 1,
    "dy": 1,
    "dquery": 1,
    "bias": 3,
    "mask": 3,
    "dropout_mask": 3,
    "query_segments": 1,
    "logsumexp": 3,
    "dbias": 3,
    "rows": 0,
}
_QUERY, _KEY, _SCORES = "btgrh", "bsgh", "bgrts"


class _Softmax(NamedTuple):
    weights: jax.Array
    logsumexp: jax.Array
    allowed: jax.Array | None  # where no mask has replaced the score
    cap_slope: jax.Array | None  # the derivative of the soft cap
    sink_weights: jax.Array | None


@dataclasses.dataclass(frozen=True)
class InJnp:
    """Without a `target`, all queries form one block, and the code can be differentiated."""

    problem: AttentionProblem
    precision: Any
    target: XlaTarget | None = None

    def forward(self, args: Named) -> Named:
        def block(args: Named) -> Named:
            softmax = self._softmax(args)
            y = self._product(_kept(softmax.weights, args), args["value"], _SCORES, _KEY, _QUERY)
            return {"y": self._rescaled(y).astype(self.problem.dtype), "logsumexp": softmax.logsumexp}

        results = self._over_blocks(block, without_padding(args, args))
        results["y"] = zero_beyond(results["y"], args.get("query_lengths"))
        # The backward pass here uses neither `y` nor `logsumexp`, so centering would gain it little.
        return results | ({"centered_key": args["key"]} if self.problem.centers_keys else {})

    def backward(self, args: Named) -> Named:
        args = {name: arg for name, arg in args.items() if name not in ("y", "logsumexp")}
        args = without_padding(args, args)
        if self.target is not None:
            # Without the barrier, XLA would reuse the scores of the forward pass, and so keep them.
            args["query"], args["dy"] = lax.optimization_barrier((args["query"], args["dy"]))
        return without_padding(self._over_blocks(self._backward_block, args), args)

    def _backward_block(self, args: Named) -> Named:
        weights, _, allowed, cap_slope, sink_weights = self._softmax(args)
        dy, results = args["dy"], {}
        if "dvalue" in self.problem.gradients:
            results["dvalue"] = self._rescaled(self._product(_kept(weights, args), dy, _SCORES, _QUERY, _KEY))
            if self.target is not None:
                # This frees the rounded weights before their gradient is computed, which lowers the peak.
                results, dy = lax.optimization_barrier((results, dy))
        dweights = self._rescaled(_kept(self._product(dy, args["value"], _QUERY, _KEY, _SCORES), args))
        mean = (weights * dweights).sum(-1, keepdims=True)
        dscores = weights * (dweights - mean)
        if allowed is not None:
            dscores = jnp.where(allowed, dscores, 0)
        if "dbias" in self.problem.gradients:
            results["dbias"] = sum_like(dscores, args["bias"])
        if sink_weights is not None:
            results["dsinks"] = -sum_like((sink_weights * mean).sum((3, 4)), args["sinks"])
        if cap_slope is not None:
            dscores *= cap_slope
        dquery = self._product(dscores, args["key"], _SCORES, _KEY, _QUERY) * self.problem.scale
        results |= {
            "dquery": dquery.astype(self.problem.dtype),
            "dkey": self._product(dscores, args["query"], _SCORES, _QUERY, _KEY) * self.problem.scale,
        }
        return {name: results[name] for name in self.problem.gradients}

    def _softmax(self, args: Named) -> _Softmax:
        scores = self._product(args["query"], args["key"], _QUERY, _KEY, _SCORES)
        scores = rounded_product(scores, self.problem.scale)
        allowed, padding = self.problem.allowed(args, args["rows"]), self.problem.padding(args)
        cap_slope = lowered = None
        if self.problem.adds_masks:
            lowered, allowed = allowed, None if padding is None else ~padding
        if (cap := self.problem.softcap) is not None:
            # A masked score may be NaN, which the derivative of the cap would pass on.
            bounded = jnp.tanh((scores if allowed is None else jnp.where(allowed, scores, 0)) / cap)
            scores, cap_slope = rounded_product(bounded, cap), (1 - bounded) * (1 + bounded)
        if "bias" in args:
            bias = args["bias"].astype(scores.dtype)
            ruled_out = bias == -jnp.inf if padding is None else (bias == -jnp.inf) | padding
            scores += jnp.where(ruled_out.all(-1, keepdims=True), MASKED_SCORE, bias)
        if lowered is not None:
            scores += jnp.where(lowered, 0, np.asarray(self.problem.masked_score, scores.dtype))
        elif allowed is not None:
            scores = jnp.where(allowed, scores, self.problem.masked_score)
        if padding is not None:
            scores = jnp.where(padding, -jnp.inf, scores)
        sinks = args["sinks"].astype(scores.dtype)[..., None, None] if "sinks" in args else None
        peak = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
        peak = lax.stop_gradient(peak if sinks is None else jnp.maximum(peak, sinks))
        exponentials = jnp.exp(scores - peak)
        total = exponentials.sum(-1, keepdims=True)
        sink_weights = None
        if sinks is None and self.problem.masked_score == -np.inf:
            total = jnp.where(total == 0, 1, total)  # A fully masked row has no weights.
        if sinks is not None:
            total += jnp.exp(sinks - peak)
            sink_weights = jnp.exp(sinks - peak) / total
        return _Softmax(
            exponentials / total, (peak + jnp.log(total))[..., 0], allowed, cap_slope, sink_weights
        )

    def _rescaled(self, values: jax.Array) -> jax.Array:
        """Makes up for the weights that dropout has removed."""
        return values / (1 - self.problem.dropout_rate) if self.problem.dropout_rate else values

    def _product(self, a: jax.Array, b: jax.Array, lhs: str, rhs: str, result: str) -> jax.Array:
        dot = Dot(
            name="attention",
            out_dtypes=Dtypes(y=widened(self.problem.dtype)),
            lhs=tuple(lhs),
            rhs=tuple(rhs),
            result=tuple(result),
            compute=self.problem.dtype,
            precision=self.precision,
        )
        factors = {"lhs": a, "rhs": b}
        return (dot.reference(factors) if self.target is None else dot.in_xla(factors, self.target))["y"]

    def _over_blocks(self, block: Callable[[Named], Named], args: Named) -> Named:
        """Applies `block` to each block of queries. Results without a query axis are added up."""
        queries = self.problem.queries
        args = args | {"rows": jnp.arange(queries, dtype=np.int32)}
        if self.target is None or jax.export.is_symbolic_dim(queries) or queries <= _BLOCK_QUERIES:
            return block(args)
        count = ceil_div(queries, _BLOCK_QUERIES)
        size = ceil_div(queries, count)

        def has_queries(name: str, values: Any) -> bool:
            return name in _QUERY_AXIS and values.shape[_QUERY_AXIS[name]] > 1

        # Block j takes every `count`-th query, starting at j. If the queries are split between devices, every
        # device then has its share of every block. Padded queries have a zero cotangent.
        def stacked(values: jax.Array, axis: int) -> jax.Array:
            values = jnp.pad(
                values, [(0, (count * size - queries) * (i == axis)) for i in range(values.ndim)]
            )
            return jnp.moveaxis(
                values.reshape(*values.shape[:axis], size, count, *values.shape[axis + 1 :]), axis + 1, 0
            )

        def joined(values: jax.Array, axis: int) -> jax.Array:
            return lax.slice_in_dim(
                lax.collapse(jnp.moveaxis(values, 0, axis + 1), axis, axis + 2), 0, queries, axis=axis
            )

        def step(totals: Named, own: Named) -> tuple[Named, Named]:
            results = block(args | own)
            return {name: total + results.pop(name) for name, total in totals.items()}, results

        blocks = {
            name: stacked(arg, _QUERY_AXIS[name]) for name, arg in args.items() if has_queries(name, arg)
        }
        summed = [name for name in self.problem.gradients if not has_queries(name, args[name[1:]])]
        zeros = {name: jnp.zeros_like(args[name[1:]], widened(self.problem.dtype)) for name in summed}
        totals, results = lax.scan(step, zeros, blocks)
        return totals | {name: joined(values, _QUERY_AXIS[name]) for name, values in results.items()}


def _kept(weights: jax.Array, args: Named) -> jax.Array:
    return jnp.where(args["dropout_mask"], weights, 0) if "dropout_mask" in args else weights

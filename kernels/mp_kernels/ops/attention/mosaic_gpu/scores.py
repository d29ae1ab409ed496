"""What every kernel does to a block of scores: the scale, the cap, the bias, the masks and dropout."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mp_kernels.backends.mosaic_gpu.common import load
from mp_kernels.core.arrays import F32
from mp_kernels.ops.attention.mosaic_gpu.operands import WORD
from mp_kernels.ops.attention.mosaic_gpu.products import LAYOUT
from mp_kernels.ops.attention.mosaic_gpu.tiles import LARGEST_BLOCK, ROWS
from mp_kernels.ops.attention.problem import AttentionProblem

LOWEST = float(np.finfo(np.float32).min)
PER_ROW = LAYOUT.reduce(1)
# Masks are built in strips of this many columns, which differ only by constants. With an index for every
# column, the compiler would keep all of those in registers throughout the loop.
_STRIP = 8
_LOG2_E = math.log2(math.e)

T = TypeVar("T")


def full(shape: tuple[int, ...], value: Any, dtype: Any = F32) -> jax.Array:
    """A block, or a value for each of its rows, that is filled with one scalar."""
    return plgpu.layout_cast(
        lax.broadcast(jnp.asarray(value, dtype), shape), LAYOUT if shape[1:] else PER_ROW
    )


def where(condition: jax.Array, values: jax.Array, otherwise: float) -> jax.Array:
    return lax.select(condition, values, full(values.shape, otherwise, values.dtype))


def spread(per_row: jax.Array, columns: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (ROWS, columns), (0,)), LAYOUT)


def length_of(problem: AttentionProblem, refs: Mapping[str, Any], side: str, batch: Any) -> Any:
    """The number of real rows of a sequence, where `side` is "query" or "key"."""
    if f"{side}_lengths" in refs:
        return refs[f"{side}_lengths"][batch]
    return problem.queries if side == "query" else problem.keys


class Units:
    """A scale that is a power of two commutes with rounding, so the exponential applies it at no cost."""

    def __init__(self, problem: AttentionProblem) -> None:
        is_last_step = problem.bias_shape is None and problem.softcap is None
        is_last_step &= not problem.bias_may_mask and not problem.adds_masks
        is_exact = 2.0**-20 <= problem.scale <= 1 and math.frexp(problem.scale)[0] == 0.5
        self.unit = problem.scale if is_last_step and is_exact else 1.0
        self.replaced = problem.replaced_score  # It is as low as it needs to be in either unit.

    def exp(self, difference: jax.Array) -> jax.Array:
        # The subtraction has come first. Fused with this product, it would miss a large maximum by a lot.
        return jnp.exp2(difference * (self.unit * _LOG2_E))

    def within_range(self, x: jax.Array) -> jax.Array:
        """Lowers what `from_natural` would overflow on. No score is higher than the result."""
        return jnp.minimum(x.astype(F32), np.float32(-LOWEST * self.unit))

    def from_natural(self, x: jax.Array) -> jax.Array:
        return x if self.unit == 1 else lax.select(x > self.replaced * self.unit, x * (1 / self.unit), x)

    def to_natural(self, x: jax.Array) -> jax.Array:
        return x if self.unit == 1 else lax.select(x > self.replaced, x * self.unit, x)


class Rows:
    """The 64 queries of one head that start at `row`."""

    def __init__(
        self, problem: AttentionProblem, refs: Mapping[str, Any], batch: Any, head: Any, row: Any
    ) -> None:
        self.problem, self.refs, self.batch, self.head, self.row = problem, refs, batch, head, row

    def leading(self, ref: Any) -> tuple[Any, Any]:
        """The batch and head index in an array that may be broadcast along either."""
        return self.batch if ref.shape[0] > 1 else 0, self.head if ref.shape[1] > 1 else 0

    def load(self, name: str) -> jax.Array:
        """Each row's value in an array `[batch, heads, queries, 1]`."""
        ref = self.refs[name]
        if ref.shape[2] == 1:
            return full((ROWS,), ref[(*self.leading(ref), 0, 0)], ref.dtype)
        return load(ref.at[(*self.leading(ref), pl.ds(self.row, ROWS), 0)], PER_ROW)

    def store(self, name: str, values: jax.Array, offset: Any = 0) -> None:
        self.refs[name][self.batch, self.head, pl.ds(offset + self.row, ROWS), 0] = values

    def are_real(self) -> jax.Array:
        positions = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)
        return positions < length_of(self.problem, self.refs, "query", self.batch) - self.row


class Scores(NamedTuple):
    values: jax.Array
    cap_slope: jax.Array | None
    allowed: jax.Array | None


class Block:
    """The scores of some rows against `columns` keys that start at `column`.

    Create it before the product that gives the scores, so that loading the dropout mask overlaps that.
    """

    def __init__(self, rows: Rows, column: Any, columns: int, is_partial: jax.Array) -> None:
        self.rows, self.column, self.columns, self.is_partial = rows, column, columns, is_partial
        self.problem, self.refs = rows.problem, rows.refs
        self._kept = self._words("dropout_mask") if "dropout_mask" in self.refs else None

    def bias(self) -> jax.Array | None:
        if "bias" not in self.refs:
            return None
        return jnp.maximum(self._load("bias").astype(F32), self._load("least_bias"))

    def with_scores(self, products: jax.Array, bias: jax.Array | None, use: Callable[[Scores], T]) -> T:
        """Returns `use(scores)`, given the products of queries and keys. A visible block tests no mask."""
        values, cap_slope = self._capped(products)
        if bias is not None:
            values += bias
        rules = self._rules()
        limits = self._limits()
        if not rules and not limits:
            return use(Scores(values, cap_slope, None))

        def masked() -> T:
            # Padding gets no weight even in a row whose other keys are all masked.
            result, tests = values, []
            for group, score in ((rules, self.problem.replaced_score), (limits, -math.inf)):
                if not group:
                    continue
                holds = functools.reduce(jnp.logical_and, [test() for test in group])
                if group is rules and self.problem.adds_masks:
                    result = lax.select(holds, result, result + score)
                else:
                    tests.append(holds)
                    result = where(holds, result, score)
            return use(Scores(result, cap_slope, functools.reduce(jnp.logical_and, tests) if tests else None))

        return lax.cond(self.is_partial, masked, lambda: use(Scores(values, cap_slope, None)))

    def dropped(self, values: jax.Array) -> jax.Array:
        """Zeroes the values whose weights dropout removes."""
        return values if self._kept is None else where(self._bits(self._kept), values, 0)

    def _capped(self, products: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        scale, cap = self.problem.scale, self.problem.softcap
        if cap is not None:
            bounded = _tanh(products * (scale / cap))
            return bounded * cap, 1 - bounded * bounded
        if Units(self.problem).unit == scale:
            return products, None
        # The assembler would fuse a bare product with the subtraction of the maximum, and skip its rounding.
        return products * scale if "bias" in self.refs else products * scale + 0.0, None

    def _rules(self) -> list[Callable[[], jax.Array]]:
        problem, (before, after) = self.problem, self.problem.reach

        def distance() -> jax.Array:
            """How far each key of the first strip lies ahead of each query."""
            return _iota(1) - _iota(0) + (self.column - self.rows.row)

        rules = []
        if before < problem.queries - 1:
            rules.append(lambda: self._compare(operator.ge, distance(), -before))
        if after < problem.keys - 1:
            rules.append(lambda: self._compare(operator.le, distance(), after))
        if "mask" in self.refs:
            rules.append(lambda: self._bits(self._words("mask")))
        if "key_segments" in self.refs:
            rules.append(lambda: self._load("query_segments") == self._load("key_segments"))
        return rules

    def _limits(self) -> list[Callable[[], jax.Array]]:
        def beyond(axis: int, side: str, first: Any) -> jax.Array:
            return _iota(axis) + (first - length_of(self.problem, self.refs, side, self.rows.batch))

        limits = []
        if "query_lengths" in self.refs or self.problem.queries % LARGEST_BLOCK:
            strips = self.columns // _STRIP
            limits.append(lambda: jnp.concatenate([beyond(0, "query", self.rows.row) < 0] * strips, 1))
        if "key_lengths" in self.refs or self.problem.keys % LARGEST_BLOCK:
            limits.append(lambda: self._compare(operator.lt, beyond(1, "key", self.column), 0))
        return limits

    def _compare(
        self, test: Callable[[Any, Any], jax.Array], first_strip: jax.Array, bound: int
    ) -> jax.Array:
        """`test(x, bound)` for an `x` that grows by one from each column to the next."""
        return jnp.concatenate([test(first_strip, bound - i) for i in range(0, self.columns, _STRIP)], 1)

    def _load(self, name: str) -> jax.Array:
        """This block of an array that broadcasts to the scores."""
        ref, shape = self.refs[name], (ROWS, self.columns)
        if ref.shape[3] == 1:
            return spread(self.rows.load(name), self.columns)
        leading, columns = self.rows.leading(ref), pl.ds(self.column, self.columns)
        if ref.shape[2] > 1:
            return load(ref.at[(*leading, pl.ds(self.rows.row, ROWS), columns)], LAYOUT)
        per_column = load(ref.at[(*leading, 0, columns)], LAYOUT.reduce(0))
        return plgpu.layout_cast(lax.broadcast_in_dim(per_column, shape, (1,)), LAYOUT)

    def _words(self, name: str) -> list[jax.Array]:
        """Each row's words of a packed mask."""
        ref = self.refs[name]

        def word(offset: int) -> jax.Array:
            index = lax.div(self.column, jnp.int32(WORD)) + offset if ref.shape[2] > 1 else 0
            if ref.shape[3] == 1:
                return full((ROWS,), ref[(*self.rows.leading(ref), index, 0)], ref.dtype)
            return load(ref.at[(*self.rows.leading(ref), index, pl.ds(self.rows.row, ROWS))], PER_ROW)

        return [word(offset) for offset in range(self.columns // WORD)]

    def _bits(self, words: list[jax.Array]) -> jax.Array:
        shifted = [spread(word, _STRIP) >> _iota(1) for word in words]
        return jnp.concatenate([x & (1 << i) != 0 for x in shifted for i in range(0, WORD, _STRIP)], 1)


def _iota(axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, _STRIP), axis, layout=LAYOUT)


def _tanh(x: jax.Array) -> jax.Array:
    """The hardware's tanh is good to 11 bits, and a cap multiplies its error. This is good to about 18."""
    square = x * x
    near_zero = x + x * square * (square * (2 / 15) - 1 / 3)
    root = lax.rsqrt(jnp.exp2(x * (2 * _LOG2_E)) + 1)
    return lax.select(square < 1 / 64, near_zero, 1 - 2 * root * root)

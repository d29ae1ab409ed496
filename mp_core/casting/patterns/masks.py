"""Sorts a mask's conditions into the forms that attention takes without an array of all the scores."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mp_core.casting.patterns.conditions import Condition
from mp_core.casting.patterns.graph import Value
from mp_core.casting.patterns.regrouping import Regrouping
from mp_core.casting.patterns.terms import Read, Term, term_of

# The label of the axis that the softmax runs over.
KEYS = "keys"


class Band(NamedTuple):
    """A query sees this many keys before and after its own position."""

    before: int
    after: int


@dataclasses.dataclass(frozen=True)
class Masks:
    """All the arrays that these parts give have the axes `[batch, heads, repeats, queries, keys]`.

    Attributes:
        segments: The ids of the queries and of the keys, which must be equal.
        of_queries: Conditions on the queries alone. They become segment ids, because together with a
            condition on the keys they would need a value for every score.
        others: The remaining conditions.
    """

    band: Band | None
    segments: tuple[Term, Term] | None
    shares_segments: bool
    of_queries: Sequence[Condition]
    others: Sequence[Condition]

    @property
    def terms(self) -> list[Term]:
        return [*(self.segments or ()), *(x.term for x in (*self.of_queries, *self.others))]

    def may_hide_a_row(self, queries: Any, keys: Any) -> bool:
        return bool(self.terms) or (self.band is not None and queries - self.band.before > keys)

    def options(self, queries: Any, keys: Any) -> dict[str, Any]:
        """The arguments of `dot_product_attention` that stand for the band."""
        if self.band is None:
            return {"is_causal": False}
        is_window = self.band.before < queries - 1 or 0 < self.band.after < keys - 1
        return {"is_causal": self.band.after == 0, "local_window_size": self.band if is_window else None}

    def segment_ids(self, read: Read, batch: Any, queries: Any, keys: Any) -> Any:
        """That argument of `dot_product_attention`."""
        is_real = all_of(self.of_queries, read)
        if self.segments is not None:
            query_ids, key_ids = (ids.compute(read).astype(np.int32) for ids in self.segments)
            if is_real is not None:
                query_ids = jnp.where(is_real, query_ids, _unused_id(key_ids))
        elif is_real is not None:
            query_ids, key_ids = (~is_real).astype(np.int32), jnp.zeros((1,) * 5, np.int32)
        else:
            return None
        query_ids = jnp.broadcast_to(query_ids[:, 0, 0, :, 0], (batch, queries))
        if self.shares_segments and is_real is None:
            return query_ids
        return query_ids, jnp.broadcast_to(key_ids[:, 0, 0, 0], (batch, keys))

    def allowed(self, read: Read, queries: Any, keys: Any) -> jax.Array:
        """The whole mask. It is meant for reductions, in which XLA does not store it."""
        rules = [jnp.ones((1,) * 5, bool), *(x.compute(read) for x in (*self.of_queries, *self.others))]
        if self.segments is not None:
            rules.append(self.segments[0].compute(read) == self.segments[1].compute(read))
        if self.band is not None:
            rows, columns = (jax.lax.broadcasted_iota(np.int32, (1, 1, 1, queries, keys), i) for i in (3, 4))
            rules.append((rows - columns <= self.band.before) & (columns - rows <= self.band.after))
        return functools.reduce(jnp.logical_and, rules)


def all_of(conditions: Iterable[Condition], read: Read) -> jax.Array | None:
    arrays = [condition.compute(read) for condition in conditions]
    return functools.reduce(jnp.logical_and, arrays, jnp.ones((1,) * 5, bool)) if arrays else None


def _unused_id(key_ids: jax.Array) -> jax.Array:
    """For each sequence, an id that none of its keys has. There are more candidates than keys."""
    candidates = jax.lax.broadcasted_iota(np.int32, (1, 1, 1, key_ids.shape[4] + 1, 1), 3)
    return (candidates == key_ids).any(4, keepdims=True).argmin(3, keepdims=True).astype(np.int32)


def sort(
    conditions: Iterable[Condition],
    queries: str | None,
    heads: Collection[str | None],
    regrouping: Regrouping,
) -> Masks:
    def varies(term: Term) -> set[str]:
        return set(regrouping.flat(term.labels)) & {queries, KEYS, *heads}

    band, segments, others = None, None, []
    for condition in dict.fromkeys(conditions):
        sides = sorted(_compared_ids(condition), key=lambda ids: KEYS in ids.labels)
        if (found := _band(condition, queries)) is not None:
            band = Band(*map(min, found, band or found))
        elif segments is None and [varies(ids) for ids in sides] == [{queries}, {KEYS}]:
            segments = sides[0], sides[1]
        else:
            others.append(condition)
    of_queries = [x for x in others if varies(x.term) == {queries}]
    rest = {label for x in others if x not in of_queries for label in varies(x.term)}
    if queries in rest or KEYS not in rest:
        of_queries = []
    shares = segments is not None and segments[0].value == _as_queries(segments[1].value, queries)
    return Masks(band, segments, shares, of_queries, [x for x in others if x not in of_queries])


def _as_queries(ids: Value, queries: str | None) -> Value:
    return Value(ids.node, tuple(queries if label == KEYS else label for label in ids.labels))


def _compared_ids(condition: Condition) -> list[Term]:
    """The two sides of a condition that says that integers of at most 32 bits are equal."""
    value = condition.term.value
    if value.name not in ("eq", "ne") or condition.true != (value.name == "eq"):
        return []
    dtype = value.node.operands[0].aval.dtype
    return (
        list(filter(None, map(term_of, value.operands))) if dtype.kind in "iu" and dtype.itemsize <= 4 else []
    )


def _band(condition: Condition, queries: str | None) -> Band | None:
    """Recognizes a constant matrix that holds on the main diagonal and on some of its neighbors."""
    value = condition.term.value
    if queries not in value.labels or KEYS not in value.labels or (static := value.node.static) is None:
        return None
    varying = [label for label, size in zip(value.labels, static.shape, strict=True) if size != 1]
    if varying not in ([queries, KEYS], [KEYS, queries]):
        return None
    matrix = static.squeeze() == condition.true
    matrix = matrix if varying[1] == KEYS else matrix.T
    band = Band(int(matrix[:, 0].sum()) - 1, int(matrix[0].sum()) - 1)
    has_no_gap = matrix[0, 0] and matrix[: band.before + 1, 0].all() and matrix[0, : band.after + 1].all()
    return band if has_no_gap and np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]) else None

"""Attention as all its implementations see it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.core import sharding
from mp_kernels.core.family import Problem
from mp_kernels.core.op import Named

# In f32, adding a bias below this erases the score, so a row of equal such values attends to all keys alike.
ERASES_SCORES = -(2.0**28)
# The score of a masked key, as in `jax.nn`. It is finite, so a fully masked row attends to every key.
MASKED_SCORE = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))
# Up to this many queries count as decoding.
FEW_QUERIES = 32
# The lengths that apply to each array. The saved `y` is zero beyond them already.
_LENGTHS = {
    **dict.fromkeys(("query", "dy", "dquery"), "query_lengths"),
    **dict.fromkeys(("key", "value", "dkey", "dvalue"), "key_lengths"),
}


@dataclasses.dataclass(frozen=True)
class AttentionProblem(Problem):
    """Attention, or with `gradients` its backward pass. `operands` names the arrays in the order of a launch.

    `query` is `[batch, queries, groups, repeats, head_dim]`, where each group of query heads shares one head
    of `key`, which is `[batch, keys, groups, head_dim]`. `y`, `dy` and `value` are alike, but end in
    `value_dim`. `query_lengths` and `key_lengths` are `[batch]`, `query_segments` is `[batch, queries]`,
    `key_segments` is `[batch, keys]`, and `sinks` is `[batch or 1, groups, repeats]`. `bias`, `mask` and
    `dropout_mask` broadcast to the scores, `[batch, groups, repeats, queries, keys]`.

    The forward pass returns `y` and `logsumexp[batch, groups, repeats, queries]`. If `centers_keys` is set,
    it may subtract one vector from all the keys of a head, and it also returns the keys that it has used.

    Attributes:
        masked_score: Replaces the scores that a mask removes.
        bias_may_mask: Whether the bias may be as low as `masked_score`.
        adds_masks: Whether `masked_score` is added to those scores instead, which then keep their gradient.
            That matters in a row whose keys are all masked.
        shares_segments: Whether `query_segments` and `key_segments` are the same array.
        has_wide_segments: Whether they have 64 bits.
        bias_shape, mask_shape, dropout_shape: That operand's sizes as `[batch, heads, queries, keys]`, with 1
            where it is broadcast, or None if it is absent.
    """

    batch: int
    queries: int
    keys: int
    groups: int
    repeats: int
    head_dim: int
    value_dim: int
    dtype: np.dtype
    scale: float
    is_causal: bool
    window: tuple[int, int] | None
    masked_score: float
    operands: tuple[str, ...]
    gradients: tuple[str, ...] = ()
    softcap: float | None = None
    dropout_rate: float = 0.0
    bias_shape: tuple[int, ...] | None = None
    mask_shape: tuple[int, ...] | None = None
    dropout_shape: tuple[int, ...] | None = None
    bias_may_mask: bool = False
    adds_masks: bool = False
    shares_segments: bool = False
    has_wide_segments: bool = False
    centers_keys: bool = False

    @property
    def heads(self) -> int:
        return self.groups * self.repeats

    @property
    def has_bias_or_mask(self) -> bool:
        return self.bias_shape is not None or self.mask_shape is not None

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys before and after its own position a query may attend to."""
        before, after = self.window or (self.queries, self.keys)
        return min(before, self.queries), 0 if self.is_causal else min(after, self.keys)

    @property
    def replaced_score(self) -> float:
        """The score that a kernel gives a masked key. Unless the bias competes, it loses to any real one."""
        is_exact = self.bias_may_mask or self.adds_masks
        return self.masked_score if is_exact else min(self.masked_score, MASKED_SCORE)

    def array_shapes(self) -> list[tuple[int, ...]]:
        width = max(self.head_dim, self.value_dim)
        return [(self.batch, self.queries, self.heads, width), (self.batch, self.keys, self.groups, width)]

    def array_dtypes(self) -> list[np.dtype]:
        return [self.dtype]

    def allowed(self, args: Named, rows: jax.Array) -> jax.Array | None:
        """Which keys the queries at the positions `rows` may attend to, or None for all of them."""
        rows, columns = (
            rows.reshape(1, 1, 1, -1, 1),
            jnp.arange(self.keys, dtype=np.int32).reshape(1, 1, 1, 1, -1),
        )
        rules = [args["mask"]] if "mask" in args else []
        if self.is_causal:
            rules.append(columns <= rows)
        if self.window is not None:
            rules.append((rows - columns <= self.window[0]) & (columns - rows <= self.window[1]))
        if "query_segments" in args:
            rules.append(
                args["query_segments"][:, None, None, :, None] == args["key_segments"][:, None, None, None]
            )
        if "key_lengths" in args:
            rules.append(columns < args["key_lengths"].reshape(-1, 1, 1, 1, 1))
        allowed = None
        for rule in rules:
            allowed = rule if allowed is None else allowed & rule
        return allowed

    def padding(self, args: Named) -> jax.Array | None:
        """Which keys get no weight even in a fully masked row, in the shape of the scores, or None for none.

        They are those beyond the length. A softmax needs some key, so an empty sequence keeps all of its
        keys, and its result is zero because its values are.
        """
        if "key_lengths" not in args:
            return None
        lengths = args["key_lengths"].reshape(-1, 1, 1, 1, 1)
        return (jnp.arange(self.keys, dtype=np.int32).reshape(1, 1, 1, 1, -1) >= lengths) & (lengths > 0)


def without_padding(arrays: Named, args: Named) -> Named:
    """Zeroes `arrays` beyond the lengths in `args`. A weight of zero would not stop a NaN there."""
    return {
        name: zero_beyond(values, args.get(_LENGTHS[name])) if name in _LENGTHS else values
        for name, values in arrays.items()
    }


def zero_beyond(values: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeroes the positions of `values[batch, length, ...]` that lie beyond each sequence's end."""
    if lengths is None:
        return values
    is_real = jnp.arange(values.shape[1], dtype=np.int32)[None] < lengths[:, None]
    is_real = jax.lax.expand_dims(is_real, range(2, values.ndim))
    return jnp.where(sharding.reshard_to_broadcast(is_real, jax.typeof(values)), values, 0)


def sum_like(gradient: jax.Array, operand: jax.Array) -> jax.Array:
    """Sums a gradient over the axes that its operand is broadcast along."""
    return gradient.sum([axis for axis, size in enumerate(operand.shape) if size == 1], keepdims=True)

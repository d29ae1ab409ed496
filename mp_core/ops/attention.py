"""`dot_product_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mp_core.ops import arguments
from mp_core.ops.eager import jitted_when_eager
from mp_core.policy import PolicyLike
from mp_core.scope import Backend, resolve_backend
from mp_kernels.core import sharding
from mp_kernels.core.arrays import widened
from mp_kernels.core.errors import describe
from mp_kernels.core.labels import Axes
from mp_kernels.core.op import Dtypes
from mp_kernels.ops.attention.op import AXES, Attention
from mp_kernels.ops.attention.problem import MASKED_SCORE, zero_beyond
from mp_kernels.runtime.primitive import call

_NAME = "dot_product_attention"
_BATCH = ("b0",)


@jitted_when_eager(
    *("query", "key", "value", "bias", "mask"),
    *("query_seq_lengths", "key_value_seq_lengths", "segment_ids", "sinks", "dropout_mask"),
)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_mask: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Computes softmax attention as `jax.nn.dot_product_attention` does, without keeping the scores.

    The operands are cast to the compute dtype, and the scores and the softmax are f32. The steps are, in
    order: the scale, the soft cap, the bias, the masks, the softmax with its sinks, dropout, and the product
    with the values. On a GPU it runs on cuDNN or on our own flash attention, and on a TPU on JAX's splash
    attention. Whatever those don't take runs in jnp, on blocks of queries.

    Args:
        query: `[batch, queries, heads, head_dim]`. The batch axis may be left out, in all three operands.
        key: `[batch, keys, key_heads, head_dim]`, where `key_heads` divides `heads`.
        value: `[batch, keys, key_heads, value_dim]`.
        bias: Added to the scores. It must broadcast to `[batch, heads, queries, keys]`.
        mask: Booleans that broadcast likewise, and are True where a query may attend to a key.
        scale: The factor of the scores. The default is `head_dim ** -0.5`.
        is_causal: Whether query `i` attends only to keys up to `i`.
        query_seq_lengths: The number of real queries in each sequence, `[batch]`. The rest give zeros,
            whatever they hold.
        key_value_seq_lengths: The number of real keys in each sequence, `[batch]`. The other keys and
            their values have no effect, even if they are NaN. A sequence without keys gives zeros.
        local_window_size: How many keys before and after its own position a query attends to: a pair, or one
            number for both.
        segment_ids: Integers `[batch, length]`, or a pair of such arrays for the queries and the keys. A
            query attends only to keys with its own id. The ids need not be sorted.
        softcap: A positive number `c`, which replaces the scaled scores with `c * tanh(scores / c)`.
        sinks: `[heads]`. Each is one more logit in every softmax of its head, and has a value of zero.
        dropout_mask: Booleans that broadcast to `[batch, heads, queries, keys]`, and are True where a weight
            is kept.
        dropout_rate: The rate that `dropout_mask` was drawn with. Kept weights are divided by
            `1 - dropout_rate`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: "cudnn", "mosaic_gpu", "mosaic_tpu" or "jnp" to require that implementation. The default
            comes from `use_backend`, or is "auto".
        interpret: True to run a Mosaic backend in its interpreter. cuDNN has none.

    Returns:
        `[batch, queries, heads, value_dim]`, in the policy's output dtype, or without a policy in the
        operands' dtype. A row whose keys are all masked is finite.

    Raises:
        TypeError: If an operand has the wrong kind of dtype, or an option has the wrong type.
        ValueError: If the shapes do not fit together, if an option is out of range, or if there is a
            dropout rate without a mask.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> zeros, value = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 6.0]).reshape(1, 3, 1, 1)
        >>> mp.dot_product_attention(zeros, zeros, value, is_causal=True, policy="c=bf16").ravel().tolist()
        [2.0, 3.0, 4.0]
    """
    return attention(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
        softcap=softcap,
        sinks=sinks,
        dropout_mask=dropout_mask,
        dropout_rate=dropout_rate,
        policy=policy,
        backend=backend,
        interpret=interpret,
    )


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    *,
    scale: float | None,
    is_causal: bool,
    policy: PolicyLike | None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_mask: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    backend: Backend | None = None,
    interpret: bool | None = None,
    masked_score: float | None = None,
    bias_may_mask: bool = False,
    adds_masks: bool = False,
) -> jax.Array:
    """`dot_product_attention`, in which `autocast` can set the score that replaces a masked one.

    `bias_may_mask` says that the bias may be as low as that score, as an additive padding mask is. With
    `adds_masks`, that number is added to a masked score, and does not replace it.
    """
    given = {"query": query, "key": key, "value": value}
    q, k, v = (arguments.floating_array(_NAME, name, x) for name, x in given.items())
    _check_shapes(q, k, v)
    arguments.one_of(_NAME, "is_causal", is_causal, (False, True))
    compute, out = arguments.policy_dtypes(_NAME, policy, q, k, v)
    shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = (jax.lax.expand_dims(x, range(4 - x.ndim)) for x in (q, k, v))
    given_lengths = {
        "query_lengths": ("query_seq_lengths", query_seq_lengths),
        "key_lengths": ("key_value_seq_lengths", key_value_seq_lengths),
    }
    lengths = {
        own: _lengths(name, x, q.shape[0]) for own, (name, x) in given_lengths.items() if x is not None
    }
    if isinstance(scale, jax.core.Tracer) and not scale.ndim:
        # The scale's gradient is a sum over the queries, which the padded ones must stay out of.
        q = zero_beyond(q, lengths.get("query_lengths"))
        q, scale = q.astype(widened(q.dtype)) * scale.astype(widened(q.dtype)), 1.0
    q, k, v = (x.astype(compute) for x in (q, k, v))
    k, v = _split_like_query(k, q), _split_like_query(v, q)
    batch, queries, heads, head_dim = q.shape
    groups = k.shape[2]

    operands: dict[str, tuple[jax.Array, Axes]] = {
        "query": (_split_heads(q, 2, groups), _BATCH + AXES["query"]),
        "key": (k, _BATCH + AXES["key"]),
        "value": (v, _BATCH + AXES["value"]),
    }
    scores = (batch, heads, queries, k.shape[1])
    if bias is not None:
        operands["bias"] = _against_scores(
            "bias", arguments.floating_array(_NAME, "bias", bias), scores, groups
        )
    if mask is not None:
        advice = "Pass `mask != 0` for a mask of ones and zeros, or pass an additive mask as bias."
        operands["mask"] = _against_scores("mask", _booleans("mask", mask, advice), scores, groups)
    if dropout_mask is not None:
        kept = _booleans("dropout_mask", dropout_mask, "It is True where a weight is kept.")
        operands["dropout_mask"] = _against_scores("dropout_mask", kept, scores, groups)
    if sinks is not None:
        operands["sinks"] = _split_heads(_sinks(sinks, heads), 0, groups), AXES["sinks"]
    if segment_ids is not None:
        both = _segments(segment_ids, batch, queries, k.shape[1], has_batch_axis=len(shape) == 4)
        operands |= {name: (ids, _BATCH + AXES[name]) for name, ids in both.items()}
    operands |= {name: (values, _BATCH) for name, values in lengths.items()}
    op = Attention(
        name=_NAME,
        out_dtypes=Dtypes(y=compute, logsumexp=widened(compute)),
        batch=_BATCH,
        operands=tuple((name, labels) for name, (_, labels) in operands.items()),
        scale=max(head_dim, 1) ** -0.5 if scale is None else arguments.static_number(_NAME, "scale", scale),
        is_causal=bool(is_causal),
        window=_window(local_window_size),
        masked_score=MASKED_SCORE if masked_score is None else masked_score,
        bias_may_mask=bias_may_mask,
        adds_masks=adds_masks,
        softcap=arguments.softcap(_NAME, softcap),
        dropout_rate=_dropout_rate(dropout_rate, dropout_mask is not None, scores),
        shares_segments=segment_ids is not None and not isinstance(segment_ids, tuple | list),
        precision=arguments.precision_for(_NAME, None, compute),
    )
    arrays = {name: array for name, (array, _) in operands.items()}
    y = call(op, resolve_backend(_NAME, backend, interpret), arrays)["y"]
    if sharding.explicit_spec(jax.typeof(q)) is not None:
        y = y.reshape((*q.shape[:3], shape[-1]), out_sharding=jax.typeof(q).sharding)
    return y.reshape(shape).astype(out)


def _check_shapes(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    def error(rule: str) -> ValueError:
        given = f"query is {describe(query)}, key is {describe(key)} and value is {describe(value)}"
        return ValueError(f"{_NAME}: {rule}, but {given}.")

    if any(x.ndim not in (3, 4) for x in (query, key, value)):
        raise error(
            "query, key and value must be [batch, length, heads, head_dim] or [length, heads, head_dim]"
        )
    q, k, v = ((1, *x.shape)[-4:] for x in (query, key, value))
    if k[:3] != v[:3]:
        raise error("value must have the shape of key, except for its head size")
    if (q[0], q[3]) != (k[0], k[3]):
        raise error("query and key must have the same batch size and head size")
    if k[2] == 0 or q[2] % k[2]:
        raise error("the number of query heads must be a multiple of the number of key heads")


def _split_like_query(x: jax.Array, query: jax.Array) -> jax.Array:
    """Repeats the key heads if they are too few to be split between as many devices as the query heads."""
    aval = jax.typeof(query)
    devices = sharding.device_count(sharding.spec_of(aval.sharding.spec, 4)[2], aval.sharding.mesh.shape)
    if x.shape[2] % devices == 0:
        return x
    heads = np.lcm(x.shape[2], devices).item()
    repeated = jnp.broadcast_to(x[:, :, :, None], (*x.shape[:3], heads // x.shape[2], x.shape[3]))
    return jax.lax.collapse(repeated, 2, 4)


def _split_heads(x: jax.Array, axis: int, groups: int) -> jax.Array:
    """Splits an axis of query heads into the key heads and the query heads that share each."""
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    aval = jax.typeof(x)
    if sharding.explicit_spec(aval) is None:
        return x.reshape(shape)
    spec = sharding.spec_of(aval.sharding.spec, x.ndim)
    divides = groups % sharding.device_count(spec[axis], aval.sharding.mesh.shape) == 0
    split = sharding.partition_spec((*spec[:axis], spec[axis] * divides, (), *spec[axis + 1 :]))
    return x.reshape(shape, out_sharding=aval.sharding.update(spec=split))


def _against_scores(name: str, x: jax.Array, scores: tuple[int, ...], groups: int) -> tuple[jax.Array, Axes]:
    """Returns a bias or a mask without the axes that it is broadcast along, and the labels of the others."""
    if x.ndim > 4 or any(
        size not in (1, full) for size, full in zip(x.shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(
            f"{_NAME}: {name} must broadcast to [batch, heads, queries, keys], which is {list(scores)}, "
            f"but it is {describe(x)}."
        )
    x = jax.lax.expand_dims(x, range(4 - x.ndim))
    x = _split_heads(x, 1, 1 if x.shape[1] == 1 else groups)
    labels = tuple(label for label, size in zip(_BATCH + AXES["bias"], x.shape, strict=True) if size != 1)
    return jax.lax.squeeze(x, [axis for axis, size in enumerate(x.shape) if size == 1]), labels


def _lengths(name: str, value: Any, batch: int) -> jax.Array:
    lengths = arguments.integer_array(
        _NAME, name, jnp.asarray(value) if isinstance(value, list | tuple) else value
    )
    if lengths.shape != (batch,):
        raise ValueError(
            f"{_NAME}: {name} must have the batch's shape, ({batch},), but it is {describe(lengths)}."
        )
    return lengths.astype(np.int32)


def _booleans(name: str, value: Any, advice: str) -> jax.Array:
    values = arguments.array(_NAME, name, value)
    if values.dtype != np.bool_:
        raise TypeError(f"{_NAME}: {name} must be boolean, but it is {describe(values)}. {advice}")
    return values


def _sinks(value: Any, heads: int) -> jax.Array:
    sinks = arguments.floating_array(_NAME, "sinks", value)
    if sinks.shape != (heads,):
        raise ValueError(
            f"{_NAME}: sinks must have one logit for each query head, ({heads},), but it is "
            f"{describe(sinks)}."
        )
    return sinks


def _segments(value: Any, batch: int, queries: int, keys: int, has_batch_axis: bool) -> dict[str, jax.Array]:
    is_pair = isinstance(value, tuple | list)
    if is_pair and len(value) != 2:
        raise ValueError(
            f"{_NAME}: segment_ids must be an array or a pair of arrays, but it is a {type(value).__name__} "
            f"of length {len(value)}."
        )
    both = [arguments.integer_array(_NAME, "segment_ids", ids) for ids in (value if is_pair else [value] * 2)]
    for ids, length, side in zip(both, (queries, keys), ("queries", "keys"), strict=True):
        if ids.shape != (batch, length) and (has_batch_axis or ids.shape != (length,)):
            advice = "" if is_pair or queries == keys else " Pass a pair: the queries' ids and the keys' ids."
            raise ValueError(
                f"{_NAME}: segment_ids must be [batch, {side}], which is {[batch, length]}, but it is "
                f"{describe(ids)}.{advice}"
            )
    dtype = np.int64 if any(ids.dtype.itemsize > 4 for ids in both) else np.int32
    query_ids, key_ids = (jax.lax.expand_dims(ids, range(2 - ids.ndim)).astype(dtype) for ids in both)
    return {"query_segments": query_ids, "key_segments": key_ids}


def _dropout_rate(value: Any, has_mask: bool, scores: tuple[int, ...]) -> float:
    rate = arguments.static_number(_NAME, "dropout_rate", value)
    if not 0 <= rate < 1:
        raise ValueError(f"{_NAME}: dropout_rate must be at least 0 and less than 1, not {value!r}.")
    if rate and not has_mask:
        raise ValueError(
            f"{_NAME}: dropout_rate is {rate:g}, but there is no dropout_mask. Draw one: "
            f"dropout_mask=jax.random.bernoulli(rng, 1 - {rate:g}, {scores})."
        )
    return rate


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(
            f"{_NAME}: local_window_size must be a number or a pair (left, right), not {size!r}."
        )
    most = np.iinfo(np.int32).max
    left, right = (
        min(arguments.static_integer(_NAME, "local_window_size", side, least=0), most) for side in sides
    )
    return left, right

"""The ways in which models write norms and attention."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

from tests.support.fusion import arrays

# All axes have the same length, so that taking one for another cannot fail on a shape.
NORM_ARGS = arrays((8, 8, 8), 8, 8)
EPS = 0.1  # This is large enough for a misplaced eps to show.


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def rms(x, g):
    return x * lax.rsqrt(mean(x * x) + EPS) * g


def haiku(layer):
    return lambda x, g, b: hk.transform(lambda x: layer()(x)).apply({"n": {"scale": g, "offset": b}}, None, x)


def equinox(layer):
    def apply(x, g, b):
        own = eqx.tree_at(lambda m: (m.weight, m.bias), layer(8, eps=EPS), (g, b))
        return jax.vmap(jax.vmap(own))(x)

    return apply


def linen(layer):
    return lambda x, g, b: layer.apply({"params": {"scale": g, "bias": b}}, x)


RMS_NORMS = {
    "x * x and rsqrt": lambda x, g, b: rms(x, g),
    "square and sqrt": lambda x, g, b: g * (x / jnp.sqrt(EPS + jnp.square(x).mean(-1)[..., None])),
    "powers": lambda x, g, b: (x**2).sum(-1, keepdims=True).__mul__(1 / 8).__add__(EPS) ** -0.5 * g * x,
    "a reciprocal and 1 + scale": lambda x, g, b: x * (1 / jnp.sqrt(mean(x**2.0) + EPS)) * (1 + g),
    "a constant gain and no eps": lambda x, g, b: 3 * x * lax.rsqrt(mean(x * x)),
    "the input is a product": lambda x, g, b: rms(x * jnp.sin(x) * b, g),
    "a gate follows": lambda x, g, b: rms(x, g) * jnp.cos(x) + b,
    "a scale for each example": lambda x, g, b: x * (lax.rsqrt(mean(x * x) + EPS) * jnp.outer(b, g)[:, None]),
    "a scale along the rows": lambda x, g, b: rms(x, g[:, None]),
    "the unscaled rows are used too": lambda x, g, b: (lambda y: (y, y * g))(
        x * lax.rsqrt(mean(x * x) + EPS)
    ),
    "linen": linen(nn.RMSNorm(EPS)),
    "haiku": haiku(lambda: hk.RMSNorm(-1, EPS, name="n")),
    "equinox": equinox(eqx.nn.RMSNorm),
}
LAYER_NORMS = {
    "jnp.var": lambda x, g, b: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + EPS) * g + b,
    "centred first": lambda x, g, b: b + rms(x - mean(x), g),
    "standardize": lambda x, g, b: jax.nn.standardize(x, epsilon=EPS),
    "a mapped scale": lambda x, g, b: jax.vmap(lambda g: linen(nn.LayerNorm(EPS))(x[0], g, b))(
        jnp.outer(b, g)
    ),
    "linen": linen(nn.LayerNorm(EPS)),
    "linen, two passes": linen(nn.LayerNorm(EPS, use_fast_variance=False)),
    "haiku": haiku(lambda: hk.LayerNorm(-1, True, True, EPS, name="n")),
    "equinox": equinox(eqx.nn.LayerNorm),
}


# Query, key and value are [batch, length, heads, features], all of one size, so that a mix-up changes values
# only.
QKV = arrays(*[(4, 4, 4, 4)] * 3)
(BIAS,) = arrays((4, 1, 4, 4))
# The first batch row has a fully masked query.
MASK = (BIAS > -0.5) & (np.arange(16).reshape(4, 1, 4, 1) != 0)
CAUSAL = np.tri(4, dtype=bool)
SEGMENTS = np.int32([[1, 1, 2, 2], [2, 1, 2, 0], [1, 0, 0, 0], [3, 2, 1, 4]])
LOWEST = np.finfo(np.float32).min


def attention(q, k, v, scores=lambda s: s, weights=lambda w: w, softmax=jax.nn.softmax):
    s = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(q.shape[-1])
    return jnp.einsum("bhqk,bkhd->bqhd", weights(softmax(scores(s))), v)


def with_scores(change):
    return functools.partial(attention, scores=change)


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax((0.3 * q) @ k.swapaxes(-1, -2)) @ v


def own_softmax(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def equinox_attention(q, k, v):
    layer = eqx.nn.MultiheadAttention(2, 16, key=jax.random.key(0))
    return jax.vmap(functools.partial(layer, mask=CAUSAL))(*(x.reshape(4, 4, 16) for x in (q, k, v)))


def grouped(q, k, v):
    return q, k[:, :, :2], v[:, :, :2]


def soft_cap(s):
    return 2 * jnp.tanh(s / 2)


def keep(shape):
    return jax.random.bernoulli(jax.random.key(0), 0.8, shape)


def dropout(w):
    return jnp.where(keep(w.shape), w / 0.8, 0)


def sink_column(q, k, v, first=False):
    def softmax(s):
        sinks = jnp.broadcast_to(v[0, 0, :, :1, None], (*s.shape[:-1], 1))
        joined = jnp.concatenate([sinks, s] if first else [s, sinks], -1)
        weights = jax.nn.softmax(joined - joined.max(-1, keepdims=True))
        return weights[..., 1:] if first else weights[..., :-1]

    return attention(q, k, v, lambda s: s + jnp.where(MASK, 0, LOWEST), softmax=softmax)


def sink_in_the_sum(q, k, v):
    def softmax(s):
        sinks = v[0, 0, :, :1, None]
        peak = jnp.maximum(s.max(-1, keepdims=True), sinks)
        e = jnp.exp(s - peak)
        return e / (e.sum(-1, keepdims=True) + jnp.exp(sinks - peak))

    return attention(q, k, v, lambda s: jnp.where(MASK, s, -jnp.inf), softmax=softmax)


def softmax_plus_one(s):
    peak = jax.lax.stop_gradient(s.max(-1, keepdims=True))
    e = jnp.exp(s - peak)
    return e / (jnp.exp(-peak) + e.sum(-1, keepdims=True))


def merged_heads(q, k, v):
    """The query heads of all the groups form one axis around the softmax, as in Gemma."""
    q, k, v = grouped(q, k, v)
    s = jnp.einsum("btkgh,bskh->btkgs", q.reshape(4, 4, 2, 2, 4), k).reshape(4, 4, 4, 4)
    w = jax.nn.softmax(jnp.where(MASK.swapaxes(1, 2), soft_cap(s) + BIAS[0, 0], -2.38e38))
    return jnp.einsum("btkgs,bskh->btkgh", w.reshape(4, 4, 2, 2, 4), v).reshape(q.shape)


def heads_in_the_batch(q, k, v):
    """The heads are part of the batch in both products, and have their own axis only for the mask."""
    q, k, v = (x.swapaxes(1, 2).reshape(16, 4, 4) for x in (q, k, v))
    s = (q @ k.swapaxes(1, 2)).reshape(4, 4, 4, 4) + jnp.where(MASK, 0, -1e4)
    return dropout(jax.nn.softmax(s.reshape(16, 4, 4))) @ v


def packed(q, k, v):
    ids = jnp.asarray(SEGMENTS)
    padding, same = nn.make_attention_mask(ids > 0, ids > 0), nn.make_attention_mask(ids, ids, jnp.equal)
    return nn.dot_product_attention(q, k, v, mask=nn.combine_masks(padding, same, nn.make_causal_mask(ids)))


def one_additive_array(q, k, v):
    """A learned bias, and a causal mask with left padding, as Hugging Face's decoders and T5 combine them."""
    padding = jnp.broadcast_to(jnp.asarray(SEGMENTS)[:, None, None, ::-1], (4, 1, 4, 4))
    mask = nn.combine_masks(padding, nn.make_causal_mask(SEGMENTS))
    bias = jax.lax.select(mask > 0, jnp.zeros(mask.shape), jnp.full(mask.shape, LOWEST))
    return attention(q, k, v, lambda s: s + (v[:1] + bias))


ATTENTIONS = {
    "scaled scores": attention,
    "scaled queries, heads first": heads_first,
    "one head and no batch": lambda q, k, v: jax.nn.softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0],
    "keys along the rows": lambda q, k, v: v[0, 0].T @ jax.nn.softmax(k[0, 0] @ q[0, 0].T, axis=0),
    "one query": lambda q, k, v: attention(q[:, :1], k, v),
    "own softmax": functools.partial(attention, softmax=own_softmax),
    "a head mask of ones": functools.partial(
        attention, weights=lambda w: jnp.einsum("bhqk,h->bhqk", w, jnp.ones((2, 4), int)[1])
    ),
    "bias, then a scale": with_scores(lambda s: (BIAS + s) * 0.5 - BIAS[0].T),
    "boolean mask": with_scores(lambda s: jnp.where(MASK, s + BIAS, -1e9)),
    "inverted mask": with_scores(lambda s: jnp.where(~MASK, LOWEST, s)),
    "additive mask": with_scores(lambda s: s + jnp.where(MASK, 0, LOWEST)),
    "causal": with_scores(lambda s: jnp.where(jnp.tril(jnp.ones((4, 4), bool)), s, -jnp.inf)),
    "additive causal": with_scores(lambda s: s + jnp.triu(jnp.full((4, 4), -1e4), 1)),
    "the transpose of causal": with_scores(lambda s: jnp.where(CAUSAL.T, s, -1e9)),
    "repeated key heads": lambda q, k, v: attention(q, *(jnp.repeat(x, 2, 2) for x in grouped(q, k, v)[1:])),
    "tiled key heads": lambda q, k, v: attention(
        q, *(jnp.tile(x, (1, 1, 2, 1)) for x in grouped(q, k, v)[1:])
    ),
    "keys shared by the batch": lambda q, k, v: jax.vmap(attention, (0, None, None))(
        q[:, None], k[:1], v[:1]
    ),
    "two batch axes": lambda *qkv: jax.vmap(attention, 1)(*(x.reshape(2, 2, 4, 4, 4) for x in qkv)),
    "jax.nn": lambda *qkv: jax.nn.dot_product_attention(*grouped(*qkv), BIAS, MASK, is_causal=True),
    "jax.nn with lengths": functools.partial(
        jax.nn.dot_product_attention, key_value_seq_lengths=np.int32([4, 1, 0, 3])
    ),
    "linen": functools.partial(nn.dot_product_attention, bias=BIAS, mask=MASK),
    "equinox": equinox_attention,
    "soft cap": with_scores(lambda s: jnp.where(CAUSAL, soft_cap(s) + BIAS, -1e9)),
    "negative soft cap": with_scores(lambda s: jnp.tanh(s * 0.7) * -3),
    "learned bias": lambda q, k, v: attention(q, k, v, lambda s: s + v[0]),
    "a bias after an infinite mask": lambda q, k, v: attention(
        q, k, v, lambda s: jnp.where(CAUSAL, s, -jnp.inf) + v[0]
    ),
    "another head size": lambda q, k, v: attention(q, k, v[..., :2]),
    "dropout": functools.partial(attention, weights=dropout),
    "dropout as a factor": functools.partial(attention, weights=lambda w: keep((1, 1, 4, 4)) * w / 0.8),
    "dropout in linen": lambda *qkv: nn.dot_product_attention(
        *qkv, mask=MASK, dropout_rng=jax.random.key(0), dropout_rate=0.2
    ),
    "smaller weights": functools.partial(attention, weights=lambda w: w * MASK * 0.5),
    "a sink as the last column": sink_column,
    "a sink as the first column": functools.partial(sink_column, first=True),
    "a sink in the sum": sink_in_the_sum,
    "a sink of zero": functools.partial(attention, softmax=softmax_plus_one),
    "softmax with where": functools.partial(attention, softmax=lambda s: jax.nn.softmax(s, where=MASK)),
    "softmax with where, and a learned bias": lambda q, k, v: attention(
        q, k, v, lambda s: s + v[0], softmax=lambda s: jax.nn.softmax(s, where=MASK)
    ),
    "the reciprocal of the sum": functools.partial(
        attention, softmax=lambda s: (lambda e: e * jnp.reciprocal(e.sum(-1, keepdims=True)))(jnp.exp(s))
    ),
    "masked before and after": functools.partial(
        attention, scores=lambda s: jnp.where(MASK, s, -1e9), weights=lambda w: jnp.where(MASK, w, 0)
    ),
    "merged heads": merged_heads,
    "heads in the batch": heads_in_the_batch,
    "window": functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(1, 0)),
    "jax.nn with both lengths": functools.partial(
        jax.nn.dot_product_attention,
        query_seq_lengths=np.int32([2, 4, 0, 3]),
        key_value_seq_lengths=np.int32([4, 1, 0, 3]),
    ),
    "packed": packed,
    "one additive array": one_additive_array,
    "jit and checkpoint": jax.jit(jax.checkpoint(attention)),
    "scan": lambda q, k, v: jax.lax.scan(lambda q, _: (attention(q, k, v), None), q, length=2)[0],
}


# Each masks the scores, given a mask that is not a constant.
MASKINGS = [
    lambda s, mask: jnp.where(mask, s, -jnp.inf),
    lambda s, mask: s + jnp.where(mask, 0, -jnp.inf),
    lambda s, mask: s + jnp.log(mask * 1.0),
    lambda s, mask: s + (1.0 - mask) * -1e4,
    lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, -jnp.inf), -1e9),
    lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, LOWEST), LOWEST),
    lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, LOWEST), -jnp.inf),
    lambda s, mask: jnp.where(CAUSAL, s + jnp.where(mask, 0, -1e4), -1e9),
    lambda s, mask: s + jnp.where(mask & CAUSAL, 0, LOWEST),
    lambda s, mask: s + (1.0 - mask * CAUSAL) * -1e9,
    lambda s, mask: s + jnp.where(mask, 0, -1e9) + jnp.where(CAUSAL, 0, -1e9),
]

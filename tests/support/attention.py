"""Attention in float64 NumPy, and cases that reach each of its options."""

import functools

import jax
import numpy as np

import mp_core as mp
from tests.support import oracles
from tests.support.accuracy import BOUNDS, assert_accurate, f64, normal
from tests.support.tracing import with_gradients

BATCH, QUERIES, KEYS = 2, 10, 12
_PADDING = (np.arange(KEYS) >= np.array([[0], [3]]))[:, None, None]
_LOWEST = np.finfo(np.float32).min

OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.2},
    "causal window": {"is_causal": True, "local_window_size": 3},
    "window to the left": {"local_window_size": (2, 0)},
    "lengths": {"query_seq_lengths": np.int32([10, 4]), "key_value_seq_lengths": np.int32([7, 12])},
    "an empty sequence": {"query_seq_lengths": np.int32([0, 10]), "key_value_seq_lengths": np.int32([12, 0])},
    "bias with a large offset": {"bias": normal(7, (1, 4, QUERIES, KEYS), np.float32) + 50},
    "fully masked rows": {"mask": _PADDING, "is_causal": True},
    "everything": {
        "bias": np.round(normal(7, KEYS, np.float32) * 8) / 8,  # cuDNN takes the bias in half precision.
        "mask": _PADDING,
        "local_window_size": (2, 1),
        "query_seq_lengths": np.int32([7, 10]),
        "key_value_seq_lengths": np.int32([4, 11]),
    },
    "additive mask": {"bias": np.where(_PADDING, 0, _LOWEST).astype(np.float32)},
}


def coins(seed, shape, probability):
    return np.random.default_rng(seed).random(shape) < probability


# The options that `jax.nn.dot_product_attention` lacks. One query of the second sequence has no key.
FURTHER_OPTIONS = {
    "segments": {
        "segment_ids": (
            np.int32([[7] * 4 + [-2] * 6, [0, 1, 2] * 3 + [3]]),
            np.int32([[-2] * 5 + [7] * 7, [0, 1, 2] * 4]),
        )
    },
    "soft cap": {"softcap": 1.5},
    "sinks": {"sinks": np.float32([-1, 0, 2, 5]), "is_causal": True},
    "dropout": {"dropout_mask": coins(0, (QUERIES, KEYS), 0.75), "dropout_rate": 0.25},
}
FURTHER_OPTIONS["all together"] = OPTIONS["everything"] | {
    name: option for options in FURTHER_OPTIONS.values() for name, option in options.items()
}


def operands(
    dtype, batch=BATCH, queries=QUERIES, keys=KEYS, heads=4, key_heads=2, head_dim=16, value_dim=None
):
    """Returns the cotangent, the query, the key and the value."""
    query, key, value_dim = (batch, queries, heads), (batch, keys, key_heads), value_dim or head_dim
    shapes = [(*query, value_dim), (*query, head_dim), (*key, head_dim), (*key, value_dim)]
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


# Lengths, alone and beside each kind of mask. Under the last two, some rows have no key at all.
_LENGTHS = {"query_seq_lengths": np.int32([6, 0, 9]), "key_value_seq_lengths": np.int32([7, 5, 0])}
PADDED = {
    "lengths": _LENGTHS,
    "causal": _LENGTHS | {"is_causal": True},
    "mask": _LENGTHS | {"mask": np.tri(QUERIES, KEYS, -2, bool)},
    "bias": _LENGTHS | {"bias": np.where(np.tri(QUERIES, KEYS, -2), 0, -np.inf).astype(np.float32)},
}


def with_padding(args, options, fill):
    """The cotangent, the query, the key and the value, with `fill` beyond their lengths."""
    lengths = [options["query_seq_lengths"]] * 2 + [options["key_value_seq_lengths"]] * 2
    return [
        np.where((np.arange(x.shape[1]) < own[:, None])[..., None, None], x, fill).astype(x.dtype)
        for x, own in zip(args, lengths, strict=True)
    ]


def assert_padding_has_no_effect(dtype, options):
    """Compares the result, its gradients and its tangent between ordinary padding and padding with junk."""
    attend = functools.partial(mp.dot_product_attention, **options)

    @jax.jit
    def everything(dy, *args):
        return *with_gradients(attend)(dy, *args), attend(*args), jax.jvp(attend, args, (dy, *args[1:]))[1]

    args = operands(dtype, batch=3)
    expected = everything(*args)
    assert all(np.isfinite(f64(x)).all() for x in jax.tree.leaves(expected))
    for fill in (np.nan, np.inf, 6e4):
        jax.tree.map(np.testing.assert_array_equal, everything(*with_padding(args, options, fill)), expected)
    y, gradients, *_ = expected
    for x, zeroed in zip((y, *gradients), with_padding((y, *gradients), options, 0), strict=True):
        np.testing.assert_array_equal(x, zeroed)
    assert not f64(y[2]).any()
    finite = options | {"bias": np.maximum(options.get("bias", 0), -1e300, dtype=np.float64)}
    assert_accurate(y, oracle(*args, **finite)[0])


def oracle(*args, **options):
    """Returns the result, the gradients of the query, key and value, and that of the scores."""
    exact = all_results(*args, **options)
    return exact["y"], (exact["query"], exact["key"], exact["value"]), exact["scores"]


def all_results(
    dy,
    query,
    key,
    value,
    bias=0.0,
    mask=True,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    segment_ids=None,
    softcap=None,
    sinks=None,
    dropout_mask=True,
    dropout_rate=0.0,
):
    """Returns the result as "y", and each gradient under the name of its operand."""
    repeats, scale = query.shape[2] // key.shape[2], query.shape[3] ** -0.5 if scale is None else scale
    dy, q, k, v = f64(dy), f64(query), *(f64(x).repeat(repeats, 2) for x in (key, value))
    rows, columns = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    allowed = mask & ((columns <= rows) | (not is_causal))
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        allowed = allowed & (rows - left <= columns) & (columns <= rows + right)
    if segment_ids is not None:
        query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        allowed = allowed & (query_ids[:, None, :, None] == key_ids[:, None, None])
    is_real = True if key_value_seq_lengths is None else columns < key_value_seq_lengths[:, None, None, None]
    allowed = allowed & is_real
    einsum = functools.partial(np.einsum, optimize=True)
    scores, cap_slope = einsum("bthd,bshd->bhts", q, k) * scale, 1
    if softcap is not None:
        scores, cap_slope = softcap * np.tanh(scores / softcap), 1 - np.tanh(scores / softcap) ** 2
    scores = np.where(allowed, scores + f64(bias), -1e300)
    sink = -np.inf if sinks is None else f64(sinks)[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    weights, sink_weights = np.exp(scores - peak) * is_real, np.exp(sink - peak)
    total = np.maximum(weights.sum(-1, keepdims=True) + sink_weights, 1)
    weights, sink_weights = weights / total, sink_weights / total
    if query_seq_lengths is not None:
        weights *= rows < query_seq_lengths[:, None, None, None]
    kept = dropout_mask / (1 - dropout_rate)
    dweights = einsum("bthd,bshd->bhts", dy, v) * kept
    mean = (weights * dweights).sum(-1, keepdims=True)
    dscores = weights * (dweights - mean) * allowed

    def for_keys(by_query, x):
        return einsum("bhts,bthd->bshd", by_query, x).reshape(*key.shape[:3], repeats, -1).sum(3)

    return {
        "y": einsum("bhts,bshd->bthd", weights * kept, v),
        "query": einsum("bhts,bshd->bthd", dscores * cap_slope, k) * scale,
        "key": for_keys(dscores * cap_slope, q) * scale,
        "value": for_keys(weights * kept, dy),
        "scores": dscores,
        "bias": oracles.sum_to(dscores, np.shape(bias)),
        "sinks": -(sink_weights * mean).sum((0, 2, 3)),
        "terms of sinks": np.sqrt(np.square(sink_weights * mean).sum((0, 2, 3))),
    }


def both_passes(attend, options):
    """`(dy, query, key, value) -> results`, which are named as those of `all_results` are."""
    learned = {name: options[name] for name in ("bias", "sinks") if name in options}

    def run(dy, query, key, value):
        operands = {"query": query, "key": key, "value": value} | learned
        y, (gradients,) = with_gradients(lambda operands: attend(**options | operands))(dy, operands)
        return {"y": y} | gradients

    return run


def assert_right(results, args, options):
    """Holds every result to the bound of the compute dtype."""
    exact, bound = all_results(*args, **options), BOUNDS[args[0].dtype.name]
    for name, actual in results.items():
        try:
            assert_accurate(actual, exact[name], bound=bound, terms=exact.get(f"terms of {name}"))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None

"""Attention in float64 NumPy, and cases that reach each of its options."""

import numpy as np

from tests.support.accuracy import f64, normal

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


def operands(dtype, batch=BATCH, queries=QUERIES, keys=KEYS, heads=4, key_heads=2, head_dim=16):
    """Returns the cotangent, the query, the key and the value."""
    shapes = [(batch, queries, heads, head_dim)] * 2 + [(batch, keys, key_heads, head_dim)] * 2
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def oracle(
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
):
    """Returns the result, the gradients of the query, key and value, and that of the scores."""
    repeats, scale = query.shape[2] // key.shape[2], scale or query.shape[3] ** -0.5
    dy, q, k, v = f64(dy), f64(query), *(f64(x).repeat(repeats, 2) for x in (key, value))
    rows, columns = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    allowed = mask & ((columns <= rows) | (not is_causal))
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        allowed = allowed & (rows - left <= columns) & (columns <= rows + right)
    if key_value_seq_lengths is not None:
        allowed = allowed & (columns < key_value_seq_lengths[:, None, None, None])
    scores = np.where(allowed, np.einsum("bthd,bshd->bhts", q, k) * scale + f64(bias), -1e300)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    if query_seq_lengths is not None:
        weights *= rows < query_seq_lengths[:, None, None, None]
    dweights = np.einsum("bthd,bshd->bhts", dy, v)
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) * allowed

    def for_keys(by_query, x):
        return np.einsum("bhts,bthd->bshd", by_query, x).reshape(*key.shape[:3], repeats, -1).sum(3)

    dquery = np.einsum("bhts,bshd->bthd", dscores, k) * scale
    y = np.einsum("bhts,bshd->bthd", weights, v)
    return y, (dquery, for_keys(dscores, q) * scale, for_keys(weights, dy)), dscores

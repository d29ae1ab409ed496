"""Attention on JAX's splash kernels: interpreted against float64, and lowered for every TPU."""

import functools

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.core.chips import CHIPS
from tests.support import attention
from tests.support.backends import BF16, F32
from tests.support.slow import slow_except
from tests.support.toolchain import TPUS
from tests.support.tracing import lower_for

EVERYTHING = {
    "is_causal": True,
    "local_window_size": 150,
    "segment_ids": np.int32([[4] * 100 + [1] * 284, [0] * 384]),
    "softcap": 3.0,
    "sinks": np.float32([0, 1, 2, 3]),
}
CASES = {
    "everything": (EVERYTHING, (384, 384, 4, 2, 64, 128)),
    "plain": ({}, (128, 256, 2, 2, 64)),
    "causal": ({"is_causal": True}, (256, 128, 2, 1, 256)),
    "window": ({"local_window_size": (10, 140)}, (128, 384, 1, 1, 64)),
}


def both_passes(args, options):
    attend = functools.partial(mp.dot_product_attention, backend="mosaic_tpu", interpret=True)
    return jax.device_get(jax.jit(attention.both_passes(attend, options))(*args))


@pytest.mark.parametrize("name", slow_except(CASES, "everything"))
def test_both_passes_against_float64(name):
    options, sizes = CASES[name]
    args = attention.operands(BF16, 2, *sizes)
    attention.assert_right(both_passes(args, options), args, options)


@pytest.mark.slow
def test_a_scale_that_is_not_a_power_of_two_rounds_the_queries_and_their_gradient_once_more():
    def scaled(x):
        return (x.astype(F32) * np.float32(128**-0.5)).astype(BF16)

    dy, query, key, value = args = attention.operands(BF16, 2, 128, 128, 2, 1, 128)
    by_hand, options = (dy, scaled(query), key, value), {"is_causal": True, "scale": 1.0}
    expected = both_passes(by_hand, options)
    attention.assert_right(expected, by_hand, options)
    expected["query"] = scaled(expected["query"])
    jax.tree.map(np.testing.assert_array_equal, both_passes(args, {"is_causal": True}), expected)


@pytest.mark.parametrize("target", slow_except(TPUS, "v5e"))
def test_auto_lowers_to_splash_attention(target):
    args = attention.operands(BF16, 2, *CASES["everything"][1])
    text = lower_for(CHIPS[target], attention.both_passes(mp.dot_product_attention, EVERYTHING), *args)
    assert (
        all(f"splash_mha_{kernel}" in text for kernel in ("fwd", "dq", "dkv")) and "tpu_custom_call" in text
    )


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({}, {"mask": np.ones(128, bool)}, "a bias or a mask"),
        ({}, {"dropout_mask": np.ones(128, bool)}, "a dropout mask"),
        ({}, {"key_value_seq_lengths": np.int32([1, 2])}, "sequence lengths"),
        ({}, {"segment_ids": (np.zeros((2, 128), np.int32),) * 2}, "only as one array"),
        ({"queries": 256}, {"local_window_size": 127}, "leaves every query a key"),
        ({"keys": 100}, {}, "multiples of 128"),
        ({"head_dim": 80}, {}, "head sizes among"),
        ({}, {"policy": "f32"}, "not float32"),
    ],
)
def test_what_splash_attention_refuses_runs_in_jnp(sizes, options, reason):
    _, *args = attention.operands(BF16, **{"queries": 128, "keys": 128, "head_dim": 64} | sizes)
    (row,) = mp.explain(functools.partial(mp.dot_product_attention, **options), *args, target="v5e").rows
    assert row.backend == "jnp" and reason in row.reason

"""Which blocks flash attention visits, read from the tables that its kernels are launched with."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from tests.support import flash_attention
from tests.support.backends import BF16, needs_mosaic_gpu
from tests.support.slow import slow_except
from tests.support.tracing import with_gradients

pytestmark = needs_mosaic_gpu

LENGTH = 4096
_POSITIONS = np.arange(LENGTH)
_PACKED = np.int32([[5, 0, 9, 2, 7, 1, 30, 3]]).repeat(512, 1)

# The options, and the largest shares of all blocks that may be visited and that may evaluate masks.
BUDGETS = {
    "plain": ({}, 1, 0),
    "causal": ({"is_causal": True}, 0.56, 1 / 32),
    "packed": ({"is_causal": True, "segment_ids": _PACKED}, 0.12, 1 / 32),
    "packed, in both directions": ({"segment_ids": _PACKED}, 1 / 8, 0),
    "window": ({"is_causal": True, "local_window_size": 256}, 3 / 32, 2 / 32),
    "lengths": (
        dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), np.int32([1000])),
        1 / 16,
        1 / 64,
    ),
    "padding mask": ({"mask": _POSITIONS >= 3072}, 1 / 4, 0),
    "dense mask": ({"mask": np.tri(LENGTH, dtype=bool)}, 0.56, 1 / 32),
    "additive mask": ({"bias": np.where(np.tri(LENGTH, dtype=bool), np.float32(0), -np.inf)}, 0.56, 0),
}


def tables(target, options):
    """The table of each kernel of both passes. The kernels themselves don't run."""
    found = {}

    def launch(name, *_, operands, results, **__):
        jax.debug.callback(functools.partial(found.__setitem__, name), operands["visits"])
        return {own: jnp.zeros(*kind) for own, kind in results.items()}

    def step(x, arrays):
        attend = functools.partial(mp.dot_product_attention, backend="mosaic_gpu", **options | arrays)
        return with_gradients(attend)(x, x, x, x)

    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    with (
        flash_attention.as_on(target),
        mock.patch("mp_kernels.ops.attention.mosaic_gpu.pipeline.launch", launch),
    ):
        jax.block_until_ready(jax.jit(step)(np.zeros((1, LENGTH, 1, 64), BF16), arrays))
    jax.effects_barrier()
    return [np.asarray(table) for table in found.values()]


@pytest.mark.parametrize("target", slow_except(["h100", "a100"], "h100"))
@pytest.mark.parametrize("name", slow_except(BUDGETS, "causal", "packed", "padding mask"))
def test_the_share_of_the_blocks_that_each_kernel_visits(name, target):
    options, most_visited, most_masked = BUDGETS[name]
    found = tables(target, options)
    assert len(found) == 3
    for table in found:
        counts, entries = table[..., :1], table[..., 1:]
        is_listed = np.arange(entries.shape[-1]) < counts
        assert most_visited / 2 < is_listed.mean() <= most_visited
        assert (is_listed & (entries % 2 == 1)).mean() <= most_masked


@pytest.mark.parametrize("blocks", [2**14 - 2, 2**14 + 1])
def test_a_table_holds_the_last_of_many_blocks(blocks):
    from mp_kernels.ops.attention.mosaic_gpu import visits

    table = np.asarray(jax.jit(visits.table)(np.full((1, blocks), visits.PARTLY_VISIBLE, np.int32)))
    assert table[0].tolist() == [blocks, *range(1, 2 * blocks, 2)]

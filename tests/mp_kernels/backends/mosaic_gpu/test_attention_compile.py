"""Compiles flash attention with the real compiler, and checks its machine code, memory and traffic."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_core.ops.attention import attention
from mp_kernels.core.chips import KIB
from mp_kernels.ops.attention.family import FAMILY
from tests.support import gpu_checks
from tests.support.backends import BF16, F16, F32, needs_mosaic_gpu
from tests.support.flash_attention import OPTIONS, as_on
from tests.support.slow import slow_except
from tests.support.toolchain import MIB, Case, compiled, on, on_gpus, shaped
from tests.support.tracing import with_gradients

pytestmark = needs_mosaic_gpu

BATCH, HEADS, KEY_HEADS = 2, 8, 2


def step(options, head_dim=64, value_dim=None, length=1024, dtype=BF16, backend="mosaic_gpu", **fields):
    """The result and all the gradients."""
    lengths = shaped((BATCH,), np.int32)
    every = {
        "causal": {"is_causal": True},
        "window": {"local_window_size": (300, 0)},
        "lengths": {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths},
        "segments": {"segment_ids": shaped((BATCH, length), np.int32)},
        "mask": {"mask": shaped((BATCH, 1, length, length), bool)},
        "padding": {"mask": shaped((BATCH, 1, 1, length), bool)},
        "bias": {"bias": shaped((HEADS, length, length), F32)},
        "softcap": {"softcap": 30.0},
        "sinks": {"sinks": shaped((HEADS,), F32)},
        "dropout": {"dropout_mask": shaped((length, length), bool), "dropout_rate": 0.1},
        "dropout by head": {
            "dropout_mask": shaped((BATCH, HEADS, length, length), bool),
            "dropout_rate": 0.1,
        },
        # What `autocast` passes for a model that adds its masks to the scores.
        "added masks": {"adds_masks": True, "bias_may_mask": True, "masked_score": float(np.finfo(F32).min)},
    }
    defaults = {"bias": None, "mask": None, "scale": None, "is_causal": False, "policy": None}
    given = {name: value for option in options for name, value in every[option].items()}
    arrays = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    learned = {name: arrays.pop(name) for name in ("bias", "sinks") if name in arrays}

    def run(dy, query, key, value, learned, arrays):
        def attend(query, key, value, learned):
            return attention(query, key, value, backend=backend, **defaults | given | learned | arrays)

        return with_gradients(attend)(dy, query, key, value, learned)

    value_dim = value_dim or head_dim
    sizes = (HEADS, value_dim), (HEADS, head_dim), (KEY_HEADS, head_dim), (KEY_HEADS, value_dim)
    return Case(run, (*(shaped((BATCH, length, *size), dtype) for size in sizes), learned, arrays), **fields)


def assert_good_code(report):
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_matrix_instructions(
        report, "wgmma.mma_async" if report.target == "h100" else "mma.sync"
    )
    gpu_checks.assert_async_copies(report)
    for kernel in gpu_checks.pallas_kernels(report):
        assert not kernel.count("atom", "red.", "cp.reduce")
        # Warpgroups can trade only the registers that the program was launched with, and would wait for more.
        assert not kernel.count("setmaxnreg") or kernel.registers == 168


SETTINGS = {
    "everything": (OPTIONS, 128),
    **{f"everything, {size}": (OPTIONS, size) for size in (64, 80, 256)},
    "everything, ragged": (OPTIONS, 20, 40, 333, F16),
    **{f"causal, {size}": (("causal",), size) for size in (16, 64, 96, 128, 256)},
    "plain": ((), 128),
    "narrower values": (("causal",), 192, 128),
    "BERT": (("padding", "dropout"), 64),
    "T5": (("padding", "dropout", "bias"), 64),
    "BERT under autocast": (("padding", "dropout", "added masks"), 64),
    "T5's encoder under autocast": (("padding", "dropout", "bias", "added masks"), 64),
    "T5's decoder under autocast": (("causal", "padding", "dropout by head", "bias", "added masks"), 64),
    "everything, with added masks": ((*OPTIONS, "added masks"), 128),
    "Gemma 2": (("causal", "window", "softcap"), 256),
    "gpt-oss": (("causal", "window", "sinks"), 64),
    **{
        f"all but a cap and a bias, {size}": (tuple(x for x in OPTIONS if x not in ("softcap", "bias")), size)
        for size in (64, 128, 256)
    },
    "packed, 128": (("causal", "segments"), 128),
    "padded, 128": (("causal", "padding"), 128),
}


@on_gpus
@pytest.mark.parametrize("name", slow_except(SETTINGS, "everything"))
def test_the_machine_code(target, name):
    report = compiled(target, step, *SETTINGS[name])
    assert report.pallas_launches == 3 + ("bias" in SETTINGS[name][0])
    assert_good_code(report)


def with_candidate(index, *settings):
    kernels = FAMILY.kernels("mosaic_gpu")
    candidates = kernels.candidates
    only = functools.partial(
        mock.patch.object, kernels, "candidates", lambda *args: candidates(*args)[: index + 1][-1:]
    )
    return step(*settings, scope=only)


@on_gpus
@pytest.mark.slow
@pytest.mark.parametrize("index", [1, 2, 3])
def test_other_candidates(target, index):
    assert_good_code(compiled(target, with_candidate, index, ("causal", "dropout"), 64))


def filling_shared_memory(target):
    """A third stage of these tiles would leave no room for the barriers."""
    query, value = (shaped((1, 512, 1, size), BF16) for size in (144, 256))

    @contextlib.contextmanager
    def scope():
        from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

        # Compiling for an absent GPU, JAX would allow as much shared memory as an H100 has.
        with as_on(target, block=32, stages=3, shared_kib=99), artificial_shared_memory_limit(99 * KIB):
            yield

    return Case(
        functools.partial(mp.dot_product_attention, backend="mosaic_gpu"), (query, query, value), scope=scope
    )


@on("b200")  # A GeForce Blackwell runs the same code, with 99 KiB.
@pytest.mark.slow
def test_the_tiles_fit_a_gpu_with_little_shared_memory(target):
    assert_good_code(compiled(target, filling_shared_memory, target))


@on("h100")
@pytest.mark.slow
def test_memory_grows_linearly_with_the_length(target):
    options = "causal", "window", "segments", "padding", "softcap"
    short, long = (compiled(target, step, options, length=length, backend="auto") for length in (2048, 16384))
    assert short.pallas_launches == long.pallas_launches == 3
    assert long.temporary_bytes <= 8.5 * short.temporary_bytes


@on("h100")
@pytest.mark.slow
def test_nothing_is_copied_or_expanded(target):
    report = compiled(target, step, *SETTINGS["BERT"])
    gpu_checks.assert_no_strays(report)
    assert report.temporary_bytes < 1024 * 1024 // 2  # Half a byte for each score of one head.


def decoding(queries, keys):
    def attend(query, key, value, lengths):
        return mp.dot_product_attention(query, key, value, key_value_seq_lengths=lengths)

    cache = shaped((4, keys, 8, 128), BF16)
    return Case(attend, (shaped((4, queries, 32, 128), BF16), cache, cache, shaped((4,), np.int32)))


@on_gpus
@pytest.mark.parametrize(("queries", "keys"), [(1, 32768), pytest.param(4, 30000, marks=pytest.mark.slow)])
def test_decoding_reads_the_cache_once(target, queries, keys):
    report = compiled(target, decoding, queries, keys)
    assert_good_code(report)
    assert report.pallas_launches == 1 and report.temporary_bytes < 16 * MIB
    assert report.bytes_moved < 1.05 * (2 * 4 * keys * 8 * 128 * 2)

"""Which backend `auto` gives to attention on a GPU, and what `autotune` may change about that."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.core import chips
from mp_kernels.core.chips import CHIPS, KIB
from mp_kernels.ops.attention.family import FAMILY
from mp_kernels.runtime.tuning import cache, search
from tests.support import attention
from tests.support.backends import BF16, F16, needs_mosaic_gpu
from tests.support.toolchain import GPUS

pytestmark = needs_mosaic_gpu

NATIVE = ("plain", "causal", "causal window", "window to the left", "lengths", "an empty sequence")


def rows(options, target="h100", dtype=BF16, **sizes):
    step = attention.both_passes(mp.dot_product_attention, options)
    return mp.explain(step, *attention.operands(dtype, **sizes), target=target).rows


def backends(*args, **kwargs):
    return [row.backend for row in rows(*args, **kwargs)]


@pytest.mark.parametrize("target", GPUS)
def test_cudnn_keeps_what_it_does_natively_and_our_kernels_get_the_rest(target):
    for name, options in (attention.OPTIONS | attention.FURTHER_OPTIONS).items():
        assert backends(options, target) == ["cudnn" if name in NATIVE else "mosaic_gpu"] * 2, name
    for sizes in ({"value_dim": 24}, {"head_dim": 20}, {"queries": 1}):
        assert backends({}, target, **sizes) == ["mosaic_gpu"] * 2, sizes
    assert backends({"mask": np.tri(10, 12, dtype=bool)}, target, F16) == ["mosaic_gpu"] * 2


def test_explain_shows_the_padding():
    for row in rows({"softcap": 3.0}, queries=77, keys=128, head_dim=20, value_dim=32):
        assert row.reason.endswith("pads the queries from 77 to 128, the head size from 20 to 32")


def test_what_our_kernels_refuse_runs_in_jnp_in_both_passes(monkeypatch):
    def assert_refused(reason, options, **sizes):
        assert [(row.backend, reason in row.reason) for row in rows(options, **sizes)] == [("jnp", True)] * 2

    assert_refused("head sizes up to 256", {}, head_dim=264)
    with jax.enable_x64():
        assert_refused("at most 32 bits", {"segment_ids": np.zeros((2, 12), np.int64)}, queries=12)
    monkeypatch.setitem(CHIPS, "h100", dataclasses.replace(CHIPS["h100"], fast_memory=99 * KIB))
    assert_refused("more than 99 KiB of shared memory", {"softcap": 3.0}, head_dim=256)


@pytest.mark.slow
def test_autotune_chooses_among_the_tiles_of_the_default_backend(monkeypatch, capsys):
    kernels = FAMILY.kernels("mosaic_gpu")
    run, seconds = kernels.run, iter([3, 2, 1, 4] * 2)
    monkeypatch.setattr(kernels, "run", lambda *args, interpret: run(*args, interpret=True))
    monkeypatch.setattr(chips, "identify", lambda *_: CHIPS["h100"])
    monkeypatch.setattr(cache, "_tables", {})
    monkeypatch.setattr(search, "_MOST_COPIES", 1)
    monkeypatch.setattr(search, "_seconds", lambda _: next(seconds))
    args, options = attention.operands(BF16, 1, 128, 128, 1, 1, 64), {"softcap": 3.0, "is_causal": True}

    def step(*args):
        with_cap = attention.both_passes(mp.dot_product_attention, options)(*args)
        return with_cap, functools.partial(mp.dot_product_attention, is_causal=True)(*args[1:])

    mp.autotune(step, *args)
    said = capsys.readouterr().err
    assert said.count("mosaic_gpu block=") == 8 and not any(
        word in said for word in ("wrong", "jnp", "cudnn")
    )
    assert [(winner.backend, winner.tiles["block"]) for winner in cache._table().values()] == [
        ("mosaic_gpu", 32)
    ] * 2
    assert ["tuned" in row.reason for row in mp.explain(step, *args, target="h100").rows] == [
        True,
        True,
        False,
    ]
    cache._revision.set_global(cache._revision.get_global() + 1)

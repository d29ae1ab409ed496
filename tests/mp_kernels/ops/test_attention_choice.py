"""Which backend `auto` gives to attention on a GPU, and what `autotune` may change about that."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels import compat
from mp_kernels.core import chips
from mp_kernels.core.chips import CHIPS, KIB
from mp_kernels.ops.attention.family import FAMILY
from mp_kernels.ops.attention.reference import InJnp
from mp_kernels.runtime.tuning import cache, search
from tests.mp_kernels.ops.test_cudnn import model_of_cudnn
from tests.support import attention
from tests.support.backends import BF16, F16, needs_mosaic_gpu
from tests.support.slow import slow_except
from tests.support.toolchain import GPUS

pytestmark = needs_mosaic_gpu

NATIVE = ("plain", "causal", "causal window", "window to the left", "lengths", "an empty sequence")
ON_CUDNN = (*NATIVE, "fully masked rows")  # The mask of the last is one of the keys alone.


def rows(options, target="h100", dtype=BF16, **sizes):
    step = attention.both_passes(mp.dot_product_attention, options)
    return mp.explain(step, *attention.operands(dtype, **sizes), target=target).rows


def backends(*args, **kwargs):
    return [row.backend for row in rows(*args, **kwargs)]


@pytest.mark.parametrize("target", GPUS)
def test_cudnn_keeps_what_it_does_natively_and_our_kernels_get_the_rest(target):
    for name, options in (attention.OPTIONS | attention.FURTHER_OPTIONS).items():
        found = rows(options, target)
        assert [row.backend for row in found] == ["cudnn" if name in ON_CUDNN else "mosaic_gpu"] * 2, name
        assert all(("otherwise mosaic_gpu" in row.reason) == (name == "fully masked rows") for row in found)
    for sizes in ({"value_dim": 24}, {"head_dim": 20}, {"queries": 1}):
        assert backends({}, target, **sizes) == ["mosaic_gpu"] * 2, sizes
    assert backends({"mask": np.tri(10, 12, dtype=bool)}, target, F16) == ["mosaic_gpu"] * 2


def test_a_few_queries_against_a_padded_cache_go_to_our_kernels():
    for options in ({"key_value_seq_lengths": np.int32([5, 9])}, {"mask": np.arange(1024) < 9}):
        assert backends(options, queries=32, keys=1024) == ["mosaic_gpu"] * 2
        assert backends(options, queries=33, keys=1024) == ["cudnn"] * 2


def test_a_named_backend_gets_every_padding_mask():
    for backend in ("cudnn", "mosaic_gpu"):
        with mp.use_backend(backend):
            found = rows({"mask": np.arange(12) < 9})
        assert [(row.backend, "otherwise" in row.reason) for row in found] == [(backend, False)] * 2


def in_jnp(problem, tiles, *arrays, interpret):
    form, args = InJnp(problem, None), dict(zip(problem.operands, arrays, strict=True))
    results = form.backward(args) if problem.gradients else form.forward(args)
    return [x.astype(np.float32 if name == "logsumexp" else problem.dtype) for name, x in results.items()]


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ours", slow_except(["in jnp", "interpreted"], "in jnp"))
def test_the_values_of_a_padding_mask_decide_which_kernel_runs(ours, dtype, monkeypatch):
    kernels, ran = FAMILY.kernels("mosaic_gpu"), []
    run = in_jnp if ours == "in jnp" else kernels.run

    def reporting(name, function, **changes):
        def call(*args, **options):
            jax.debug.callback(lambda: ran.append(name))
            return function(*args, **options | changes)

        return call

    monkeypatch.setattr(kernels, "run", reporting("mosaic_gpu", run, interpret=True))
    monkeypatch.setattr(compat, "cudnn_attention", reporting("cudnn", model_of_cudnn))
    monkeypatch.setattr(chips, "identify", lambda *_: CHIPS["h100"])
    args, positions = attention.operands(dtype), np.arange(attention.KEYS)

    @jax.jit
    def step(mask):
        return attention.both_passes(mp.dot_product_attention, {"mask": mask, "is_causal": True})(*args)

    second_sequences = [
        ("cudnn", positions >= 0),
        ("cudnn", positions < 1),
        ("mosaic_gpu", positions < 0),
        ("mosaic_gpu", positions > 2),
        ("mosaic_gpu", positions != 4),
    ]
    for backend, second in second_sequences:
        mask = np.stack([positions < 7, second])[:, None, None]
        ran.clear()
        attention.assert_right(step(mask), args, {"mask": mask, "is_causal": True})
        jax.effects_barrier()
        assert ran == [backend] * 2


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


@pytest.mark.parametrize(
    ("queries", "heads", "bias"), [(128, 64, (1, 64, 1, 2**19)), (2, 128, (1, 1, 2, 2**23))], ids=str
)
def test_the_limit_on_elements_counts_the_gradient_of_a_bias_and_its_rows_in_decoding(queries, heads, bias):
    def backend(keys):
        query, key = (jax.ShapeDtypeStruct((1, *size, 16), BF16) for size in ((queries, heads), (keys, 1)))
        given = jax.ShapeDtypeStruct((*bias[:3], keys), BF16)
        return mp.explain(mp.dot_product_attention, query, key, key, given, target="h100").rows[0].backend

    assert backend(bias[3] // 2) == "mosaic_gpu" != backend(bias[3])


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

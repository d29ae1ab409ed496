"""`explain`."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import mp_core as mp
from tests.support.backends import BF16, F32, GPU_BACKEND

X, W = jax.ShapeDtypeStruct((256, 512), BF16), jax.ShapeDtypeStruct((512, 512), F32)


def loss(w, x):
    h = mp.rms_norm(mp.matmul(x, w, policy="c=bf16"), w[0])
    return (h.astype(F32) @ w).sum()


def test_rows_for_both_directions_and_for_dots_that_bypass_us():
    rows = mp.explain(jax.grad(loss), W, X, target="a100").rows
    ours = {row.op: row.backend for row in rows if row.backend != "xla"}
    assert list(ours) == ["matmul", "rms_norm", "rms_norm_bwd", "matmul_bwd"]
    assert [ours["matmul"], ours["matmul_bwd"], ours["rms_norm_bwd"]] == ["jnp", "jnp", GPU_BACKEND]
    bypassing = [row for row in rows if row.backend == "xla"]
    assert [row.op for row in bypassing] == ["dot_general", "dot_general_bwd", "dot_general_bwd"]
    assert all("float32 × float32" in row.reason for row in bypassing)


def test_the_printed_report_shows_types_tiles_and_the_callers_line():
    with mp.use_backend(GPU_BACKEND):
        report = mp.explain(loss, W, X, target="h100")
    heading, types, tiles = str(report).split("\n\n")[1].splitlines()
    assert heading == f"matmul [{GPU_BACKEND}]: asked for"
    assert types.startswith("    1 × bf16[256,512] bf16[512,512] -> bf16[256,512]")
    assert f"test_inspection.py:{loss.__code__.co_firstlineno + 1}" in types
    assert "=" in tiles and tiles.split() == ["tiles:", *report.rows[0].tiles.split()]


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        h = linen.Embed(50304, 768)(tokens)
        for _ in range(2):
            h += linen.MultiHeadAttention(12)(linen.LayerNorm()(h), mask=linen.make_causal_mask(tokens))
            h += linen.Dense(768)(linen.gelu(linen.Dense(3072)(linen.RMSNorm()(h))))
        return optax.softmax_cross_entropy_with_integer_labels(linen.Dense(50304)(h), tokens).mean()


@pytest.mark.parametrize("devices", [1, 4])
def test_a_transformers_report_fits_120_columns_and_loses_nothing(devices):
    tokens = jax.ShapeDtypeStruct((8, 2048), jnp.int32)
    params = jax.eval_shape(Transformer().init, jax.random.key(0), tokens)
    split = NamedSharding(Mesh(jax.devices("cpu")[:devices], ("data",)), PartitionSpec("data"))
    step = jax.grad(mp.autocast(Transformer().apply, "c=bf16"))
    report = mp.explain(step, params, tokens.update(sharding=split), target="h100")
    assert max(map(len, str(report).splitlines())) <= 120
    text = " ".join(str(report).split())
    assert ("each shard of 4 devices" in text) == (devices == 4)
    assert sum(map(int, re.findall(r"(?m)^ +(\d+) × ", str(report)))) == len(report.rows)
    for row in report.rows:
        assert f"{row.op} [{row.backend}]: {row.reason}" in text and row.source in text and row.tiles in text


@pytest.mark.parametrize("target", ["a100", "h100", "b200", "v5e"])
def test_without_a_timing_it_does_not_say_that_xla_is_as_good(target):
    (row,) = mp.explain(mp.matmul, X, X.update(shape=(512, 512)), target=target).rows
    assert (row.backend, row.reason) == ("jnp", f"untuned, and no kernel is known to beat XLA on {target}")


def test_it_looks_inside_control_flow_takes_static_arguments_and_runs_nothing():
    def fn(x, name, steps):
        jax.debug.callback(lambda: 1 / 0)
        norm = jax.checkpoint(jax.jit(getattr(mp, name)))
        x = jax.lax.scan(lambda h, _: (norm(h), None), x, length=steps)[0]
        return jax.lax.cond(x[0, 0] > 0, norm, jnp.sin, x), name

    report = mp.explain(fn, X, "rms_norm", 3)
    assert [row.op for row in report.rows] == ["rms_norm"] * 2
    assert "No ops" in str(mp.explain(jnp.sin, X))

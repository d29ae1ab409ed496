"""`explain`."""

import jax
import jax.numpy as jnp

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


def test_the_table_shows_types_tiles_and_the_callers_line():
    with mp.use_backend(GPU_BACKEND):
        table = str(mp.explain(loss, W, X, target="h100"))
    line = next(line for line in table.splitlines() if " matmul " in line)
    source = f"test_inspection.py:{loss.__code__.co_firstlineno + 1}"
    for part in (GPU_BACKEND, "bfloat16[256, 512] bfloat16[512, 512]", source):
        assert part in line
    with mp.use_backend(GPU_BACKEND):
        tiles = mp.explain(loss, W, X, target="h100").rows[0].tiles
    assert "=" in tiles and tiles in line


def test_it_looks_inside_control_flow_takes_static_arguments_and_runs_nothing():
    def fn(x, name, steps):
        jax.debug.callback(lambda: 1 / 0)
        norm = jax.checkpoint(jax.jit(getattr(mp, name)))
        x = jax.lax.scan(lambda h, _: (norm(h), None), x, length=steps)[0]
        return jax.lax.cond(x[0, 0] > 0, norm, jnp.sin, x), name

    report = mp.explain(fn, X, "rms_norm", 3)
    assert [row.op for row in report.rows] == ["rms_norm"] * 2
    assert "No ops" in str(mp.explain(jnp.sin, X))

"""What we hand to cuDNN and make of its results. It runs only on a GPU, so a model stands in for it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import mp_core as mp
from bench.families import attention as family
from mp_kernels import compat
from mp_kernels.core import chips
from mp_kernels.core.chips import CHIPS
from tests.support import attention
from tests.support.accuracy import assert_accurate
from tests.support.backends import BF16, F16, F32
from tests.support.slow import slow_except
from tests.support.toolchain import Case, compiled, on, on_gpus
from tests.support.tracing import lower_for, with_gradients


def model_of_cudnn(
    query, key, value, *, scale, bias=None, lengths=None, is_causal=False, window=None, saved=None
):
    """Flash attention's formulas in f32. What cuDNN leaves undefined, such as padded positions, is NaN."""
    assert bias is None or (bias.dtype, bias.shape[2:]) == (query.dtype, (query.shape[1], key.shape[1]))
    repeats = query.shape[2] // key.shape[2]
    q, k, v = query.astype(F32), *(x.astype(F32).repeat(repeats, 2) for x in (key, value))
    rows, columns = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    real_rows, real_columns = (
        positions < length[:, None, None, None]
        for positions, length in zip((rows, columns), lengths or [jnp.array([1 << 30])] * 2, strict=True)
    )
    allowed = real_columns & ((columns <= rows) | (not is_causal)) & (rows - columns < (window or 1 << 30))
    scores = jnp.where(
        allowed, jnp.einsum("bthd,bshd->bhts", q, k) * scale + (0 if bias is None else bias), -jnp.inf
    )

    def result(values, is_real):
        return jnp.where(is_real.reshape(len(is_real), -1, 1, 1), values, jnp.nan).astype(query.dtype)

    if saved is None:
        y = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)
        return result(y, real_rows), jax.nn.logsumexp(scores, -1)
    logsumexp, y, dy = (x.astype(F32) for x in saved)
    weights = jnp.exp(scores - logsumexp[..., None]) * real_rows
    dscores = weights * (
        jnp.einsum("bthd,bshd->bhts", dy, v) - jnp.einsum("bthd,bthd->bht", dy, y)[..., None]
    )

    def for_keys(by_query, x):
        sums = jnp.einsum("bhts,bthd->bshd", by_query, x).reshape(*key.shape[:3], repeats, -1).sum(3)
        return result(sums, real_columns)

    dquery = result(jnp.einsum("bhts,bshd->bthd", dscores, k) * scale, real_rows)
    return dquery, for_keys(dscores * scale, q), for_keys(weights, dy)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_except(attention.OPTIONS, "causal", "lengths", "fully masked rows"))
def test_each_option_against_float64(name, dtype, monkeypatch):
    calls = []
    monkeypatch.setattr(
        compat, "cudnn_attention", lambda *a, **kw: calls.append(1) or model_of_cudnn(*a, **kw)
    )
    monkeypatch.setattr(chips, "identify", lambda *_: CHIPS["h100"])
    args, options = attention.operands(dtype), attention.OPTIONS[name]
    actual = jax.jit(with_gradients(functools.partial(mp.dot_product_attention, **options)))(*args)
    assert len(calls) == 2
    for a, wanted in zip(
        jax.tree.leaves(actual), jax.tree.leaves(attention.oracle(*args, **options)[:2]), strict=True
    ):
        assert_accurate(a, wanted)


@pytest.mark.parametrize("name", ["plain", "causal", "causal window", "lengths", "fully masked rows"])
def test_the_custom_calls_are_those_of_jax_nn(name, monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91200)
    # JAX 0.10 would also ask for the gradient of a boolean mask's bias, which nothing reads.
    monkeypatch.setattr(fused_attention_stablehlo, "should_export_dbias", lambda *_: False, raising=False)
    options = attention.OPTIONS[name]
    theirs = {"mask": options["mask"] & np.tri(10, 12, dtype=bool)} if "mask" in options else options

    def calls(function):
        # JAX wraps its call for `custom_partitioning`, which does nothing on a single device.
        text = lower_for(CHIPS["h100"], with_gradients(function), *attention.operands(BF16))
        return sorted(re.findall(r"custom_call @\"?(__cudnn[$\w]+)\"?\(.*?\) (.*) loc", text))

    ours = calls(functools.partial(mp.dot_product_attention, **options))
    assert len(ours) == 2
    assert ours == calls(functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **theirs))


@pytest.mark.parametrize(
    ("target", "sizes", "options", "reason"),
    [
        ("h100", {}, {"policy": "f32"}, "has no float32"),
        ("h100", {"head_dim": 20}, {}, "a multiple of 8"),
        ("a100", {"head_dim": 256}, {}, "at most 128"),
        ("h100", {"queries": 77}, {"mask": np.ones(12, bool)}, "even sequence lengths"),
        ("h100", {}, {"local_window_size": 2}, "only if it is causal"),
        ("v5e", {}, {}, "v5e"),
    ],
)
def test_what_cudnn_refuses_runs_in_jnp(target, sizes, options, reason):
    _, *args = attention.operands(BF16, **sizes)
    (row,) = mp.explain(functools.partial(mp.dot_product_attention, **options), *args, target=target).rows
    assert row.backend == "jnp" and reason in row.reason
    with pytest.raises(mp.UnsupportedError, match=reason):
        mp.explain(
            functools.partial(mp.dot_product_attention, backend="cudnn", **options), *args, target=target
        )


@pytest.mark.parametrize(("scope", "backend"), [("auto", "cudnn"), ("mosaic_gpu", "cudnn"), ("jnp", "jnp")])
def test_a_pallas_scope_leaves_attention_on_cudnn(scope, backend):
    with mp.use_backend(scope):
        report = mp.explain(with_gradients(mp.dot_product_attention), *attention.operands(F16), target="b200")
    assert [row.backend for row in report.rows] == [backend] * 2


def case(variant, length, backend="auto"):
    workload = family.workload(variant, 2, length)
    return Case(workload.on(backend), workload.args, inspect="none")


@on_gpus
@pytest.mark.parametrize("variant", ["window", "lengths", "masked"])
def test_both_passes_compile_to_cudnn(target, variant):
    assert sum("fmha" in step.target for step in compiled(target, case, variant, 1024).steps) == 2


@on("h100")
@pytest.mark.parametrize("backend", ["auto", "jnp"])
def test_memory_grows_linearly_with_the_length(target, backend):
    short, long = (
        compiled(target, case, "causal", length, backend).temporary_bytes for length in (1024, 8192)
    )
    assert long <= 8.5 * short

"""What we hand to cuDNN and make of its results. It runs only on a GPU, so a model stands in for it."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import mp_core as mp
from bench.families import attention as family
from bench.families import attention_limits
from bench.ops import catalogue, timing
from bench.ops.measure import Prepared
from bench.ops.programs import Programs
from mp_kernels import compat
from mp_kernels.backends.table import BACKENDS
from mp_kernels.core import chips
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.attention.centering import centered
from tests.support import attention
from tests.support.accuracy import assert_accurate, f64
from tests.support.backends import BF16, F16, F32
from tests.support.slow import slow_except
from tests.support.toolchain import Case, compiled, on, on_gpus, shaped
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

    if bias is not None and lengths is None and key.shape[1] % 128 == 64:
        # The missing half of the last tile has keys of zero and scores of zero.
        dscores += 0 * jnp.exp(-logsumexp[..., None])
    dquery = result(jnp.einsum("bhts,bshd->bthd", dscores, k) * scale, real_rows)
    return dquery, for_keys(dscores * scale, q), for_keys(weights, dy)


@pytest.fixture(autouse=True)
def without_our_kernels(monkeypatch):
    """As on an old JAX, where `auto` gives cuDNN all that it can take, and the rest to jnp."""
    monkeypatch.setitem(BACKENDS, "mosaic_gpu", dataclasses.replace(BACKENDS["mosaic_gpu"], least_jax=(99,)))


@pytest.fixture
def calls(monkeypatch):
    """Runs attention as on an H100, with the model in place of cuDNN, and counts the calls to that."""
    calls = []
    monkeypatch.setattr(
        compat, "cudnn_attention", lambda *a, **kw: calls.append(1) or model_of_cudnn(*a, **kw)
    )
    monkeypatch.setattr(chips, "identify", lambda *_: CHIPS["h100"])
    return calls


@pytest.fixture
def on_cudnn(calls):
    yield
    assert calls


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_except(attention.OPTIONS, "causal", "lengths", "fully masked rows"))
def test_each_option_against_float64(name, dtype, calls):
    args, options = attention.operands(dtype), attention.OPTIONS[name]
    attend = functools.partial(mp.dot_product_attention, backend="cudnn", **options)
    actual = jax.jit(with_gradients(attend))(*args)
    assert len(calls) == 2
    for a, wanted in zip(
        jax.tree.leaves(actual), jax.tree.leaves(attention.oracle(*args, **options)[:2]), strict=True
    ):
        assert_accurate(a, wanted)


def both_passes(args, **options):
    y, gradients = jax.jit(with_gradients(functools.partial(mp.dot_product_attention, **options)))(*args)
    return y, *gradients


def errors(results, args, **options):
    y, gradients, _ = attention.oracle(*args, **options)
    return [
        np.linalg.norm(f64(a) - b) / np.linalg.norm(b) for a, b in zip(results, (y, *gradients), strict=True)
    ]


def with_offsets(**sizes):
    dy, query, key, value = attention.operands(F32, **{"queries": 128, "keys": 128, "head_dim": 64} | sizes)
    return [x.astype(BF16) for x in (dy, query, key + 4, value + 16)]


@pytest.mark.usefixtures("on_cudnn")
@pytest.mark.parametrize("name", slow_except(attention.PADDED, "mask"))
def test_what_lies_beyond_the_lengths_has_no_effect(name):
    attention.assert_padding_has_no_effect(BF16, attention.PADDED[name])


@pytest.mark.usefixtures("on_cudnn")
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow, id="plain"),
        pytest.param({"key_value_seq_lengths": np.int32([40, 40])}, id="lengths"),
        pytest.param({"mask": np.arange(128) < 40}, marks=pytest.mark.slow, id="mask"),
    ],
)
def test_keys_and_values_with_a_common_offset(options):
    args = with_offsets()
    padded = [x.copy() for x in args]
    if options:
        padded[2][:, 40:] = np.nan
    y, dquery, dkey, dvalue = errors(both_passes(padded, **options), args, **options)
    # What remains comes from the values' offset, through the rounding of the saved result.
    assert max(y, dvalue) < 3e-3 and max(dquery, dkey) < 0.045


@pytest.mark.usefixtures("on_cudnn")
def test_later_keys_do_not_disturb_a_causal_result():
    dy, query, key, value = with_offsets(batch=1)
    value = (value - 16).astype(BF16)
    step = jax.jit(with_gradients(functools.partial(mp.dot_product_attention, is_causal=True)))
    wanted = attention.oracle(dy, query, key, value, is_causal=True)[0][:, :8]
    for later in (0, 16, -1e3, 1e10, np.inf, np.nan):
        key[:, 8:] = later
        assert_accurate(step(dy, query, key, value)[0][:, :8], wanted)


@pytest.mark.usefixtures("on_cudnn")
def test_scores_with_an_offset_that_a_log_sum_exp_cannot_hold():
    args = attention.operands(BF16)
    args[1][..., 0] = args[2][..., 0] = 2.0**14
    y, dquery, _, dvalue = errors(both_passes(args), args)
    assert max(y, dquery, dvalue) < 3e-3


@pytest.mark.usefixtures("on_cudnn")
def test_padding_loses_to_very_low_scores_in_f16():
    args, options = attention.operands(F16), {"mask": np.arange(attention.KEYS) >= 3, "scale": 1.0}
    args[1][..., 0], args[2][..., 0] = 256, -256
    y = jax.jit(functools.partial(mp.dot_product_attention, **options))(*args[1:])
    # A score near -65,536 has a rounding error of up to 2⁻⁸ in f32.
    assert_accurate(y, attention.oracle(*args, **options)[0], bound=2.0**-7)


def test_centering_neither_causes_nor_hides_an_overflow():
    key = np.full((1, 16, 2, 8), 30_000, F16)
    key[0, 0, 0, 0], key[0, 0, 1, 0] = -60_000, np.inf
    expected = key.copy()
    expected[..., 1:] = 0
    np.testing.assert_array_equal(jax.jit(centered)(key, None), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cudnn")
def test_second_derivatives_with_centered_keys():
    dy, query, key, value = with_offsets(queries=8, keys=12, head_dim=16)

    def second(backend, dtype):
        def gradient(key):
            attend = functools.partial(
                mp.dot_product_attention, key=key, value=value.astype(dtype) - 16, backend=backend
            )
            return with_gradients(attend)(dy.astype(dtype), query.astype(dtype))[1][0]

        return jax.jit(lambda key: jax.jvp(gradient, (key,), (value.astype(dtype) - 16,))[1])(
            key.astype(dtype)
        )

    assert_accurate(second("auto", BF16), second("jnp", F32), bound=0.01)


@pytest.mark.parametrize("name", slow_except(attention_limits.CASES, "low_scores", "large_masked_key"))
def test_the_hard_inputs_of_the_chip_checks(name, calls, tmp_path):
    workload = attention_limits.CASES[name](small=True)
    case = catalogue.as_case(name, workload, [], is_check=True)
    assert list(case.implementations) == ["auto", *["cudnn"] * ("cudnn" in workload.backends)]
    for backend in case.implementations:
        assert Prepared(case, Programs(tmp_path), timing.one_call).measure(backend, 0).status == "ok"
    assert bool(calls) == (name != "large_later_key")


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

    ours = calls(functools.partial(mp.dot_product_attention, backend="cudnn", **options))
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
        ("h100", {}, {"softcap": 3.0}, "does not take a soft cap"),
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


def chosen(fn, *args):
    """The backend and the reason for the forward pass on an H100."""
    (row,) = mp.explain(fn, *args, target="h100").rows
    return row.backend, row.reason


@pytest.mark.parametrize(
    ("shape", "backend"),
    [
        ((1, 65_535, 2, 1, 8), "cudnn"),
        ((1, 65_536, 2, 1, 8), "jnp"),
        ((256, 256, 2, 1, 8), "jnp"),
        ((1, 1, 2, 65_536, 8), "jnp"),
    ],
    ids=str,
)
def test_the_most_sequences_and_heads(shape, backend):
    used, reason = chosen(jax.vmap(mp.dot_product_attention), *[shaped(shape, BF16)] * 3)
    assert used == backend and ("65,535" in reason) == (backend == "jnp")


@pytest.mark.parametrize(
    ("batch", "shape", "options", "backend"),
    [
        (32, (8192, 8192), {}, "cudnn"),
        (32, (8192, 8192), {"query_seq_lengths": np.ones(32, np.int32)}, "cudnn"),
        (32, (8192, 8192), {"key_value_seq_lengths": np.ones(32, np.int32)}, "jnp"),
        (32, (32, 1, 1, 8192), {}, "jnp"),
        (31, (31, 1, 1, 8192), {}, "cudnn"),
        (2, (2, 32, 8192, 8192), {}, "jnp"),
        (2, (32, 1, 8192), {}, "jnp"),
    ],
    ids=lambda value: str(list(value) if isinstance(value, dict) else value),
)
def test_the_size_limit_counts_the_bias_that_cudnn_gets(batch, shape, options, backend):
    args = *[shaped((batch, 8192, 32, 64), BF16)] * 3, shaped(shape, BF16)
    used, reason = chosen(functools.partial(mp.dot_product_attention, **options), *args)
    assert used == backend and ("2³¹" in reason) == (backend == "jnp")


@pytest.mark.parametrize(
    ("shape", "options", "backend"),
    [
        ((2, 1, 1, 12), {}, "cudnn"),
        ((2, 1, 1, 12), {"is_causal": True}, "jnp"),
        ((2, 1, 1, 12), {"local_window_size": 2}, "jnp"),
        ((10, 12), {}, "jnp"),
        ((4, 1, 12), {}, "jnp"),
        ((10, 12), {"backend": "cudnn"}, "cudnn"),
    ],
    ids=str,
)
def test_in_f16_auto_gives_cudnn_only_masks_that_all_queries_share(shape, options, backend):
    attend = functools.partial(mp.dot_product_attention, **options)
    used, reason = chosen(attend, *attention.operands(F16)[1:], shaped(shape, F32))
    assert used == backend and ("32,768" in reason) == (backend == "jnp")


def test_the_size_limit_counts_shared_key_heads_once():
    key = shaped((1, 2**20, 1, 64), BF16)
    assert chosen(mp.dot_product_attention, shaped((1, 2, 32, 64), BF16), key, key)[0] == "cudnn"


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [
        ((9, 10, 0), (9, 0), "9.10.2 or later"),
        ((9, 10, 1), (8, 0), "9.10.2 or later"),
        ((9, 10, 2), (10, 3), "9.11 or later"),
        ((9, 10, 2), (10, 0), None),
        ((9, 11, 0), (10, 3), None),
        (None, (10, 3), None),
    ],
    ids=str,
)
def test_the_versions_of_cudnn(version, capability, reason, monkeypatch):
    monkeypatch.setattr(compat, "cudnn_version", lambda: version)
    monkeypatch.setitem(CHIPS, "h100", dataclasses.replace(CHIPS["h100"], capability=capability))
    used, said = chosen(mp.dot_product_attention, *attention.operands(BF16)[1:])
    assert used == "cudnn" if reason is None else (used == "jnp" and reason in said)


@pytest.mark.parametrize(("scope", "backend"), [("auto", "cudnn"), ("triton", "cudnn"), ("jnp", "jnp")])
def test_a_scope_whose_backend_has_no_attention_leaves_attention_on_cudnn(scope, backend):
    with mp.use_backend(scope):
        report = mp.explain(with_gradients(mp.dot_product_attention), *attention.operands(F16), target="b200")
    assert [row.backend for row in report.rows] == [backend] * 2


def case(variant, length, backend="auto"):
    workload = family.workload(variant, 2, length)
    return Case(workload.on(backend), workload.args, inspect="none")


@on_gpus
@pytest.mark.parametrize("variant", ["window", "lengths", "masked"])
def test_both_passes_compile_to_cudnn(target, variant):
    assert sum("fmha" in step.target for step in compiled(target, case, variant, 1024, "cudnn").steps) == 2


def hard_case(name):
    workload = attention_limits.CASES[name]()
    return Case(workload.on("auto"), workload.args, inspect="none")


@on("h100")
@pytest.mark.slow
@pytest.mark.parametrize("name", attention_limits.CASES)
def test_the_hard_inputs_compile_to_cudnn_or_to_our_kernels(target, name):
    report = compiled(target, hard_case, name)
    is_native = name in ("large_masked_key", "offsets", "most_sequences")
    assert report.hlo.count('custom_call_target="__cudnn$fmha') == 2 * is_native
    assert is_native or report.pallas_launches == 3


@on("h100")
@pytest.mark.parametrize("backend", ["auto", "jnp"])
def test_memory_grows_linearly_with_the_length(target, backend):
    short, long = (
        compiled(target, case, "causal", length, backend).temporary_bytes for length in (1024, 8192)
    )
    assert long <= 8.5 * short

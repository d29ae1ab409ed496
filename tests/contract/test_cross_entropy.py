"""`linear_cross_entropy` on every backend, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from mp_kernels.core import chips
from mp_kernels.ops.cross_entropy import reference
from tests.support import oracles
from tests.support.accuracy import BOUNDS, assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, over
from tests.support.tracing import with_gradients

EVERY_OPTION = {"ignore_index": 2, "label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}


def oracle(x, w, bias, labels, weights, ignore_index=None, label_smoothing=0.0, z_loss=0.0, softcap=None):
    """Returns each token's weighted loss, and the gradients of their sum for `x`, `w` and `bias`."""
    x, w, weights = f64(x), f64(w), f64(weights) * (labels != ignore_index)
    logits = x @ w + f64(bias)
    slope = 1 if softcap is None else 1 - np.tanh(logits / softcap) ** 2
    logits = logits if softcap is None else softcap * np.tanh(logits / softcap)
    lse = np.logaddexp.reduce(logits, -1, keepdims=True)
    target = (np.arange(w.shape[1]) == labels[..., None]) * (1 - label_smoothing) + label_smoothing / w.shape[
        1
    ]
    losses = (target * (lse - logits)).sum(-1) + z_loss * lse[..., 0] ** 2
    dlogits = (np.exp(logits - lse) * (1 + 2 * z_loss * lse) - target) * slope * weights[..., None]
    flat = dlogits.reshape(-1, w.shape[1])
    return losses * weights, (dlogits @ w.T, x.reshape(-1, w.shape[0]).T @ flat, flat.sum(0))


def operands(tokens, width, vocabulary, dtype):
    """f32 values that `dtype` holds exactly."""
    x, w = normal(0, (*tokens, width), dtype), normal(1, (width, vocabulary), dtype, width**-0.5)
    labels = np.random.default_rng(2).integers(vocabulary, size=tokens, dtype=np.int32)
    return x.astype(F32), w.astype(F32), normal(3, vocabulary, F32), labels


def check(
    backend, dtype, tokens, width, vocabulary, reduction="mean", chunk_size=None, tied=False, **options
):
    x, w, bias, labels = operands(tokens, width, vocabulary, dtype)
    weights = np.abs(normal(4, tokens, F32)) + 0.5
    cotangent = normal(5, tokens if reduction == "none" else (), F32)

    def loss(x, w, bias):
        own = {"reduction": reduction, "chunk_size": chunk_size, "policy": mp.Policy(F32, dtype, dtype)}
        w = w.T if tied else w
        return mp.linear_cross_entropy(
            x,
            w,
            labels,
            bias=bias,
            weights=weights,
            vocab_axis=int(not tied),
            **own,
            **options,
            **backend.options,
        )

    kernels = "matmul cross_entropy" if backend.name == "mosaic_gpu" else "matmul"
    value, gradients = backend.run(kernels, with_gradients(loss), cotangent, x, w, bias)
    total = (weights * (labels != options.get("ignore_index"))).sum() if reduction == "mean" else 1
    losses, _ = oracle(x, w, bias, labels, weights / total, **options)
    assert value.dtype == F32
    for actual in (value, jax.jit(loss)(x, w, bias)):
        assert_accurate(actual, losses if reduction == "none" else losses.sum())
    for actual, wanted in zip(
        gradients, oracle(x, w, bias, labels, weights * cotangent / total, **options)[1], strict=True
    ):
        assert_accurate(actual, wanted, bound=BOUNDS[np.dtype(dtype).name])


@over(dtypes=(BF16, F16), slow=("triton", "mosaic_gpu", "float16"))
def test_every_option_on_every_backend(backend, dtype):
    check(backend, dtype, (3, 11), 24, 50, chunk_size=16, **EVERY_OPTION)


@over("jnp", dtypes=(F32, F16), slow=("float32",))
@oracles.seeded(3)
@given(
    tokens=st.lists(st.integers(3, 9), max_size=2),
    width=st.integers(8, 40),
    vocabulary=st.integers(20, 300),
    chunk_size=st.none() | st.integers(1, 9),
    reduction=st.sampled_from(["none", "sum", "mean"]),
    tied=st.booleans(),
)
def test_any_shape(backend, dtype, tokens, width, vocabulary, chunk_size, reduction, tied):
    check(backend, dtype, tuple(tokens), width, vocabulary, reduction, chunk_size, tied)


@over("jnp")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_seven_tokens_in_chunks_of_four(backend, reduction):
    check(backend, F32, (7,), 8, 5, reduction, chunk_size=4, tied=True, **EVERY_OPTION)


def test_label_smoothing_is_that_of_optax():
    x, w, _, labels = operands((6,), 8, 5, F32)
    expected = optax.softmax_cross_entropy(x @ w, optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.2))
    assert_accurate(mp.linear_cross_entropy(x, w, labels, label_smoothing=0.2, reduction="none"), expected)


def value_and_gradients(x, w, labels, factor=1.0, **options):
    def loss(x, w):
        return mp.linear_cross_entropy(x, w, labels, **options).sum() * factor

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(x, w)


@pytest.mark.parametrize("tokens", [0, 7])
def test_without_a_token_that_counts_everything_is_zero(tokens):
    x, w, _, _ = operands((tokens,), 8, 5, F16)
    results = value_and_gradients(
        x, w, np.full(tokens, -100), ignore_index=-100, chunk_size=4, policy="c=f16"
    )
    assert [np.abs(leaf).sum() for leaf in jax.tree.leaves(results)] == [0, 0, 0]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_nan_of_an_ignored_token_reaches_nothing(reduction):
    x, w, _, labels = operands((7,), 8, 5, F32)
    x[3], labels[3], kept = np.nan, -100, np.arange(7) != 3
    value, (dx, dw) = value_and_gradients(x, w, labels, ignore_index=-100, chunk_size=4, reduction=reduction)
    losses, (wanted_dx, wanted_dw, _) = oracle(
        x[kept], w, 0, labels[kept], 1 / 6 if reduction == "mean" else 1
    )
    for actual, wanted in ((value, losses.sum()), (dx, np.insert(wanted_dx, 3, 0, 0)), (dw, wanted_dw)):
        assert_accurate(actual, wanted)


@pytest.mark.parametrize(
    ("label", "dtype"), [(5, np.int32), (-1, np.int8), (156, np.uint8), (2**32 - 100, np.uint32)]
)
def test_a_label_out_of_range_gives_nan(label, dtype):
    x, w, _, _ = operands((3,), 8, 5, F32)
    labels = np.array([0, label, 4], dtype)
    losses = mp.linear_cross_entropy(x, w, labels, ignore_index=-100, reduction="none")
    assert np.isnan(losses).tolist() == [False, True, False]
    assert not mp.all_finite(value_and_gradients(x, w, labels, ignore_index=-100)[1])


@pytest.mark.parametrize("loss_scale", [1.0, 2.0**15])
def test_f16_with_a_large_vocabulary_neither_underflows_nor_overflows(loss_scale):
    x, w, _, labels = operands((96,), 8, 50257, F16)
    _, (dx, dw) = value_and_gradients(x, w, labels, loss_scale, policy="c=f16", chunk_size=32)
    _, (wanted_dx, wanted_dw, _) = oracle(x, w, 0, labels, loss_scale / 96)
    # The columns that are nobody's label hold only the small terms, which are the ones that could underflow.
    others = np.setdiff1d(np.arange(50257), labels)
    for actual, wanted in ((dx, wanted_dx), (dw, wanted_dw), (dw[:, others], wanted_dw[:, others])):
        assert_accurate(actual, wanted, bound=BOUNDS["float16"])


def test_logits_are_never_rounded():
    x, w = np.ones((1, 2), BF16), np.array([[1000, 1000], [0, 1]], BF16)
    assert mp.linear_cross_entropy(x, w, np.array([0])) == pytest.approx(np.log1p(np.e), abs=1e-4)


def test_the_one_pass_sums_of_a_gpu():
    logits = normal(0, (5, 301), F32, 30)
    logits[1, :200], logits[2], logits[3, 7], logits[4, 300] = -np.inf, 4.0, np.nan, 1e30
    is_label = np.broadcast_to(np.arange(301) == 250, logits.shape)
    loss = reference.Loss(301, ("label",))
    sums = jax.jit(functools.partial(reference.row_sums_in_one_pass, loss))(logits, is_label)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(loss.logsumexp(sums), np.logaddexp.reduce(f64(logits), -1), rtol=1e-6)
    np.testing.assert_array_equal(sums.picked, logits[:, 250])
    np.testing.assert_allclose(
        sums.mean_gap, (logits.max(-1, keepdims=True) - f64(logits)).mean(-1), rtol=1e-5
    )


def test_ten_equal_logits_of_2_to_the_26():
    x, w = np.ones((1, 1), F32), np.full((1, 10), 2.0**26, F32)
    assert mp.linear_cross_entropy(x, w, np.array([3])) == pytest.approx(np.log(10))


@pytest.fixture(params=["two passes", "one pass", "split vocabulary"])
def place(request, monkeypatch):
    """Selects a form of the row sums, and returns a function that places `w` and `bias` for it."""
    if request.param == "one pass":
        monkeypatch.setattr(chips, "identify", lambda *_: chips.CHIPS["h100"])
    if request.param != "split vocabulary":
        with mp.use_backend("jnp"):
            yield lambda *args: args
        return
    with jax.set_mesh(jax.make_mesh((4,), ("model",), devices=jax.devices("cpu")[:4])):
        yield lambda w, bias: jax.device_put((w, bias), (jax.P(None, "model"), jax.P("model")))


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1},
        *(pytest.param(each, marks=pytest.mark.slow) for each in ({}, {"z_loss": 1e-16}, {"softcap": 30.0})),
    ],
    ids=str,
)
def test_logits_with_a_large_common_offset(place, options):
    # The logits are even integers, which f32 holds exactly at every one of these offsets.
    x, w, _, labels = operands((7,), 8, 12, F32)
    x, w = np.round(x), 2 * np.round(2 * w)

    @jax.jit
    def step(x, w, bias):
        def loss(x, w, bias):
            return mp.linear_cross_entropy(x, w, labels, bias=bias, chunk_size=4, **options)

        return jax.value_and_grad(loss, (0, 1, 2))(x, w, bias)

    for offset in (2.0**24, -(2.0**24), 3 * 2.0**17):
        bias = np.full(12, offset, F32)
        value, gradients = step(x, *place(w, bias))
        losses, wanted = oracle(x, w, bias, labels, 1 / 7, **options)
        for actual, expected in zip((value, *gradients), (losses.sum(), *wanted), strict=True):
            assert_accurate(actual, expected)


@pytest.mark.parametrize("softcap", [pytest.param(None, marks=pytest.mark.slow), 1e9])
def test_equal_logits_of_any_size(place, softcap):
    x, w, _, labels = operands((3,), 8, 12, F32)

    def loss(w, bias):
        return mp.linear_cross_entropy(x, w, labels, bias=bias, softcap=softcap, label_smoothing=0.2)

    step = jax.jit(jax.value_and_grad(loss, 1))
    for offset in (2.0**26, 3e8, -1e30, 3e38):
        value, dbias = step(*place(0 * w, np.full(12, offset, F32)))
        slope = 1 if softcap is None else 1 - np.tanh(offset / softcap) ** 2
        assert_accurate(value, np.log(12))
        assert_accurate(dbias, slope * oracle(x, 0 * w, 0, labels, 1 / 3, label_smoothing=0.2)[1][2])


@pytest.mark.slow
def test_classes_that_are_ruled_out_with_minus_infinity(place):
    x, w, bias, labels = operands((3,), 8, 12, F32)
    bias[6:] = -np.inf
    step = jax.value_and_grad(lambda w, bias: mp.linear_cross_entropy(x, w, labels % 6, bias=bias))
    value, dw = jax.jit(step)(*place(w, bias))
    losses, (_, wanted, _) = oracle(x, w[:, :6], bias[:6], labels % 6, 1 / 3)
    assert_accurate(value, losses.sum())
    assert_accurate(dw, np.pad(wanted, ((0, 0), (0, 6))))


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_the_number_of_products_in_each_chunk(reduction, products):
    x, w, _, labels = operands((64,), 8, 5, F32)
    step = functools.partial(value_and_gradients, reduction=reduction, chunk_size=16)
    rows = [row for row in mp.explain(step, x, w, labels).rows if row.op.startswith("linear")]
    # The program holds a chunk's products twice: for the first chunk, and in the loop over the others.
    assert [row.op.removesuffix("_bwd") for row in rows] == ["linear_cross_entropy"] * 2 * products
    assert jax.jit(step).lower(x, w, labels).as_text().count("stablehlo.dot_general") == 2 * products


def test_a_mapped_loss_with_shared_weights_keeps_no_gradient_for_each_example():
    x, w, _, labels = operands((4, 6), 8, 5, F32)
    gradient = jax.grad(lambda w: jnp.sum(jax.vmap(mp.linear_cross_entropy, (0, None, 0))(x, w, labels)))
    assert "4x8x5" not in jax.jit(gradient).lower(w).as_text()
    assert_accurate(gradient(w), oracle(x, w, 0, labels, 1 / 6)[1][1])

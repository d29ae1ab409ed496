"""The dtypes that the ops settle on, and their errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mp_core as mp
from tests.support.backends import BF16, F16, F32

I8, I32, C64 = jnp.int8, jnp.int32, jnp.complex64
X, ROW = np.ones((3, 4), F32), np.ones(4, F32)


@pytest.mark.parametrize(
    "a, b, options, expected",
    [
        (BF16, F32, {}, F32),
        (BF16, F16, {}, F32),
        (I32, BF16, {}, BF16),
        (F32, F32, {"policy": "c=bf16,o=f32"}, F32),
        (F32, F32, {"policy": "c=bf16,o=f32", "preferred_element_type": F16}, F16),
        (I8, I8, {"policy": "c=bf16"}, I8),
        (I8, I8, {"preferred_element_type": I32}, I32),
        (bool, bool, {}, bool),
        (C64, F32, {"policy": "c=bf16"}, C64),
    ],
)
def test_the_dtype_of_a_product(a, b, options, expected):
    y = mp.matmul(X.astype(a), X.T.astype(b), **options)
    np.testing.assert_array_equal(y, np.full((3, 3), 4).astype(expected), strict=True)


@pytest.mark.filterwarnings("error:Casting.*complex")
def test_gradients_of_complex_and_of_half_integer_products():
    z = jnp.asarray(X * (1 + 2j))
    for fn in (
        lambda matmul: jax.grad(lambda z: jnp.abs(matmul(z, z.T)).sum())(z),
        lambda matmul: jax.grad(lambda x: jnp.abs(matmul(x, z.T)).sum())(X),
        lambda matmul: jax.grad(lambda x: jnp.abs(matmul(x, x.T, preferred_element_type=C64)).sum())(X),
        lambda matmul: jax.grad(lambda x: matmul(x, 2 * X.T.astype(I32)).sum())(X),
    ):
        np.testing.assert_allclose(fn(mp.matmul), fn(jnp.matmul), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, F32),
        ({"policy": "p=bf16"}, BF16),
        ({"policy": "p=f16"}, F32),
        ({"policy": "p=bf16", "out_dtype": F16}, F16),
    ],
)
def test_the_dtype_of_unscaled_leaves(options, expected):
    assert mp.unscale_and_check(X.astype(F16), 2, **options)[0].dtype == expected


@pytest.mark.parametrize(
    "scale, expected",
    [(4, 4), (2**40, 2**40), (np.float16(4), 4), (mp.NoOpLossScale(), 1), (mp.DynamicLossScale(), 2**15)],
    ids=lambda value: type(value).__name__,
)
def test_kinds_of_loss_scale(scale, expected):
    np.testing.assert_array_equal(mp.unscale_and_check(ROW, scale)[0], 1 / expected)


CONTRACT = (((1,), (1,)), ((), ()))
LABELS = np.zeros(3, np.int32)
MISTAKES = [
    (lambda: mp.matmul(X, X), r"matmul: the last axis of a .* a is float32\[3, 4\] and b is float32\[3, 4\]"),
    (lambda: mp.matmul(X, 2.0), r"matmul: both factors need at least one axis"),
    (lambda: mp.matmul(np.ones((2, 4, 4)), np.ones((3, 4, 4))), r"matmul: batch axes must be equal or 1"),
    (lambda: mp.matmul(X, None), r"matmul: b must be an array, not NoneType"),
    (lambda: mp.matmul(X, X.T, precision="best"), r"matmul: precision .* not 'best'"),
    (lambda: mp.matmul(X, X.T, preferred_element_type=I32), r"matmul: preferred_element_type .* not int32"),
    (lambda: mp.matmul(X, X.T, preferred_element_type="big"), r"matmul: preferred_element_type .* 'big'"),
    (lambda: mp.matmul(X, X.T, backend="cuda"), r"matmul: backend must be 'auto', 'jnp' or .* not 'cuda'"),
    (lambda: mp.matmul(X, X.T, policy=16), r"policy must be .* 16"),
    (lambda: mp.dot_general(X, X.T, CONTRACT), r"dot_general: the contracting axes .* float32\[4, 3\]"),
    (lambda: mp.dot_general(X, ROW, CONTRACT), r"dot_general: each axis must exist"),
    (lambda: mp.dot_general(X, X, (1, 1)), r"dot_general: the form is .* \(1, 1\)"),
    (lambda: mp.linear(X, X.T, ROW), r"linear: bias must have shape \(3,\).* float32\[4\]"),
    (lambda: mp.linear(X, X.T, activation="tanh"), r"linear: activation .*'gelu'.* not 'tanh'"),
    (lambda: mp.linear(X.astype(I32), X.T.astype(I32)), r"linear: x or w must be floating.* int32"),
    (lambda: mp.rms_norm(X, ROW[:3]), r"rms_norm: scale must have shape \(4,\).* float32\[3\]"),
    (lambda: mp.rms_norm(X.astype(I32)), r"rms_norm: x must have a real floating dtype.* int32\[3, 4\]"),
    (lambda: mp.rms_norm(1.0), r"rms_norm: x needs an axis"),
    (lambda: mp.rms_norm(X, eps=-1e-6), r"rms_norm: eps must be finite and at least 0, not -1e-06"),
    (lambda: mp.rms_norm(X, eps=np.nan), r"rms_norm: eps must be finite"),
    (lambda: jax.jit(lambda eps: mp.rms_norm(X, eps=eps))(1.0), r"rms_norm: eps must be a Python number"),
    (lambda: mp.rms_norm(X, out_dtype=I32), r"rms_norm: out_dtype must be a real floating dtype, not int32"),
    (lambda: mp.layer_norm(X, bias=ROW[:3]), r"layer_norm: bias must have shape \(4,\).* float32\[3\]"),
    (lambda: mp.layer_norm(X, ROW, ROW.astype(I32)), r"layer_norm: bias must have a real floating dtype"),
    (lambda: mp.gated_mlp(X, X.T, X, X), r"gated_mlp: w_up must have shape \[4, 3\].* float32\[3, 4\]"),
    (
        lambda: mp.gated_mlp(X, X.T, X.T, X, activation="tanh"),
        r"gated_mlp: activation must be one of .*'tanh'",
    ),
    (lambda: mp.linear_cross_entropy(X, X.T, X[:, 0]), r"labels must have an integer dtype.* float32\[3\]"),
    (lambda: mp.linear_cross_entropy(X, X.T, LABELS[:2]), r"labels must have shape \(3,\).* int32\[2\]"),
    (lambda: mp.linear_cross_entropy(X, X, LABELS), r"w must have shape \[4, vocab\].* float32\[3, 4\]"),
    (lambda: mp.linear_cross_entropy(X, X.T, LABELS, reduction=None), r"reduction must be one of .*None"),
    (lambda: mp.linear_cross_entropy(X, X.T, LABELS, chunk_size=0), r"chunk_size must be at least 1, not 0"),
    (lambda: mp.linear_cross_entropy(X, X.T, LABELS, softcap=0), r"softcap must be positive"),
    (lambda: mp.linear_cross_entropy(X, X.T, LABELS, label_smoothing=2), r"label_smoothing must be between"),
    (
        lambda: mp.dot_product_attention(X, X, X),
        r"must be \[batch, length, heads, head_dim\].* float32\[3, 4\]",
    ),
    (lambda: mp.dot_product_attention(X[None], X[None, :2], X[None, :2]), r"query heads must be a multiple"),
    (lambda: mp.dot_product_attention(*[X[None]] * 3, mask=ROW), r"mask must be boolean.* float32\[4\]"),
    (lambda: mp.dot_product_attention(*[X[None]] * 3, bias=ROW), r"bias must broadcast to .*\[1, 3, 1, 1\]"),
    (
        lambda: mp.dot_product_attention(*[X[None]] * 3, local_window_size=-1),
        r"local_window_size must be at least",
    ),
    (lambda: mp.dot_product_attention(*[X[None]] * 3, backend="triton"), r"'triton' has no kernel"),
    (lambda: mp.add_rms_norm(X, ROW), r"add_rms_norm: residual must have shape \(3, 4\).* float32\[4\]"),
    (lambda: mp.unscale_and_check(X, ROW), r"unscale_and_check: loss_scale must .* scalar.* float32\[4\]"),
    (lambda: mp.unscale_and_check(X, "8"), r"unscale_and_check: loss_scale must .* not str '8'"),
    (lambda: mp.grad_stats(X, None), r"grad_stats: loss_scale must .* not NoneType"),
    (lambda: mp.explain(abs, X, target="h200"), r"explain: target must be .*'h100'.* not 'h200'"),
]


@pytest.mark.parametrize("mistake, message", MISTAKES, ids=[message[:40] for _, message in MISTAKES])
def test_a_mistake_gets_an_error_that_names_it(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()

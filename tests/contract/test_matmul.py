"""`matmul`, `dot_general` and `linear` on every backend, against float64 NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import mp_core as mp
from tests.support import oracles
from tests.support.accuracy import BOUNDS, assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, WITH_F16, over
from tests.support.tracing import with_gradients

sides = st.integers(1, 300)


def check_matmul(backend, a, b):
    expected = f64(a) @ f64(b)
    g = normal(2, expected.shape, a.dtype)
    fn = with_gradients(functools.partial(mp.matmul, **backend.options))
    y, gradients = backend.run("matmul", fn, g, a, b)
    assert y.dtype == a.dtype
    assert_accurate(y, expected)
    for actual, wanted in zip(gradients, oracles.matmul_gradients(a, b, g), strict=True):
        assert actual.dtype == a.dtype
        assert_accurate(actual, wanted)


@over(
    dtypes=(BF16, F16),
    slow=(
        "mosaic_gpu",
        "float16",
    ),
)
@oracles.seeded(4)
@example(m=33, k=65, n=129)
@given(m=sides, k=sides, n=sides)
def test_values_and_gradients(backend, dtype, m, k, n):
    check_matmul(backend, normal(0, (m, k), dtype), normal(1, (k, n), dtype))


@over(
    slow=(
        "triton",
        "mosaic_tpu",
        "mosaic_gpu",
    )
)
@pytest.mark.parametrize(
    "a, b",
    [((32, 32), (32, 1)), ((2, 1, 5, 7), (3, 7, 4)), ((3, 5, 7), (3, 7, 4)), ((7,), (2, 7, 4))],
    ids=str,
)
def test_thin_and_broadcast_shapes(backend, a, b):
    check_matmul(backend, normal(0, a, BF16), normal(1, b, BF16))


@over(
    slow=(
        "mosaic_tpu",
        "mosaic_gpu",
    )
)
@pytest.mark.parametrize("a, b", [((9,), (9,)), ((9,), (9, 4)), ((5, 9), (9,))], ids=str)
def test_vectors(backend, a, b):
    check_matmul(backend, normal(0, a, BF16), normal(1, b, BF16))


@over(slow=("triton", "mosaic_gpu", "mosaic_tpu"))
@pytest.mark.parametrize("spec", ["km,nk->mn", "bhqd,bhkd->bhqk", "qbd,dbk->bqk", "abc,cbd->ad"])
def test_dot_general_inside_einsum(backend, spec):
    sizes = dict(zip("bhacdkmnq", (2, 3, *range(5, 12)), strict=True))
    left, right, out = re.split(",|->", spec)
    a, b, g = (normal(i, [sizes[c] for c in axes], BF16) for i, axes in enumerate((left, right, out)))
    dot_general = functools.partial(mp.dot_general, **backend.options)
    fn = with_gradients(functools.partial(jnp.einsum, spec, _dot_general=dot_general))
    y, (da, db) = backend.run("matmul", fn, g, a, b)
    assert_accurate(y, np.einsum(spec, f64(a), f64(b)))
    assert_accurate(da, np.einsum(f"{out},{right}->{left}", f64(g), f64(b)))
    assert_accurate(db, np.einsum(f"{out},{left}->{right}", f64(g), f64(a)))


@over(dtypes=(BF16, F16), slow=("triton", "float16", "mosaic_gpu"))
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
def test_linear_on_f32_master_weights(backend, dtype, activation):
    m, k, n = 37, 70, 45
    x, g = normal(0, (2, m, k), dtype), normal(1, (2, m, n), dtype)
    w, bias = normal(2, (k, n), F32, k**-0.5), normal(3, (n,), F32)
    linear = functools.partial(
        mp.linear, activation=activation, policy=f"c={dtype.__name__}", **backend.options
    )
    y, gradients = backend.run("matmul", with_gradients(linear), g, x, w, bias)
    z = f64(x) @ f64(w.astype(dtype)) + f64(bias)
    assert y.dtype == dtype
    assert_accurate(y, oracles.activation(activation, z))
    dz = f64(g) * oracles.slope(activation, z)
    expected = (*oracles.matmul_gradients(x, w.astype(dtype), dz), dz.sum((0, 1)))
    for actual, wanted, argument in zip(gradients, expected, (x, w, bias), strict=True):
        assert actual.dtype == argument.dtype
        assert_accurate(actual, wanted, bound=3 * BOUNDS[dtype.__name__])


@over(
    slow=(
        "triton",
        "mosaic_gpu",
    )
)
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_activations_of_huge_sums_and_of_nan(backend, activation):
    x, bias = np.zeros((128, 128), BF16), np.resize(np.float32([1e30, -1e30, np.nan, 0]), 128)

    def fn(x, bias):
        return mp.linear(x, x, bias, activation=activation, preferred_element_type=F32, **backend.options)

    y, (_, dbias) = backend.run("matmul", with_gradients(fn), np.ones((128, 128), F32), x, bias)
    np.testing.assert_array_equal(y[0, :4], np.float32([1e30, 0, np.nan, 0]))
    np.testing.assert_array_equal(dbias[:2], [128, 0])


@over(dtypes=(BF16, F16))
def test_f32_operands_are_rounded_to_the_compute_dtype_and_the_sum_is_not(backend, dtype):
    a, b = normal(0, (20, 90), F32), normal(1, (90, 30), F32)
    fn = functools.partial(mp.matmul, policy=f"c={dtype.__name__},o=f32", **backend.options)
    y = backend.run("matmul", fn, a, b)
    assert y.dtype == F32
    assert_accurate(y, f64(a.astype(dtype)) @ f64(b.astype(dtype)))


@over(*WITH_F16, slow=("mosaic_gpu",))
def test_65536_f16_ones_sum_exactly(backend):
    a = np.ones((2, 65536), F16)
    fn = functools.partial(mp.matmul, preferred_element_type=F32, **backend.options)
    np.testing.assert_array_equal(backend.run("matmul", fn, a, a.T), 65536)


@over(slow=("mosaic_gpu",))
def test_bf16_sum_does_not_stall(backend):
    a = np.ones((2, 8192), BF16)
    y = backend.run("matmul", functools.partial(mp.matmul, **backend.options), a, a.T)
    np.testing.assert_array_equal(f64(y), 8192)


@over("jnp", dtypes=(BF16, F16))
def test_a_long_sum_is_rounded_once(backend, dtype):
    a, b = normal(0, (16, 65536), dtype), normal(1, (65536, 16), dtype)
    assert_accurate(backend.run("", functools.partial(mp.matmul, **backend.options), a, b), f64(a) @ f64(b))


@over()
@pytest.mark.parametrize("m, k", [(4, 0), (0, 4)])
def test_empty_factors(backend, m, k):
    fn = with_gradients(functools.partial(mp.matmul, **backend.options))
    y, (da, db) = backend.run("", fn, *(np.ones(shape, BF16) for shape in ((m, 3), (m, k), (k, 3))))
    for actual, shape in ((y, (m, 3)), (da, (m, k)), (db, (k, 3))):
        np.testing.assert_array_equal(f64(actual), np.zeros(shape), strict=True)


@over(*WITH_F16, slow=("mosaic_gpu",))
def test_a_weight_gradient_beyond_f16_reaches_the_f32_weight(backend):
    x, g = np.zeros((2, 128, 128), F16)
    x[0], g[0] = 1000, 1000
    fn = with_gradients(functools.partial(mp.matmul, policy="c=f16", **backend.options))
    _, (_, dw) = backend.run("matmul", fn, g, x, np.zeros((128, 128), F32))
    np.testing.assert_array_equal(dw, np.full((128, 128), 1e6, F32), strict=True)


@pytest.mark.parametrize("policy", ["c=f16", "c=f16,o=f32"])
@pytest.mark.parametrize("op", [mp.matmul, functools.partial(mp.linear, activation="gelu")])
def test_no_backward_product_is_f32(op, policy):
    gradient = jax.grad(lambda a, b: op(a, b, policy=policy, backend="jnp").astype(F32).sum(), (0, 1))
    text = jax.jit(gradient).lower(np.ones((8, 16), F32), np.ones((16, 4), F32)).as_text()
    operands = re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\)", text)
    assert len(operands) >= 2
    assert set(operands) == {("f16", "f16")}


@over()
def test_a_nan_stays_in_its_row(backend):
    a, b = np.ones((33, 65), BF16), np.ones((65, 17), BF16)
    a[7, -1] = np.nan
    y = f64(backend.run("matmul", functools.partial(mp.matmul, **backend.options), a, b))
    assert np.isnan(y[7]).all()
    np.testing.assert_array_equal(np.delete(y, 7, 0), a.shape[1])


@pytest.mark.parametrize("spec", ["mk,kn->nm", "bkm,kn->mnb", "mk,bkn->bmn", "bmk,bmn->nk"])
def test_f32_sums_of_bf16_products_between_transposes(spec):
    sizes = {"b": 2, "m": 6, "k": 24, "n": 24}
    a, b = (normal(0, [sizes[c] for c in axes], BF16) for axes in re.split(",|->", spec)[:2])
    einsum = functools.partial(jnp.einsum, spec, preferred_element_type=F32, _dot_general=mp.dot_general)
    assert_accurate(jax.jit(einsum)(a, b), np.einsum(spec, f64(a), f64(b)))

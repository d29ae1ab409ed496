"""`gated_mlp` on every backend, against float64 NumPy."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from tests.support import oracles
from tests.support.accuracy import BOUNDS, assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, over
from tests.support.tracing import saved_bytes, with_gradients


def oracle(dy, x, w_gate, w_up, w_down, norm_scale, activation):
    dy, w_gate, w_up, w_down = map(f64, (dy, w_gate, w_up, w_down))
    h = f64(x) if norm_scale is None else oracles.rms_norm(x, norm_scale)
    gate, up = h @ w_gate, h @ w_up
    hidden = oracles.activation(activation, gate) * up
    dhidden, dw_down = oracles.matmul_gradients(hidden, w_down, dy)
    dh_gate, dw_gate = oracles.matmul_gradients(h, w_gate, dhidden * up * oracles.slope(activation, gate))
    dh_up, dw_up = oracles.matmul_gradients(h, w_up, dhidden * oracles.activation(activation, gate))
    dx, dscale = dh_gate + dh_up, None
    if norm_scale is not None:
        (dx, _), (dscale, _) = oracles.rms_norm_gradients(x, norm_scale, dx)
    return hidden @ w_down, (dx, dw_gate, dw_up, dw_down, dscale)


def check(backend, dtype, rows, width, hidden, activation, with_norm):
    shapes = (width, hidden), (width, hidden), (hidden, width + 1)
    weights = [normal(seed, shape, dtype, shape[0] ** -0.5).astype(F32) for seed, shape in enumerate(shapes)]
    args = normal(3, (*rows, width), dtype), *weights, 1 + normal(4, width, F32, 0.1) if with_norm else None
    dy = normal(5, (*rows, width + 1), dtype)

    def layer(x, w_gate, w_up, w_down, scale):
        options = {"activation": activation, "policy": mp.Policy(F32, dtype, dtype), **backend.options}
        return mp.gated_mlp(x, w_gate, w_up, w_down, norm_scale=scale, **options)

    actual = backend.run("matmul" + " rms_norm rms_norm_bwd" * with_norm, with_gradients(layer), dy, *args)
    assert [leaf.dtype for leaf in jax.tree.leaves(actual)] == [dtype, dtype, F32, F32, F32] + [
        F32
    ] * with_norm
    # The norm, the two hidden products and their combination are each rounded on the way.
    for a, wanted in zip(
        jax.tree.leaves(actual), jax.tree.leaves(oracle(dy, *args, activation)), strict=True
    ):
        assert_accurate(a, wanted, bound=3 * BOUNDS[np.dtype(dtype).name])


@over(dtypes=(BF16, F16), slow=("triton", "mosaic_gpu", "float16"))
def test_with_a_norm_on_every_backend(backend, dtype):
    check(backend, dtype, (2, 9), 40, 70, "silu", True)


@over("jnp", dtypes=(F32, F16), slow=("float32",))
@oracles.seeded(3)
@given(
    rows=st.lists(st.integers(2, 9), max_size=3),
    width=st.integers(16, 70),
    hidden=st.integers(16, 130),
    activation=st.sampled_from(["gelu", "relu", "silu"]),
    with_norm=st.booleans(),
)
def test_any_shape(backend, dtype, rows, width, hidden, activation, with_norm):
    check(backend, dtype, rows, width, hidden, activation, with_norm)


@pytest.mark.parametrize("with_norm", [False, True])
def test_the_backward_pass_keeps_x_and_two_products_and_repeats_no_product(with_norm):
    x, w, w_down = np.ones((512, 8), BF16), np.ones((8, 32), F32), np.ones((32, 8), F32)
    layer = functools.partial(
        mp.gated_mlp, norm_scale=np.ones(8, F32) if with_norm else None, policy="c=bf16"
    )
    assert saved_bytes(layer, x, w, w, w_down) <= x.nbytes + 2 * (2 * 512 * 32) + 3 * w.nbytes + 32
    ops = [row.op for row in mp.explain(with_gradients(layer), x, x, w, w, w_down).rows]
    assert (ops.count("gated_mlp"), ops.count("gated_mlp_bwd")) == (3, 6)

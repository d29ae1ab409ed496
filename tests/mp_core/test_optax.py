import dataclasses
import importlib
import sys

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import optax
import pytest

import mp_core as mp
import mp_core.optax as mpo
from tests.support.backends import GPU_BACKEND
from tests.support.training import assert_trees_close, bits, poisoned, random_tree, stepper

SCALE = 1024.0
PARAMS = random_tree(0)
CLIPPED_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
TX = mpo.loss_scaled(CLIPPED_ADAMW, mp.DynamicLossScale(SCALE, min_loss_scale=4.0))
step, plain_step = stepper(TX), stepper(CLIPPED_ADAMW)
ACCUMULATING = mpo.loss_scaled(CLIPPED_ADAMW, mp.DynamicLossScale(SCALE, period=2), accumulate=3)
accumulating_step = stepper(ACCUMULATING)


def scaled(seed, state, dtype=np.float32):
    return random_tree(seed, mpo.stats(state).scale, dtype)


def norm(tree):
    return np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]))


def first_update(inner, scale, grads, params=PARAMS, **extra_args):
    tx = mpo.loss_scaled(inner, scale)
    return jax.jit(lambda grads, params: tx.update(grads, tx.init(params), params, **extra_args))(
        grads, params
    )


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_bad_step_changes_no_parameter_moment_or_count(value):
    params, state = step(PARAMS, TX.init(PARAMS), random_tree(1, SCALE))
    after_params, after = step(params, state, poisoned(random_tree(2, SCALE), value))
    assert bits((after_params, after.inner_state)) == bits((params, state.inner_state))
    assert dataclasses.astuple(mpo.stats(after)) == (SCALE / 2, 1, 1, np.inf, ("layers/0/w",), False)


def test_a_run_with_overflows_ends_where_plain_optax_does_without_those_batches():
    params, state = PARAMS, TX.init(PARAMS)
    clean_params, clean_state = PARAMS, TX.init(PARAMS)
    plain_params, plain_state = PARAMS, CLIPPED_ADAMW.init(PARAMS)
    for seed in range(1, 10):
        if seed in (1, 4, 5):
            params, state = step(params, state, poisoned(scaled(seed, state)))
            continue
        params, state = step(params, state, scaled(seed, state))
        clean_params, clean_state = step(clean_params, clean_state, scaled(seed, clean_state))
        plain_params, plain_state = plain_step(plain_params, plain_state, random_tree(seed))
    assert bits((params, state.inner_state)) == bits((clean_params, clean_state.inner_state))
    assert_trees_close((params, state.inner_state), (plain_params, plain_state))
    stats = mpo.stats(state)
    assert (stats.scale, stats.skipped, stats.consecutive_skips) == (SCALE / 8, 3, 0)
    assert stats.nonfinite_paths == ("layers/0/w",)
    assert stats.grad_norm == pytest.approx(norm(random_tree(9)), rel=1e-6)


def test_clipping_does_not_hide_an_inf():
    inner = optax.chain(optax.clip(1.0), optax.sgd(1.0))
    updates, state = first_update(inner, mp.DynamicLossScale(SCALE), poisoned(random_tree(1)))
    assert bits(updates) == bits(jax.tree.map(np.zeros_like, PARAMS))
    assert mpo.stats(state).skipped == 1


@pytest.mark.parametrize("size", [0.01, 100.0])
def test_norm_clipping_sees_the_unscaled_norm(size):
    grads = random_tree(1, size * SCALE)
    updates, _ = first_update(optax.clip_by_global_norm(1.0), mp.StaticLossScale(SCALE), grads)
    assert norm(updates) == pytest.approx(min(1, norm(random_tree(1, size))), rel=1e-6)


def test_the_step_on_which_the_scale_grows_is_unscaled_by_the_old_scale():
    updates, state = first_update(
        optax.identity(), mp.DynamicLossScale(SCALE, period=1), random_tree(1, SCALE)
    )
    assert bits(updates) == bits(random_tree(1))
    assert mpo.stats(state).scale == 2 * SCALE


def test_a_gradient_that_overflows_only_when_unscaled_is_skipped():
    _, state = first_update(optax.identity(), mp.StaticLossScale(0.5), poisoned(random_tree(1), 3e38))
    assert mpo.stats(state).nonfinite_paths == ("layers/0/w",)


def test_100_bad_steps_apply_nothing_and_are_stuck_until_a_good_one():
    params, state = PARAMS, TX.init(PARAMS)
    start, stuck = bits((params, state.inner_state)), []
    for _ in range(100):
        params, state = step(params, state, poisoned(random_tree(1)))
        stuck.append(mpo.stats(state).stuck)
    assert bits((params, state.inner_state)) == start
    # Eight halvings reach the floor; the ninth step is the first to overflow there.
    assert stuck == [False] * 8 + [True] * 92
    assert (mpo.stats(state).scale, mpo.stats(state).consecutive_skips) == (4, 100)
    assert not mpo.stats(step(params, state, random_tree(1))[1]).stuck


def test_the_inner_optimizer_never_sees_a_nan():
    seen = []
    spy = optax.stateless(lambda grads, _: seen.append(grads) or grads)
    tx = mpo.loss_scaled(spy, mp.NoOpLossScale())
    tx.update({"w": np.float32([1, np.nan])}, tx.init({"w": np.ones(2, np.float32)}))
    assert seen[0]["w"].tolist() == [0, 0]


def test_accumulation_steps_once_on_the_mean():
    params, state = PARAMS, ACCUMULATING.init(PARAMS)
    for seed in (1, 2, 3):
        assert bits((params, state.inner_state)) == bits((PARAMS, CLIPPED_ADAMW.init(PARAMS)))
        params, state = accumulating_step(params, state, scaled(seed, state))
    mean = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *map(random_tree, (1, 2, 3)))
    assert_trees_close((params, state.inner_state), plain_step(PARAMS, CLIPPED_ADAMW.init(PARAMS), mean))
    assert mpo.stats(state).grad_norm == pytest.approx(norm(mean), rel=1e-6)


@pytest.mark.parametrize("bad", [{0: np.inf}, {1: np.nan}, {2: np.inf}, {0: np.inf, 1: -np.inf}], ids=str)
def test_a_bad_call_drops_its_window_only(bad):
    params, state, trace = PARAMS, ACCUMULATING.init(PARAMS), []
    for call in range(9):
        grads = scaled(call, state)
        params, state = accumulating_step(params, state, poisoned(grads, bad[call]) if call in bad else grads)
        trace.append((mpo.stats(state).scale, mpo.stats(state).skipped))
    assert trace == [(SCALE, 0)] * 2 + [(SCALE / 2, 1)] * 6 + [(SCALE, 1)]
    assert mpo.stats(state).nonfinite_paths == ("layers/0/w",)

    clean_params, clean_state = PARAMS, ACCUMULATING.init(PARAMS)
    for call in range(3, 9):
        clean_params, clean_state = accumulating_step(clean_params, clean_state, scaled(call, clean_state))
    assert bits((params, state.inner_state)) == bits((clean_params, clean_state.inner_state))
    assert bits(params) != bits(PARAMS)


@pytest.mark.parametrize(
    ("dtype", "value"), [(jnp.bfloat16, 3.0), (jnp.float16, 6e4), (jnp.float32, 2.0**127)]
)
def test_a_long_window_neither_stalls_nor_overflows(dtype, value):
    tx = mpo.loss_scaled(optax.identity(), mp.NoOpLossScale(), accumulate=1024)
    grads = np.full(1024, value, dtype)
    _, updates = jax.lax.scan(lambda state, grad: tx.update(grad, state)[::-1], tx.init(grads[0]), grads)
    assert updates.tolist() == [0] * 1023 + [value]


def test_bf16_with_no_scale_is_plain_optax_that_skips():
    params, grads = random_tree(0, dtype=jnp.bfloat16), random_tree(1, dtype=jnp.bfloat16)
    inner = optax.sgd(0.5, momentum=0.5)
    updates, state = first_update(inner, mp.NoOpLossScale(), grads, params)
    assert bits((updates, state.inner_state)) == bits(jax.jit(inner.update)(grads, inner.init(params)))
    stats = mpo.stats(first_update(inner, mp.NoOpLossScale(), poisoned(grads), params)[1])
    assert (stats.scale, stats.skipped, stats.stuck) == (1, 1, True)


@pytest.mark.parametrize("param_dtype", [np.float32, np.float16])
def test_small_f16_gradients_do_not_flush_to_zero(param_dtype):
    params, grads = np.zeros(2, param_dtype), np.full(2, 1e-4, np.float16)
    updates, state = first_update(optax.adamw(1.0, eps=0.0), mp.DynamicLossScale(), grads, params)
    assert_trees_close(updates, -np.ones(2), rtol=1e-4)
    assert_trees_close(state.inner_state[0].mu, np.full(2, 0.1 * float(grads[0]) / 2**15), atol=0)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("param_dtype", "grad_dtype", "x64"),
    [(jnp.bfloat16, np.float32, False), (np.float32, jnp.bfloat16, True), (np.float64, np.float64, True)],
)
def test_the_state_keeps_its_types(param_dtype, grad_dtype, x64, accumulate):
    with jax.enable_x64(x64):
        tx = mpo.loss_scaled(optax.adamw(0.1), mp.DynamicLossScale(), accumulate)
        params = random_tree(0, dtype=param_dtype)
        before = jax.eval_shape(tx.init, params)
        updates, after = jax.eval_shape(tx.update, random_tree(1, dtype=grad_dtype), before, params)
    assert jax.tree.leaves(after) == jax.tree.leaves(before)
    assert updates["bias"].dtype == (np.float64 if param_dtype == np.float64 else np.float32)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_trees_with_complex_empty_and_integer_leaves(accumulate):
    params = {"z": np.complex64([1]), "empty": np.zeros((0, 3), np.float32), "count": np.int32(7), "no": None}
    grads = params | {"z": np.complex64([4 + 8j]), "count": np.zeros((), jax.dtypes.float0)}
    tx = mpo.loss_scaled(optax.identity(), mp.StaticLossScale(4), accumulate)
    update, state = jax.jit(tx.update), tx.init(params)
    for _ in range(accumulate):
        updates, state = update(grads, state)
    assert (updates["z"].tolist(), updates["empty"].shape, updates["no"]) == ([1 + 2j], (0, 3), None)
    for _ in range(accumulate):
        updates, state = update(grads | {"z": np.complex64([complex(1, np.nan)])}, state)
    assert (updates["z"].tolist(), mpo.stats(state).nonfinite_paths) == ([0], ("z",))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_mixed_dtypes_under_strict_promotion(accumulate):
    params = [np.ones(2, dtype) for dtype in (np.float16, jnp.bfloat16, np.float32, np.float64)]
    inner = optax.chain(optax.add_decayed_weights(1.0), optax.sgd(1.0, momentum=0.5))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        tx = mpo.loss_scaled(inner, mp.DynamicLossScale(4.0), accumulate)
        update, state = jax.jit(tx.update), tx.init(params)
        for _ in range(accumulate):
            updates, state = update(params, state, params)
        assert [leaf.tolist() for leaf in updates] == [[-1.25] * 2] * 4


def test_an_empty_tree_is_finite():
    updates, state = first_update(optax.adam(0.1), mp.DynamicLossScale(), {}, {})
    assert (updates, mpo.stats(state)) == ({}, mpo.Stats(2**15, 0, 0, 0, (), False))


def test_a_skipped_step_keeps_the_inner_optimizers_random_key():
    inner = optax.add_noise(1.0, 0.5, key=jax.random.key(1))
    _, state = first_update(inner, mp.NoOpLossScale(), np.float32(np.inf), np.float32(0))
    assert bits(state.inner_state) == bits(inner.init(np.float32(0)))


def test_extra_arguments_reach_the_optimizers_that_take_them():
    times_value = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda grads, state, params=None, *, value: (grads * value, state)
    )
    old_style = optax.GradientTransformation(lambda _: (), lambda grads, state, params=None: (grads, state))
    for inner, expected in ((times_value, 6), (old_style, 2)):
        assert first_update(inner, mp.StaticLossScale(4), np.float32(8), 0.0, value=3.0)[0] == expected


def test_a_donated_state_does_not_break_the_next_init():
    tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale(SCALE))
    update = jax.jit(tx.update, donate_argnums=1)
    for _ in range(2):
        assert mpo.stats(update(PARAMS, tx.init(PARAMS))[1]).scale == SCALE


def test_jmps_scales_are_accepted_and_keep_their_minimum():
    theirs = jmp.DynamicLossScale(jnp.float32(8), min_loss_scale=jnp.float32(8))
    stats = mpo.stats(first_update(optax.identity(), theirs, np.float32(np.inf), 0.0)[1])
    assert (stats.scale, stats.stuck) == (8, True)


@pytest.mark.parametrize(("backend", "dtype"), [(GPU_BACKEND, np.float16), ("mosaic_tpu", jnp.bfloat16)])
def test_the_check_runs_on_the_ambient_backend(backend, dtype):
    grads, state = poisoned(random_tree(1, SCALE, dtype), np.nan), TX.init(PARAMS)
    with mp.use_backend(backend, interpret=True):
        lowered = step.lower(PARAMS, state, grads)
        params, state = lowered.compile()(PARAMS, state, grads)
    assert f"grad_stats_{backend}" in lowered.as_text(debug_info=True)
    assert (bits(params), mpo.stats(state).nonfinite_paths) == (bits(PARAMS), ("layers/0/w",))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("value", [3.0, np.inf])
def test_scale_backward_scales_only_the_gradient(dtype, value):
    state = {"step": 0, "deep": [optax.chain(TX, optax.identity()).init(PARAMS)]}
    loss, grad = jax.jit(jax.value_and_grad(mpo.scale_backward))(dtype(value), state)
    assert (loss.dtype, loss, grad) == (jnp.float32, value, SCALE)


def test_scale_backward_in_forward_mode():
    state = TX.init(PARAMS)
    assert jax.jvp(lambda x: mpo.scale_backward(x * x, state), (3.0,), (1.0,)) == (9, 6 * SCALE)


def wrap(**options):
    return mpo.loss_scaled(**{"inner": optax.identity(), "loss_scale": mp.NoOpLossScale()} | options)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: wrap(inner=optax.adamw), TypeError, "inner must be an optimizer"),
        (lambda: wrap(inner=TX).init(PARAMS), ValueError, "loss-scaled already"),
        (lambda: wrap(loss_scale=1024.0), TypeError, "loss_scale must be a DynamicLossScale.*1024"),
        (lambda: wrap(loss_scale=mp.DynamicLossScale), TypeError, "loss_scale must be a DynamicLossScale"),
        (lambda: wrap(loss_scale=mp.StaticLossScale(0)), ValueError, "positive and finite.*got 0"),
        (lambda: wrap(accumulate=0), ValueError, "accumulate must be at least 1, got 0"),
        (lambda: wrap(accumulate=2.0), TypeError, "accumulate must be a Python integer, got 2.0"),
        (
            lambda: TX.update(PARAMS, CLIPPED_ADAMW.init(PARAMS)),
            TypeError,
            "state from this optimizer's init",
        ),
        (lambda: TX.update(PARAMS, ACCUMULATING.init(PARAMS)), ValueError, "made with accumulation"),
        (lambda: TX.update(PARAMS["bias"], TX.init(PARAMS)), ValueError, r"got 1 floating gradients.*\(3,\)"),
        (lambda: mpo.scale_backward(1.0, PARAMS), ValueError, "the dict received holds 0"),
        (lambda: mpo.scale_backward(1.0, [TX.init(PARAMS)] * 2), ValueError, "holds 2"),
        (lambda: mpo.scale_backward((1.0, {}), TX.init(PARAMS)), TypeError, "loss must be a floating array"),
        (lambda: jax.jit(mpo.stats)(TX.init(PARAMS)), TypeError, "stats: the state is traced"),
    ],
)
def test_invalid_arguments_get_a_clear_error(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_missing_optax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    monkeypatch.delitem(sys.modules, "mp_core.optax")
    with pytest.raises(ImportError, match=r"mp-kernels\[optax\]"):
        importlib.import_module("mp_core.optax")


def test_lookahead_takes_gradients_for_its_fast_parameters():
    tx = mpo.loss_scaled(optax.lookahead(optax.sgd(0.5), 2, 0.5), mp.StaticLossScale(4.0))
    ones = np.ones(2, np.float32)
    params = optax.LookaheadParams(fast=ones, slow=ones)
    updates, _ = jax.jit(lambda params: tx.update(4 * ones, tx.init(params), params))(params)
    np.testing.assert_array_equal(updates, [-0.5 * ones, 0 * ones])

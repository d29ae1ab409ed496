import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import mp_core as mp
import mp_core.flax

adjust = jax.jit(lambda scale, finite: scale.adjust(finite))


@jax.jit
def after(scale, flags):
    return jax.lax.scan(lambda scale, finite: (scale.adjust(finite), None), scale, flags)[0]


def fields(scale):
    return float(scale.loss_scale), int(scale.counter), scale.period, scale.factor, scale.min_loss_scale


def unusual_scale(loss_scale=1024.0, counter=3):
    return mp.DynamicLossScale(loss_scale, counter, period=7, factor=4, min_loss_scale=128.0)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("kind", [jnp.float16, jnp.bfloat16, np.float16, np.float64, float])
def test_the_state_is_f32_however_the_scale_was_typed(kind, x64):
    with jax.enable_x64(x64):
        scale = mp.DynamicLossScale(kind(2**15))
        for shrunk in (scale.adjust(False), adjust(scale, False)):
            assert [leaf.dtype for leaf in jax.tree.leaves(shrunk)] == [jnp.float32, jnp.int32]
            assert not shrunk.loss_scale.weak_type
            assert shrunk.loss_scale == 16384


@pytest.mark.parametrize("value", [2**15, 2**64])
def test_an_int_scale_warns_and_works(value):
    with pytest.warns(UserWarning, match="Expected floating type for loss_scale"):
        shrunk = mp.DynamicLossScale(value).adjust(False)
    assert (shrunk.loss_scale.dtype, float(shrunk.loss_scale)) == (jnp.float32, value / 2)


def test_defaults():
    assert fields(mp.DynamicLossScale()) == (2**15, 0, 2000, 2, 1.0)


def test_an_f16_scale_grows_past_65504():
    assert mp.DynamicLossScale(jnp.float16(2**15), period=1).adjust(True).loss_scale == 65536


def test_the_floor_survives_jit_and_scan():
    scale = start = mp.DynamicLossScale(1024.0, min_loss_scale=jnp.float32(128))
    for _ in range(20):
        scale = adjust(scale, False)
    assert jax.tree.leaves(scale) == jax.tree.leaves(after(start, np.zeros(20, bool))) == [128, 0]


def test_scales_can_be_built_from_traced_values():
    dynamic = jax.jit(lambda floor: mp.DynamicLossScale(8 * floor, min_loss_scale=floor))(128.0)
    assert after(dynamic, np.zeros(20, bool)).loss_scale == 128
    assert jax.jit(mp.StaticLossScale)(4.0).scale(2.0) == 8


@pytest.mark.parametrize("kind", [jnp.float16, jnp.bfloat16, jnp.float32, float])
@pytest.mark.parametrize("cls", [mp.StaticLossScale, mp.DynamicLossScale])
def test_f16_values_are_scaled_in_f32(cls, kind):
    scale = cls(kind(2**15))
    scaled, unscaled = scale.scale(jnp.float16(3)), scale.unscale(jnp.float16(1e-4))
    assert scaled.dtype == unscaled.dtype == jnp.float32
    assert scaled == 98304
    assert float(unscaled) == float(np.float16(1e-4)) / 2**15


def test_wide_values_keep_their_dtype_and_precision():
    with jax.enable_x64(True):
        real, complex_ = mp.DynamicLossScale(3.0).unscale([jnp.float64(1), jnp.complex64(3 + 6j)])
    assert (real.dtype, float(real)) == (np.float64, 1 / 3)
    assert (complex_.dtype, complex(complex_)) == (np.complex64, 1 + 2j)


def test_float0_and_keys_pass_through():
    tree = [np.zeros(2, jax.dtypes.float0), jax.random.key(0)]
    assert all(a is b for a, b in zip(mp.DynamicLossScale().unscale(tree), tree, strict=True))


@pytest.mark.parametrize("factor", [2, 3, 1e30])
def test_growth_stops_at_2_to_the_64(factor):
    scale = after(mp.DynamicLossScale(period=1, factor=factor), np.ones(300, bool))
    assert float(scale.loss_scale) == 2.0**64
    assert scale.unscale(jnp.float16(1e-7)) > 0


def test_a_scale_beyond_a_limit_does_not_jump_to_it():
    assert mp.DynamicLossScale(0.25).adjust(False).loss_scale == 0.25
    assert float(mp.DynamicLossScale(2.0**80, period=1).adjust(True).loss_scale) == 2.0**80


def test_a_scale_without_a_floor_can_still_recover():
    lowest = after(mp.DynamicLossScale(period=1, min_loss_scale=0.0), np.zeros(300, bool))
    assert lowest.unscale(lowest.scale(1.0)) == 1
    assert lowest.adjust(True).loss_scale > lowest.loss_scale


def test_a_counter_restored_beyond_a_shorter_period_grows_at_once():
    assert fields(unusual_scale(counter=1500).adjust(True))[:2] == (4096, 0)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("loss_scale", value, ValueError) for value in (np.nan, np.inf, 0.0, -1.0, 1e39, 2.0**127, 1e-40)],
        ("loss_scale", np.ones(2), ValueError),
        ("loss_scale", "1024", TypeError),
        ("loss_scale", None, TypeError),
        ("loss_scale", True, TypeError),
        ("loss_scale", 1j, TypeError),
        ("counter", -1, ValueError),
        ("period", 0, ValueError),
        ("period", 2.5, ValueError),
        ("factor", 0.5, ValueError),
        ("factor", np.inf, ValueError),
        ("min_loss_scale", -1.0, ValueError),
        ("min_loss_scale", np.nan, ValueError),
    ],
)
def test_bad_settings_are_refused(name, value, error):
    with pytest.raises(error, match=f"DynamicLossScale: {name} must be .*got"):
        mp.DynamicLossScale(**{name: value})


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match=r"StaticLossScale: loss_scale must be a scalar, got shape \(2,\)"):
        mp.StaticLossScale(np.ones(2))
    with pytest.raises(TypeError, match="period is a traced value"):
        jax.jit(lambda period: mp.DynamicLossScale(period=period))(10)
    with pytest.raises(ValueError, match=r"expected boolean scalar for grads_finite, got bool\[2\]"):
        mp.DynamicLossScale().adjust(np.ones(2, bool))
    with pytest.raises(ValueError, match="expected boolean scalar for pred, got float32"):
        mp.select_tree(np.float32(1), 1, 2)


def test_any_value_can_stand_in_for_a_leaf():
    scale = unusual_scale()
    assert jax.tree.map(lambda _: None, scale).loss_scale is None
    assert jax.tree.map(jnp.shape, scale).counter == ()
    assert jax.eval_shape(lambda: scale).loss_scale.dtype == jnp.float32
    assert fields(jax.device_put(scale, jax.tree.map(lambda leaf: leaf.sharding, scale))) == fields(scale)
    assert adjust.lower(scale, True).compile()(scale, np.False_).loss_scale == 256
    assert fields(eqx.combine(*eqx.partition(scale, eqx.is_inexact_array))) == fields(scale)


def test_scales_can_be_batched():
    flags = np.array([True, False])
    batched = jax.vmap(unusual_scale().adjust)(flags)
    assert jax.vmap(mp.DynamicLossScale.adjust)(batched, flags).loss_scale.tolist() == [1024, 128]


def test_equal_static_scales_share_a_compilation():
    structure = jax.tree.structure
    assert structure(mp.StaticLossScale(jnp.float32(8))) == structure(mp.StaticLossScale(8))
    assert structure(mp.StaticLossScale(8)) != structure(mp.StaticLossScale(4))


def test_pickle_and_deepcopy_keep_the_settings():
    scales = [unusual_scale(), mp.StaticLossScale(8), mp.NoOpLossScale()]
    assert pickle.loads(pickle.dumps(scales)) == copy.deepcopy(scales) == scales


def test_flax_restores_the_leaves_into_the_targets_settings():
    others = [mp.StaticLossScale(8), mp.NoOpLossScale()]
    saved = serialization.to_bytes([unusual_scale(), *others])
    dynamic, *restored = serialization.from_bytes([unusual_scale(1.0, 0), *others], saved)
    assert fields(dynamic) == fields(unusual_scale())
    assert restored == others
    assert dynamic.adjust(False).loss_scale == 256


def test_flax_refuses_another_kind_of_scale():
    saved = serialization.to_bytes({"scale": unusual_scale()})
    with pytest.raises(ValueError, match=r"NoOpLossScale at .*scale.*\['counter', 'loss_scale'\]"):
        serialization.from_bytes({"scale": mp.NoOpLossScale()}, saved)


def test_orbax_restores_the_leaves_into_the_targets_settings(tmp_path):
    others = {"static": mp.StaticLossScale(8), "none": mp.NoOpLossScale()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "scale", {"dynamic": unusual_scale(), **others})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "scale", {"dynamic": unusual_scale(1.0, 0), **others})
    assert fields(restored.pop("dynamic")) == fields(unusual_scale())
    assert restored == others


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        scale = mp.DynamicLossScale(jnp.float16(4), period=1).adjust(True)
        tree = {"half": jnp.ones(2, jnp.float16), "complex": jnp.ones(2, jnp.complex64)}
        restored = mp.select_tree(True, scale.unscale(scale.scale(tree)), scale.scale(tree))
    assert scale.loss_scale == 8
    assert restored["half"].tolist() == restored["complex"].tolist() == [1, 1]

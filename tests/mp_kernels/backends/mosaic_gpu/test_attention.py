"""Flash attention against float64, in JAX's interpreter with race detection."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import mp_core as mp
from bench.families import attention as family
from bench.families import attention_limits
from bench.ops import catalogue, timing
from bench.ops.measure import Prepared
from bench.ops.programs import Programs
from mp_core.ops.attention import attention as with_internal_options
from tests.support import attention, flash_attention, oracles
from tests.support.accuracy import BOUNDS, assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, needs_mosaic_gpu
from tests.support.flash_attention import OPTIONS, Case, as_on, both_passes, check, forward_pass, interpreted
from tests.support.slow import slow_except
from tests.support.tracing import with_gradients

pytestmark = needs_mosaic_gpu
slow = pytest.mark.slow

CASES = {
    "everything": Case(150, 150, OPTIONS, repeats=2, value_dim=24, seed=3),
    "everything in f16": Case(77, 261, OPTIONS, batch=2, groups=2, head_dim=20, dtype=F16, seed=5),
    "whole blocks": Case(256, 384, head_dim=64, value_dim=64),
    "causal": Case(384, 384, ("causal",), head_dim=64, value_dim=64),
    "packed": Case(512, 512, ("causal", "segments")),
    "more queries than a window reaches": Case(400, 130, ("window",)),
    "patches": Case(384, 384, ("mask",), batch=2, seed=2),
    "the widest heads": Case(70, 130, ("causal", "bias"), head_dim=256, value_dim=256),
    "narrower values": Case(70, 70, ("softcap",), head_dim=192, value_dim=128),
    "a few queries": Case(5, 140, OPTIONS, batch=3, groups=2, repeats=3, seed=1),
}


@pytest.mark.parametrize("target", slow_except(["h100", "a100"], "h100"))
@pytest.mark.parametrize("name", slow_except(CASES, "everything"))
def test_both_passes(name, target):
    with as_on(target):
        check(CASES[name])


@slow
@pytest.mark.parametrize("name", attention.OPTIONS | attention.FURTHER_OPTIONS)
def test_each_option(name):
    args, options = attention.operands(BF16), (attention.OPTIONS | attention.FURTHER_OPTIONS)[name]
    attention.assert_right(both_passes(args, options), args, options)


@slow
@pytest.mark.parametrize("target", ["h100", "b200"])
@oracles.seeded(12)
@given(case=flash_attention.cases(longest=300, widest=256))
def test_any_case(target, case):
    with as_on(target):
        check(case)


@slow
@pytest.mark.parametrize("tiles", [{"block": 32}, {"consumers": 1}, {"stages": 2}, {"stages": 1}], ids=str)
def test_other_tiles(tiles):
    with as_on("h100", **tiles):
        check(Case(200, 270, ("window", "bias", "lengths"), head_dim=64))


@pytest.mark.parametrize(
    ("case", "splits"),
    [
        (Case(2, 600, ("lengths", "mask", "sinks"), batch=2, repeats=4, seed=1), 3),
        pytest.param(Case(1, 2048, groups=2, head_dim=128, value_dim=128), 2, marks=slow),
        pytest.param(Case(9, 301, OPTIONS, batch=2, repeats=8, dtype=F16), 4, marks=slow),
        pytest.param(Case(1, 1, ("bias", "dropout", "segments"), repeats=2), 1, marks=slow),
    ],
)
def test_decoding(case, splits):
    with as_on("h100", splits=splits):
        check(case, passes=forward_pass)


@slow
@pytest.mark.parametrize(
    "shape", [(2, 2, 70, 140), (2, 1, 70, 140), (2, 70, 140), (70, 140), (2, 1, 1, 140), (140,)], ids=str
)
def test_the_gradient_of_a_broadcast_bias(shape):
    args = Case(70, 140, batch=2, repeats=2).operands()
    options = {
        "bias": normal(0, shape, BF16),
        "is_causal": True,
        "key_value_seq_lengths": np.int32([30, 140]),
    }
    attention.assert_right(both_passes(args, options), args, options)


@slow
def test_operands_that_all_keys_share():
    args, by_row = Case(70, 140).operands(), attention.coins(0, (70, 1), 0.8)
    options = {
        "mask": by_row,
        "dropout_mask": by_row[::-1],
        "bias": normal(0, (70, 1), F32),
        "sinks": np.ones(1, F32),
    }
    attention.assert_right(both_passes(args, options), args, options)


@slow
@pytest.mark.parametrize("name", attention.PADDED)
def test_what_lies_beyond_the_lengths_has_no_effect(name):
    with mp.use_backend("mosaic_gpu", interpret=True):
        attention.assert_padding_has_no_effect(BF16, attention.PADDED[name])


@pytest.mark.parametrize("dtype", [F16, pytest.param(BF16, marks=slow)])
def test_a_masked_score_is_replaced(dtype):
    _, query, key, value = attention.operands(dtype, batch=1, heads=1, key_heads=1)
    attend = jax.jit(functools.partial(interpreted, mask=np.tri(10, 12, dtype=bool)))
    expected = attend(query, key, value)[:, :6]
    for fill in (6e4, np.nan, np.inf):
        key[:, 6:] = fill
        np.testing.assert_array_equal(attend(query, key, value)[:, :6], expected)


_LEFT_PADDING = np.arange(260) < 140
_LOWEST = np.finfo(F32).min
# Rows for which the masked or hidden keys count, although they lie in blocks that could otherwise be skipped.
LOW_BIASES = {
    "a padding bias that is as low as the mask": {
        "bias": np.where(_LEFT_PADDING, -1e9, 0),
        "is_causal": True,
        "masked_score": -1e9,
        "bias_may_mask": True,
    },
    "a padding bias that is lower than the mask": {
        "bias": np.where(_LEFT_PADDING, _LOWEST, 0),
        "is_causal": True,
    },
    **{
        f"masks that add {score:g}": {
            "bias": np.where(_LEFT_PADDING, score, 0),
            "is_causal": True,
            "masked_score": score,
            "bias_may_mask": True,
            "adds_masks": True,
        }
        for score in (-1e4, _LOWEST)
    },
    "masks that give -inf": {"bias": np.zeros(260), "mask": ~_LEFT_PADDING[:, None], "masked_score": -np.inf},
    "an additive mask": {"bias": np.where(np.tri(260, dtype=bool) & ~_LEFT_PADDING, 0, _LOWEST)},
    "rows of -inf": {"bias": np.where(np.tri(260, k=-5), np.where(_LEFT_PADDING, _LOWEST, 0), -np.inf)},
}


@slow
@pytest.mark.parametrize("name", LOW_BIASES)
def test_a_low_bias_means_what_it_does_in_jnp(name):
    args = Case(260, 260).operands()
    options = {"mask": None, "scale": None, "is_causal": False, "policy": None} | LOW_BIASES[name]
    options["bias"] = options["bias"].astype(F32)
    ours = both_passes(args, options | {"backend": "mosaic_gpu", "interpret": True}, with_internal_options)
    wanted = both_passes([x.astype(F32) for x in args], options | {"backend": "jnp"}, with_internal_options)
    for result in wanted:
        assert_accurate(ours[result], wanted[result], bound=BOUNDS["bfloat16"])


@slow
@pytest.mark.parametrize("sink", [-np.inf, 200, 3e38])
def test_extreme_sinks(sink):
    args = attention.operands(BF16)
    options = attention.OPTIONS["fully masked rows"] | {"sinks": np.float32([sink, 0, 1, sink])}
    attention.assert_right(both_passes(args, options), args, options)


@slow
@pytest.mark.parametrize(
    "options", [{"scale": -0.5}, {"scale": 4.0, "softcap": 50.0}, {"softcap": 1e6}], ids=str
)
def test_unusual_scales_and_caps(options):
    args = attention.operands(F16)
    attention.assert_right(both_passes(args, options), args, options)


@slow
@pytest.mark.parametrize("scale", [0.25, 0.3])
def test_equal_scores_of_any_size_get_equal_weights(scale):
    args = attention.operands(BF16, keys=16)
    args[1][:], args[2][:] = 0, 0
    args[1][..., 0] = args[2][..., 0] = 3 * 2.0**18
    results = both_passes(args, {"scale": scale})
    attention.assert_right({name: results[name] for name in ("y", "value")}, args, {"scale": scale})


@slow
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 30.0, "sinks": np.zeros(1, F32)}], ids=["plain", "cap and sinks"]
)
def test_keys_and_values_with_a_common_offset_cost_no_more_accuracy_than_in_jnp(options):
    dy, query, key, value = Case(128, 128, head_dim=64, value_dim=64).operands()
    args = [x.astype(BF16) for x in (dy, query, key + 4, value + 16)]
    exact = attention.all_results(*args, **options)
    ours, in_jnp = (
        both_passes(args, options, attend)
        for attend in (interpreted, functools.partial(mp.dot_product_attention, backend="jnp"))
    )
    for name in ("y", "query", "key", "value"):
        error, jnp_error = (np.linalg.norm(f64(x[name]) - exact[name]) for x in (ours, in_jnp))
        assert error < 1.25 * jnp_error, name


CHIP_CHECKS = {
    name: functools.partial(build, small=True) for name, build in attention_limits.CASES.items()
} | {
    "everything": functools.partial(family.everything, "bf16", 72, 32, 16),
    "everything in f16": functools.partial(family.everything, "f16", 72, 32, 32),
    "decoding": functools.partial(family.decoding, 1, 200),
    "packed": functools.partial(family.workload, "packed", 1, 136, 2, 1),
}


@slow
@pytest.mark.parametrize("name", CHIP_CHECKS)
def test_the_chip_checks_at_small_sizes(name, tmp_path):
    workload = CHIP_CHECKS[name]()
    case = catalogue.as_case(
        name, dataclasses.replace(workload, per_backend=True), ["mosaic_gpu"], True, True
    )
    assert Prepared(case, Programs(tmp_path), timing.one_call).measure("mosaic_gpu", 0).status == "ok"


@slow
def test_under_vmap_and_on_a_mesh():
    case = Case(40, 40, OPTIONS, batch=2, groups=2, repeats=2, seed=4)
    options = case.keywords()
    mesh = jax.make_mesh((2, 2), ("data", "model"))

    def mapped(query, key, value, **options):
        return jax.vmap(lambda query: interpreted(query, key, value, **options))(
            jnp.stack([query, 2 * query])
        )[0]

    attention.assert_right(both_passes(case.operands(), options, mapped), case.operands(), options)
    with jax.set_mesh(mesh):
        args = jax.device_put(case.operands(), jax.P("data", None, "model"))
        attention.assert_right(both_passes(args, options), case.operands(), options)


@slow
def test_the_gradient_of_the_queries_alone():
    dy, query, key, value = attention.operands(BF16)
    _, (dquery,) = jax.jit(with_gradients(lambda query: interpreted(query, key, value)))(dy, query)
    assert_accurate(dquery, attention.all_results(dy, query, key, value)["query"])

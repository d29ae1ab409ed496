"""The suite's own machinery: which kernels it runs compiled, and its proof that they ran."""

import functools

import numpy as np
import pytest

import mp_core as mp
from mp_kernels.core.chips import CHIPS, Chip
from tests.support.accuracy import assert_accurate
from tests.support.backends import BF16, Backend, kernels_in, needs_mosaic_gpu, needs_triton
from tests.support.tracing import lower_for, with_gradients

KERNEL_BACKENDS = ("triton", "mosaic_gpu", "mosaic_tpu")


@pytest.mark.parametrize(
    "chip, compiled",
    [
        (Chip("cpu", "cpu"), []),
        (Chip("Tesla T4", "cuda", "Tesla T4", capability=(7, 5)), []),
        (CHIPS["a100"], ["triton", "mosaic_gpu"]),
        (CHIPS["h100"], ["triton", "mosaic_gpu"]),
        (CHIPS["b200"], ["triton", "mosaic_gpu"]),
        (CHIPS["v5e"], ["mosaic_tpu"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_chip_gets_its_kernels_compiled_and_the_others_interpreted(chip, compiled):
    assert [name for name in KERNEL_BACKENDS if not Backend.on(chip, name).interpret] == compiled


@pytest.mark.parametrize(
    "chip, name, custom_call",
    [
        pytest.param("h100", "triton", "triton", marks=needs_triton),
        ("v5e", "mosaic_tpu", "tpu_custom_call"),
        pytest.param("h100", "mosaic_gpu", "mosaic_gpu", marks=needs_mosaic_gpu),
    ],
)
def test_on_a_chip_the_suite_would_find_every_kernel_as_a_custom_call(chip, name, custom_call):
    backend = Backend.on(CHIPS[chip], name)

    def step(x, w):
        def layer(x, w):
            return mp.rms_norm(mp.matmul(x, w, **backend.options), w[0], **backend.options)

        y, gradients = with_gradients(layer)(x, x, w)
        return y, mp.unscale_and_check(gradients, 2, **backend.options), mp.grad_stats(y, **backend.options)

    text = lower_for(CHIPS[chip], step, *np.ones((2, 128, 128), BF16))
    assert kernels_in(text) == backend.expect("matmul rms_norm rms_norm_bwd unscale grad_stats")
    calls = [line for line in text.splitlines() if "stablehlo.custom_call" in line]
    assert sum(custom_call in line.partition("(")[0] for line in calls) >= 7


def test_a_fallback_fails_the_proof():
    with pytest.raises(AssertionError):
        Backend("mosaic_tpu", True).run(
            "rms_norm", functools.partial(mp.rms_norm, backend="jnp"), np.ones(4, BF16)
        )


@pytest.mark.parametrize("size", [4, 4096])
def test_a_result_two_ulps_off_fails_the_accuracy_check(size):
    with pytest.raises(AssertionError, match="error"):
        assert_accurate(np.full(size, 1 + 2**-6, BF16), np.ones(size))

"""Tests the helpers and plugins whose failure would let other tests pass without checking anything."""

import types

import jax
import numpy as np
import pytest

import mp_core as mp
from tests.support import placement, skips
from tests.support.accuracy import assert_accurate
from tests.support.backends import BF16, F16, Backend


@pytest.mark.parametrize("size", [4, 1024])
@pytest.mark.parametrize("expected", [1.001, np.inf, np.nan, 1e200])
@pytest.mark.filterwarnings("ignore:overflow")
def test_assert_accurate_fails_on_a_wrong_result(expected, size):
    with pytest.raises(AssertionError):
        assert_accurate(np.ones(size, np.float32), np.full(size, expected))


def test_a_backend_run_fails_if_one_leaf_falls_back_to_jnp():
    backend = Backend("mosaic_tpu", interpret=True)

    def unscale(leaves):
        return mp.unscale_and_check(leaves, 2, **backend.options)

    leaves = [np.ones(128, BF16), np.ones(128, F16)]  # The TPU kernels have no f16.
    backend.lower("unscale", unscale, leaves)
    with pytest.raises(AssertionError):
        backend.run("unscale", unscale, leaves)


@pytest.mark.parametrize(("permitted", "outcome"), [(["Triton"], "skipped"), (["NNX"], "failed")])
def test_only_skip_fails_a_skip_for_another_reason(permitted, outcome):
    report = pytest.CollectReport("test", "skipped", ("file", 1, "Skipped: no Triton"), [])
    config = types.SimpleNamespace(getoption={"--only-skip": permitted}.get)
    assert skips.fail_unexpected_skip(report, config).outcome == outcome


@pytest.mark.parametrize(
    ("parameters", "on_cpu"),
    [
        ({}, True),
        ({"backend": Backend("triton", True)}, True),
        ({"backend": Backend("triton", False)}, False),
    ],
)
def test_on_a_gpu_host_only_compiled_backends_keep_the_default_device(parameters, on_cpu, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    test = types.SimpleNamespace(
        nodeid="tests/test_a.py::test", callspec=types.SimpleNamespace(params=parameters)
    )
    before = jax.config.jax_default_device
    with placement.default_device_for(test):
        assert jax.config.jax_default_device == (jax.devices("cpu")[0] if on_cpu else before)
    assert jax.config.jax_default_device == before

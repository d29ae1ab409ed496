"""Who gets which backend, and what a refusal says."""

import functools
import os
import pathlib
import subprocess
import sys
import types
import warnings

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels import chips
from mp_kernels.chips import CHIPS, Chip
from tests.support.backends import BF16, F16, F32, HAS_MOSAIC_GPU, kernels_in
from tests.support.tracing import lower_for, with_gradients

S = jax.ShapeDtypeStruct
X = S((16384, 4096), BF16)
ROOT = pathlib.Path(__file__).parents[2]


def norm_step(x):
    return with_gradients(mp.rms_norm)(x, x, x[0])


@pytest.mark.parametrize(
    "backend, fn, target, message",
    [
        (
            "mosaic_tpu",
            lambda **k: mp.rms_norm(np.ones((64, 512), F16), **k),
            "v5e",
            r"no float16.*\[64, 512\]",
        ),
        ("mosaic_tpu", lambda **k: mp.rms_norm(np.ones(8, F32), out_dtype=F16, **k), "v5e", "no float16"),
        ("triton", lambda **k: mp.matmul(*np.ones((2, 8, 8), F32), **k), "h100", "not float32"),
        ("triton", lambda **k: mp.matmul(*np.ones((2, 8, 8), np.int8), **k), "h100", "no int8"),
        ("triton", lambda **k: mp.rms_norm(np.ones(8, F32), **k), "v5e", "not on v5e"),
        ("mosaic_tpu", lambda **k: mp.all_finite(np.ones(8, F32), **k), "h100", "not on h100"),
        ("mosaic_gpu", lambda **k: mp.all_finite(np.ones(128, F32), **k), "a100", "Hopper"),
        ("triton", lambda **k: mp.rms_norm(jax.numpy.ones((2**19, 4096), BF16), **k), "h100", "2³¹"),
    ],
)
def test_an_argument_insists_and_a_scope_prefers(backend, fn, target, message):
    with pytest.raises(mp.UnsupportedError, match=rf"(?s)backend '{backend}'.*{message}.*backend='auto'"):
        lower_for(CHIPS[target], functools.partial(fn, backend=backend))
    with mp.use_backend(backend):
        assert not kernels_in(lower_for(CHIPS[target], fn))
        (row,) = mp.explain(fn, target=target).rows
    assert row.backend == "jnp"
    assert row.reason.startswith(backend)


def test_off_its_chip_a_kernel_points_to_interpret():
    x = jax.device_put(np.ones(8, F32), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="interpret=True"):
        mp.rms_norm(x, backend="triton")


def test_the_interpreter_refuses_what_the_chip_would():
    with pytest.raises(mp.UnsupportedError, match="no float16"):
        mp.rms_norm(np.ones(8, F16), backend="mosaic_tpu", interpret=True)


def test_mosaic_gpu_is_refused_on_older_jax(monkeypatch):
    monkeypatch.setattr("mp_kernels.compat.JAX_VERSION", (0, 10, 2))
    with pytest.raises(mp.UnsupportedError, match=r"needs JAX 0\.11\.2 or later"):
        mp.rms_norm(np.ones((128, 128), F32), backend="mosaic_gpu", interpret=True)


def test_explain_counts_the_leaves_that_go_to_jnp():
    fn = functools.partial(mp.unscale_and_check, loss_scale=2, backend="mosaic_tpu")
    (row,) = mp.explain(fn, [S((8,), F16), S((8,), F32)], target="v5e").rows
    assert row.backend == "mosaic_tpu"
    assert "1 of 2 leaves go to jnp (mosaic_tpu has no float16)" in row.reason


@pytest.mark.parametrize("target", CHIPS)
def test_auto_lowers_to_what_explain_says(target):
    def step(x, w):
        return norm_step(mp.matmul(x, w)), mp.unscale_and_check([w, w[0]], 2)

    args = X, S((4096, 4096), BF16)
    rows = mp.explain(step, *args, target=target).rows
    promised = {(row.op.removesuffix("_and_check"), row.backend) for row in rows if row.backend != "jnp"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert kernels_in(lower_for(CHIPS[target], step, *args)) == promised
    assert rows[0].backend == "jnp"
    if target == "a100":
        assert ("rms_norm_bwd", "triton") in promised


@pytest.mark.parametrize("chip", [Chip("new", "cuda", "NVIDIA X9000", 99), Chip("new", "tpu", "TPU v99")])
def test_auto_leaves_an_unknown_chip_to_xla(chip):
    assert not kernels_in(lower_for(chip, norm_step, X))


def test_auto_leaves_the_cpu_and_huge_arrays_to_xla():
    with jax.default_device(jax.devices("cpu")[0]):
        assert not kernels_in(jax.jit(norm_step).lower(X).as_text(debug_info=True))
    assert {row.backend for row in mp.explain(norm_step, S((2**19, 4096), BF16), target="h100").rows} == {
        "jnp"
    }


def test_tpu_kernels_lower_under_the_highest_matmul_precision():
    with jax.default_matmul_precision("highest"):
        fn = with_gradients(functools.partial(mp.matmul, backend="mosaic_tpu"))
        assert kernels_in(lower_for(CHIPS["v5e"], fn, *[S((256, 256), BF16)] * 3)) == {
            ("matmul", "mosaic_tpu")
        }


@pytest.mark.parametrize(
    "platform, kind, capability, expected",
    [
        ("gpu", "NVIDIA H100 PCIe", "9.0", ("h100", "cuda", (9, 0))),
        ("gpu", "NVIDIA A100-SXM4-40GB", "8.0", ("a100", "cuda", (8, 0))),
        ("gpu", "NVIDIA RTX A1000", "8.6", ("NVIDIA RTX A1000", "cuda", (8, 6))),
        ("gpu", "AMD Instinct MI300X", "gfx942", ("rocm", "rocm", (0, 0))),
        ("tpu", "TPU v5 lite", None, ("v5e", "tpu", (0, 0))),
    ],
)
def test_a_device_is_identified(platform, kind, capability, expected):
    device = types.SimpleNamespace(id=0, platform=platform, device_kind=kind, compute_capability=capability)
    chip = chips.of_device(device)
    assert (chip.name, chip.platform, chip.capability) == expected


WITHOUT_TRITON = """
import sys
sys.modules["jax.experimental.pallas.triton"] = None
import jax, numpy as np
import mp_core as mp
assert not {"jax.experimental.pallas", "optax", "flax", "haiku", "equinox"} & set(sys.modules)
from mp_kernels.chips import CHIPS
from tests.support.backends import kernels_in
from tests.support.tracing import lower_for

x = np.ones((4096, 4096), jax.numpy.bfloat16)
gradient = jax.grad(lambda x, scale: mp.rms_norm(x, scale).sum(), (0, 1))
assert gradient(x[:2], x[0])[1][0] == 2
for target in ("a100", "h100"):
    print(sorted({backend for _, backend in kernels_in(lower_for(CHIPS[target], gradient, x, x[0]))}))
try:
    mp.rms_norm(x, backend="triton", interpret=True)
except mp.UnsupportedError as error:
    print(error)
"""


def test_without_pallas_triton_only_that_backend_is_lost():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRITON], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    a100, h100, refusal, *_ = done.stdout.splitlines()
    assert [a100, h100] == ["[]", "['mosaic_gpu']" if HAS_MOSAIC_GPU else "[]"]
    assert "backend 'triton' can't be imported" in refusal

"""Which backend an op gets, and what the error says when a backend refuses it."""

import dataclasses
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
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import mp_core as mp
from mp_kernels.core import chips
from mp_kernels.core.chips import CHIPS, Chip
from mp_kernels.ops.norm.family import FAMILY as NORMS
from tests.support.backends import BF16, F16, F32, GPU_BACKEND, kernels_in, needs_mosaic_gpu
from tests.support.tracing import lower_for, with_gradients

S = jax.ShapeDtypeStruct
X = S((16384, 4096), BF16)
ROOT = pathlib.Path(__file__).parents[3]


def norm_step(x):
    return with_gradients(mp.rms_norm)(x, x, x[0])


@pytest.mark.parametrize(
    "backend, fn, target, message",
    [
        (
            "mosaic_tpu",
            lambda **k: mp.rms_norm(np.ones((64, 512), F16), **k),
            "v5e",
            r"no float16 \(x is float16\[64, 512\]\)",
        ),
        ("mosaic_tpu", lambda **k: mp.rms_norm(np.ones(8, F32), out_dtype=F16, **k), "v5e", "no float16"),
        (GPU_BACKEND, lambda **k: mp.matmul(*np.ones((2, 8, 8), F32), **k), "h100", "not float32"),
        (GPU_BACKEND, lambda **k: mp.matmul(*np.ones((2, 8, 8), np.int8), **k), "h100", "no int8"),
        (GPU_BACKEND, lambda **k: mp.rms_norm(np.ones(8, F32), **k), "v5e", "not on v5e"),
        ("mosaic_tpu", lambda **k: mp.all_finite(np.ones(8, F32), **k), "h100", "not on h100"),
        ("mosaic_gpu", lambda **k: mp.all_finite(np.ones(128, F32), **k), "v5e", "Ampere"),
        (GPU_BACKEND, lambda **k: mp.rms_norm(jax.numpy.ones((2**19, 4096), BF16), **k), "h100", "2³¹"),
    ],
)
def test_a_backend_argument_raises_where_use_backend_falls_back(backend, fn, target, message):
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
        mp.rms_norm(x, backend=GPU_BACKEND)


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
    if CHIPS[target].platform == "cuda":
        assert ("rms_norm_bwd", GPU_BACKEND) in promised


@pytest.mark.parametrize(("rows", "backend"), [(4096, GPU_BACKEND), (8, "jnp")])
def test_auto_applies_an_activation_in_a_kernel_if_the_sums_are_large(rows, backend):
    fn = functools.partial(mp.linear, activation="gelu")
    (row,) = mp.explain(fn, S((rows, 4096), BF16), S((4096, 4096), BF16), target="h100").rows
    assert row.backend == backend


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


@pytest.mark.parametrize(
    "kind, capability, kib, name, runs_pallas",
    [
        ("NVIDIA A30", (8, 0), 163, "a100", True),
        ("NVIDIA H20", (9, 0), 227, "h100", True),
        ("NVIDIA B300 SXM6 AC", (10, 3), 227, "b200", True),
        ("NVIDIA GB300", (10, 3), 227, "b200", True),
        ("NVIDIA H100XM-80C", (9, 0), 227, "NVIDIA H100XM-80C", True),
        ("NVIDIA L4", (8, 9), 99, "NVIDIA L4", True),
        ("GRID A100-4C", (8, 0), 163, "a100", False),
        ("GRID L40S-48C", (8, 9), 99, "GRID L40S-48C", False),
    ],
)
def test_a_gpu_is_described_by_its_device(kind, capability, kib, name, runs_pallas, monkeypatch):
    device = types.SimpleNamespace(
        id=0,
        platform="gpu",
        device_kind=kind,
        compute_capability="{}.{}".format(*capability),
        core_count=50,
        shared_memory_per_block_optin=kib * 1024,
    )
    chip = chips.of_device(device)
    assert chip == Chip(name, "cuda", kind, 50, kib * 1024, capability, runs_pallas)
    assert chips.identify("cuda", chip.abstract_mesh().abstract_device, [device]) == chip

    def layer(x):
        with mp.use_backend(GPU_BACKEND):
            mp.rms_norm(x)
        return mp.dot_product_attention(x, x, x), mp.matmul(x, x[0].T, policy="c=fp8")

    monkeypatch.setitem(CHIPS, "h100", chip)
    norm, attention, product = mp.explain(layer, S((32, 16, 64), BF16), target="h100").rows
    assert (norm.backend, attention.backend) == (GPU_BACKEND if runs_pallas else "jnp", "cudnn")
    assert ("runs in fp8" in product.reason) == (capability >= (8, 9))


@pytest.mark.parametrize(
    ("kind", "capability", "kib"), [("NVIDIA A30", (8, 0), 163), ("NVIDIA GB300", (10, 3), 227)]
)
def test_a_listed_product_is_known_without_its_device(kind, capability, kib):
    chip = chips.of_device(dataclasses.replace(CHIPS["h100"], kind=kind).abstract_mesh().abstract_device)
    assert (chip.capability, chip.fast_memory) == (capability, kib * 1024)
    assert kernels_in(lower_for(chip, norm_step, X)) == {("rms_norm_bwd", GPU_BACKEND)}


@pytest.mark.parametrize("kind", ["GRID A100-4C", "NVIDIA H800", "NVIDIA H20", "NVIDIA H100XM-80C"])
def test_auto_leaves_a_gpu_name_that_pallas_cannot_lower_for_to_xla(kind):
    chip = dataclasses.replace(CHIPS["h100"], kind=kind)
    assert not kernels_in(lower_for(chip, norm_step, X))


def test_the_chip_of_a_program_without_a_mesh_is_that_of_the_host_if_it_has_one_kind():
    def gpu(kind):
        return types.SimpleNamespace(id=0, platform="gpu", device_kind=kind)

    assert chips.identify("cuda", None, [gpu("NVIDIA H800")] * 2).name == "h100"
    assert chips.identify("cuda", None, [gpu("NVIDIA H800"), gpu("Tesla T4")]).kind == ""


@pytest.mark.parametrize("target", ["h100", "v5e"])
def test_auto_exports_without_kernels(target):
    def step(x):
        return norm_step(x), mp.unscale_and_check([x, x[0]], 2)

    chip = CHIPS[target]
    assert kernels_in(lower_for(chip, step, X))
    with jax.sharding.use_abstract_mesh(chip.abstract_mesh()):
        exported = jax.export.export(jax.jit(step), platforms=[chip.platform])(X)
    assert not kernels_in(exported.mlir_module())


def test_auto_uses_kernels_on_every_kind_of_mesh():
    def lowered(kind, devices):
        device = CHIPS["h100"].abstract_mesh().abstract_device
        mesh = AbstractMesh((devices,), ("data",), (kind,), abstract_device=device)
        x = S(X.shape, X.dtype, sharding=NamedSharding(mesh, jax.P("data")))
        with jax.sharding.use_abstract_mesh(mesh):
            fn = jax.jit(lambda x: mp.add_rms_norm(x, x))
            return fn.trace(x).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)

    assert kernels_in(lowered(AxisType.Explicit, 4)) == {("rms_norm", GPU_BACKEND)}
    assert kernels_in(lowered(AxisType.Auto, 1)) == {("rms_norm", GPU_BACKEND)}
    # Under Auto axes the kernel is traced only when XLA partitions the program.
    assert "custom_call @mp_partitioned" in lowered(AxisType.Auto, 4)


def test_a_pytree_kernel_reads_gradients_from_before_their_cast_to_f32():
    def stats(grads):
        return mp.grad_stats([g.astype(F32) for g in grads])

    text = lower_for(CHIPS["h100"], stats, [S((512, 256), BF16), S((256, 256), F16)])
    assert kernels_in(text) == {("grad_stats", GPU_BACKEND)}
    launches = "".join(line.rpartition(" : ")[2] for line in text.splitlines() if "custom_call" in line)
    assert "xbf16>" in launches and "xf16>" in launches
    assert "256xf32>" not in launches and "131072xf32>" not in launches


@needs_mosaic_gpu
@pytest.mark.parametrize("target", ["a100", "h100", "b200"])
def test_without_triton_auto_uses_mosaic_gpu(monkeypatch, target):
    monkeypatch.setattr("mp_kernels.compat.HAS_PALLAS_TRITON", False)
    rows = mp.explain(lambda x: (norm_step(x), mp.unscale_and_check([x, x[0]], 2)), X, target=target).rows
    assert [row.backend for row in rows] == ["jnp", "mosaic_gpu", "mosaic_gpu"]
    with pytest.raises(mp.UnsupportedError, match=r"(?s)no longer has.*`triton` extra"):
        mp.rms_norm(np.ones(8, F32), backend="triton", interpret=True)


def test_an_import_error_in_a_kernel_module_is_not_hidden(monkeypatch):
    monkeypatch.setitem(NORMS.modules, GPU_BACKEND, "mp_kernels.mistyped")
    with pytest.raises(ImportError, match="mistyped"):
        mp.explain(norm_step, X, target="h100")


WITHOUT_PRIVATE_NAME = """
import sys
import jax, numpy as np
del jax._src.interpreters.mlir.build_mlir_module_helper
import mp_core as mp
assert not {"jax.experimental.pallas", "optax", "flax", "haiku", "equinox"} & set(sys.modules)
assert mp.rms_norm(np.full(4, 3.0), eps=0)[0] == 1
mesh = jax.sharding.AbstractMesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((8, 128), "float32", sharding=jax.NamedSharding(mesh, jax.P("data")))
with mp.use_backend(sys.argv[1]):
    print(mp.explain(mp.rms_norm, x, target="h100").rows[0].reason)
"""


def test_the_import_loads_no_optional_module_and_survives_the_loss_of_a_private_name():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAME, GPU_BACKEND]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "can't be split over Auto mesh axes in JAX" in done.stdout

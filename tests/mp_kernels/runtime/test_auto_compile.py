"""What `auto` compiles to on a GPU, on one device and under Auto mesh axes."""

import re

import jax
import jax.numpy as jnp
import pytest

import mp_core as mp
from bench.compile.targets import target_mesh
from tests.support import attention, gpu_checks
from tests.support.backends import BF16, F32, GPU_BACKEND, kernels_in
from tests.support.meshes import COLLECTIVE
from tests.support.toolchain import MIB, Case, compiled, on, on_gpus, shaped


def affine(ours):
    args = shaped((16384, 1024), BF16), shaped((1024, 4096), BF16), shaped((4096,), BF16)
    return Case(mp.linear if ours else lambda x, w, b: x @ w + b, args, inspect="none")


@on("h100")
def test_linear_with_a_bias_does_not_write_its_f32_sums(target):
    # The allowance is for the f32 copy of the bias.
    assert (
        compiled(target, affine, True).bytes_moved <= compiled(target, affine, False).bytes_moved + MIB / 16
    )


def normalized_step(ours):
    def step(weights, x):
        def loss(weights):
            h = x
            for w in weights:
                h = jnp.tanh(h @ w.astype(BF16))
            return h.astype(F32).sum()

        grads = jax.grad(loss)(weights)
        norm = mp.grad_stats(grads).norm if ours else jnp.sqrt(sum((g * g).sum() for g in grads))
        return [w - g / norm for w, g in zip(weights, grads, strict=True)]

    return Case(step, ([shaped((2048, 2048), F32)] * 3, shaped((2048, 2048), BF16)), inspect="none")


@on("h100")
def test_grad_stats_makes_no_f32_copy_of_bf16_gradients(target):
    ours, plain = compiled(target, normalized_step, True), compiled(target, normalized_step, False)
    assert ours.pallas_launches
    assert ours.bytes_moved <= plain.bytes_moved + MIB
    assert ours.temporary_bytes <= plain.temporary_bytes + MIB


def from_a_cpu_default_device(target):
    """Compiles in the worker, with neither a mesh nor a default device that names the GPU."""
    sharding = jax.sharding.SingleDeviceSharding(target_mesh(target).devices.flat[0])
    x = jax.ShapeDtypeStruct((256, 1024), BF16, sharding=sharding)
    for backend, expected in (("auto", GPU_BACKEND), ("mosaic_gpu", "mosaic_gpu")):
        with mp.use_backend(backend):
            lowered = jax.jit(lambda x: mp.add_rms_norm(x, x)).lower(x)
        assert kernels_in(lowered.as_text(debug_info=True)) == {("rms_norm", expected)}
        lowered.compile()
    return Case(jnp.negative, (shaped((8,), F32),), inspect="none")


@on("a100")
def test_the_default_device_may_be_the_cpu(target):
    assert compiled(target, from_a_cpu_default_device, target).launches == 1


TWO_AXES = jax.sharding.AbstractMesh((2, 2), ("data", "model"))


def on_two_axes(shape, dtype, *spec):
    return shaped(shape, dtype).update(sharding=jax.NamedSharding(TWO_AXES, jax.P(*spec)))


def every_op_on_two_axes(backend):
    def loss(params, x, labels):
        h = mp.layer_norm(x, params["scale"], params["scale"])
        q, k, v = (mp.matmul(h, params[name]).reshape(8, 256, -1, 64) for name in ("q", "k", "k"))
        attended = mp.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        h, x = mp.add_rms_norm(mp.matmul(attended, params["out"]), x, params["scale"])
        hidden = mp.linear(h, params["q"], activation="gelu")
        routed = jax.vmap(mp.ragged_dot, (0, None, 0))(hidden, params["experts"], labels[:, :4])
        h = mp.rms_norm(hidden @ params["out"].astype(BF16) + routed)
        return mp.linear_cross_entropy(h + x, params["q"], labels)

    def step(params, x, labels):
        with mp.use_policy("c=bf16"), mp.use_backend(backend):
            grads = jax.grad(loss)(params, x, labels)
            return mp.unscale_and_check(grads, 8.0), mp.grad_stats(grads).norm

    split = on_two_axes
    params = {"q": split((256, 256), F32, "data", "model"), "k": split((256, 128), F32, "data", "model")}
    params |= {"out": split((256, 256), F32, "model", "data"), "scale": split((256,), F32, "data")}
    params |= {"experts": split((4, 256, 256), F32, None, "model")}
    args = params, split((8, 256, 256), BF16, "data"), split((8, 256), jnp.int32, "data")
    return Case(step, args, mesh=dict(TWO_AXES.shape), inspect="none")


@on_gpus
@pytest.mark.parametrize("backend", ["auto", pytest.param("mosaic_gpu", marks=pytest.mark.slow)])
def test_every_op_compiles_on_two_auto_axes_and_only_weights_are_gathered(target, backend):
    report = compiled(target, every_op_on_two_axes, backend)
    launched = {step.source.split("/")[-2] for step in report.steps if step.pallas}
    assert launched >= {"add_rms_norm", "rms_norm_bwd", "layer_norm_bwd", "unscale_and_check", "grad_stats"}
    assert launched >= {"ragged_dot", "ragged_dot_bwd"}
    assert backend == "auto" or launched >= {
        "matmul",
        "matmul_bwd",
        "linear",
        "linear_cross_entropy_bwd",
        "layer_norm",
        "dot_product_attention_bwd",
    }
    assert report.hlo.count('custom_call_target="__cudnn$fmha') == (2 if backend == "auto" else 0)
    gathered = [shapes for shapes, kind in COLLECTIVE.findall(report.hlo) if kind == "all-gather"]
    # Matrices are gathered in the compute dtype. An activation has three axes, or a row for each token.
    assert gathered and not re.search(r"f32\[\d+,|\[\d+,\d+,|\[(512|1024|2048),", " ".join(gathered))


def experts_on_two_axes(x_spec, w_spec):
    def both(x, w, sizes):
        y, pullback = jax.vjp(lambda x, w: mp.ragged_dot(x, w, sizes, policy="c=bf16"), x, w)
        return y, jax.lax.with_sharding_constraint(pullback(y), (x_spec, w_spec))

    x, w = on_two_axes((4096, 512), BF16, *x_spec), on_two_axes((8, 512, 1024), F32, *w_spec)
    return Case(both, (x, w, on_two_axes((8,), jnp.int32)), mesh=dict(TWO_AXES.shape))


EXPERT_LAYOUTS = {
    "columns and contraction": (jax.P(None, "data"), jax.P(None, "data", "model")),
    "rows and experts": (jax.P("data"), jax.P("model")),
}


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_the_kernels_of_ragged_dot_compile_on_two_auto_axes(target, layout):
    report = compiled(target, experts_on_two_axes, *EXPERT_LAYOUTS[layout])
    assert report.pallas_launches == 3
    gpu_checks.assert_no_spills(report)
    if layout == "columns and contraction":
        assert {kind for _, kind in COLLECTIVE.findall(report.hlo)} == {"all-reduce"}


def attention_on_two_axes(is_padding_alone):
    mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"))

    def split(shape, dtype, *spec):
        return shaped(shape, dtype).update(sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    arrays, static = {"mask": split((4, 1, 1, 256), bool, "data")}, {"is_causal": True}
    if not is_padding_alone:
        static |= {"softcap": 30.0, "dropout_rate": 0.1}
        arrays |= {
            "bias": split((8, 256, 256), F32, "model"),
            "sinks": split((8,), F32, "model"),
            "segment_ids": split((4, 256), jnp.int32, "data"),
            "dropout_mask": split((4, 8, 256, 256), bool, "data", "model"),
        }

    def step(arrays, *args):
        return attention.both_passes(mp.dot_product_attention, static | arrays)(*args)

    args = (split((4, 256, heads, 64), BF16, "data", None, "model") for heads in (8, 8, 2, 2))
    return Case(step, (arrays, *args), mesh=dict(mesh.shape), inspect="none")


@on("h100")
@pytest.mark.slow
@pytest.mark.parametrize("is_padding_alone", [False, True])
def test_our_attention_compiles_on_two_auto_axes_and_gathers_nothing(target, is_padding_alone):
    report = compiled(target, attention_on_two_axes, is_padding_alone)
    assert report.hlo.count('custom_call_target="mosaic_gpu') == (3 if is_padding_alone else 4)
    assert report.hlo.count('custom_call_target="__cudnn$fmha') == 2 * is_padding_alone
    assert {kind for _, kind in COLLECTIVE.findall(report.hlo)} == (
        set() if is_padding_alone else {"all-reduce"}
    )


def product_on_four_devices(*spec):
    mesh = jax.sharding.AbstractMesh((4,), ("data",))
    a = shaped((4096, 1024), BF16).update(sharding=jax.NamedSharding(mesh, jax.P(*spec)))
    return Case(lambda a: mp.matmul(a, a.T), (a,), mesh={"data": 4}, inspect="none")


@on("h100")
def test_a_product_has_an_f32_result_only_if_its_contraction_is_split(target):
    assert "f32[" not in compiled(target, product_on_four_devices, "data").hlo
    assert "f32[4096,4096]" in compiled(target, product_on_four_devices, None, "data").hlo

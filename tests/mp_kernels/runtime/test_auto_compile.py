"""Compiled for an H100, `auto` moves and holds no more than XLA's version of plain jnp."""

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.compile.targets import target_mesh
from tests.support.backends import BF16, F32, GPU_BACKEND, kernels_in
from tests.support.toolchain import MIB, Case, compiled, on, shaped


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

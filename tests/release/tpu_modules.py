"""Digests of the Mosaic modules that our TPU kernels lower to.

This uses only the public API, so that the same code runs on release 0.1.0 and on the working tree.
"""

import base64
import functools
import hashlib
import json

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir

import mp_core as mp

# Each TPU's device kind and cores.
TPUS = {
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "v7x": ("TPU7x", 1),
}


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def on_tpu(op, **options):
    return functools.partial(op, backend="mosaic_tpu", **options)


def and_backward(fn):
    def both(*args):
        result, backward = jax.vjp(fn, *args)
        return result, backward(result)

    return both


LEAVES = [f32(), f32(576), bf16(1_000_001), bf16(768, 50257), f32(7, 7, 3, 64), bf16(8, 500, 4096)]
# For each name, a function and its arguments.
PROGRAMS = {
    "matmul": (and_backward(on_tpu(mp.matmul)), bf16(4096, 4096), bf16(4096, 4096)),
    "matmul-ragged": (and_backward(on_tpu(mp.matmul)), bf16(3, 1100, 20001), bf16(3, 20001, 600)),
    "matmul-vector": (on_tpu(mp.matmul), bf16(32, 32), bf16(32)),
    "linear-gelu": (
        and_backward(on_tpu(mp.linear, activation="gelu", policy="c=bf16")),
        *(bf16(2048, 1024), f32(1024, 2816), f32(2816)),
    ),
    "linear-silu": (on_tpu(mp.linear, activation="silu"), bf16(16, 4096), bf16(4096, 14336)),
    "linear-relu": (on_tpu(mp.linear, activation="relu"), bf16(33, 65), bf16(65, 129), bf16(129)),
    "norm": (and_backward(on_tpu(mp.rms_norm)), bf16(16384, 4096), bf16(4096)),
    "norm-no-scale": (and_backward(on_tpu(mp.rms_norm)), f32(3, 5)),
    "norm-very-wide": (and_backward(on_tpu(mp.rms_norm)), bf16(300, 1_000_001), f32(1_000_001)),
    "norm-residual-mapped": (
        and_backward(jax.vmap(on_tpu(mp.add_rms_norm, scale_offset=1.0))),
        *(bf16(3, 4099, 2520), f32(3, 4099, 2520), f32(3, 2520)),
    ),
    "unscale": (on_tpu(mp.unscale_and_check), LEAVES, f32()),
    "unscale-mapped": (jax.vmap(on_tpu(mp.unscale_and_check)), [bf16(3, 33, 65)], f32(3)),
    "stats": (on_tpu(mp.grad_stats), LEAVES, f32()),
    "stats-mapped": (jax.vmap(on_tpu(mp.grad_stats)), [bf16(3, 33, 65)], f32(3)),
}


def digests(tpu, fn, *args):
    """One digest for each kernel launch in `fn`, of its Mosaic module and its compiler options."""
    kind, cores = TPUS[tpu]
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=cores, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",))
    configs = []

    def visit(op):
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == "tpu_custom_call"
        ):
            configs.append(json.loads(op.attributes["backend_config"].value))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return sorted(map(_digest, configs))


def _digest(config):
    config["custom_call_config"].pop("debug_locations", None)
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["custom_call_config"].pop("body")))
        text = module.operation.get_asm(enable_debug_info=False)
    return hashlib.sha256((text + json.dumps(config, sort_keys=True)).encode()).hexdigest()[:16]

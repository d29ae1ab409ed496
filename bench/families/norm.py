"""`rms_norm`, `add_rms_norm` and `layer_norm`.

The timed widths are those of SmolLM2-135M (576) and of Llama 3 1B (2048), 8B (4096), 70B (8192) and 405B.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench import model
from bench.workload import (
    DTYPES,
    TOLERANCES,
    Function,
    Rival,
    Workload,
    Workloads,
    op_workload,
    shaped,
    size_in_bytes,
)

ORDER = 10

_EPS = 1e-6
# How many arrays the size of `x` each direction must read or write.
_ARRAYS_MOVED = {
    "rms_norm": {"forward": 2, "backward": 3, "both": 4},
    "layer_norm": {"forward": 2, "backward": 3, "both": 4},
    "add_rms_norm": {"forward": 4, "backward": 6, "both": 8},
}

Size = tuple[str, int, int]  # dtype, rows, width


def for_compile() -> Workloads:
    directions = {
        "rms_norm": ("forward", "backward", "both"),
        "add_rms_norm": ("forward", "backward"),
        "layer_norm": ("forward", "both"),
    }
    return {
        f"{op}-{direction}": functools.partial(_workload, op, direction, ("bf16", 16384, 4096))
        for op in directions
        for direction in directions[op]
    }


def for_ops(platform: str, quick: bool) -> Workloads:
    if platform == "cpu":
        norms = [("bf16", 4096, 4096), ("f16", 4096, 4096), ("bf16", 8192, 576), ("bf16", 512, 16384)]
        adds = [("bf16", 2048, 4096)]
        if not quick:
            norms += [("f32", 4096, 4096), ("bf16", 8192, 2048), ("bf16", 2048, 8192)]
            adds += [("f16", 2048, 4096), ("bf16", 8192, 576), ("bf16", 512, 16384)]
    else:
        norms = [("bf16", 16384, 4096), ("bf16", 65536, 576), ("bf16", 4096, 16384)]
        adds = [("bf16", 16384, 4096)]
        if not quick:
            norms += [("f16", 16384, 4096), ("f32", 16384, 4096), ("bf16", 32768, 2048), ("bf16", 8192, 8192)]
            adds += [("f16", 16384, 4096), ("bf16", 65536, 576), ("bf16", 4096, 16384)]
    # The backward pass of `add_rms_norm` needs the sum from its forward pass, so it is not timed alone.
    return (
        _named("rms_norm", ("forward", "backward", "both"), norms, libraries=True)
        | _named("add_rms_norm", ("forward", "both"), adds, libraries=True)
        | _named("layer_norm", ("forward", "both"), norms[:1] if quick else norms)
    )


def for_chip_checks(tiny: bool) -> Workloads:
    if tiny:
        return _named("add_rms_norm", ["both"], [("bf16", 9, 300)])
    # Aligned, ragged, narrow, and too wide for a row to stay in registers.
    norms = [("bf16", 4096, 4096), ("f16", 1001, 1003), ("f32", 4099, 300), ("bf16", 67, 70001)]
    adds = [("f16", 4096, 2048), ("bf16", 1001, 4099), ("bf16", 64, 65536)]
    layers = [("bf16", 4096, 768), ("f16", 1001, 1003), ("f32", 67, 70001)]
    sizes = {"rms_norm": norms, "add_rms_norm": adds, "layer_norm": layers}
    return {name: build for op in sizes for name, build in _named(op, ["both"], sizes[op]).items()}


def for_chip_timings(tiny: bool) -> Workloads:
    size = [("bf16", 8, 256) if tiny else ("bf16", 16384, 4096)]
    # Tuning the backward pass tunes the forward pass too.
    workloads = _named("rms_norm", ["forward"], size) | _named("rms_norm", ["backward"], size, autotune=True)
    more = _named("add_rms_norm", ["both"], size, autotune=True) | _named("layer_norm", ["both"], size)
    return workloads if tiny else workloads | more


def _named(op: str, directions: Iterable[str], sizes: Iterable[Size], **options: Any) -> Workloads:
    return {
        "{}-{}-{}-{}x{}".format(op, direction, *size): functools.partial(
            _workload, op, direction, size, **options
        )
        for size in sizes
        for direction in directions
    }


def _workload(op: str, direction: str, size: Size, libraries: bool = False, **fields: Any) -> Workload:
    dtype, rows, width = size
    x, scale = shaped(dtype, rows, width), shaped(dtype, width)
    exact: Function
    if op == "rms_norm":
        args, exact = [x, scale], _exact_rms_norm
        others = {
            "tokamax": Rival(_tokamax_rms_norm, needs="tokamax"),
            "torch": Rival(_torch_rms_norm, needs="torch", torch=True),
        }
    elif op == "layer_norm":
        args, exact, others = [x, scale, scale], _plain_layer_norm, {}
    else:
        args, exact = [x, x, scale], functools.partial(_exact_add_rms_norm, DTYPES[dtype])
        others = {"torch": Rival(_torch_add_rms_norm, needs="torch", torch=True)}
    return op_workload(
        direction,
        args,
        ours=functools.partial(getattr(mp, op), eps=_EPS),
        plain=exact
        if op == "layer_norm"
        else functools.partial(getattr(model.plain_ops(dtype), op), eps=_EPS),
        exact=exact,
        tolerance=TOLERANCES[dtype],
        others=others if libraries else None,
        title=f"{op} {direction}, {rows} × {width}",
        bytes=_ARRAYS_MOVED[op][direction] * size_in_bytes(x),
        **fields,
    )


def _exact_rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + _EPS) * scale


def _plain_layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    centred = wide - wide.mean(-1, keepdims=True)
    inv_deviation = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + _EPS)
    return (centred * inv_deviation * scale + bias).astype(x.dtype)


def _exact_add_rms_norm(dtype: Any, x: jax.Array, residual: jax.Array, scale: jax.Array) -> Any:
    # The op is defined to round the sum before it normalises it. Gradients pass through that unchanged.
    total, info = x + residual, jnp.finfo(dtype)
    total += jax.lax.stop_gradient(jax.lax.reduce_precision(total, info.nexp, info.nmant) - total)
    return _exact_rms_norm(total, scale), total


def _tokamax_rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    import tokamax
    from absl import flags

    # tokamax reads its settings from absl's flags, and would otherwise parse our command line.
    flags.FLAGS.mark_as_parsed()
    return tokamax.layer_norm(x, scale, None, epsilon=_EPS, subtract_mean=False)


def _torch_rms_norm(x: Any, scale: Any) -> Any:
    import torch

    return torch.nn.functional.rms_norm(x, scale.shape, scale, _EPS)


def _torch_add_rms_norm(x: Any, residual: Any, scale: Any) -> Any:
    total = x + residual
    return _torch_rms_norm(total, scale), total

"""`matmul` and `linear`. A size is written m × n × k."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench import model
from bench.workload import TOLERANCES, Rival, Workload, Workloads, op_workload, shaped, size_in_bytes

ORDER = 20

# For each direction: how many products it computes, how often it moves the operands (their gradients
# count), and how often it moves an array the size of the result.
_WORK = {"forward": (1, 1, 1), "backward": (2, 2, 1), "both": (3, 2, 2)}

Size = tuple[str, int, int, int]  # dtype, m, n, k


def for_compile() -> Workloads:
    square = ("bf16", 4096, 4096, 4096)
    workloads: Workloads = {
        f"{op}-{direction}": functools.partial(_workload, op, direction, square, title=title % direction)
        for op, title in (("matmul", "matmul %s, 4096³"), ("linear", "linear %s, gelu, 4096³"))
        for direction in ("forward", "both")
    }
    title = "linear forward, bias, 16384 × 1024 @ 1024 × 4096"
    size = ("bf16", 16384, 4096, 1024)
    return workloads | {"linear-bias": lambda: _workload("linear_bias", "forward", size, title=title)}


def for_ops(platform: str, quick: bool) -> Workloads:
    if platform == "cpu":
        matmuls = [("bf16", 1024, 1024, 1024), ("bf16", 8, 4096, 4096)]
        linears = [("bf16", 1024, 1536, 576)]
        if not quick:
            matmuls += [("f16", 1024, 1024, 1024), ("bf16", 2048, 2048, 2048), ("bf16", 4096, 1536, 576)]
            linears += [("f16", 1024, 1536, 576), ("bf16", 8, 14336, 4096)]
    else:
        matmuls = [("bf16", 4096, 4096, 4096), ("bf16", 8, 14336, 4096), ("bf16", 8192, 8192, 8192)]
        linears = [("bf16", 4096, 4096, 4096)]
        if not quick:
            matmuls += [("f16", 4096, 4096, 4096), ("bf16", 128, 14336, 4096), ("bf16", 16384, 1536, 576)]
            matmuls += [("bf16", 8192, 14336, 4096), ("bf16", 4096, 50257, 768)]
            linears += [("f16", 4096, 4096, 4096), ("bf16", 8, 14336, 4096), ("bf16", 8192, 14336, 4096)]
    return _named("matmul", ("forward", "backward"), matmuls, libraries=True) | _named(
        "linear", ("forward", "both"), linears, libraries=True
    )


def for_chip_checks(tiny: bool) -> Workloads:
    if tiny:
        return _named("linear_bias_gelu", ["both"], [("bf16", 17, 260, 33)])
    # More tiles than the chip has cores, ragged, and a vector. The backward pass transposes each operand.
    matmuls = [("bf16", 2048, 4096, 1024), ("f16", 1001, 1003, 517), ("bf16", 1, 4099, 1000)]
    linears = [("f16", 2048, 4096, 512), ("bf16", 333, 1001, 260)]
    return _named("matmul", ["both"], matmuls) | _named("linear_bias_gelu", ["both"], linears)


def for_chip_timings(tiny: bool) -> Workloads:
    size = ("bf16", 16, 128, 128) if tiny else ("bf16", 4096, 4096, 4096)
    return _named("matmul", ["forward"], [size], autotune=True)


def _named(op: str, directions: Iterable[str], sizes: Iterable[Size], **options: Any) -> Workloads:
    return {
        "{}-{}-{}-{}x{}x{}".format(op, direction, *size): functools.partial(
            _workload, op, direction, size, **options
        )
        for size in sizes
        for direction in directions
    }


def _workload(op: str, direction: str, size: Size, libraries: bool = False, **fields: Any) -> Workload:
    dtype, m, n, k = size
    plain_ops, linear_gelu = model.plain_ops(dtype), functools.partial(mp.linear, activation="gelu")

    def plain_gelu(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.nn.gelu(plain_ops.matmul(x, w).astype(jnp.float32)).astype(x.dtype)

    # Ours, plain jnp, and the formula for float64.
    versions: dict[str, tuple[Any, Any, Any]] = {
        "matmul": (mp.matmul, plain_ops.matmul, operator.matmul),
        "linear": (linear_gelu, plain_gelu, _gelu),
        "linear_bias": (mp.linear, _affine, _affine),
        "linear_bias_gelu": (linear_gelu, _affine_gelu, _affine_gelu),
    }
    ours, plain, exact = versions[op]
    operands = [shaped(dtype, m, k), shaped(dtype, k, n), *([shaped(dtype, n)] if "bias" in op else [])]
    products, operand_passes, result_passes = _WORK[direction]
    weights = 1 if direction == "forward" else 2  # their position, after the cotangent if there is one
    in_torch = Rival(operator.matmul if op == "matmul" else _torch_gelu, needs="torch", torch=True)
    return op_workload(
        direction,
        operands,
        ours=ours,
        plain=plain,
        exact=exact,
        tolerance=TOLERANCES[dtype] * (1 if op == "matmul" or direction == "forward" else 3),
        others={"torch": in_torch} if libraries else None,
        bytes=operand_passes * size_in_bytes(operands) + result_passes * size_in_bytes(shaped(dtype, m, n)),
        flops=products * 2 * m * n * k,
        adjust=lambda *args: (*args[:weights], args[weights] * k**-0.5, *args[weights + 1 :]),
        **fields,
    )


def _gelu(x: jax.Array, w: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w)


def _affine(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    return x @ w + b


def _affine_gelu(x: jax.Array, w: jax.Array, b: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ w + b)


def _torch_gelu(x: Any, w: Any) -> Any:
    import torch

    return torch.nn.functional.gelu(x @ w, approximate="tanh")

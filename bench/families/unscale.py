"""The ops on pytrees of gradients: `unscale_and_check`, `grad_stats` and `all_finite`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mp_core as mp
from bench import model
from bench.workload import PLAIN, TOLERANCES, Function, Rival, Workload, Workloads, shaped, size_in_bytes

ORDER = 30

# Small, because PyTorch unscales in place again and again, and must not reach subnormal numbers.
_LOSS_SCALE = 1.25

Shapes = Sequence[tuple[int, ...]]


def for_compile() -> Workloads:
    return {
        name: functools.partial(
            _workload, op, "bf16", model.HUNDRED_LEAVES, title=f"{op}, 100 leaves", inspect="pallas"
        )
        for name, op in (("unscale", "unscale_and_check"), ("grad_stats", "grad_stats"))
    }


def for_ops(platform: str, quick: bool) -> Workloads:
    counts = [100, 1000]
    trees: dict[str, Shapes] = {
        "8-large": [(1024, 2048) if platform == "cpu" else (4096, 4096)] * 8,
        f"{counts[-1]}-small": _small_leaves(counts[-1]),
    }
    # The gradients are f32, as those of master weights are.
    workloads: Workloads = {
        f"{op}-f32-{label}": functools.partial(_workload, op, "f32", shapes, libraries=True)
        for op in ("unscale_and_check", "grad_stats")
        for label, shapes in trees.items()
    }
    for count in counts:
        workloads[f"compile-unscale-{count}-leaves"] = functools.partial(
            _workload, "unscale_and_check", "f32", _small_leaves(count), times_compilation=True
        )
    return workloads


def for_chip_checks(tiny: bool) -> Workloads:
    shapes: Shapes = [(8, 128), (3, 101)] if tiny else [(2048, 2048), (), (7,), (4096,), (1001, 1003)]
    checks = [
        ("unscale_and_check", "bf16", None),
        ("all_finite", "bf16", np.nan),
        ("unscale_and_check", "f16", None),
        ("grad_stats", "f32", None),
        ("grad_stats", "bf16", None),
        ("all_finite", "f32", None),
        ("unscale_and_check", "f32", np.inf),
        ("grad_stats", "bf16", np.nan),
    ]
    return {
        f"{op}-{dtype}-ragged" + (f"-with-{last}" if last else ""): functools.partial(
            _workload, op, dtype, shapes, last_element=last
        )
        for op, dtype, last in (checks[:2] if tiny else checks)
    }


def _small_leaves(count: int) -> Shapes:
    """The shapes of norm scales, biases and low-rank adapters."""
    shapes: Shapes = [(1024,), (4096,), (1024, 16), (16, 1024)]
    return [shapes[i % len(shapes)] for i in range(count)]


def _workload(
    op: str,
    dtype: str,
    shapes: Shapes,
    libraries: bool = False,
    last_element: float | None = None,
    **fields: Any,
) -> Workload:
    """`last_element` is written at the very end of the last leaf. Only the flag is checked then."""
    leaves = [shaped(dtype, *shape) for shape in shapes]
    versions: dict[str, tuple[Function, Function]] = {
        "unscale_and_check": (mp.unscale_and_check, _unscale),
        "grad_stats": (mp.grad_stats, _statistics),
        "all_finite": (
            lambda grads, _, **options: mp.all_finite(grads, **options),
            lambda *args: _unscale(*args)[1],
        ),
    }
    ours, formula = versions[op]
    rivals: dict[str, Function | Rival] = {PLAIN: functools.partial(formula, jnp, np.float32)}
    if libraries and op == "unscale_and_check":
        rivals["jmp"] = Rival(_jmp_unscale, needs="jmp")
        rivals["torch"] = Rival(_torch_unscale, needs="torch", torch=True)

    def adjust(grads: list[jax.Array], _: jax.Array) -> tuple[Any, ...]:
        if last_element is not None:
            grads = [*grads[:-1], grads[-1].at[-1, -1].set(last_element)]
        return grads, jnp.float32(_LOSS_SCALE)

    def flag(results: Any) -> list[Any]:
        return [result for result in jax.tree.leaves(results) if result.dtype == bool]

    written = [shaped("f32", *shape) for shape in shapes] if op == "unscale_and_check" else []
    return Workload(
        (leaves, shaped("f32")),
        ours,
        rivals,
        # In NumPy, because XLA takes minutes to compile a program of 1,000 leaves.
        reference=lambda *args: formula(np, np.float64, *jax.device_get(args)),
        tolerance=TOLERANCES["f32"],
        rival_tolerance=3 * TOLERANCES["f32"],
        compared=None if last_element is None else flag,
        bytes=size_in_bytes(leaves, written),
        adjust=adjust,
        **fields,
    )


def _unscale(xp: Any, dtype: Any, grads: Sequence[Any], scale: Any) -> tuple[list[Any], Any]:
    """`xp` is `numpy` or `jax.numpy`."""
    unscaled = [grad.astype(dtype) * (1 / scale.astype(dtype)) for grad in grads]
    return unscaled, xp.stack([xp.isfinite(grad).all() for grad in unscaled]).all()


def _statistics(xp: Any, dtype: Any, grads: Sequence[Any], scale: Any) -> Any:
    unscaled, finite = _unscale(xp, dtype, grads, scale)
    norm = xp.sqrt(sum(xp.sum(grad * grad) for grad in unscaled))
    return finite, norm, [xp.abs(grad).max() for grad in unscaled]


def _jmp_unscale(grads: Any, scale: jax.Array) -> Any:
    import jmp

    unscaled = jmp.DynamicLossScale(scale).unscale(grads)
    return unscaled, jmp.all_finite(unscaled)


def _torch_unscale(grads: list[Any], scale: Any) -> Any:
    """The kernel that `torch.amp.GradScaler.unscale_` calls. It works in place."""
    import torch

    found = torch.zeros_like(scale)
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, scale.reciprocal())
    return grads, found == 0

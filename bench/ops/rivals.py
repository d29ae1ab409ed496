"""Other libraries' versions of the ops, for those that are installed. Each is imported when it is timed."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

from bench.ops.case import TorchFunction

PACKAGES = ("jmp", "tokamax", "torch")


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def in_jax(op: str, **options: Any) -> dict[str, Callable[..., Any]]:
    """Of our ops, tokamax has only the norm."""
    if op == "rms_norm" and installed("tokamax"):
        return {"tokamax": functools.partial(_tokamax_rms_norm, **options)}
    return {}


def in_torch(op: str, direction: str, **options: Any) -> dict[str, TorchFunction]:
    """Eager PyTorch has no backward pass without its forward pass."""
    if direction == "backward" or not installed("torch"):
        return {}
    function = functools.partial(_TORCH_OPS[op], **options)
    return {
        "torch": TorchFunction(function if direction == "forward" else functools.partial(_both, function))
    }


def on_trees(op: str) -> dict[str, Callable[..., Any] | TorchFunction]:
    known: dict[str, Any] = {"jmp": _jmp_unscale, "torch": TorchFunction(_torch_unscale)}
    return {name: rival for name, rival in known.items() if op == "unscale_and_check" and installed(name)}


def _jmp_unscale(grads: Any, scale: jax.Array) -> Any:
    import jmp

    unscaled = jmp.DynamicLossScale(scale).unscale(grads)
    return unscaled, jmp.all_finite(unscaled)


def _tokamax_rms_norm(x: jax.Array, scale: jax.Array, *, eps: float) -> jax.Array:
    import tokamax
    from absl import flags

    # tokamax reads its settings from absl's flags, and would otherwise parse our command line.
    flags.FLAGS.mark_as_parsed()
    return tokamax.layer_norm(x, scale, None, epsilon=eps, subtract_mean=False)


def _torch_rms_norm(x: Any, scale: Any, *, eps: float) -> Any:
    import torch

    return torch.nn.functional.rms_norm(x, scale.shape, scale, eps)


def _torch_add_rms_norm(x: Any, residual: Any, scale: Any, *, eps: float) -> Any:
    total = x + residual
    return _torch_rms_norm(total, scale, eps=eps), total


def _torch_linear(x: Any, w: Any, *, activation: str) -> Any:
    import torch

    options = {"approximate": "tanh"} if activation == "gelu" else {}
    return getattr(torch.nn.functional, activation)(x @ w, **options)


def _torch_unscale(grads: list[Any], scale: Any) -> Any:
    """What `torch.amp.GradScaler.unscale_` calls. It works in place."""
    import torch

    found = torch.zeros_like(scale)
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, scale.reciprocal())
    return grads, found == 0


def _both(function: Callable[..., Any], cotangent: Any, *args: Any) -> Any:
    import torch

    inputs = [arg.detach().requires_grad_() for arg in args]
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, cotangent)


_TORCH_OPS: dict[str, Callable[..., Any]] = {
    "rms_norm": _torch_rms_norm,
    "add_rms_norm": _torch_add_rms_norm,
    "matmul": lambda a, b: a @ b,
    "linear": _torch_linear,
}

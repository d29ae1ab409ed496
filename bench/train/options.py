"""The job's command line. This module does not import JAX, so `--help` is quick and works without it."""

import argparse
import math
import pathlib
from collections.abc import Callable

BACKENDS = ("triton", "mosaic_gpu", "mosaic_tpu", "jnp", "auto")
ROUNDINGS = ("stochastic", "kahan", "nearest")
MESH_AXES = ("data", "model")


class UsageError(Exception):
    """A mistake in the options or files. It is shown without a traceback."""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="python -m bench train",
        description="Train a Llama-style byte-level model in mixed precision, then in f32, and compare them.",
    )
    count, path = _integer(at_least=1), pathlib.Path

    add = top.add_argument_group("precision").add_argument
    add(
        "--policy",
        help="such as c=bf16, bf16 or c=fp8 (default: the checkpoint's, else c=f16, or c=bf16 for a TPU)",
    )
    add(
        "--backend",
        choices=BACKENDS,
        help="kernels are interpreted if this device can't run them (default: the device's own backend; "
        "on a CPU triton, or mosaic_tpu if this JAX has no Pallas Triton)",
    )
    add(
        "--loss-scale",
        type=_loss_scale,
        help="dynamic, none or a number (default: dynamic if f16, else none)",
    )
    add(
        "--rounding",
        choices=ROUNDINGS,
        help="how half-precision parameters take their updates; nearest is plain Optax, which loses the "
        "small ones (default: the checkpoint's, else stochastic)",
    )
    add(
        "--state-dtype",
        choices=("bf16", "f32"),
        help="of AdamW's moments (default: the checkpoint's, else bf16 with half-precision parameters)",
    )

    add = top.add_argument_group("training").add_argument
    add("--text", type=path, metavar="FILE", help="the text to learn (default: Python's own help topics)")
    add("--steps", type=count, default=150, help="the total, including resumed steps (default: %(default)s)")
    add("--batch", type=count, default=8, help="sequences per step, over all devices (default: %(default)s)")
    add("--length", type=count, default=64, help="bytes per sequence (default: %(default)s)")
    add("--learning-rate", type=_positive, default=3e-3, help="AdamW's peak (default: %(default)s)")
    add("--seed", type=_integer(at_least=0), default=0, help="of weights and batches (default: %(default)s)")
    add("--overflow-at", type=count, nargs="+", default=[], metavar="STEP", help="make these steps overflow")

    add = top.add_argument_group("model").add_argument
    add("--width", type=count, default=128, help="(default: %(default)s)")
    add("--layers", type=count, default=2, help="(default: %(default)s)")
    add("--heads", type=count, default=4, help="(default: %(default)s)")
    add("--hidden", type=count, help="the feed-forward width (default: twice --width)")

    add = top.add_argument_group("output").add_argument
    add("--checkpoint", type=path, metavar="DIR", help="save here, and resume from what is here")
    add("--checkpoint-every", type=count, default=25, metavar="STEPS", help="(default: %(default)s)")
    add("--plot", type=path, metavar="FILE", help="draw loss and scale; needs matplotlib")
    add("--no-reference", action="store_true", help="leave out the f32 run")

    add = top.add_argument_group("many devices").add_argument
    add("--mesh", type=_mesh, metavar="data=N,model=M", help="split the batch N ways and the weights M ways")
    add("--distributed", action="store_true", help="let jax.distributed detect the cluster (Slurm, TPU pod)")
    add(
        "--coordinator",
        type=_address,
        metavar="HOST:PORT",
        help="or give the address where process 0 listens",
    )
    add("--processes", type=count, help="with --coordinator: how many there are")
    add("--process-id", type=_integer(at_least=0), help="with --coordinator: which one this is, from 0")
    return top


def _integer(at_least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not at_least <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"must be an integer from {at_least} to 2**31 - 1, got {text!r}")
        return int(text)

    return parse


def _positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive, finite number, got {text!r}")
    return value


def _loss_scale(text: str) -> str | float:
    try:
        return text if text in ("dynamic", "none") else _positive(text)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"must be dynamic, none or a positive number, got {text!r}"
        ) from None


def _mesh(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in text.split(","):
        axis, _, size = part.strip().partition("=")
        if axis not in MESH_AXES or axis in sizes or not size.isdecimal() or int(size) < 1:
            raise argparse.ArgumentTypeError(f"can't use {part!r}; write data=N, model=M or data=N,model=M")
        sizes[axis] = int(size)
    return {axis: sizes.get(axis, 1) for axis in MESH_AXES}


def _address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, such as 127.0.0.1:9911, got {text!r}")
    return text

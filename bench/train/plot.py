"""Loss and loss scale against the step. Needs matplotlib."""

import pathlib

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from bench.train.checkpoint import History
from bench.train.options import UsageError


def check_format(path: pathlib.Path) -> None:
    """Called before training, so that a mistyped file name doesn't waste the run."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats or path.is_dir():
        raise UsageError(f"--plot must be a file that ends in one of {', '.join(formats)}; got {path}.")


def draw(label: str, history: History, reference: History | None, entropy: float) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    loss_axes, scale_axes = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    steps = np.arange(1, len(history.losses) + 1)

    loss_axes.plot(steps, history.losses, label=label)
    if reference is not None:
        loss_axes.plot(steps, reference.losses, "--", linewidth=1, label="f32, plain jnp")
    loss_axes.axhline(entropy, color="gray", linestyle=":", label="unigram entropy")
    loss_axes.set_ylabel("loss (nats per byte)")
    loss_axes.legend()

    scale_axes.step(steps, history.scales, where="post")
    if any(history.skips):
        scales = np.array(history.scales)
        scale_axes.plot(steps[history.skips], scales[history.skips], "rx", label="skipped")
        scale_axes.legend()
    scale_axes.set_yscale("log", base=2)
    scale_axes.set(xlabel="step", ylabel="loss scale")
    return figure

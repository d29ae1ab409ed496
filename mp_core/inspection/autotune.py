"""`autotune`."""

from collections.abc import Callable
from typing import Any

from mp_core.inspection import program
from mp_core.inspection.explain import Report, explain
from mp_kernels.core import chips
from mp_kernels.runtime.primitive import is_op
from mp_kernels.runtime.tuning import search


def autotune(fn: Callable[..., Any], *args: Any) -> Report:
    """Times every backend and tile size for the ops in `fn`, so that "auto" uses the fastest from now on.

    The ops are timed on the default device with random operands, and XLA's own code is one of the candidates.
    A candidate whose result is wrong cannot win. The winners are saved in the tuning cache, where later
    processes find them. Progress is printed to stderr.

    Args:
        fn: A function that calls this library's ops. It is traced, but not run.
        *args: Its arguments. Arrays may be replaced by `jax.ShapeDtypeStruct`s.

    Returns:
        The report that `explain` gives after tuning.

    Raises:
        RuntimeError: If no candidate for an op gives the right result.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> report = mp.autotune(mp.rms_norm, jnp.ones((8, 128), jnp.bfloat16))
        >>> report.rows[0].reason.startswith("tuned")
        True
    """
    device = program.default_device()
    chip = chips.of_device(device)
    placements = [each.placement(chip) for each in program.equations(fn, args, chip) if is_op(each.eqn)]
    # Where XLA chooses the shardings, the shapes to time are unknown.
    search.tune([(each.op, each.avals) for each in placements if not each.site.auto_devices], device)
    return explain(fn, *args)

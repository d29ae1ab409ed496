"""Mixed-precision training with Optax: `import mp_core.optax as mpo`. It needs the `optax` extra."""

import importlib

from mp_core.extras import needs_extra

with needs_extra("optax"):
    importlib.import_module("optax")

# Pickles name the state classes in this module, so they must stay importable from it.
from mp_core.optax.half import HalfPrecisionState, half_precision  # noqa: F401
from mp_core.optax.scaling import loss_scaled, scale_backward
from mp_core.optax.state import LossScaledState, Stats, Window, stats, was_finite  # noqa: F401

__all__ = ["half_precision", "loss_scaled", "scale_backward", "stats", "was_finite"]

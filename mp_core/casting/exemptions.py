"""Finds the equations that keep their traced dtypes, although autocast could change them."""

import os
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

# Every autocast emits its equations under this named scope. The scope survives jit, grad and checkpoint, so
# an outer autocast can recognise the work of an inner one.
SCOPE = "mp_autocast"

# These two dot algorithms describe what autocast does anyway.
HALF_ALGORITHMS = (lax.DotAlgorithmPreset.F16_F16_F32, lax.DotAlgorithmPreset.BF16_BF16_F32)

_NUMERICAL_ROUTINES = tuple(
    os.path.join(os.path.dirname(jax.__file__), *path.split("/"))
    for path in (
        "_src/lax/linalg",
        "_src/numpy/linalg",
        "_src/numpy/polynomial",
        "_src/scipy/",
        "_src/third_party/scipy/",
        "experimental/ode",
    )
)
_THIS_PACKAGE = os.path.dirname(__file__) + os.sep


def is_from_inner_autocast(eqn: JaxprEqn) -> bool:
    return any(entry.name == SCOPE for entry in eqn.source_info.name_stack.stack)


def is_from_numerical_routine(eqn: JaxprEqn) -> bool:
    """Whether the equation was traced inside `jnp.linalg`, `jax.scipy` or JAX's ODE solver."""
    traceback = eqn.source_info.traceback
    codes: list[Any] = [] if traceback is None else traceback.raw_frames()[0]
    for code in codes:
        # Frames are listed innermost first. Those beyond ours called autocast, as `odeint(autocast(f))` does.
        if code.co_filename.startswith(_THIS_PACKAGE):
            break
        if code.co_filename.startswith(_NUMERICAL_ROUTINES):
            return True
    return False


def asks_for_full_precision(eqn: JaxprEqn) -> bool:
    """Whether a product names the highest precision, or a dot algorithm with dtypes of its own."""
    precision = eqn.params["precision"]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision not in (*HALF_ALGORITHMS, lax.DotAlgorithmPreset.DEFAULT)
    return lax.Precision.HIGHEST in (precision if isinstance(precision, tuple) else (precision,))


def with_default_precision(eqn: JaxprEqn, default: str | None) -> dict[str, Any]:
    """Returns the parameters that the equation would have under `jax.default_matmul_precision(default)`.

    Autocast traces with that setting cleared, because a jaxpr does not record whether a precision came from
    the setting or from an argument. This restores it for the products that run as traced.
    """
    if default is None:
        return eqn.params

    def restored(value: Any) -> Any:
        if hasattr(value, "consts") and hasattr(value, "jaxpr") and value.jaxpr is not value:
            return value.replace(jaxpr=restored(value.jaxpr))
        if hasattr(value, "eqns"):
            return value.replace(
                eqns=[e.replace(params=with_default_precision(e, default)) for e in value.eqns]
            )
        if (
            isinstance(value, tuple)
            and value
            and all(item is None or hasattr(item, "eqns") for item in value)
        ):
            return getattr(value, "_make", tuple)(map(restored, value))
        return value

    params = {name: restored(value) for name, value in eqn.params.items()}
    if params.get("precision", default) is None:
        is_algorithm = default in lax.DotAlgorithmPreset.__members__
        params["precision"] = (
            lax.DotAlgorithmPreset[default] if is_algorithm else (lax.Precision(default),) * 2
        )
    return params

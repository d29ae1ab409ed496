"""An AdamW step on bf16 parameters, gradients and moments, against the same step in f32."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from bench import model
from bench.workload import Function, Rival, Workload, Workloads, shaped, size_in_bytes, under_use_backend

ORDER = 36
NEEDS = {"optax": "train"}

# Every leaf is updated on its own, so more leaves would only add compile time.
_SHAPES = model.HUNDRED_LEAVES[:4]


def for_compile() -> Workloads:
    return {
        "half_precision-stochastic": functools.partial(_workload, "stochastic"),
        "half_precision-kahan": functools.partial(_workload, "kahan"),
    }


def _workload(rounding: Literal["stochastic", "kahan"]) -> Workload:
    import optax

    from mp_core.optax import half_precision

    def step_and_args(tx: optax.GradientTransformation, dtype: str) -> tuple[Function, tuple[Any, ...]]:
        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params = [shaped(dtype, *shape) for shape in _SHAPES]
        return step, (params, jax.eval_shape(tx.init, params), params)

    adamw = optax.adamw(1e-3)
    ours, args = step_and_args(half_precision(adamw, rounding=rounding, state_dtype=jnp.bfloat16), "bf16")
    plain, plain_args = step_and_args(adamw, "f32")
    return Workload(
        args,
        under_use_backend(ours),
        {"f32": Rival(plain, args=plain_args)},
        title=f"AdamW step in bf16, {rounding}",
        # It reads the gradients, and reads and writes the parameters and the state.
        bytes=size_in_bytes(args, args[:2]),
        donated=2,
        per_backend=False,
    )

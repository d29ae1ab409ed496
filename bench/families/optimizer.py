"""Unscaling inside a whole AdamW step: from scaled f32 gradients to new parameters, state and loss scale."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench import model
from bench.workload import (
    PLAIN,
    TOLERANCES,
    Function,
    Rival,
    Workload,
    Workloads,
    shaped,
    size_in_bytes,
    under_use_backend,
)

ORDER = 35
NEEDS = {"optax": "train"}

_LEARNING_RATE = 1e-3


def for_compile() -> Workloads:
    return {"adamw": lambda: _workload(model.HUNDRED_LEAVES, compile_only=True)}


def for_chip_timings(tiny: bool) -> Workloads:
    shapes = [(8, 128), (128,)] if tiny else model.HUNDRED_LEAVES
    return {f"adamw_step-f32-{len(shapes)}-leaves": lambda: _workload(shapes, compile_only=False)}


def _workload(shapes: Sequence[tuple[int, ...]], compile_only: bool) -> Workload:
    import optax

    from mp_core.optax import loss_scaled

    adamw = optax.adamw(_LEARNING_RATE)
    scaled_adamw = loss_scaled(adamw, mp.DynamicLossScale())

    def ours(params: Any, state: Any, grads: Any) -> Any:
        updates, state = scaled_adamw.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step_if(finite: jax.Array, select_tree: Function, params: Any, inner: Any, grads: Any) -> Any:
        updates, stepped = adamw.update(grads, inner, params)
        return select_tree(finite, (optax.apply_updates(params, updates), stepped), (params, inner))

    def with_jmp(params: Any, state: Any, grads: Any) -> Any:
        import jmp

        # jmp's loss scale can't be an argument of `lower`, so the state holds its two arrays.
        scale = jmp.DynamicLossScale(*state[1:])
        grads = scale.unscale(grads)
        finite = jmp.all_finite(grads)
        params, inner = step_if(finite, jmp.select_tree, params, state[0], grads)
        return params, (inner, *jax.tree.leaves(scale.adjust(finite)))

    def plain(params: Any, state: Any, grads: Any) -> Any:
        """What jmp does, for machines that don't have it."""
        grads = [grad * (1 / state.loss_scale.loss_scale) for grad in grads]
        finite = jnp.stack([jnp.isfinite(grad).all() for grad in grads]).all()
        params, inner = step_if(finite, _select_tree, params, state.inner_state, grads)
        return params, state._replace(inner_state=inner, loss_scale=state.loss_scale.adjust(finite))

    params = [shaped("f32", *shape) for shape in shapes]
    jmp_args = (params, (jax.eval_shape(adamw.init, params), shaped("f32"), jnp.int32(0)), params)
    return Workload(
        (params, jax.eval_shape(scaled_adamw.init, params), params),
        under_use_backend(ours),
        {"jmp": Rival(with_jmp, needs="jmp", args=jmp_args)} if compile_only else {PLAIN: plain},
        title=f"AdamW step, {len(shapes)} leaves",
        tolerance=TOLERANCES["f32"],
        # Adam's update hardly depends on the size of the gradients, so its moments are checked too.
        compared=lambda results: (results[0], results[1].inner_state),
        # It reads the gradients, and reads and writes the parameters and both moments.
        bytes=7 * size_in_bytes(params),
        adjust=lambda params, _, grads: (params, scaled_adamw.init(params), grads),
        donated=2,
        per_backend=not compile_only,
    )


def _select_tree(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)

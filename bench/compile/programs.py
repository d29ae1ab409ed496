"""The programs of the compile report. Each has variants: its baseline, `auto`, or a backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench import model
from bench.compile.report import Case

BASELINE = "baseline"
POLICY = "c=bf16"
_ROWS = jax.ShapeDtypeStruct((16384, 4096), jnp.bfloat16)
_SCALE = jax.ShapeDtypeStruct((4096,), jnp.bfloat16)
_SQUARE = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
_LEAF_SHAPES = [(1024, 1024), (1024,), (1024, 4096), (4096,)] * 25
_LOSS_SCALE = jax.ShapeDtypeStruct((), jnp.float32)
_EPS = 1e-6
_LEARNING_RATE = 1e-3


@dataclasses.dataclass(frozen=True)
class Program:
    title: str
    build: Callable[[str], Case]
    baseline: str = "plain jnp"
    per_backend: bool = True  # else only the baseline and `auto`


def _ops(variant: str) -> model.Ops:
    return model.plain_ops(POLICY) if variant == BASELINE else model.fused_ops(POLICY, variant)


def _leaves(dtype: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in _LEAF_SHAPES]


def _op_case(op: str, direction: str, variant: str) -> Case:
    args, options = _OP_ARGUMENTS[op]
    fn = functools.partial(getattr(_ops(variant), op), **options)
    if direction == "forward":
        return Case(fn, args, inspect="all")

    def differentiated(cotangent: Any, *args: jax.Array) -> Any:
        result, pull = jax.vjp(fn, *args)
        return pull(cotangent) if direction == "backward" else (result, pull(cotangent))

    cotangent = jax.eval_shape(functools.partial(getattr(_ops(BASELINE), op), **options), *args)
    return Case(differentiated, (cotangent, *args), inspect="all")


_OP_ARGUMENTS: dict[str, tuple[tuple[jax.ShapeDtypeStruct, ...], dict[str, Any]]] = {
    "rms_norm": ((_ROWS, _SCALE), {"eps": _EPS}),
    "add_rms_norm": ((_ROWS, _ROWS, _SCALE), {"eps": _EPS}),
    "matmul": ((_SQUARE, _SQUARE), {}),
    "linear": ((_SQUARE, _SQUARE), {"activation": "gelu"}),
}


def _plain_unscale(grads: list[jax.Array], scale: jax.Array) -> Any:
    unscaled = [grad.astype(jnp.float32) * (1 / scale) for grad in grads]
    return unscaled, jnp.stack([jnp.isfinite(grad).all() for grad in unscaled]).all()


def _plain_stats(grads: list[jax.Array], scale: jax.Array) -> Any:
    unscaled, finite = _plain_unscale(grads, scale)
    norm = jnp.sqrt(sum(jnp.sum(grad * grad) for grad in unscaled))
    return finite, norm, [jnp.abs(grad).max() for grad in unscaled]


def _tree_case(plain: Callable[..., Any], fused: Callable[..., Any], variant: str) -> Case:
    fn = plain if variant == BASELINE else functools.partial(fused, backend=variant)
    return Case(fn, (_leaves(jnp.bfloat16), _LOSS_SCALE))


def block_step(
    variant: str, width: int = 2048, hidden: int = 5632, tokens: tuple[int, int] = (16, 512)
) -> Case:
    """One inner block of `bench.model`: forward, backward, and an SGD update of its f32 weights."""
    config = model.Config(width=width, heads=width // 128, hidden=hidden)
    block = functools.partial(model.block, _ops(variant), config)

    def step(params: model.Params, stream: Any, cotangents: Any) -> Any:
        outputs, pull = jax.vjp(block, params, *stream)
        grads, *stream_grads = pull(cotangents)
        updated = jax.tree.map(lambda param, grad: param - _LEARNING_RATE * grad, params, grads)
        return updated, outputs, stream_grads

    params = jax.eval_shape(lambda: model.init_block(jax.random.key(0), config))
    stream = (jax.ShapeDtypeStruct((*tokens, width), jnp.bfloat16),) * 2
    return Case(step, (params, stream, stream), donate=(0,), inspect="none", hlo_only=True)


def adamw_step(variant: str) -> Case:
    """From scaled f32 gradients to new parameters, optimizer state and loss scale."""
    import jmp
    import optax

    from mp_core.optax import loss_scaled

    adamw = optax.adamw(_LEARNING_RATE)
    scaled_adamw = loss_scaled(adamw, mp.DynamicLossScale())

    def with_jmp(params: Any, state: Any, grads: Any) -> Any:
        # jmp's scale can't be an argument of `lower`, so its two arrays are.
        inner, scale = state[0], jmp.DynamicLossScale(*state[1:])
        grads = scale.unscale(grads)
        finite = jmp.all_finite(grads)
        updates, stepped = adamw.update(grads, inner, params)
        params, inner = jmp.select_tree(
            finite, (optax.apply_updates(params, updates), stepped), (params, inner)
        )
        return params, (inner, *jax.tree.leaves(scale.adjust(finite)))

    def ours(params: Any, state: Any, grads: Any) -> Any:
        with mp.use_backend(variant):
            updates, state = scaled_adamw.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = _leaves(jnp.float32)
    if variant == BASELINE:
        step, state = with_jmp, (jax.eval_shape(adamw.init, params), _LOSS_SCALE, jnp.int32(0))
    else:
        step, state = ours, jax.eval_shape(scaled_adamw.init, params)
    return Case(step, (params, state, params), donate=(0, 1), inspect="none", hlo_only=True)


def autocast_gradient(variant: str) -> Case:
    """`bench.model` in plain f32 jnp, as it is and under `autocast`."""
    config = model.Config(width=768, layers=4, heads=12, hidden=2048)
    loss = functools.partial(model.loss, model.plain_ops("f32"), config)
    params = jax.eval_shape(lambda: model.init_params(jax.random.key(0), config))
    gradient = jax.grad(loss if variant == BASELINE else mp.autocast(loss, POLICY))
    return Case(gradient, (params, jax.ShapeDtypeStruct((16, 513), jnp.int32)), inspect="none", hlo_only=True)


def _op_programs(op: str, shape: str, *directions: str) -> dict[str, Program]:
    return {
        f"{op}-{direction}": Program(f"{op} {direction}, {shape}", functools.partial(_op_case, op, direction))
        for direction in directions
    }


PROGRAMS = {
    **_op_programs("rms_norm", "16384 × 4096", "forward", "backward", "both"),
    **_op_programs("add_rms_norm", "16384 × 4096", "forward", "backward"),
    **_op_programs("matmul", "4096³", "forward", "both"),
    **_op_programs("linear", "gelu, 4096³", "forward", "both"),
    "unscale": Program(
        "unscale_and_check, 100 leaves", functools.partial(_tree_case, _plain_unscale, mp.unscale_and_check)
    ),
    "grad_stats": Program(
        "grad_stats, 100 leaves", functools.partial(_tree_case, _plain_stats, mp.grad_stats)
    ),
    "block": Program("transformer block's step", block_step),
    "adamw": Program("AdamW step, 100 leaves", adamw_step, baseline="jmp", per_backend=False),
    "autocast": Program("4-layer gradient, autocast", autocast_gradient, baseline="f32", per_backend=False),
}


def build(name: str, variant: str) -> Case:
    return PROGRAMS[name].build(variant)

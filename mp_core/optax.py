"""Loss scaling as an Optax transformation.

tx = loss_scaled(optax.adamw(1e-3), mp.DynamicLossScale())
state = tx.init(params)
loss, grads = jax.value_and_grad(lambda p: scale_backward(loss_fn(p), state))(params)
updates, state = tx.update(grads, state, params)
"""

import dataclasses
import json
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mp_core.grad_check import Check, check_grads
from mp_core.grad_trees import (
    advance_if,
    at_least_f32,
    has_dtype,
    inexact_leaves,
    inexact_paths,
    replace_inexact,
    widen_f16,
    zero_unless,
)
from mp_core.loss_scale import LossScale, as_loss_scale, cannot_shrink, check_usable_scale
from mp_core.modules.extras import needs_extra

with needs_extra("optax"):
    import optax

__all__ = ["loss_scaled", "scale_backward", "stats"]


class Window(NamedTuple):
    """An accumulation window in progress."""

    calls: jax.Array
    mean_grads: Any  # unscaled, at least f32; each call adds its share


class LossScaledState(NamedTuple):
    """Checkpoints hold these field names, and pickles this class's name and field order: keep them all."""

    loss_scale: LossScale
    inner_state: Any
    window: Window | None
    skipped: jax.Array
    consecutive_skips: jax.Array
    grad_norm: jax.Array
    stuck: jax.Array
    # One vector for all the inexact leaves: a tree of flags would cost a kernel launch each.
    nonfinite: jax.Array
    # Their paths, as the bytes of a JSON list. Static metadata would tie the tree's structure to the model,
    # and `optax.tree_map_params`, which shards states, needs the same structure for any parameters.
    leaf_paths: jax.Array


@dataclasses.dataclass(frozen=True)
class Stats:
    scale: float  # for the next step
    skipped: int
    consecutive_skips: int
    grad_norm: float  # of the last step's unscaled gradients, before any clipping
    nonfinite_paths: tuple[str, ...]  # of the last skipped step
    stuck: bool  # the last step was skipped, and the scale could go no lower


def loss_scaled(
    inner: optax.GradientTransformation,
    loss_scale: LossScale,
    accumulate: int = 1,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps a whole optimizer, clipping included, to take the gradients of `scale_backward(loss, state)`.

    `update` checks and unscales them before `inner` sees anything. If any is not finite, the updates are zero
    and `inner`'s state stays as it was. Extra arguments go on to `inner`.

    Args:
        inner: The optimizer. It sees float16 parameters and gradients as float32.
        loss_scale: The scale to start from.
        accumulate: Average this many calls in f32, then step. One bad call drops its window.
        axis_name: The mapped axes of `shard_map` or `pmap` along which all devices must skip together.
    """
    if not all(callable(getattr(inner, method, None)) for method in ("init", "update")):
        raise TypeError(f"loss_scaled: inner must be an optimizer such as optax.adamw(1e-3), got {inner!r}.")
    if isinstance(accumulate, bool) or not isinstance(accumulate, numbers.Integral):
        raise TypeError(f"loss_scaled: accumulate must be a Python integer, got {accumulate!r}.")
    if accumulate < 1:
        raise ValueError(f"loss_scaled: accumulate must be at least 1, got {accumulate}.")
    first_scale = as_loss_scale("loss_scaled", loss_scale)
    check_usable_scale("loss_scaled", first_scale.loss_scale)
    optimizer = optax.with_extra_args_support(inner)
    window_calls = int(accumulate)

    def init(params: Any) -> LossScaledState:
        # In f16, Adam's second moment and its epsilon would both flush to zero.
        inner_state = optimizer.init(widen_f16(params))
        if _states_in(inner_state):
            raise ValueError("loss_scaled: inner is loss-scaled already. Wrap it once, on the outside.")
        # Lookahead keeps two copies of the parameters, and takes gradients for one.
        params = params.fast if isinstance(params, optax.LookaheadParams) else params
        paths = inexact_paths(params)
        return LossScaledState(
            # A copy, so that donating this state doesn't take the next `init`'s scale with it.
            loss_scale=jax.tree.map(jnp.array, first_scale),
            inner_state=inner_state,
            window=_empty_window(params) if window_calls > 1 else None,
            skipped=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            grad_norm=jnp.zeros((), jnp.float32),
            stuck=jnp.zeros((), bool),
            nonfinite=jnp.zeros(len(paths), bool),
            leaf_paths=jnp.array(np.frombuffer(json.dumps(paths).encode(), np.uint8)),
        )

    def update(
        updates: Any, state: LossScaledState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, LossScaledState]:
        scaled, targets = inexact_leaves(updates), inexact_leaves(params)
        _check_state(state, len(scaled), window_calls)
        # Without matching parameters, the gradients stand in: autodiff gives them their parameters' types.
        targets = targets if len(targets) == len(scaled) else scaled
        # Plain jnp, so that XLA fuses it into `inner` and never writes the unscaled gradients to memory.
        unscaled = state.loss_scale.unscale([at_least_f32(grad) for grad in scaled])
        if state.window is None:
            window, closes = None, jnp.asarray(True)
            checked = check_grads(scaled, targets, state.loss_scale, axis_name)
        else:
            unscaled, window, closes = _accumulate(state.window, unscaled, window_calls)
            # A sum never loses an inf or a NaN, so the window's mean answers for all of its calls.
            checked = check_grads(unscaled, targets, 1.0, axis_name)
        steps = checked.finite & closes

        # A select and not a `cond`, which would write the updates out and make a GPU wait for the host.
        # `inner` therefore runs on a skipped step too: on zeros, since a NaN can hang a line search.
        grads = replace_inexact(
            updates, zero_unless(steps, list(map(_restore_bf16, unscaled, scaled, targets)))
        )
        updates, inner_state = optimizer.update(grads, state.inner_state, widen_f16(params), **extra_args)
        return zero_unless(steps, updates), state._replace(
            inner_state=advance_if(steps, inner_state, state.inner_state),
            window=window,
            **_record(state, checked, closes),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def scale_backward(loss: ArrayLike, state: Any) -> jax.Array:
    """`loss` as f32, unchanged in value, with its gradient multiplied by the current loss scale.

    `state` is `loss_scaled`'s state or any tree that holds it, such as a `TrainState` or an `nnx.Optimizer`.
    """
    if not has_dtype(loss, jnp.floating):
        raise TypeError(f"scale_backward: loss must be a floating array, got {loss!r}. Pass the loss alone.")
    scale = _find_state("scale_backward", state).loss_scale.loss_scale
    return _scale_tangent(jnp.asarray(loss, jnp.float32), jnp.asarray(_unbox(scale), jnp.float32))


def stats(state: Any) -> Stats:
    """What the steps so far did, as Python values. It waits for the device, so call it outside `jit`.

    `state` is `loss_scaled`'s state or any tree that holds it.
    """
    found = _find_state("stats", state)
    paths = json.loads(_on_host(found.leaf_paths, rank=1).astype(np.uint8).tobytes())
    flags = _on_host(found.nonfinite, rank=1)
    return Stats(
        scale=float(_on_host(found.loss_scale.loss_scale)),
        skipped=int(_on_host(found.skipped)),
        consecutive_skips=int(_on_host(found.consecutive_skips)),
        grad_norm=float(_on_host(found.grad_norm)),
        nonfinite_paths=tuple(path for path, flag in zip(paths, flags, strict=True) if flag),
        stuck=bool(_on_host(found.stuck)),
    )


@jax.custom_jvp
def _scale_tangent(loss: jax.Array, scale: jax.Array) -> jax.Array:
    return loss


@_scale_tangent.defjvp
def _scale_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    loss, scale = primals
    return loss, tangents[0] * scale


def _empty_window(params: Any) -> Window:
    def zeros(leaf: Any) -> jax.Array | None:
        return jnp.zeros_like(at_least_f32(leaf)) if has_dtype(leaf, jnp.inexact) else None

    return Window(calls=jnp.zeros((), jnp.int32), mean_grads=jax.tree.map(zeros, params))


def _accumulate(window: Window, grads: list[Any], length: int) -> tuple[list[Any], Window, jax.Array]:
    """The means so far, the window for the next call, and whether this call is the window's last."""
    earlier, structure = jax.tree.flatten(window.mean_grads)
    means = [mean + grad.astype(mean.dtype) / length for mean, grad in zip(earlier, grads, strict=True)]
    closes = window.calls >= length - 1
    following = Window(*zero_unless(~closes, (window.calls + 1, jax.tree.unflatten(structure, means))))
    return means, following, closes


def _record(state: LossScaledState, checked: Check, closes: jax.Array) -> dict[str, Any]:
    """The fields of the state that describe the last step, and so move only when a window closes."""
    finite, norm, nonfinite = checked
    fields = {
        "loss_scale": state.loss_scale.adjust(finite),
        "skipped": jnp.where(finite, state.skipped, state.skipped + 1),
        "consecutive_skips": jnp.where(finite, 0, state.consecutive_skips + 1),
        "grad_norm": norm,
        "stuck": ~finite & cannot_shrink(state.loss_scale),
        "nonfinite": jnp.where(finite, state.nonfinite, nonfinite),
    }
    return advance_if(closes, fields, {name: getattr(state, name) for name in fields})


def _restore_bf16(unscaled: jax.Array, scaled: Any, param: Any) -> jax.Array:
    """The bf16 gradient of a bf16 parameter reaches the optimizer as bf16, as it would without us."""
    both_bf16 = jnp.result_type(scaled) == jnp.result_type(param) == jnp.bfloat16
    return unscaled.astype(jnp.bfloat16) if both_bf16 else unscaled


def _check_state(state: Any, received: int, window_calls: int) -> None:
    if not isinstance(state, LossScaledState):
        raise TypeError(
            f"loss_scaled: update needs the state from this optimizer's init, got a {type(state).__name__}. "
            "To keep an older optimizer state, use tx.init(params)._replace(inner_state=old_state)."
        )
    if (state.window is not None) != (window_calls > 1):
        raise ValueError(
            f"loss_scaled: accumulate is {window_calls}, but the state was made "
            f"{'without' if state.window is None else 'with'} accumulation. "
            "Use the window of a fresh state: state._replace(window=tx.init(params).window)."
        )
    if state.nonfinite.shape != (received,):
        raise ValueError(
            f"loss_scaled: got {received} floating gradients, but the state's flags, one for each floating "
            f"parameter, have shape {state.nonfinite.shape}. Give init the same tree that you differentiate."
        )


def _states_in(tree: Any) -> list[LossScaledState]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, LossScaledState))
    return [node for node in nodes if isinstance(node, LossScaledState)]


def _find_state(caller: str, tree: Any) -> LossScaledState:
    found = _states_in(tree)
    if len(found) != 1:
        raise ValueError(
            f"{caller}: state must hold exactly one state of a loss_scaled optimizer, but the "
            f"{type(tree).__name__} received holds {len(found)}. Wrap the whole optimizer in loss_scaled, "
            "and pass the state of the one that will take these gradients."
        )
    return found[0]


def _unbox(value: Any) -> Any:
    """`nnx.Optimizer` puts each array of the state in a Variable, which is a pytree with that one leaf."""
    (leaf,) = jax.tree.leaves(value)
    return leaf


def _on_host(value: Any, rank: int = 0) -> np.ndarray:
    leaf = _unbox(value)
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("stats: the state is traced. Return it from the jitted step, and call stats on that.")
    if isinstance(leaf, jax.Array) and leaf.ndim > rank and not leaf.is_fully_addressable:
        # `pmap` across hosts: this host's replicas have to speak for the others.
        leaf = leaf.addressable_data(0)
    array = np.asarray(leaf)
    # `pmap` stacks one copy of the state for each device.
    first = array[(0,) * (array.ndim - rank)]
    if not np.array_equal(array, np.broadcast_to(first, array.shape), equal_nan=True):
        raise ValueError(
            f"stats: the state is a stack of shape {array.shape[: array.ndim - rank]} whose members differ. "
            "If they are replicas, give loss_scaled their axis_name; if not, pass one member."
        )
    return first

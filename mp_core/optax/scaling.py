"""Loss scaling as an Optax gradient transformation."""

import json
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from mp_core.loss_scale import LossScale, NoOpLossScale, as_loss_scale, cannot_shrink, check_usable_scale
from mp_core.optax.check import Check, check_grads
from mp_core.optax.frozen import Trainable, check_flags_used, hide_frozen, restore_frozen, trainable_flags
from mp_core.optax.half import HalfPrecisionState
from mp_core.optax.state import LossScaledState, Window, find_state, unbox
from mp_core.optax.trees import (
    at_least_f32,
    check_optimizer,
    differentiated_params,
    has_dtype,
    inexact_leaves,
    inexact_paths,
    nodes_of_type,
    replace_inexact,
    select_state,
    widen_f16,
    zero_unless,
)


def loss_scaled(
    inner: optax.GradientTransformation,
    loss_scale: LossScale,
    accumulate: int = 1,
    axis_name: Hashable | None = None,
    trainable: Trainable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it unscales gradients and skips steps that overflow.

    Compute the gradients of `scale_backward(loss, state)`, and pass them to `update`. It checks and unscales
    them before `inner` sees them. If any is not finite, the updates are zero and the state of `inner` does
    not change. Extra keyword arguments of `update` are passed on to `inner`.

    Args:
        inner: The whole optimizer, including any gradient clipping. It receives float16 parameters and
            gradients as float32.
        loss_scale: The initial loss scale: `mp.DynamicLossScale()` for float16, or `mp.NoOpLossScale()` for
            bfloat16.
        accumulate: The number of `update` calls whose gradients are averaged, in float32, for each step. If
            any of them has a non-finite gradient, that whole step is skipped.
        axis_name: Inside `shard_map` or `pmap`, the mapped axis or axes whose devices must skip together.
        trainable: A pytree of booleans with the structure of the parameters or a prefix of it, or a function
            from the parameters to such a tree. Parameters marked False are frozen: they get zero updates,
            have no optimizer state, and are not checked for overflow. None trains every parameter.

    Returns:
        An Optax gradient transformation.

    Raises:
        TypeError: If `inner` is not an optimizer, `loss_scale` is not a loss scale, or `accumulate` is not a
            Python integer. `init` raises it if `trainable` holds anything but booleans.
        ValueError: If `accumulate` is below 1, or the scale is not positive and finite. `init` raises it if
            `inner` already contains `loss_scaled`, if `trainable` doesn't match the parameters, or if this is
            inside `optax.masked` or `optax.multi_transform`, where it could not unscale every gradient.
            `update` raises it if the gradients don't match the state.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import mp_core as mp
        >>> import mp_core.optax as mpo
        >>> tx = mpo.loss_scaled(optax.sgd(0.25), mp.DynamicLossScale())
        >>> @jax.jit
        ... def step(w, state):
        ...     grads = jax.grad(lambda w: mpo.scale_backward(jnp.sum(w * w), state))(w)
        ...     updates, state = tx.update(grads, state, w)
        ...     return optax.apply_updates(w, updates), state
        >>> w = jnp.ones(2)
        >>> w, state = step(w, tx.init(w))
        >>> w
        Array([0.5, 0.5], dtype=float32)
    """
    check_optimizer("loss_scaled", inner)
    if isinstance(accumulate, bool) or not isinstance(accumulate, numbers.Integral):
        raise TypeError(f"loss_scaled: accumulate must be a Python integer, got {accumulate!r}.")
    if accumulate < 1:
        raise ValueError(f"loss_scaled: accumulate must be at least 1, got {accumulate}.")
    initial_scale = as_loss_scale("loss_scaled", loss_scale)
    check_usable_scale("loss_scaled", initial_scale.loss_scale)
    optimizer = optax.with_extra_args_support(inner)
    window_calls = int(accumulate)

    def init(params: Any) -> LossScaledState:
        _refuse_a_mask(params, initial_scale)
        if trainable is not None:
            flags = trainable_flags(trainable, params)
            check_flags_used(flags, params)
            params = hide_frozen(flags, params)
        inner_state = _init_inner(optimizer, params)
        if nodes_of_type(inner_state, LossScaledState):
            raise ValueError("loss_scaled: inner is loss-scaled already. Wrap it once, on the outside.")
        params = differentiated_params(params)
        paths = inexact_paths(params)
        return LossScaledState(
            # Copied, so that donating this state doesn't delete the arrays that a later `init` needs.
            loss_scale=jax.tree.map(jnp.array, initial_scale),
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
        if trainable is None:
            return update_trainable(updates, state, params, extra_args)
        flags = trainable_flags(trainable, updates if params is None else params)
        partial, state = update_trainable(
            hide_frozen(flags, updates), state, hide_frozen(flags, params), extra_args
        )
        return restore_frozen(partial, updates, params), state

    def update_trainable(
        updates: Any, state: LossScaledState, params: Any, extra_args: dict[str, Any]
    ) -> tuple[Any, LossScaledState]:
        scaled, targets = inexact_leaves(updates), inexact_leaves(params)
        _check_state(state, len(scaled), window_calls)
        # Without matching parameters, use the gradients: autodiff gives them the parameters' types.
        targets = targets if len(targets) == len(scaled) else scaled
        # Plain jnp lets XLA fuse this into `inner`, so the unscaled gradients never reach memory.
        unscaled = state.loss_scale.unscale([at_least_f32(grad) for grad in scaled])
        checked = check_grads(scaled, targets, state.loss_scale, axis_name)
        if state.window is None:
            window, window_ends = None, jnp.asarray(True)
            statistics = _step_statistics(state, checked, window_ends)
        else:
            call_was_finite = checked.finite
            unscaled, window, window_ends = _accumulate(state.window, unscaled, window_calls)
            # An inf or a NaN survives addition, so the running mean covers every call so far.
            checked = check_grads(unscaled, targets, 1.0, axis_name)
            statistics = _step_statistics(state, checked, window_ends)
            norm = jnp.abs(statistics["grad_norm"])
            statistics["grad_norm"] = jnp.where(call_was_finite, norm, -norm)  # See `LossScaledState`.
        take_step = checked.finite & window_ends
        # `half_precision` needs the parameters in their stored dtypes, and can use f32 gradients.
        if not nodes_of_type(state.inner_state, HalfPrecisionState):
            unscaled, params = list(map(_restore_bf16, unscaled, scaled, targets)), widen_f16(params)

        # The step is skipped with a select. A `cond` would write the updates to memory and make a GPU wait
        # for the host. `inner` therefore also runs on skipped steps. It gets zero gradients there, because a
        # NaN can hang a line search.
        grads = replace_inexact(updates, zero_unless(take_step, unscaled))
        updates, inner_state = optimizer.update(grads, state.inner_state, params, **extra_args)
        return zero_unless(take_step, updates), state._replace(
            inner_state=select_state(take_step, inner_state, state.inner_state), window=window, **statistics
        )

    return optax.GradientTransformationExtraArgs(init, update)


def scale_backward(loss: ArrayLike, state: Any) -> jax.Array:
    """Scales the gradient of a loss by the current loss scale, without changing its value.

    Args:
        loss: The loss, a floating-point array. Pass the total: the gradient of any term that is added
            afterwards would be unscaled without ever having been scaled.
        state: The state of `loss_scaled`, or any pytree that holds it, such as a Flax `TrainState` or an
            `nnx.Optimizer`.

    Returns:
        `loss` as float32.

    Raises:
        TypeError: If `loss` is not a floating-point array.
        ValueError: If `state` does not hold exactly one `loss_scaled` state.

    Example:
        >>> import jax
        >>> import optax
        >>> import mp_core as mp
        >>> import mp_core.optax as mpo
        >>> state = mpo.loss_scaled(optax.sgd(0.1), mp.StaticLossScale(100)).init(3.0)
        >>> loss, grad = jax.value_and_grad(lambda w: mpo.scale_backward(w * w, state))(3.0)
        >>> float(loss), float(grad)
        (9.0, 600.0)
    """
    if not has_dtype(loss, jnp.floating):
        raise TypeError(f"scale_backward: loss must be a floating array, got {loss!r}. Pass the loss alone.")
    scale = find_state("scale_backward", state).loss_scale.loss_scale
    return _scale_tangent(jnp.asarray(loss, jnp.float32), jnp.asarray(unbox(scale), jnp.float32))


@jax.custom_jvp
def _scale_tangent(loss: jax.Array, scale: jax.Array) -> jax.Array:
    return loss


@_scale_tangent.defjvp
def _scale_tangent_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    loss, scale = primals
    return loss, tangents[0] * scale


def _refuse_a_mask(params: Any, loss_scale: Any) -> None:
    if nodes_of_type(params, optax.MaskedNode) and not isinstance(loss_scale, NoOpLossScale):
        raise ValueError(
            "loss_scaled is inside optax.masked or optax.multi_transform, so it sees only some parameters. "
            "The gradients of the others would stay multiplied by the loss scale. Put loss_scaled around the "
            "whole optimizer, and use trainable= to freeze parameters."
        )


def _init_inner(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """Initialises the optimizer with f32 moments for f16 parameters. Adam's would underflow in f16."""
    state = optimizer.init(widen_f16(params))
    has_f16 = any(has_dtype(leaf, np.float16) for leaf in jax.tree.leaves(params))
    if not (has_f16 and nodes_of_type(state, HalfPrecisionState)):
        return state

    # `half_precision` must see which parameters are f16, and chooses its own state's dtypes. Any other
    # transformation beside it still gets f32 state.
    def is_half_state(node: Any) -> bool:
        return isinstance(node, HalfPrecisionState)

    del state
    return jax.tree.map(
        lambda node: node if is_half_state(node) else widen_f16(node),
        optimizer.init(params),
        is_leaf=is_half_state,
    )


def _empty_window(params: Any) -> Window:
    def zeros(leaf: Any) -> jax.Array | None:
        return jnp.zeros_like(at_least_f32(leaf)) if has_dtype(leaf, jnp.inexact) else None

    return Window(calls=jnp.zeros((), jnp.int32), mean_grads=jax.tree.map(zeros, params))


def _accumulate(window: Window, grads: list[Any], length: int) -> tuple[list[Any], Window, jax.Array]:
    """Returns the running means, the window for the next call, and whether this call is the window's last."""
    earlier, structure = jax.tree.flatten(window.mean_grads)
    means = [mean + grad.astype(mean.dtype) / length for mean, grad in zip(earlier, grads, strict=True)]
    window_ends = window.calls >= length - 1
    following = Window(*zero_unless(~window_ends, (window.calls + 1, jax.tree.unflatten(structure, means))))
    return means, following, window_ends


def _step_statistics(state: LossScaledState, checked: Check, window_ends: jax.Array) -> dict[str, Any]:
    """Returns the state fields that describe the last step. They change only at the end of a window."""
    finite, norm, nonfinite = checked
    fields = {
        "loss_scale": state.loss_scale.adjust(finite),
        "skipped": jnp.where(finite, state.skipped, state.skipped + 1),
        "consecutive_skips": jnp.where(finite, 0, state.consecutive_skips + 1),
        "grad_norm": norm,
        "stuck": ~finite & cannot_shrink(state.loss_scale),
        "nonfinite": jnp.where(finite, state.nonfinite, nonfinite),
    }
    return select_state(window_ends, fields, {name: getattr(state, name) for name in fields})


def _restore_bf16(unscaled: jax.Array, scaled: Any, param: Any) -> jax.Array:
    """Casts a bf16 parameter's bf16 gradient back to bf16, as the unwrapped optimizer would receive it."""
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

"""Trains bfloat16 or float16 parameters without a float32 master copy."""

import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from mp_core.optax.rounding import random_bits, round_stochastically, round_to_nearest, step_key
from mp_core.optax.state import LossScaledState
from mp_core.optax.trees import (
    KeyPath,
    check_optimizer,
    differentiated_params,
    has_dtype,
    is_half,
    nodes_of_type,
    widen_half,
)

_ROUNDINGS = ("stochastic", "kahan")


class HalfPrecisionState(NamedTuple):
    """The state of `half_precision`.

    Checkpoints store the field names, and pickles store the class name and field order, so none may change.
    """

    # Two uint32 scalars, which determine the next step's random bits.
    count: jax.Array  # type: ignore[assignment]
    seed: jax.Array
    inner_state: Any
    # With Kahan summation, the rounding error of each half-precision parameter. Otherwise None.
    compensation: Any


HalfPrecisionState.__module__ = "mp_core.optax"


def half_precision(
    inner: optax.GradientTransformation,
    *,
    rounding: Literal["stochastic", "kahan"] = "stochastic",
    state_dtype: DTypeLike | None = None,
    seed: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it can train bfloat16 or float16 parameters without a float32 copy.

    Adding an update to a half-precision parameter normally loses any update below half an ulp, so training
    stalls. This wrapper runs `inner` in float32 and rounds the new parameters so that small updates add up.
    It returns float32 updates that `optax.apply_updates` turns into exactly those parameters. The updates of
    float32 parameters are returned as `inner` made them.

    Nothing may rescale the updates afterwards, so wrap the whole optimizer, including its learning rate. With
    loss scaling, write `loss_scaled(half_precision(inner), loss_scale)`.

    Args:
        inner: The optimizer. It receives half-precision parameters and gradients as float32.
        rounding: `"stochastic"` rounds up or down at random, without bias, and needs no extra memory.
            `"kahan"` rounds to nearest and carries the error over to the next step, in one extra
            half-precision value per parameter.
        state_dtype: The dtype in which to store the moments of `inner`, rounded stochastically. A moment is a
            float32 array in its state that has a parameter's path and shape. None leaves them in float32.
            Prefer bfloat16, because Adam's second moment underflows in float16.
        seed: The seed of the random bits, from 0 to 2**32 - 1. Use the same one on every replica.

    Returns:
        An Optax gradient transformation whose `update` requires `params`.

    Raises:
        TypeError: If `inner` is not an optimizer, `state_dtype` is not a dtype, or `seed` is not an integer.
        ValueError: If `rounding` is unknown, `state_dtype` is not bfloat16, float16 or float32, or `seed` is
            out of range. `update` raises it if `params` is missing or does not match the state.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import optax
        >>> import mp_core.optax as mpo
        >>> tx = mpo.half_precision(optax.adam(1e-3), state_dtype=jnp.bfloat16)
        >>> @jax.jit
        ... def step(w, state):
        ...     updates, state = tx.update(jnp.ones_like(w), state, w)
        ...     return optax.apply_updates(w, updates), state
        >>> w = jnp.ones(1000, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(100):
        ...     w, state = step(w, state)
        >>> w.dtype.name, round(float(w.mean(dtype=jnp.float32)), 2)  # Plain Adam would leave it at 1.
        ('bfloat16', 0.9)
    """
    check_optimizer("half_precision", inner)
    if rounding not in _ROUNDINGS:
        raise ValueError(f"half_precision: rounding must be 'stochastic' or 'kahan', got {rounding!r}.")
    moment_dtype = _parse_state_dtype(state_dtype)
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"half_precision: seed must be a Python integer, got {seed!r}.")
    if not 0 <= seed < 2**32:
        raise ValueError(f"half_precision: seed must be from 0 to 2**32 - 1, got {seed}.")
    optimizer = optax.with_extra_args_support(inner)

    def init(params: Any) -> HalfPrecisionState:
        inner_state = optimizer.init(widen_half(params))
        _check_nesting(inner_state)
        moments = _moment_paths(inner_state, params, np.dtype(np.float32))
        return HalfPrecisionState(
            count=jnp.zeros((), jnp.uint32),
            seed=jnp.array(np.uint32(seed)),
            inner_state=_cast_at(moments, inner_state, moment_dtype),
            compensation=jax.tree.map(_zero_compensation, params) if rounding == "kahan" else None,
        )

    def update(
        updates: Any, state: HalfPrecisionState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, HalfPrecisionState]:
        _check_update(state, params, rounding)
        key = step_key(state.seed, state.count)
        # The best estimate of each parameter. An optimizer that moves parameters to a target, as Lookahead
        # and schedule-free methods do, has to measure its update from here.
        estimates = widen_half(params)
        if rounding == "kahan":
            errors = dict(jax.tree.leaves_with_path(state.compensation))
            estimates = jax.tree.map_with_path(
                lambda path, x: x + errors[path].astype(x.dtype) if path in errors else x, estimates
            )
        moments = (
            _moment_paths(state.inner_state, params, moment_dtype) if moment_dtype.itemsize < 4 else set()
        )
        updates, inner_state = optimizer.update(
            widen_half(updates),
            _cast_at(moments, state.inner_state, np.dtype(np.float32)),
            estimates,
            **widen_half(extra_args),
        )
        if rounding == "kahan":
            updates, compensation = _kahan_updates(updates, params, state.compensation, state.count)
        else:
            updates, compensation = _stochastic_updates(updates, params, key), None
        inner_state = _round_moments(moments, inner_state, moment_dtype, key)
        return updates, HalfPrecisionState(state.count + 1, state.seed, inner_state, compensation)

    return optax.GradientTransformationExtraArgs(init, update)


def _half_leaves(params: Any) -> dict[KeyPath, tuple[int, jax.Array]]:
    """Returns each half-precision parameter by path, with its random stream. Moments use the odd streams."""
    leaves = enumerate(jax.tree.leaves_with_path(params))
    return {path: (2 * index, jnp.asarray(leaf)) for index, (path, leaf) in leaves if is_half(leaf)}


def _update_to_reach(target: jax.Array, param: jax.Array) -> jax.Array:
    # The test keeps an infinite parameter, such as a constant mask, from becoming NaN.
    return jnp.where(target == param, 0, target - param)


def _stochastic_updates(updates: Any, params: Any, key: jax.Array) -> Any:
    half = _half_leaves(params)

    def round_update(path: KeyPath, update: Any) -> Any:
        if path not in half:
            return update
        stream, param = half[path]
        old = param.astype(jnp.float32)
        bits = random_bits(key, stream, param.shape)
        new = round_stochastically(old + jnp.asarray(update, jnp.float32), param.dtype, bits)
        return _update_to_reach(new, old)

    return jax.tree.map_with_path(round_update, updates)


def _kahan_updates(updates: Any, params: Any, compensation: Any, count: jax.Array) -> tuple[Any, Any]:
    half, errors = _half_leaves(params), dict(jax.tree.leaves_with_path(compensation))
    # The compensation is itself half precision, and rounding it to nearest would again lose the smallest
    # updates. It is rounded stochastically, with a fixed seed because this noise is far below one ulp.
    key = step_key(0, count)

    def round_update(path: KeyPath, update: Any) -> Any:
        if path not in half:
            return update
        stream, param = half[path]
        old = param.astype(jnp.float32)
        wanted = jnp.asarray(update, jnp.float32) + errors[path].astype(jnp.float32)
        applied = _update_to_reach(round_to_nearest(old + wanted, param.dtype), old)
        error = round_stochastically(wanted - applied, param.dtype, random_bits(key, stream, param.shape))
        errors[path] = error.astype(param.dtype)
        return applied

    updates = jax.tree.map_with_path(round_update, updates)
    return updates, jax.tree.map_with_path(lambda path, _: errors[path], compensation)


def _zero_compensation(param: Any) -> Any:
    return jnp.zeros_like(param) if is_half(param) else optax.MaskedNode()


def _moment_paths(inner_state: Any, params: Any, dtype: np.dtype) -> set[KeyPath]:
    """Finds the arrays of this dtype that have a parameter's shape, and whose path ends with its path.

    Everything else, such as injected hyperparameters or Adafactor's row statistics, keeps its precision.
    `optax.tree_map_params` is no alternative, because it fails for optimizers that take a mask or labels.
    """
    shapes = {path: np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(differentiated_params(params))}
    if shapes == {(): ()}:
        return set()  # The moments of a lone scalar cannot be told from the optimizer's other scalars.
    return {
        path
        for path, leaf in jax.tree.leaves_with_path(inner_state)
        if has_dtype(leaf, dtype.type)
        and jax.tree_util.GetAttrKey("hyperparams") not in path
        and any(shapes.get(path[start:]) == np.shape(leaf) for start in range(len(path) + 1))
    }


def _cast_at(paths: set[KeyPath], tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: jnp.asarray(leaf, dtype) if path in paths else leaf, tree
    )


def _round_moments(moments: set[KeyPath], inner_state: Any, dtype: np.dtype, key: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten_with_path(inner_state)

    def store(index: int, path: KeyPath, leaf: Any) -> Any:
        if path not in moments:
            return leaf
        bits = random_bits(key, 2 * index + 1, leaf.shape)
        return round_stochastically(leaf.astype(jnp.float32), dtype, bits).astype(dtype)

    return jax.tree.unflatten(structure, [store(index, *entry) for index, entry in enumerate(leaves)])


def _parse_state_dtype(state_dtype: Any) -> np.dtype:
    rule = "half_precision: state_dtype must be a floating dtype (bfloat16, float16 or float32) or None"
    try:
        dtype = np.dtype(np.float32 if state_dtype is None else state_dtype)
    except TypeError:
        raise TypeError(f"{rule}, got {state_dtype!r}.") from None
    if dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        raise ValueError(f"{rule}, got {dtype}.")
    return dtype


def _check_nesting(inner_state: Any) -> None:
    if nodes_of_type(inner_state, LossScaledState):
        raise ValueError(
            "half_precision: inner contains loss_scaled, so a skipped step could still change the state. "
            "Nest them the other way round: loss_scaled(half_precision(inner), loss_scale)."
        )


def _check_update(state: Any, params: Any, rounding: str) -> None:
    if params is None:
        raise ValueError(
            "half_precision: update needs params, because it rounds the new parameters. "
            "Call tx.update(grads, state, params)."
        )
    if not isinstance(state, HalfPrecisionState):
        raise TypeError(
            "half_precision: update needs the state from this optimizer's init, got a "
            f"{type(state).__name__}. To keep an older optimizer state with f32 moments, use "
            "tx.init(params)._replace(inner_state=old_state)."
        )
    compensated = {path for path, _ in jax.tree.leaves_with_path(state.compensation)}
    expected = set(_half_leaves(params)) if rounding == "kahan" else set()
    if compensated != expected:
        name = min(jax.tree_util.keystr(path) for path in compensated ^ expected)
        raise ValueError(
            f"half_precision: rounding is {rounding!r}, but the state's Kahan compensation does not match "
            f"params{name}. Use the same rounding and parameter dtypes as at init, and apply updates with "
            "optax.apply_updates, which keeps each parameter's dtype."
        )

"""The state of `loss_scaled`, and the functions that read it."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mp_core.loss_scale import LossScale
from mp_core.optax.trees import nodes_of_type


class Window(NamedTuple):
    """Gradient accumulation in progress. A window is the `update` calls that make up one step."""

    calls: jax.Array
    mean_grads: Any  # Unscaled, in at least f32. Each call adds its gradients divided by the window length.


class LossScaledState(NamedTuple):
    """The state of `loss_scaled`.

    Checkpoints store the field names, and pickles store the class name and field order, so none may change.
    """

    loss_scale: LossScale
    inner_state: Any
    window: Window | None
    skipped: jax.Array
    consecutive_skips: jax.Array
    # With accumulation, the sign bit is set if the last call's gradients were not finite. A separate field
    # for that would make existing checkpoints fail to load.
    grad_norm: jax.Array
    stuck: jax.Array
    # One flag per floating-point leaf. They share a vector, since separate scalars would cost a launch each.
    nonfinite: jax.Array
    # The paths of those leaves, as the bytes of a JSON list. They cannot be static metadata, because
    # `optax.tree_map_params`, which is used to shard states, needs one tree structure for any parameters.
    leaf_paths: jax.Array


# New pickles should name the public module too, so that they don't depend on this file's name.
Window.__module__ = LossScaledState.__module__ = "mp_core.optax"


@dataclasses.dataclass(frozen=True)
class Stats:
    """A summary of training so far, as returned by `stats`.

    Attributes:
        scale: The loss scale for the next step.
        skipped: The number of steps skipped so far.
        consecutive_skips: The number of steps skipped since the last one that was applied.
        grad_norm: The L2 norm of the last step's gradients, unscaled and before clipping. It is inf if that
            step was skipped.
        nonfinite_paths: The parameters whose gradients were not finite in the last skipped step.
        stuck: True if the last step was skipped and the scale cannot go any lower.
    """

    scale: float
    skipped: int
    consecutive_skips: int
    grad_norm: float
    nonfinite_paths: tuple[str, ...]
    stuck: bool


def stats(state: Any) -> Stats:
    """Reads the loss scale, skipped steps and gradient norm as Python values, for logging.

    It waits for the device, so call it outside `jit`.

    Args:
        state: The state of `loss_scaled`, or any pytree that holds it.

    Returns:
        A frozen dataclass with the fields `scale`, `skipped`, `consecutive_skips`, `grad_norm`,
        `nonfinite_paths` and `stuck`.

    Raises:
        TypeError: If `state` is traced.
        ValueError: If `state` does not hold exactly one `loss_scaled` state, or holds replicas that differ.

    Example:
        >>> import jax
        >>> import optax
        >>> import mp_core as mp
        >>> import mp_core.optax as mpo
        >>> tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale(1024.0))
        >>> _, state = jax.jit(tx.update)({"w": float("inf")}, tx.init({"w": 1.0}))
        >>> summary = mpo.stats(state)
        >>> summary.scale, summary.skipped, summary.nonfinite_paths
        (512.0, 1, ('w',))
    """
    found = find_state("stats", state)
    paths = json.loads(_on_host(found.leaf_paths, rank=1).astype(np.uint8).tobytes())
    flags = _on_host(found.nonfinite, rank=1)
    return Stats(
        scale=float(_on_host(found.loss_scale.loss_scale)),
        skipped=int(_on_host(found.skipped)),
        consecutive_skips=int(_on_host(found.consecutive_skips)),
        grad_norm=abs(float(_on_host(found.grad_norm))),
        nonfinite_paths=tuple(path for path, flag in zip(paths, flags, strict=True) if flag),
        stuck=bool(_on_host(found.stuck)),
    )


def was_finite(state: Any) -> jax.Array:
    """Returns whether the gradients of the last `update` call were all finite. It works inside `jit`.

    Use it with `mp.select_tree` to discard the other results of a forward pass that overflowed, such as
    BatchNorm statistics. With accumulation it describes the last call alone, not its whole window.

    Args:
        state: The state that `loss_scaled`'s `update` returned, or any pytree that holds it.

    Returns:
        A boolean scalar array. It is true before the first call.

    Raises:
        ValueError: If `state` does not hold exactly one `loss_scaled` state.

    Example:
        >>> import jax
        >>> import optax
        >>> import mp_core as mp
        >>> import mp_core.optax as mpo
        >>> tx = mpo.loss_scaled(optax.sgd(0.1), mp.DynamicLossScale())
        >>> _, state = jax.jit(tx.update)(float("nan"), tx.init(1.0))
        >>> old_mean, new_mean = 0.5, float("nan")
        >>> float(mp.select_tree(mpo.was_finite(state), new_mean, old_mean))
        0.5
    """
    found = find_state("was_finite", state)
    if found.window is None:
        return jnp.equal(unbox(found.consecutive_skips), 0)
    return ~jnp.signbit(unbox(found.grad_norm))


def find_state(caller: str, tree: Any) -> LossScaledState:
    found = nodes_of_type(tree, LossScaledState)
    if len(found) != 1:
        raise ValueError(
            f"{caller}: state must hold exactly one state of a loss_scaled optimizer, but the "
            f"{type(tree).__name__} received holds {len(found)}. Wrap the whole optimizer in loss_scaled, "
            "and pass the state of the one that will take these gradients."
        )
    return found[0]


def unbox(value: Any) -> Any:
    """Returns the array in `value`. `nnx.Optimizer` wraps each one in a Variable, a pytree with one leaf."""
    (leaf,) = jax.tree.leaves(value)
    return leaf


def _on_host(value: Any, rank: int = 0) -> np.ndarray:
    leaf = unbox(value)
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("stats: the state is traced. Return it from the jitted step, and call stats on that.")
    if isinstance(leaf, jax.Array) and leaf.ndim > rank and not leaf.is_fully_addressable:
        # With `pmap` across hosts, only this host's replicas can be read.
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

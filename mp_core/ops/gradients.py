"""`unscale_and_check`, `grad_stats` and `all_finite`: the ops on a pytree of gradients."""

import cmath
import dataclasses
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mp_core.loss_scale import LossScale
from mp_core.ops import arguments
from mp_core.ops.eager import jitted_when_eager
from mp_core.policy import Policy, PolicyLike
from mp_core.scope import Backend, resolve_backend, resolve_policy
from mp_kernels.core.arrays import F16, F32, widened
from mp_kernels.core.op import Dtypes
from mp_kernels.ops.unscale.formulas import norm_from_sums
from mp_kernels.ops.unscale.op import FLAG, AllFinite, Stats, Unscale, leaf_names
from mp_kernels.runtime.primitive import call

Tree = TypeVar("Tree")
AxisName: TypeAlias = Hashable | Sequence[Hashable]


@jitted_when_eager("grads", "loss_scale")
def unscale_and_check(
    grads: Tree,
    loss_scale: LossScale | ArrayLike,
    *,
    out_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> tuple[Tree, jax.Array]:
    """Divides gradients by the loss scale and checks that the results are finite, in one pass over memory.

    Each floating or complex leaf is multiplied by the f32 reciprocal of the scale. Other leaves are returned
    unchanged.

    Args:
        grads: A pytree of gradients.
        loss_scale: A loss scale object, a number or a scalar array.
        out_dtype: The dtype of the real leaves that are returned. The default is the policy's parameter dtype
            unless that is f16, and otherwise f32. Without a policy, f64 stays f64.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes across which the flag must agree.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The unscaled gradients, and a boolean scalar that is True if all the returned values are finite.

    Raises:
        TypeError: If `loss_scale` is none of the above, `out_dtype` is not a floating dtype, or `grads` has
            arrays inside an object that is not a pytree.
        ValueError: If `loss_scale` is not a real scalar.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> grads, finite = mp.unscale_and_check({"w": jnp.full(2, 512, jnp.float16)}, 1024)
        >>> print(grads["w"].dtype, grads["w"], finite)
        float32 [0.5 0.5] True
    """
    name = "unscale_and_check"
    request, policy = resolve_backend(name, backend, interpret), resolve_policy(policy)
    inv_scale = arguments.reciprocal(name, loss_scale)
    if out_dtype is not None:
        out_dtype = arguments.floating_dtype(name, "out_dtype", out_dtype)
    tree = _InexactLeaves(name, grads)
    if not tree.arrays:
        return grads, jnp.array(True)
    dtypes = {leaf: _unscaled_dtype(x.dtype, out_dtype, policy) for leaf, x in tree.arrays.items()}
    op = Unscale(name=name, out_dtypes=Dtypes(dtypes, flag=FLAG), ranks=tree.ranks)
    results = call(op, request, {"inv_scale": inv_scale} | tree.arrays)
    unscaled = tree.rebuild((results[leaf] for leaf in tree.arrays), keep_others=True)
    return unscaled, _is_clear(results["flag"], axis_name)


def _unscaled_dtype(dtype: np.dtype, out_dtype: Any, policy: Policy | None) -> np.dtype:
    if not arguments.is_floating(dtype):
        return dtype
    if out_dtype is not None:
        return out_dtype
    # In f16, the small gradients that the loss scale preserved would underflow again.
    if policy and np.dtype(policy.param_dtype) != F16:
        return np.dtype(jax.dtypes.canonicalize_dtype(policy.param_dtype))
    return widened(dtype)


class GradStats(NamedTuple):
    """Statistics of the unscaled gradients.

    Attributes:
        finite: A boolean scalar that is True if every value is finite.
        norm: The global L2 norm, in f32.
        max_abs: A pytree like the gradients that holds each leaf's largest magnitude. It is inf for a leaf
            that holds an inf or a NaN, and None for a leaf that is neither floating nor complex.
    """

    finite: jax.Array
    norm: jax.Array
    max_abs: Any


@jitted_when_eager("grads", "loss_scale")
def grad_stats(
    grads: Any,
    loss_scale: LossScale | ArrayLike = 1.0,
    *,
    axis_name: AxisName = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> GradStats:
    """Measures the unscaled gradients without writing them to memory.

    Args:
        grads: A pytree of gradients.
        loss_scale: A loss scale object, a number or a scalar array.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes across which `finite` must agree. `norm` and
            `max_abs` remain each device's own.
        policy: Accepted like every op's. It does not change the results.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        A named tuple of `finite`, the global L2 `norm` in f32, and `max_abs`, a pytree of each leaf's largest
        magnitude. That is inf for a leaf that holds an inf or a NaN, and None for an integer leaf.

    Raises:
        TypeError: If `loss_scale` is none of the above, or `grads` has arrays inside an object that is not a
            pytree.
        ValueError: If `loss_scale` is not a real scalar.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> stats = mp.grad_stats({"w": jnp.array([6, -8], jnp.float16)}, loss_scale=2)
        >>> print(stats.finite, stats.norm, stats.max_abs["w"])
        True 5.0 4.0
    """
    name = "grad_stats"
    request = resolve_backend(name, backend, interpret)
    resolve_policy(policy)
    inv_scale = arguments.reciprocal(name, loss_scale)
    tree = _InexactLeaves(name, grads)
    if not tree.arrays:
        return GradStats(jnp.array(True), jnp.zeros((), F32), tree.rebuild([], keep_others=False))
    dtypes = [np.dtype(jnp.finfo(widened(leaf.dtype)).dtype) for leaf in tree.arrays.values()]
    out_dtypes = Dtypes(peaks=np.result_type(*set(dtypes)), squares=F32, flag=FLAG)
    op = Stats(name=name, out_dtypes=out_dtypes, ranks=tree.ranks)
    # Of the three sums of squares, those that aren't used may overflow even if the gradients are finite.
    with jax.debug_infs(False):
        results = call(op, request, {"inv_scale": inv_scale} | tree.arrays)
        finite, norm = _is_clear(results["flag"], axis_name), norm_from_sums(results["squares"].sum(0))
    peaks = [peak.astype(dtype) for peak, dtype in zip(jnp.unstack(results["peaks"]), dtypes, strict=True)]
    return GradStats(finite, norm, tree.rebuild(peaks, keep_others=False))


@jitted_when_eager("tree")
def all_finite(
    tree: Any,
    *,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Checks that no leaf of a pytree holds an inf or a NaN.

    Args:
        tree: A pytree. Leaves that are neither floating nor complex are ignored.
        policy: Accepted like every op's. It does not change the result.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        A boolean scalar.

    Raises:
        TypeError: If `tree` has arrays inside an object that is not a pytree, such as a plain dataclass.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> print(mp.all_finite({"w": jnp.array([1.0, jnp.inf]), "step": 3}))
        False
    """
    name = "all_finite"
    request = resolve_backend(name, backend, interpret)
    resolve_policy(policy)
    leaves = _InexactLeaves(name, tree)
    if not leaves.arrays:
        return jnp.array(True)
    op = AllFinite(name=name, out_dtypes=Dtypes(flag=FLAG), ranks=leaves.ranks)
    return _is_clear(call(op, request, {"inv_scale": jnp.ones((), F32)} | leaves.arrays)["flag"], None)


class _InexactLeaves:
    """The floating and complex leaves of a pytree, under their operand names."""

    def __init__(self, op_name: str, tree: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree)
        self._positions = [i for i, leaf in enumerate(self._leaves) if arguments.is_inexact_leaf(leaf)]
        if len(self._positions) < len(self._leaves):
            _check_nothing_is_hidden(op_name, tree)
        self.arrays = {
            name: arguments.array(op_name, "each leaf", self._leaves[i])
            for name, i in zip(leaf_names(len(self._positions)), self._positions, strict=True)
        }
        self.ranks = tuple(leaf.ndim for leaf in self.arrays.values())

    def rebuild(self, values: Iterable[Any], *, keep_others: bool) -> Any:
        """The pytree with `values` in place of these leaves. The other leaves are kept, or become None."""
        new = dict(zip(self._positions, values, strict=True))
        leaves = [new.get(i, leaf if keep_others else None) for i, leaf in enumerate(self._leaves)]
        return jax.tree.unflatten(self._structure, leaves)


def _check_nothing_is_hidden(op_name: str, tree: Any) -> None:
    """Raises TypeError if a leaf is really a container of gradients, which would otherwise go unchecked."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if _holds_gradients(leaf, set()):
            name = type(leaf).__name__
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise TypeError(
                f"{op_name}: the {name}{where} holds floating-point values, but {name} is not a pytree, so "
                "they cannot be checked. Use a dict, or register the class with "
                "jax.tree_util.register_dataclass or register_pytree_node."
            )


def _holds_gradients(value: Any, seen: set[int]) -> bool:
    """Whether a non-pytree object holds inexact arrays or non-finite numbers. Plain settings are harmless."""
    is_function = callable(value) and not dataclasses.is_dataclass(value)
    if id(value) in seen or is_function or isinstance(value, type | ModuleType) or hasattr(value, "dtype"):
        return False
    seen.add(id(value))
    contents = list(getattr(value, "__dict__", {}).values())
    if dataclasses.is_dataclass(value):
        contents += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple | deque):
        contents += value.values() if isinstance(value, Mapping) else value
    return any(
        not cmath.isfinite(leaf)
        if isinstance(leaf, float | complex)
        else arguments.is_inexact_leaf(leaf) or _holds_gradients(leaf, seen)
        for leaf in contents
    )


def _is_clear(flag: jax.Array, axis_name: AxisName) -> jax.Array:
    """Whether the flag is zero on every device along the named axes."""
    if axis_name is not None:
        # The axes are summed one at a time, because the flag may vary along only some of them.
        for axis in axis_name if isinstance(axis_name, tuple | list) else [axis_name]:
            flag = jax.lax.psum(flag, axis)
    return flag == 0

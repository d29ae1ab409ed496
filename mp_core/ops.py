"""The policy-aware functions. They settle dtypes and the backend once, when called, and bind an op."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mp_core import arguments
from mp_core.arguments import is_floating
from mp_core.policy import Policy
from mp_core.scope import settle_backend, settle_policy
from mp_kernels import partition
from mp_kernels.backend import BF16, F16, F32, widened
from mp_kernels.dispatch import Request
from mp_kernels.matmul import shapes
from mp_kernels.matmul.activations import ACTIVATIONS
from mp_kernels.matmul.op import Dot
from mp_kernels.op import describe, replaced
from mp_kernels.primitive import call
from mp_kernels.rms_norm.op import Norm
from mp_kernels.unscale.formulas import norm_from_sums
from mp_kernels.unscale.op import FLAG, AllFinite, Stats, Unscale


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """`jnp.matmul` on operands in the policy's compute dtype, summed in f32 and rounded once."""
    a, b = arguments.factors("matmul", out_sharding, a=a, b=b)
    a, b, labels = shapes.for_matmul("matmul", "ab", a, b)
    op = _dot("matmul", a, b, labels, precision, preferred_element_type, out_sharding, policy)
    return call(op, settle_backend(op.name, backend, interpret), a, b)[0]


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """`matmul` with `lax.dot_general`'s shapes, for Flax's `dot_general=` and einsum's `_dot_general=`."""
    lhs, rhs = arguments.factors("dot_general", out_sharding, lhs=lhs, rhs=rhs)
    labels = shapes.for_dot_general(lhs, rhs, dimension_numbers)
    op = _dot("dot_general", lhs, rhs, labels, precision, preferred_element_type, out_sharding, policy)
    return call(op, settle_backend(op.name, backend, interpret), lhs, rhs)[0]


def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """`activation(x @ w + bias)`. The bias and "relu", "gelu" or "silu" are applied to the f32 sum."""
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"linear: activation must be None or one of {ACTIVATIONS}, not {activation!r}.")
    x, w = arguments.factors("linear", out_sharding, x=x, w=w)
    x, w, labels = shapes.for_matmul("linear", "xw", x, w)
    op = _dot("linear", x, w, labels, precision, preferred_element_type, out_sharding, policy)
    if not jnp.issubdtype(op.compute, jnp.inexact if activation is None else jnp.floating):
        raise TypeError(f"linear: x or w must be floating, but x is {describe(x)} and w is {describe(w)}.")
    operands, columns = [x, w], ("n",) if "n" in op.result else ()
    if bias is not None:
        check = arguments.floating_array if is_floating(op.compute) else arguments.array
        operands.append(check("linear", "bias", bias))
        if operands[2].shape != (expected := w.shape[-1:] if columns else ()):
            raise ValueError(
                f"linear: bias must have shape {expected}, one value for each column of w, "
                f"but it is {describe(operands[2])}."
            )
    op = dataclasses.replace(op, bias=None if bias is None else columns, activation=activation)
    return call(op, settle_backend(op.name, backend, interpret), *operands)[0]


def _dot(
    name: str,
    a: jax.Array,
    b: jax.Array,
    labels: shapes.Labelled,
    precision: Any,
    preferred: DTypeLike | None,
    out_sharding: Any,
    policy: Any,
) -> Dot:
    policy = settle_policy(policy)
    factors = [policy.compute_dtype if policy and is_floating(x.dtype) else x for x in (a, b)]
    with jax.numpy_dtype_promotion("standard"):
        compute = out = arguments.dtype(name, "the compute dtype", jnp.result_type(*factors))
    if preferred is not None:
        out = arguments.dtype(name, "preferred_element_type", preferred)
        for kind in (jnp.inexact, jnp.complexfloating):
            if jnp.issubdtype(compute, kind) and not jnp.issubdtype(out, kind):
                raise TypeError(
                    f"{name}: preferred_element_type must be {kind.__name__} for {compute} operands, "
                    f"not {out}."
                )
    elif policy and is_floating(compute):
        out = arguments.dtype(name, "the output dtype", policy.output_dtype)
    precision = arguments.precision(name, precision)
    if compute in (BF16, F16):
        precision = jax.lax.Precision.DEFAULT  # these products are exact, and are always summed in f32
    lhs, rhs, result = labels
    sizes = dict(zip(lhs + rhs, a.shape + b.shape, strict=True))
    mesh = partition.mesh_of([jax.typeof(a), jax.typeof(b)])
    out_spec = arguments.partition_spec(name, out_sharding, [sizes[label] for label in result], mesh)
    return Dot(
        name=name,
        out_dtypes=(out,),
        lhs=lhs,
        rhs=rhs,
        result=result,
        compute=compute,
        precision=precision,
        out_spec=out_spec,
    )


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    scale_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """`x * rsqrt(mean(x², last axis) + eps) * (scale + scale_offset)`, in f32 and rounded once."""
    request = settle_backend("rms_norm", backend, interpret)
    return _norm("rms_norm", {"x": x}, scale, eps, scale_offset, out_dtype, policy, request)[0]


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    scale_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The `rms_norm` of `x + residual`, and that sum, which is rounded to the residual's dtype first."""
    request = settle_backend("add_rms_norm", backend, interpret)
    rows = {"x": x, "residual": residual}
    y, total = _norm("add_rms_norm", rows, scale, eps, scale_offset, out_dtype, policy, request)
    return y, total


def _norm(
    name: str,
    rows: dict[str, Any],
    scale: Any,
    eps: Any,
    scale_offset: Any,
    out_dtype: DTypeLike | None,
    policy: Any,
    request: Request,
) -> Sequence[jax.Array]:
    given = {"x": rows["x"]} | ({} if scale is None else {"scale": scale}) | rows
    operands = {key: arguments.floating_array(name, key, value) for key, value in given.items()}
    x = operands["x"]
    if x.ndim == 0:
        raise ValueError(f"{name}: x needs an axis to normalise over, but it is {describe(x)}.")
    for key, shape in (("scale", x.shape[-1:]), ("residual", x.shape)):
        if key in operands and operands[key].shape != shape:
            raise ValueError(
                f"{name}: {key} must have shape {shape} to go with x, which is {describe(x)}, "
                f"but it is {describe(operands[key])}."
            )
    policy = settle_policy(policy)
    if out_dtype is None:
        out_dtype = policy.output_dtype if policy else x.dtype
    results = {"y": arguments.floating_dtype(name, "out_dtype", out_dtype)}
    if "residual" in operands:
        results["sum"] = operands["residual"].dtype
    op = Norm(
        name=name,
        out_dtypes=tuple(results.values()),
        operands=tuple(operands),
        results=tuple(results),
        grouped=(False,) * (x.ndim - 1),
        eps=arguments.static_number(name, "eps", eps, least=0),
        scale_offset=arguments.static_number(name, "scale_offset", scale_offset),
    )
    return call(op, request, *operands.values())


def unscale_and_check(
    grads: Any,
    loss_scale: Any,
    *,
    out_dtype: DTypeLike | None = None,
    axis_name: Any = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> tuple[Any, jax.Array]:
    """Divides every inexact leaf by the scale, and says whether all the returned values are finite."""
    name = "unscale_and_check"
    request, policy = settle_backend(name, backend, interpret), settle_policy(policy)
    inv_scale = arguments.reciprocal(name, loss_scale)
    if out_dtype is not None:
        out_dtype = arguments.floating_dtype(name, "out_dtype", out_dtype)
    tree = _InexactLeaves(grads)
    if not tree.arrays:
        return grads, jnp.array(True)
    dtypes = tuple(_unscaled_dtype(leaf.dtype, out_dtype, policy) for leaf in tree.arrays)
    op = Unscale(name=name, out_dtypes=(*dtypes, FLAG), ranks=tree.ranks)
    *leaves, flag = call(op, request, inv_scale, *tree.arrays)
    return tree.rebuild(leaves, others=tree.leaves), _all_clear(flag, axis_name)


def _unscaled_dtype(dtype: np.dtype, out_dtype: Any, policy: Policy | None) -> np.dtype:
    if not is_floating(dtype):
        return dtype
    if out_dtype is not None:
        return out_dtype
    # In f16, the small gradients that the scale saved would flush to zero after all.
    if policy and np.dtype(policy.param_dtype) != F16:
        return np.dtype(jax.dtypes.canonicalize_dtype(policy.param_dtype))
    return widened(dtype)


class GradStats(NamedTuple):
    """Facts about the unscaled gradients."""

    finite: jax.Array
    norm: jax.Array  # the global L2 norm, in f32
    max_abs: Any  # like the gradients: each leaf's largest magnitude, or None if it is not inexact


def grad_stats(
    grads: Any,
    loss_scale: Any = 1.0,
    *,
    axis_name: Any = None,
    policy: Any = None,
    backend: str | None = None,
    interpret: bool | None = None,
) -> GradStats:
    """Reads the gradients once and writes nothing of their size. No policy changes its results."""
    request = settle_backend("grad_stats", backend, interpret)
    settle_policy(policy)
    inv_scale = arguments.reciprocal("grad_stats", loss_scale)
    tree = _InexactLeaves(grads)
    nothing = [None] * len(tree.leaves)
    if not tree.arrays:
        return GradStats(jnp.array(True), jnp.zeros((), F32), tree.rebuild([], others=nothing))
    dtypes = [np.dtype(jnp.finfo(widened(leaf.dtype)).dtype) for leaf in tree.arrays]
    op = Stats(name="grad_stats", out_dtypes=(np.result_type(*set(dtypes)), F32, FLAG), ranks=tree.ranks)
    peaks, sums, flag = call(op, request, inv_scale, *tree.arrays)
    max_abs = [peak.astype(dtype) for peak, dtype in zip(jnp.unstack(peaks), dtypes, strict=True)]
    return GradStats(_all_clear(flag, axis_name), norm_from_sums(sums.sum(0)), tree.rebuild(max_abs, nothing))


def all_finite(
    tree: Any, *, policy: Any = None, backend: str | None = None, interpret: bool | None = None
) -> jax.Array:
    """Whether no leaf of the tree holds an inf or a NaN."""
    request = settle_backend("all_finite", backend, interpret)
    settle_policy(policy)
    leaves = _InexactLeaves(tree)
    if not leaves.arrays:
        return jnp.array(True)
    op = AllFinite(name="all_finite", out_dtypes=(FLAG,), ranks=leaves.ranks)
    return _all_clear(call(op, request, jnp.ones((), F32), *leaves.arrays)[0], None)


class _InexactLeaves:
    def __init__(self, tree: Any) -> None:
        self.leaves, self._structure = jax.tree.flatten(tree)
        self._places = [i for i, leaf in enumerate(self.leaves) if arguments.is_inexact_leaf(leaf)]
        self.arrays = [arguments.array("a tree", "each leaf", self.leaves[i]) for i in self._places]
        self.ranks = tuple(leaf.ndim for leaf in self.arrays)

    def rebuild(self, inexact: Sequence[Any], others: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self._structure, replaced(others, self._places, inexact))


def _all_clear(flag: jax.Array, axis_name: Any) -> jax.Array:
    if axis_name is not None:
        # One axis at a time: the flag may vary along some of them only.
        for axis in axis_name if isinstance(axis_name, tuple | list) else [axis_name]:
            flag = jax.lax.psum(flag, axis)
    return flag == 0

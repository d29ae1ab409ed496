"""`matmul`, `dot_general` and `linear`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotDimensionNumbers, PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from mp_core.ops import arguments
from mp_core.ops.arguments import is_floating
from mp_core.ops.eager import jitted_when_eager
from mp_core.policy import Fp8Refused, Policy, PolicyLike
from mp_core.scope import Backend, resolve_backend, resolve_policy
from mp_kernels.core import sharding
from mp_kernels.core.arrays import BF16
from mp_kernels.core.errors import describe
from mp_kernels.core.op import Dtypes
from mp_kernels.ops.matmul import shapes
from mp_kernels.ops.matmul.activations import ACTIVATIONS
from mp_kernels.ops.matmul.fp8 import Fp8
from mp_kernels.ops.matmul.op import Dot
from mp_kernels.runtime.primitive import call

Activation: TypeAlias = Literal["relu", "gelu", "silu"]
OutSharding: TypeAlias = NamedSharding | PartitionSpec | None


@jitted_when_eager("a", "b")
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Multiplies matrices as `jnp.matmul` does, in the policy's compute dtype and with f32 accumulation.

    Without a policy, the operands are promoted as in jnp. A policy does not affect integer or complex
    products.

    Args:
        a: The left factor, `[..., m, k]` or `[k]`.
        b: The right factor, `[..., k, n]` or `[k]`. The batch axes of the two factors broadcast.
        precision: As in jnp. It applies only to f32 operands, because half-precision products are exact.
        preferred_element_type: The result's dtype. The default is the policy's output dtype, or without a
            policy the operands' dtype.
        out_sharding: The result's sharding over Explicit mesh axes, as in jnp.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The product, `[..., m, n]`, rounded once from its f32 sums.

    Raises:
        TypeError: If an operand is not an array, or the contracted axes differ in length.
        ValueError: If an operand is a scalar, the batch axes do not broadcast, or an option is invalid.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> y = mp.matmul(jnp.ones((2, 1024)), jnp.ones((1024, 3)), policy="c=bf16")
        >>> print(y.dtype, y.shape, float(y[0, 0]))
        bfloat16 (2, 3) 1024.0
    """
    a, b = arguments.factors("matmul", out_sharding, a=a, b=b)
    a, b, labels = shapes.for_matmul("matmul", "ab", a, b)
    op = _dot("matmul", a, b, labels, precision, preferred_element_type, out_sharding, policy)
    return call(op, resolve_backend(op.name, backend, interpret), {"lhs": a, "rhs": b})["y"]


@jitted_when_eager("lhs", "rhs")
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Like `matmul`, with the signature of `lax.dot_general`.

    It can be passed as `dot_general=` to a Flax layer, and as `_dot_general=` to `jnp.einsum`.

    Args:
        lhs: The left factor.
        rhs: The right factor.
        dimension_numbers: `((lhs contracting axes, rhs contracting axes), (lhs batch axes, rhs batch axes))`.
        precision: As in `matmul`.
        preferred_element_type: As in `matmul`.
        out_sharding: As in `matmul`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The product. Its axes are the batch axes, then the other axes of `lhs`, then those of `rhs`.

    Raises:
        TypeError: If an operand is not an array, or `dimension_numbers` does not fit the operands.
        ValueError: If an option is invalid.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> x = jnp.ones((4, 8))
        >>> with mp.use_policy("c=f16"):
        ...     scores = jnp.einsum("qd,kd->qk", x, x, _dot_general=mp.dot_general)
        >>> print(scores.shape, float(scores[0, 0]))
        (4, 4) 8.0
    """
    lhs, rhs = arguments.factors("dot_general", out_sharding, lhs=lhs, rhs=rhs)
    labels = shapes.for_dot_general(lhs, rhs, dimension_numbers)
    op = _dot("dot_general", lhs, rhs, labels, precision, preferred_element_type, out_sharding, policy)
    return call(op, resolve_backend(op.name, backend, interpret), {"lhs": lhs, "rhs": rhs})["y"]


@jitted_when_eager("x", "w", "bias")
def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Computes `activation(x @ w + bias)`, applying the bias and the activation to the f32 sums.

    Args:
        x: The input, `[..., k]`.
        w: The weights, `[k, n]`. Batch axes are allowed, as in `matmul`.
        bias: One value for each column of `w`, or None.
        activation: "relu", "gelu" or "silu", each as `jax.nn` defines it by default, or None.
        precision: As in `matmul`.
        preferred_element_type: As in `matmul`.
        out_sharding: As in `matmul`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The result, `[..., n]`, rounded once.

    Raises:
        TypeError: If neither `x` nor `w` is floating, or their contracted axes differ in length.
        ValueError: If the bias has the wrong shape, or the activation or another option is unknown.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> x, w, bias = jnp.ones((1, 4)), jnp.ones((4, 2)), jnp.array([-5.0, 1.0])
        >>> mp.linear(x, w, bias, activation="relu", policy="c=bf16").tolist()
        [[0.0, 5.0]]
    """
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"linear: activation must be None or one of {ACTIVATIONS}, not {activation!r}.")
    x, w = arguments.factors("linear", out_sharding, x=x, w=w)
    x, w, labels = shapes.for_matmul("linear", "xw", x, w)
    op = _dot("linear", x, w, labels, precision, preferred_element_type, out_sharding, policy)
    if not jnp.issubdtype(op.compute, jnp.inexact if activation is None else jnp.floating):
        raise TypeError(f"linear: x or w must be floating, but x is {describe(x)} and w is {describe(w)}.")
    operands, columns = {"lhs": x, "rhs": w}, ("n",) if "n" in op.result else ()
    if bias is not None:
        check = arguments.floating_array if is_floating(op.compute) else arguments.array
        operands["bias"] = check("linear", "bias", bias)
        if operands["bias"].shape != (expected := w.shape[-1:] if columns else ()):
            raise ValueError(
                f"linear: bias must have shape {expected}, one value for each column of w, "
                f"but it is {describe(operands['bias'])}."
            )
    op = dataclasses.replace(op, bias=None if bias is None else columns, activation=activation)
    return call(op, resolve_backend(op.name, backend, interpret), operands)["y"]


def plain_dot(
    name: str, labels: shapes.Labelled, compute: np.dtype, out: np.dtype, policy: Policy | None
) -> Dot:
    """A product inside another op, whose dtypes are already decided."""
    lhs, rhs, result = labels
    precision = arguments.precision_for(name, None, compute)
    return Dot(
        name=name,
        out_dtypes=Dtypes(y=out),
        lhs=lhs,
        rhs=rhs,
        result=result,
        compute=compute,
        precision=precision,
        **_fp8_fields(policy),
    )


def _fp8_fields(policy: Policy | None) -> dict[str, Any]:
    if isinstance(policy, Fp8Refused):
        return {"why_not_fp8": policy.reason}
    return {"fp8": Fp8(emulated=policy.matmul == "fp8_emulated")} if policy and policy.matmul else {}


def _dot(
    name: str,
    a: jax.Array,
    b: jax.Array,
    labels: shapes.Labelled,
    precision: PrecisionLike,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
    given: PolicyLike | None,
) -> Dot:
    policy = resolve_policy(given)
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape, strict=True))
    fields = product_fields(name, a, b, labels, sizes, precision, preferred, out_sharding, policy)
    return Dot(**fields, **_fp8_fields(policy if fields["compute"] == BF16 else None))


def product_fields(
    name: str,
    a: jax.Array,
    b: jax.Array,
    labels: shapes.Labelled,
    sizes: Mapping[str, int],
    precision: PrecisionLike,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
    policy: Policy | None,
) -> dict[str, Any]:
    """Decides a product's dtypes, precision and sharding, and returns them as the fields of its op."""
    if policy:
        arguments.check_compute_dtype(name, policy)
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
    lhs, rhs, result = labels
    mesh = sharding.mesh_of([jax.typeof(a), jax.typeof(b)])
    return {
        "name": name,
        "out_dtypes": Dtypes(y=out),
        "lhs": lhs,
        "rhs": rhs,
        "result": result,
        "compute": compute,
        "out_spec": arguments.partition_spec(name, out_sharding, [sizes[label] for label in result], mesh),
        "precision": arguments.precision_for(name, precision, compute),
    }

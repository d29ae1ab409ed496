"""`rms_norm`, `add_rms_norm` and `layer_norm`."""

import jax
from jax.typing import ArrayLike, DTypeLike

from mp_core.ops import arguments
from mp_core.ops.eager import jitted_when_eager
from mp_core.policy import PolicyLike
from mp_core.scope import Backend, resolve_backend, resolve_policy
from mp_kernels.core.errors import describe
from mp_kernels.core.op import Dtypes, Named
from mp_kernels.ops.norm.op import Norm
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import call


@jitted_when_eager("x", "scale")
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    scale_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Computes `x * rsqrt(mean(x ** 2) + eps) * (scale + scale_offset)` over the last axis, in f32.

    The inputs are never cast to a narrower dtype, and f64 inputs are computed in f64.

    Args:
        x: The rows to normalize, `[..., width]`.
        scale: The learned scale, `[width]`. If it is None, the multiplier is 1 whatever `scale_offset` is.
        eps: A Python number that is added to the mean square.
        scale_offset: A Python number that is added to `scale`. Gemma, for example, uses 1.
        out_dtype: The result's dtype. The default is the policy's output dtype, or else `x.dtype`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The normalized rows, rounded once. A row whose sum of squares overflows f32 is NaN.

    Raises:
        TypeError: If an operand is not a floating array, or `eps` or `scale_offset` is not a Python number.
        ValueError: If `x` is a scalar, `scale` has the wrong shape, or `eps` is negative.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        The squares of these values would overflow f16.

        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> mp.rms_norm(jnp.array([1000, -1000], jnp.float16)).tolist()
        [1.0, -1.0]
    """
    request = resolve_backend("rms_norm", backend, interpret)
    operands = {"x": x} | ({} if scale is None else {"scale": scale})
    return _norm("rms_norm", operands, eps, scale_offset, out_dtype, policy, request)["y"]


@jitted_when_eager("x", "residual", "scale")
def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    scale_offset: float = 0.0,
    out_dtype: DTypeLike | None = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Adds `x` to a residual stream and applies `rms_norm` to the sum, in one pass over memory.

    The sum is computed in f32 and rounded to `residual.dtype`. That rounded sum is what gets normalized.

    Args:
        x: A layer's output, `[..., width]`.
        residual: The residual stream, with the shape of `x`.
        scale: As in `rms_norm`.
        eps: As in `rms_norm`.
        scale_offset: As in `rms_norm`.
        out_dtype: The dtype of the normalized result, with the same default as in `rms_norm`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The normalized sum, and the sum itself.

    Raises:
        TypeError: As in `rms_norm`.
        ValueError: As in `rms_norm`, or if `residual` has another shape than `x`.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> normed, stream = mp.add_rms_norm(jnp.ones(2, jnp.bfloat16), jnp.array([2.0, -4.0]))
        >>> print(normed.dtype, normed.tolist(), stream.dtype, stream.tolist())
        bfloat16 [1.0, -1.0] float32 [3.0, -3.0]
    """
    request = resolve_backend("add_rms_norm", backend, interpret)
    operands = {"x": x} | ({} if scale is None else {"scale": scale}) | {"residual": residual}
    results = _norm("add_rms_norm", operands, eps, scale_offset, out_dtype, policy, request)
    return results["y"], results["sum"]


@jitted_when_eager("x", "scale", "bias")
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    out_dtype: DTypeLike | None = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Computes `(x - mean(x)) * rsqrt(var(x) + eps) * scale + bias` over the last axis, in f32.

    The variance is computed from the centred values, so a large mean costs no accuracy. The inputs are never
    cast to a narrower dtype, and f64 inputs are computed in f64.

    Args:
        x: The rows to normalize, `[..., width]`.
        scale: The learned scale, `[width]`, or None for 1.
        bias: The learned bias, `[width]`, or None for 0.
        eps: A Python number that is added to the variance.
        out_dtype: The result's dtype. The default is the policy's output dtype, or else `x.dtype`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The normalized rows, rounded once. A row whose sum of squared deviations overflows f32 is NaN.

    Raises:
        TypeError: If an operand is not a floating array, or `eps` is not a Python number.
        ValueError: If `x` is a scalar, `scale` or `bias` has the wrong shape, or `eps` is negative.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> x = jnp.array([1000, 1002], jnp.float16)
        >>> mp.layer_norm(x, jnp.array([2.0, 2.0]), jnp.array([0.0, 1.0])).tolist()
        [-2.0, 3.0]
    """
    request = resolve_backend("layer_norm", backend, interpret)
    parameters = {name: value for name, value in (("scale", scale), ("bias", bias)) if value is not None}
    return _norm("layer_norm", {"x": x} | parameters, eps, 0.0, out_dtype, policy, request)["y"]


def _norm(
    name: str,
    given: dict[str, ArrayLike],
    eps: float,
    scale_offset: float,
    out_dtype: DTypeLike | None,
    policy: PolicyLike | None,
    request: Request,
) -> Named:
    operands = {key: arguments.floating_array(name, key, value) for key, value in given.items()}
    x = operands["x"]
    if x.ndim == 0:
        raise ValueError(f"{name}: x needs an axis to normalize over, but it is {describe(x)}.")
    for key, shape in (("scale", x.shape[-1:]), ("bias", x.shape[-1:]), ("residual", x.shape)):
        if key in operands and operands[key].shape != shape:
            raise ValueError(
                f"{name}: {key} must have shape {shape} to go with x, which is {describe(x)}, "
                f"but it is {describe(operands[key])}."
            )
    policy = resolve_policy(policy)
    if out_dtype is None:
        out_dtype = policy.output_dtype if policy else x.dtype
    dtypes = {"y": arguments.floating_dtype(name, "out_dtype", out_dtype)}
    if "residual" in operands:
        dtypes["sum"] = operands["residual"].dtype
    op = Norm(
        name=name,
        out_dtypes=Dtypes(dtypes),
        operands=tuple(operands),
        grouped=(False,) * (x.ndim - 1),
        eps=arguments.static_number(name, "eps", eps, least=0),
        scale_offset=arguments.static_number(name, "scale_offset", scale_offset),
        centred=name == "layer_norm",
    )
    return call(op, request, operands)

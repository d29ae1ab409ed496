"""Checks of the ops' arguments. Each error names the op, the argument, its value and what is allowed."""

import functools
import math
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from mp_core.policy import Policy, PolicyLike
from mp_core.scope import resolve_policy
from mp_kernels.core import sharding
from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.errors import describe

_NUMBERS = (jax.Array, np.ndarray, np.generic, int, float, complex)


def array(op: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, _NUMBERS) or hasattr(value, "__jax_array__") or hasattr(value, "__array__"):
        return jnp.asarray(value)
    raise TypeError(f"{op}: {name} must be an array, not {type(value).__name__} {reprlib.repr(value)}.")


def floating_array(op: str, name: str, value: Any) -> jax.Array:
    value = array(op, name, value)
    if not is_floating(value.dtype):
        raise TypeError(
            f"{op}: {name} must have a real floating dtype, but it is {describe(value)}. "
            f"Cast it first: {name}.astype(jnp.float32)."
        )
    return value


def integer_array(op: str, name: str, value: Any) -> jax.Array:
    value = array(op, name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must have an integer dtype, but it is {describe(value)}.")
    return value


def one_of(op: str, name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if not isinstance(value, str | int | np.generic) or value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {allowed}, not {reprlib.repr(value)}.")


def check_compute_dtype(op: str, policy: Policy) -> None:
    if np.dtype(policy.compute_dtype).itemsize < 2:
        raise ValueError(
            f"{op}: the policy's compute dtype is {np.dtype(policy.compute_dtype)}, and casting to it "
            "without scaling gives wrong results. Use the policy 'c=fp8', which scales each operand."
        )


def policy_dtypes(op: str, policy: PolicyLike | None, *arrays: jax.Array) -> tuple[np.dtype, np.dtype]:
    """The compute and output dtypes of the policy. Without one, both are the arrays' common dtype."""
    if policy := resolve_policy(policy):
        check_compute_dtype(op, policy)
        return dtype(op, "the compute dtype", policy.compute_dtype), dtype(
            op, "the output dtype", policy.output_dtype
        )
    with jax.numpy_dtype_promotion("standard"):
        common = np.dtype(jnp.result_type(*arrays))
    return common, common


def dtype(op: str, name: str, value: Any) -> np.dtype:
    try:
        return np.dtype(jax.dtypes.canonicalize_dtype(value))
    except TypeError:
        raise TypeError(f"{op}: {name} must be a dtype such as jnp.bfloat16, not {value!r}.") from None


def floating_dtype(op: str, name: str, value: Any) -> np.dtype:
    if not is_floating(canonical := dtype(op, name, value)):
        raise TypeError(f"{op}: {name} must be a real floating dtype, not {canonical}.")
    return canonical


def is_floating(value: Any) -> bool:
    return bool(jnp.issubdtype(value, jnp.floating))


def is_inexact_leaf(leaf: Any) -> bool:
    if isinstance(leaf, float | complex):
        return True
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def softcap(op: str, value: Any) -> float | None:
    """A soft cap, which must be usable as a factor and as a divisor in f32."""
    cap = None if value is None else static_number(op, "softcap", value)
    if isinstance(value, bool) or (cap is not None and not 1e-30 <= cap <= 1e30):
        raise ValueError(
            f"{op}: softcap must be positive (1e-30 to 1e30), or None for no cap, not {value!r}."
        )
    return cap


def static_number(op: str, name: str, value: Any, least: float = -math.inf) -> float:
    try:
        if isinstance(value, str | bytes) or np.ndim(value):
            raise TypeError
        number = float(value)
    except TypeError:
        raise TypeError(
            f"{op}: {name} must be a Python number, known when the op is traced, not {reprlib.repr(value)}."
        ) from None
    if not math.isfinite(number) or number < least:
        allowed = "finite" if least == -math.inf else f"finite and at least {least:g}"
        raise ValueError(f"{op}: {name} must be {allowed}, not {value!r}.")
    return number


def static_integer(op: str, name: str, value: Any, least: float = -math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{op}: {name} must be a Python integer, known when the op is traced, not {reprlib.repr(value)}."
        ) from None
    if number < least:
        raise ValueError(f"{op}: {name} must be at least {least}, not {value!r}.")
    return number


def reciprocal(op: str, loss_scale: Any) -> jax.Array:
    """The f32 reciprocal of a loss scale object, a number or a scalar array."""
    value = getattr(loss_scale, "loss_scale", loss_scale)
    rule = f"{op}: loss_scale must be a loss scale, a real number or a scalar array"
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{rule}, not {type(value).__name__} {reprlib.repr(value)}.")
    value = jnp.asarray(float(value) if isinstance(value, int) else value)
    if value.ndim or jnp.iscomplexobj(value):
        raise ValueError(f"{rule}, but it is {describe(value)}.")
    inverse = 1 / value.astype(F32)
    # An infinite scale would turn every gradient into a zero that passes the check.
    return jnp.where(inverse == 0, jnp.nan, inverse)


def precision_for(op: str, value: Any, compute: np.dtype) -> Any:
    """The precision of a product. One of half-precision operands is exact, and is always summed in f32."""
    checked = _precision(op, value)
    return jax.lax.Precision.DEFAULT if compute in (BF16, F16) else checked


def _precision(op: str, value: Any) -> Any:
    """The precision that JAX would use now, made explicit so that a later scope cannot change it."""
    if value is None:
        value = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if value is None:
        return jax.lax.Precision.DEFAULT
    try:
        return _canonical_precision(tuple(value) if isinstance(value, list) else value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: precision must be one that lax.dot_general takes, not {value!r}.") from error


@functools.cache
def _canonical_precision(value: Any) -> Any:
    jax.eval_shape(lambda: jax.lax.dot_general(1.0, 1.0, (((), ()), ((), ())), value))
    return value


def factors(op: str, out_sharding: Any, **named: Any) -> list[jax.Array]:
    """A product's factors as arrays. If they have no mesh, they are placed on the mesh of `out_sharding`."""
    arrays = [array(op, name, value) for name, value in named.items()]
    named_mesh = isinstance(out_sharding, NamedSharding) and out_sharding.mesh.explicit_axes
    if named_mesh and sharding.mesh_of([jax.typeof(x) for x in arrays]).empty:
        return jax.sharding.reshard(arrays, NamedSharding(out_sharding.mesh, PartitionSpec()))
    return arrays


def partition_spec(op: str, out_sharding: Any, shape: Sequence[int], mesh: Any) -> PartitionSpec | None:
    """Checks `out_sharding` with JAX's own rules, and returns it with one entry for each axis."""
    if out_sharding is None:
        return None
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.make_jaxpr(lambda: jnp.zeros(shape, out_sharding=out_sharding))()
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{op}: out_sharding {out_sharding} does not fit a result of shape {tuple(shape)} on the "
            f"Explicit axes of {mesh}: {error}"
        ) from error
    return traced.out_avals[0].sharding.spec

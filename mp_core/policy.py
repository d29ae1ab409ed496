"""Policies: which dtype parameters are kept in, computed in and returned in."""

import dataclasses
import sys
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mp_core.loss_scale import is_loss_scale

__all__ = ["Policy", "cast_to_full", "cast_to_half", "get_policy", "half_dtype"]

T = TypeVar("T")

# A policy prints the first name of each dtype, and its grammar takes them all.
dtype_to_names: dict[Any, tuple[str, ...]] = {
    jnp.bfloat16: ("bf16", "bfloat16"),
    jnp.float16: ("f16", "float16", "fp16"),
    jnp.float32: ("full", "f32", "float32", "fp32"),
    jnp.float64: ("f64", "float64", "fp64"),
}
_DTYPES = {name: dtype for dtype, names in dtype_to_names.items() for name in names}
_DTYPE_HELP = "Use f16, bf16, f32, f64, half or full"
_ROLES = {
    "p": "param",
    "param": "param",
    "params": "param",
    "c": "compute",
    "compute": "compute",
    "o": "output",
    "output": "output",
}
_KERAS_NAMES = {"mixed_float16": "c=f16", "mixed_bfloat16": "c=bf16"}


@dataclasses.dataclass(frozen=True)
class Policy:
    """Three floating dtypes. However they are spelt, equal dtypes give equal policies with equal hashes.

    The casts convert the floating arrays of a pytree. They leave everything else alone, loss scales included.
    """

    param_dtype: Any
    compute_dtype: Any
    output_dtype: Any

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _scalar_type(field.name, getattr(self, field.name)))

    def cast_to_param(self, x: T) -> T:
        return cast_floating(x, self.param_dtype)

    def cast_to_compute(self, x: T) -> T:
        return cast_floating(x, self.compute_dtype)

    def cast_to_output(self, x: T) -> T:
        return cast_floating(x, self.output_dtype)

    def with_output_dtype(self, output_dtype: DTypeLike) -> Self:
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        return f"p={_name(self.param_dtype)},c={_name(self.compute_dtype)},o={_name(self.output_dtype)}"


def get_policy(policy_name: str | Policy) -> Policy:
    """Parses `"p=f32,c=bf16,o=f32"`, one dtype for all three (`"bf16"`), or a Keras name (`"mixed_float16"`).

    Parameters default to f32, compute follows parameters, and output follows compute. Case, spaces and a
    trailing comma don't matter. A policy is returned as it is.
    """
    if not isinstance(policy_name, str):
        return as_policy(policy_name)
    text = policy_name.lower()
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not parts:
        raise ValueError(f"The policy {policy_name!r} is empty. Write one such as 'c=bf16' or 'f32'.")
    if len(parts) == 1 and "=" not in text:
        if parts[0] in _KERAS_NAMES:
            return get_policy(_KERAS_NAMES[parts[0]])
        dtype = _parse_dtype(parts[0], f"policy {policy_name!r}")
        return Policy(dtype, dtype, dtype)

    dtypes: dict[str, Any] = {}
    for part in parts:
        key, equals, value = (piece.strip() for piece in part.partition("="))
        where = f"{part!r} of policy {policy_name!r}"
        if not equals:
            raise ValueError(f"No key in {where}. Write each part as key=dtype, as in 'p=f32,c=bf16'.")
        if key not in _ROLES:
            raise ValueError(f"Unknown key {key!r} in {where}. Use p (params), c (compute) or o (output).")
        if _ROLES[key] in dtypes:
            raise ValueError(f"The {_ROLES[key]} dtype is given twice, again in {where}. Keep one.")
        dtypes[_ROLES[key]] = _parse_dtype(value, where)
    param = dtypes.get("param", jnp.float32)
    compute = dtypes.get("compute", param)
    return Policy(param, compute, dtypes.get("output", compute))


def as_policy(value: Any) -> Policy:
    """`value` as a Policy: it may be one already, a string, or one of jmp's."""
    if isinstance(value, Policy):
        return value
    if isinstance(value, str):
        return get_policy(value)
    # Nobody can hold one of jmp's without having imported it.
    theirs: Any = getattr(sys.modules.get("jmp"), "Policy", Policy)
    if isinstance(value, theirs):
        return Policy(value.param_dtype, value.compute_dtype, value.output_dtype)
    raise TypeError(f"policy must be a Policy, a string such as 'c=bf16', or a jmp.Policy; got {value!r}.")


def half_dtype() -> Any:
    """bfloat16 if the default device is a TPU, else float16."""
    return jnp.bfloat16 if jax.local_devices()[0].platform == "tpu" else jnp.float16


def cast_to_half(tree: T) -> T:
    """Converts the floating arrays of `tree` to `half_dtype()`."""
    return cast_floating(tree, half_dtype())


def cast_to_full(tree: T) -> T:
    """Converts the floating arrays of `tree` to float32."""
    return cast_floating(tree, jnp.float32)


def cast_floating(tree: T, dtype: DTypeLike) -> T:
    """Converts the floating arrays of `tree`, except those in a loss scale, which must stay f32."""

    def cast(leaf: Any) -> Any:
        floating = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if floating else leaf

    return jax.tree.map(cast, tree, is_leaf=is_loss_scale)


def _parse_dtype(name: str, where: str) -> Any:
    if name == "half":
        return half_dtype()
    if name not in _DTYPES:
        raise ValueError(f"Unknown dtype {name!r} in {where}. {_DTYPE_HELP}.")
    return _DTYPES[name]


def _scalar_type(field: str, value: Any) -> Any:
    """`jnp.float16` and its like: they equal the matching `np.dtype`, but don't hash as it does."""
    if isinstance(value, str):
        return _parse_dtype(value.strip().lower(), f"Policy's {field}")
    # np.dtype alone would take None for float64, and an array for its dtype.
    if not isinstance(value, type | np.dtype):
        raise TypeError(f"Policy: {field} must be a dtype such as jnp.bfloat16, got {value!r}.")
    dtype = np.dtype(value)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"Policy: {field} must be a floating dtype such as jnp.bfloat16, got {dtype}.")
    return getattr(jnp, dtype.name, dtype.type)


def _name(dtype: Any) -> str:
    return dtype_to_names[dtype][0] if dtype in dtype_to_names else np.dtype(dtype).name

"""Mixed-precision policies: the dtypes used for parameters, computation and outputs."""

import dataclasses
import sys
from typing import Any, Literal, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mp_core.loss_scale import is_loss_scale

__all__ = ["Policy", "cast_to_full", "cast_to_half", "get_policy", "half_dtype"]

T = TypeVar("T")

# `get_policy` accepts all of these names, and `str(policy)` prints the first one for each dtype.
dtype_to_names: dict[Any, tuple[str, ...]] = {
    jnp.bfloat16: ("bf16", "bfloat16"),
    jnp.float16: ("f16", "float16", "fp16"),
    jnp.float32: ("full", "f32", "float32", "fp32"),
    jnp.float64: ("f64", "float64", "fp64"),
}
_DTYPES = {name: dtype for dtype, names in dtype_to_names.items() for name in names}
_DTYPE_HELP = "Use f16, bf16, f32, f64, half or full"
_DTYPE_FIELDS = ("param_dtype", "compute_dtype", "output_dtype")
_KEY_TO_FIELD = {
    "p": "param",
    "param": "param",
    "params": "param",
    "c": "compute",
    "compute": "compute",
    "o": "output",
    "output": "output",
}
_FP8_NAMES = ("fp8", "fp8_emulated")
_KERAS_NAMES = {"mixed_float16": "c=f16", "mixed_bfloat16": "c=bf16"}


@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes in which a model stores its parameters, computes, and returns its outputs.

    A policy is immutable and hashable, so it can be a static argument of `jax.jit`. Each dtype may be given
    as a JAX or NumPy dtype or by name, and equal dtypes give equal policies however they are spelled.

    The `cast_to_*` methods convert the real floating-point arrays of a pytree. All other leaves, including
    integer arrays, Python numbers and the arrays inside a loss scale, are returned unchanged.

    Args:
        param_dtype: The dtype in which parameters are stored.
        compute_dtype: The dtype to which operands are cast for computation.
        output_dtype: The dtype of results.
        matmul: "fp8" to run matrix products in fp8 where the chip can, or "fp8_emulated" to apply the same
            rounding on any device. The compute dtype must then be bf16. `get_policy("c=fp8")` sets both.

    Raises:
        TypeError: If an argument is neither a dtype nor a string.
        ValueError: If a dtype is not floating-point, or its name is unknown, or `matmul` is invalid.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> policy = mp.Policy(jnp.float32, jnp.bfloat16, jnp.float32)
        >>> policy == mp.get_policy("c=bf16,o=f32")
        True
    """

    param_dtype: DTypeLike
    compute_dtype: DTypeLike
    output_dtype: DTypeLike
    matmul: Literal["fp8", "fp8_emulated"] | None = None

    def __post_init__(self) -> None:
        for name in _DTYPE_FIELDS:
            object.__setattr__(self, name, _scalar_type(name, getattr(self, name)))
        if self.matmul not in (None, *_FP8_NAMES):
            raise ValueError(f"Policy: matmul must be None, 'fp8' or 'fp8_emulated', got {self.matmul!r}.")
        if self.matmul and self.compute_dtype != jnp.bfloat16:
            raise ValueError(
                f"Policy: fp8 products need the compute dtype bf16, got {_name(self.compute_dtype)}."
            )

    def cast_to_param(self, x: T) -> T:
        """Casts the floating-point arrays of a pytree to `param_dtype`.

        Args:
            x: An array or a pytree.

        Returns:
            A pytree with the same structure as `x`.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.get_policy("p=bf16").cast_to_param({"w": jnp.ones(2)})
            {'w': Array([1, 1], dtype=bfloat16)}
        """
        return cast_floating(x, self.param_dtype)

    def cast_to_compute(self, x: T) -> T:
        """Casts the floating-point arrays of a pytree to `compute_dtype`.

        Args:
            x: An array or a pytree.

        Returns:
            A pytree with the same structure as `x`.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.get_policy("c=f16").cast_to_compute((jnp.ones(2), jnp.arange(2)))
            (Array([1., 1.], dtype=float16), Array([0, 1], dtype=int32))
        """
        return cast_floating(x, self.compute_dtype)

    def cast_to_output(self, x: T) -> T:
        """Casts the floating-point arrays of a pytree to `output_dtype`.

        Args:
            x: An array or a pytree.

        Returns:
            A pytree with the same structure as `x`.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.get_policy("c=f16,o=f32").cast_to_output(jnp.ones(2, jnp.float16))
            Array([1., 1.], dtype=float32)
        """
        return cast_floating(x, self.output_dtype)

    def with_output_dtype(self, output_dtype: DTypeLike) -> Self:
        """Returns a copy of this policy with another output dtype.

        Args:
            output_dtype: A floating-point dtype or its name.

        Returns:
            The new policy.

        Raises:
            TypeError: If `output_dtype` is neither a dtype nor a string.
            ValueError: If it is not floating-point, or its name is unknown.

        Example:
            >>> import mp_core as mp
            >>> print(mp.get_policy("bf16").with_output_dtype("f16"))
            p=bf16,c=bf16,o=f16
        """
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        compute = self.matmul or _name(self.compute_dtype)
        return f"p={_name(self.param_dtype)},c={compute},o={_name(self.output_dtype)}"

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.name != "matmul" or self.matmul]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8Refused(Policy):
    """The bf16 policy that `autocast` gives a product in place of an fp8 one, and its reason."""

    reason: str


class JmpPolicy(Protocol):
    """Describes `jmp.Policy` to type checkers, so that jmp doesn't have to be installed."""

    @property
    def param_dtype(self) -> Any: ...

    @property
    def compute_dtype(self) -> Any: ...

    @property
    def output_dtype(self) -> Any: ...


PolicyLike: TypeAlias = Policy | str | JmpPolicy
"""Anything accepted as a policy: a `Policy`, a string such as `"c=bf16"`, or a `jmp.Policy`."""


def get_policy(policy_name: PolicyLike) -> Policy:
    """Parses a policy from a string.

    The string is a list of `key=dtype` parts such as `"p=f32,c=bf16,o=f32"`, a single dtype that is used for
    all three (`"bf16"`), or a Keras policy name (`"mixed_float16"` or `"mixed_bfloat16"`). The keys stand for
    parameters, compute and output. The parameter dtype defaults to float32, the compute dtype to the
    parameter dtype, and the output dtype to the compute dtype. Case, spaces and a trailing comma are ignored.

    `"c=fp8"` and `"c=fp8_emulated"` are `"c=bf16"` with fp8 matrix products.

    Args:
        policy_name: The string to parse. A `Policy` is returned unchanged, and a `jmp.Policy` is converted.

    Returns:
        The policy.

    Raises:
        TypeError: If `policy_name` is neither a string nor a policy.
        ValueError: If the string is empty, has an unknown key or dtype, or gives a key twice.

    Example:
        >>> import mp_core as mp
        >>> print(mp.get_policy("c=bf16"))
        p=full,c=bf16,o=bf16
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
    matmul: Any = None
    for part in parts:
        key, equals, value = (piece.strip() for piece in part.partition("="))
        where = f"{part!r} of policy {policy_name!r}"
        if not equals:
            raise ValueError(f"No key in {where}. Write each part as key=dtype, as in 'p=f32,c=bf16'.")
        if key not in _KEY_TO_FIELD:
            raise ValueError(f"Unknown key {key!r} in {where}. Use p (params), c (compute) or o (output).")
        if _KEY_TO_FIELD[key] in dtypes:
            raise ValueError(f"The {_KEY_TO_FIELD[key]} dtype is given twice, again in {where}. Keep one.")
        if _KEY_TO_FIELD[key] == "compute" and value in _FP8_NAMES:
            matmul, value = value, "bf16"
        dtypes[_KEY_TO_FIELD[key]] = _parse_dtype(value, where)
    param = dtypes.get("param", jnp.float32)
    compute = dtypes.get("compute", param)
    return Policy(param, compute, dtypes.get("output", compute), matmul)


def as_policy(value: PolicyLike) -> Policy:
    """Converts a string or a `jmp.Policy` to a `Policy`. A `Policy` is returned unchanged."""
    if isinstance(value, Policy):
        return value
    if isinstance(value, str):
        return get_policy(value)
    # jmp is not a dependency. If `value` is a `jmp.Policy`, the caller has already imported jmp.
    jmp_policy: Any = getattr(sys.modules.get("jmp"), "Policy", Policy)
    if isinstance(value, jmp_policy):
        return Policy(value.param_dtype, value.compute_dtype, value.output_dtype)
    raise TypeError(f"policy must be a Policy, a string such as 'c=bf16', or a jmp.Policy; got {value!r}.")


def half_dtype() -> DTypeLike:
    """Returns the conventional half-precision dtype for the default device.

    Returns:
        `jnp.bfloat16` if the default device is a TPU, and `jnp.float16` otherwise.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> jnp.dtype(mp.half_dtype()).itemsize
        2
    """
    return jnp.bfloat16 if jax.local_devices()[0].platform == "tpu" else jnp.float16


def cast_to_half(tree: T) -> T:
    """Casts the floating-point arrays of a pytree to `half_dtype()`.

    Args:
        tree: An array or a pytree. Other leaves, and the arrays inside a loss scale, are not changed.

    Returns:
        A pytree with the same structure as `tree`.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> mp.cast_to_half({"w": jnp.ones(2)})["w"].dtype == mp.half_dtype()
        True
    """
    return cast_floating(tree, half_dtype())


def cast_to_full(tree: T) -> T:
    """Casts the floating-point arrays of a pytree to float32.

    Args:
        tree: An array or a pytree. Other leaves are not changed.

    Returns:
        A pytree with the same structure as `tree`.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> mp.cast_to_full({"w": jnp.ones(2, jnp.bfloat16)})
        {'w': Array([1., 1.], dtype=float32)}
    """
    return cast_floating(tree, jnp.float32)


def cast_floating(tree: T, dtype: DTypeLike) -> T:
    """Casts the floating-point arrays of `tree`, except those in a loss scale, which must stay f32."""

    def cast(leaf: Any) -> Any:
        floating = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if floating else leaf

    return jax.tree.map(cast, tree, is_leaf=is_loss_scale)


def _parse_dtype(name: str, where: str) -> Any:
    if name == "half":
        return half_dtype()
    if name in _FP8_NAMES:
        raise ValueError(
            f"{name!r} in {where} is not a storage dtype. It applies to products: write 'c={name}'."
        )
    if name not in _DTYPES:
        raise ValueError(f"Unknown dtype {name!r} in {where}. {_DTYPE_HELP}.")
    return _DTYPES[name]


def _scalar_type(field: str, value: Any) -> Any:
    """Normalises a dtype to a scalar type such as `jnp.float16`.

    A scalar type compares equal to the matching `np.dtype` but hashes differently, so a policy stores only
    one of the two.
    """
    if isinstance(value, str):
        return _parse_dtype(value.strip().lower(), f"Policy's {field}")
    # Without this check, `np.dtype` would turn None into float64 and an array into its dtype.
    if not isinstance(value, type | np.dtype):
        raise TypeError(f"Policy: {field} must be a dtype such as jnp.bfloat16, got {value!r}.")
    dtype = np.dtype(value)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"Policy: {field} must be a floating dtype such as jnp.bfloat16, got {dtype}.")
    return getattr(jnp, dtype.name, dtype.type)


def _name(dtype: Any) -> str:
    return dtype_to_names[dtype][0] if dtype in dtype_to_names else np.dtype(dtype).name

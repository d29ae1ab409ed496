"""Dtypes and size arithmetic that ops and kernels share."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

F16 = np.dtype(jnp.float16)
BF16 = np.dtype(jnp.bfloat16)
F32 = np.dtype(jnp.float32)


def widened(dtype: DTypeLike) -> np.dtype:
    """The dtype that sums are kept in: f32, unless `dtype` is wider or complex."""
    dtype = np.dtype(dtype)
    return F32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def without_half(dtype: np.dtype) -> np.dtype:
    return F32 if dtype in (BF16, F16) else dtype


def cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts to `dtype`. From complex to real it takes the real part, as a real factor's gradient needs."""
    drops = jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating)
    return (x.real if drops else x).astype(dtype)


def rounded_product(x: jax.Array, factor: float) -> jax.Array:
    """`x * factor`, for values from which a softmax will subtract their maximum.

    The compiler would fuse the multiplication with that subtraction and skip the rounding between them. The
    maximum is rounded, so large values would then miss it by a lot. Any op in between prevents that.
    """
    return jnp.maximum(x * factor, jnp.finfo(x.dtype).min)


def result(shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A kernel's result type. Inside `shard_map`, Pallas requires it to declare its varying axes: none."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype, manual_axis_type=jax.sharding.ManualAxisType())


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple

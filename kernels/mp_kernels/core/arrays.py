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


def result(shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A kernel's result type. Inside `shard_map`, Pallas requires it to declare its varying axes: none."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype, manual_axis_type=jax.sharding.ManualAxisType())


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple

"""What a kernel module provides, and the few helpers that all of them share."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mp_kernels.chips import Chip

F16 = np.dtype(jnp.float16)
BF16 = np.dtype(jnp.bfloat16)
F32 = np.dtype(jnp.float32)


class Kernels(Protocol):
    """The module `mp_kernels.<family>.<backend>`.

    A problem is one of the frozen values in the family's `problem.py`: an op on one device, with its
    axes merged into the few that a kernel sees. Before a module is asked anything, `dispatch` has dealt with
    what holds for the whole backend: the chip, the JAX version, dtypes, empty arrays and sheer size.
    """

    def refusal(self, problem: Any, chip: Chip) -> str | None:
        """Why this kernel can't take the problem, as the end of "backend 'x' ..."; None if it can."""

    def candidates(self, problem: Any, chip: Chip) -> Sequence[Any]:
        """Tile configs that compile on the chip: the heuristic's choice first, then others worth timing.

        Each is a frozen dataclass of ints and bools, so that the tuning cache can store it.
        """

    def run(self, problem: Any, tiles: Any, *arrays: jax.Array, interpret: Any) -> Sequence[jax.Array]:
        """The kernel. `interpret` is a bool, or in tests the parameters of a checking interpreter."""


def widened(dtype: DTypeLike) -> np.dtype:
    """The dtype that sums are kept in: f32, unless `dtype` is wider or complex."""
    dtype = np.dtype(dtype)
    return F32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def result(shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """A kernel's result type. Inside `shard_map`, Pallas wants it said that nothing varies."""
    return jax.ShapeDtypeStruct(tuple(shape), dtype, manual_axis_type=jax.sharding.ManualAxisType())


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple

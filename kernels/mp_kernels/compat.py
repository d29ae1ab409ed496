"""What is private in JAX, or differs between its versions."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__)
# A CPU loop that slices a bf16 array first makes an f32 copy of all of it.
CPU_LOOPS_WIDEN_BF16 = JAX_VERSION < (0, 11)
# On the CPU, bf16 × bf16 = f32 raises UNIMPLEMENTED at run time once XLA has folded a transpose into it.
CPU_FAILS_ON_MIXED_DOTS = JAX_VERSION < (0, 12)
# In Mosaic GPU, `ref[...] = values` refuses vectors of eight f32 and narrow rows; `plgpu.store` takes them.
MOSAIC_GPU_NEEDS_STORE = JAX_VERSION >= (0, 12)


def require_devices_for_lowering(primitive: Primitive) -> None:
    """Have JAX tell this primitive's lowering rule the real devices, as `custom_partitioning` needs."""
    prim_requires_devices_during_lowering.add(primitive)


def jit_for_primitive(apply: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Jits a primitive's eager call. Unmarked, `jax.debug_nans` would run it again without end."""
    apply.__name__ = apply.__qualname__ = name
    apply._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(apply)


def is_donated(value: Any) -> bool:
    """Whether an MLIR value is an argument that the caller of the whole program has donated."""
    function = getattr(value.owner, "owner", None)  # an argument's owner is a block, whose owner is an op
    if function is None or not hasattr(value, "arg_number") or "arg_attrs" not in function.attributes:
        return False
    attributes = function.attributes["arg_attrs"][value.arg_number]
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes

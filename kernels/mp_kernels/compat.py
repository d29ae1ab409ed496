"""What is private in JAX, or differs between its versions."""

from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__)
# A CPU loop that updates a slice of a bf16 array converts all of it to f32 and back on every step.
CPU_LOOPS_WIDEN_BF16 = JAX_VERSION < (0, 11)
# The CPU's GEMM rounds its f32 sums to bf16 as it writes them. Before, asking for f32 was the faster way.
CPU_GEMM_WRITES_BF16 = JAX_VERSION >= (0, 11)


def require_devices_for_lowering(primitive: Primitive) -> None:
    """Have JAX tell this primitive's lowering rule the real devices, as `custom_partitioning` needs."""
    prim_requires_devices_during_lowering.add(primitive)


def is_donated(value: Any) -> bool:
    """Whether an MLIR value is an argument that the caller of the whole program has donated."""
    function = getattr(value.owner, "owner", None)  # an argument's owner is a block, whose owner is an op
    if function is None or not hasattr(value, "arg_number") or "arg_attrs" not in function.attributes:
        return False
    attributes = function.attributes["arg_attrs"][value.arg_number]
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes

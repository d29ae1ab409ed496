"""Everything that is private in JAX, or that differs between its versions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

try:
    from jax._src.dispatch import prim_requires_devices_during_lowering as _needs_devices
except ImportError:
    _needs_devices = None  # type: ignore[assignment]
try:
    from jax._src.cudnn import fused_attention_stablehlo as _cudnn
except ImportError:
    _cudnn = None  # type: ignore[assignment]

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__)
HAS_PALLAS_TRITON = JAX_VERSION < (0, 12, 2)
# Without this private switch, kernels cannot run under Auto mesh axes. Everything else still works.
CAN_REQUIRE_DEVICES = _needs_devices is not None
# Without these private names, attention runs in jnp.
HAS_CUDNN_ATTENTION = all(
    hasattr(_cudnn, name)
    for name in ("MaskType", "_dot_product_attention_fwd_impl", "_dot_product_attention_bwd_impl")
)
# A CPU loop that slices a bf16 array first makes an f32 copy of all of it.
CPU_LOOPS_WIDEN_BF16 = JAX_VERSION < (0, 11)
# On the CPU, bf16 × bf16 = f32 raises UNIMPLEMENTED at run time once XLA has folded a transpose into it.
CPU_FAILS_ON_MIXED_DOTS = JAX_VERSION < (0, 12)
# A GPU GEMM can add an f32 bias that was computed in the program. Before, the bias had to be an argument.
GEMM_FUSES_COMPUTED_BIAS = JAX_VERSION >= (0, 12)
# In Mosaic GPU, `ref[...] = values` refuses vectors of eight f32 and narrow rows; `plgpu.store` takes them.
MOSAIC_GPU_NEEDS_STORE = JAX_VERSION >= (0, 12)

_HALF_DTYPES = {"bf16": np.dtype(jnp.bfloat16), "f16": np.dtype(jnp.float16)}


def require_devices_for_lowering(primitive: Primitive) -> None:
    """Has JAX pass the real devices to this primitive's lowering rule, as `custom_partitioning` needs."""
    if CAN_REQUIRE_DEVICES:
        _needs_devices.add(primitive)


def lowering_devices(ctx: Any) -> Sequence[Any]:
    """The devices that the program being lowered may run on, this process's first. There may be none."""
    devices = getattr(ctx.module_context.axis_context, "device_assignment", None)
    if not devices:
        client = getattr(ctx.module_context, "backend", None)
        devices = client.devices() if client is not None else []
    return sorted(devices, key=lambda device: device.process_index != jax.process_index())


def is_exporting(ctx: Any) -> bool:
    """Whether the program is being lowered by `jax.export`."""
    return bool(ctx.module_context.lowering_parameters.for_export)


def jit_for_primitive(apply: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Jits a primitive's eager call. Without the marker, `jax.debug_nans` would rerun it forever."""
    apply.__name__ = apply.__qualname__ = name
    apply._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(apply)


def cudnn_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    scale: float,
    bias: jax.Array | None = None,
    lengths: Sequence[jax.Array] | None = None,
    is_causal: bool = False,
    window: int | None = None,
    saved: Sequence[jax.Array] | None = None,
) -> Sequence[jax.Array]:
    """Returns cuDNN's output and log-sum-exp, or given `saved = (logsumexp, y, dy)`, the three gradients.

    The public `jax.nn.dot_product_attention` would not do. It asks this machine for a GPU instead of asking
    the target, always uses `custom_partitioning`, and offers no backward pass without its forward pass.
    """
    unused = jnp.zeros(0, query.dtype)
    masks = "_".join(["PADDING"] * (lengths is not None) + ["CAUSAL"] * is_causal)
    operands = query, key, value, unused if bias is None else bias, *(lengths or [unused] * 2), *[unused] * 4
    options: dict[str, Any] = {
        "scale": scale,
        "seed": 42,  # JAX's default. Without dropout it is not used.
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),
        "mask_type": _cudnn.MaskType[masks or "NO_MASK"],
        "layout": 0,
        "sliding_window_length": window,
    }
    if "score_mod" in inspect.signature(_cudnn._dot_product_attention_fwd_impl).parameters:
        options |= {"score_mod": None, "score_mod_args": ()}
    if saved is None:
        return _cudnn._dot_product_attention_fwd_impl(*operands, **options, is_training=True)  # type: ignore[misc]
    return _cudnn._dot_product_attention_bwd_impl(*operands, *saved, **options)


def is_donated(value: Any) -> bool:
    """Whether an MLIR value is an argument that the caller of the whole program has donated."""
    function = getattr(value.owner, "owner", None)  # An argument belongs to a block, and that to a function.
    if function is None or not hasattr(value, "arg_number") or "arg_attrs" not in function.attributes:
        return False
    attributes = function.attributes["arg_attrs"][value.arg_number]
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes


def before_widening(value: Any) -> tuple[Any, np.dtype] | None:
    """If an MLIR value is a cast from half precision to f32, returns the cast's operand and its dtype."""
    if getattr(value.owner, "name", None) != "stablehlo.convert" or str(value.type.element_type) != "f32":
        return None
    (source,) = value.owner.operands
    dtype = _HALF_DTYPES.get(str(source.type.element_type))
    return None if dtype is None else (source, dtype)

"""Everything that is private in JAX, or that differs between its versions.

tests/mp_kernels/test_compat.py fails when JAX changes one of the private names. For users, the feature that
needs the name then says that it is unavailable.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

try:
    from jax._src.core import extend_axis_env_nd as _with_axis_names
    from jax._src.interpreters.mlir import build_mlir_module_helper as _build_module
    from jax._src.interpreters.partial_eval import lower_jaxpr2 as _expanded
    from jax._src.xla_bridge import register_plugin_callbacks as _for_each_plugin
    from jaxlib.xla_client import HloSharding, OpSharding, register_custom_call_partitioner
except ImportError:
    _build_module = None  # type: ignore[assignment]
try:
    from jax._src.cudnn import fused_attention_stablehlo as _cudnn
except ImportError:
    _cudnn = None  # type: ignore[assignment]

JAX_VERSION: tuple[int, ...] = tuple(jax.__version_info__)
HAS_PALLAS_TRITON = JAX_VERSION < (0, 12, 2)
# Without these private names, GPU kernels cannot run under Auto mesh axes. Everything else still works.
HAS_PARTITIONER = _build_module is not None
# A CPU loop that slices a bf16 array first makes an f32 copy of all of it.
CPU_LOOPS_WIDEN_BF16 = JAX_VERSION < (0, 11)
# On the CPU, bf16 × bf16 = f32 raises UNIMPLEMENTED at run time once XLA has folded a transpose into it.
CPU_FAILS_ON_MIXED_DOTS = JAX_VERSION < (0, 12)
# A GPU GEMM can add an f32 bias that was computed in the program. Before, the bias had to be an argument.
GEMM_FUSES_COMPUTED_BIAS = JAX_VERSION >= (0, 12)
# In Mosaic GPU, `ref[...] = values` refuses vectors of eight f32 and narrow rows; `plgpu.store` takes them.
MOSAIC_GPU_NEEDS_STORE = JAX_VERSION >= (0, 12)

_HALF_DTYPES = {"bf16": np.dtype(jnp.bfloat16), "f16": np.dtype(jnp.float16)}

# The parameters of JAX's calls to cuDNN. They are passed by name, so that their order does not matter.
_CUDNN_UNUSED = ("q_offsets", "kv_offsets", "page_table_k", "page_table_v")
_CUDNN_OPERANDS = ("query", "key", "value", "bias", "q_seqlen", "kv_seqlen", *_CUDNN_UNUSED)
_CUDNN_SAVED = ("activation", "fwd_output", "grad_output")
_CUDNN_OPTIONS = (
    "scale",
    "seed",
    "dropout_rate",
    "variadic_args",
    "mask_type",
    "layout",
    "sliding_window_length",
)
_CUDNN_NO_SCORE_MOD = {"score_mod": None, "score_mod_args": ()} if JAX_VERSION >= (0, 12) else {}


def _has_cudnn_attention(module: Any) -> bool:
    """Whether JAX's private cuDNN module has all the names that we use, with just the parameters we know."""

    def takes(name: str, *own: str) -> bool:
        known = {*_CUDNN_OPERANDS, *_CUDNN_OPTIONS, *_CUDNN_NO_SCORE_MOD, *own}
        return hasattr(module, name) and set(inspect.signature(getattr(module, name)).parameters) == known

    masks = ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL")
    return (
        takes("_dot_product_attention_fwd_impl", "is_training")
        and takes("_dot_product_attention_bwd_impl", *_CUDNN_SAVED)
        and all(hasattr(getattr(module, "MaskType", None), name) for name in masks)
        and hasattr(getattr(module, "AttentionLayout", None), "BTNH")
        and hasattr(module, "check_cudnn_version")
    )


HAS_CUDNN_ATTENTION = _has_cudnn_attention(_cudnn)


def warn_unavailable(feature: str, consequence: str) -> None:
    warnings.warn(
        f"{feature} is unavailable, because JAX {jax.__version__} has changed a private name that it needs. "
        f"{consequence}. Upgrade mp-kernels, or use an older JAX.",
        stacklevel=2,
    )


def uses_shardy() -> bool:
    """False if the user has switched to XLA's older partitioner, GSPMD."""
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def register_partitioner(target: str, partition: Callable[..., tuple[bytes, Any, Any]]) -> None:
    """Has XLA call `partition(backend_config, operands, results)` for each custom call to `target`.

    Each operand and result is a pair of a type and an `HloSharding`. `partition` returns the module for one
    device, the operands' shardings and the results' shardings.
    """

    def pairs(shapes: Any, shardings: Any) -> list[tuple[Any, Any]]:
        avals = [jax.core.ShapedArray(shape.dimensions(), shape.numpy_dtype()) for shape in shapes]
        return list(zip(avals, map(HloSharding.v3_to_v2_sharding, shardings), strict=True))

    def callback(shapes: Any, shardings: Any, result: Any, sharding: Any, config: bytes) -> Any:
        is_tuple = result.is_tuple()
        results = (result.tuple_shapes(), sharding.tuple_elements()) if is_tuple else ([result], [sharding])
        module, taken, given = partition(config.decode(), pairs(shapes, shardings), pairs(*results))
        return module, taken, HloSharding.tuple_sharding(result, given) if is_tuple else given[0]

    # Only GSPMD calls the first and the last function.
    register = functools.partial(
        register_custom_call_partitioner, target, lambda sharding, *_: sharding, callback, lambda *_: None
    )
    register()
    _for_each_plugin(register)


def tiled_sharding(tiles: Sequence[int], mesh_sizes: Sequence[int], order: Sequence[int]) -> Any:
    """The `HloSharding` that deals out a transposed mesh to the tiles. Its last axes may hold copies."""
    if math.prod(tiles) == 1:
        return HloSharding.replicate()
    copies = math.prod(mesh_sizes) // math.prod(tiles)
    if copies == 1:
        return HloSharding.iota_tile(tiles, mesh_sizes, order)
    return HloSharding.iota_tile([*tiles, copies], mesh_sizes, order, [OpSharding.Type.REPLICATED])


def module_for_one_device(fn: Callable[..., Any], avals: Sequence[Any], mesh: Any, platform: str) -> bytes:
    """Lowers `fn` as the body of a `shard_map` over all axes of `mesh`, to a module of its own."""
    with jax.sharding.use_abstract_mesh(mesh), _with_axis_names(mesh.shape.items()):
        jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals))
        # Some functions of jnp, such as `frexp`, are traced to primitives that must be expanded first.
        jaxpr = _expanded(jaxpr) if jaxpr.jaxpr.is_high else jaxpr
        context = mlir.SPMDAxisContext(mesh, frozenset(mesh.axis_names))
        module = _build_module(
            jaxpr, name="on_device", platforms=[platform], backend=None, axis_context=context
        )
    return bytes(mlir.module_to_bytecode(module))


def _lowering_field(ctx: Any, path: str, feature: str, consequence: str) -> Any:
    """An undocumented field of the module that is being lowered, or None and a warning if it is gone."""
    value = ctx.module_context
    for name in path.split("."):
        if not hasattr(value, name):
            warn_unavailable(feature, consequence)
            return None
        value = getattr(value, name)
    return value


def _is_in_shard_map(ctx: Any) -> bool:
    return isinstance(getattr(ctx.module_context, "axis_context", None), getattr(mlir, "SPMDAxisContext", ()))


def lowering_platforms(ctx: Any) -> Sequence[str]:
    """The platforms that a lowering rule is called for. There are none if JAX no longer says."""
    loss = "Recognizing a program's platform", "Ops run in jnp"
    return getattr(ctx, "platforms", None) or _lowering_field(ctx, "platforms", *loss) or ()


def lowering_devices(ctx: Any) -> Sequence[Any]:
    """The devices that the program being lowered may run on, this process's first. There may be none."""
    loss = "Recognizing the chip from its device", "Ops run in jnp unless a mesh names the chip"
    devices = None if _is_in_shard_map(ctx) else _lowering_field(ctx, "axis_context.device_assignment", *loss)
    if not devices:
        client = _lowering_field(ctx, "backend", *loss)
        devices = client.devices() if client is not None else []
    return sorted(devices, key=lambda device: device.process_index != jax.process_index())


def device_count(ctx: Any) -> int | None:
    """The number of devices of the program being lowered. It is unknown inside a `shard_map`."""
    loss = "Counting a program's devices", "Ops outside a mesh run in jnp"
    return None if _is_in_shard_map(ctx) else _lowering_field(ctx, "axis_context.num_devices", *loss)


def is_exporting(ctx: Any) -> bool:
    """Whether the program is being lowered by `jax.export`."""
    loss = "Recognizing jax.export", "Export under mp.use_backend('jnp') to keep kernels out of the program"
    return bool(_lowering_field(ctx, "lowering_parameters.for_export", *loss))


def cudnn_version() -> tuple[int, int, int] | None:
    """The version of this machine's cuDNN, or None if it has none."""
    try:
        number = _cudnn.check_cudnn_version()
    except RuntimeError:  # This is how JAX answers that the library is not installed.
        return None
    return number // 10_000, number // 100 % 100, number % 100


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
    arguments: dict[str, Any] = {
        **dict(zip(_CUDNN_OPERANDS, operands, strict=True)),
        **_CUDNN_NO_SCORE_MOD,
        "scale": scale,
        "seed": 42,  # JAX's default. Without dropout it is not used.
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),
        "mask_type": _cudnn.MaskType[masks or "NO_MASK"],
        "layout": _cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if saved is None:
        return _cudnn._dot_product_attention_fwd_impl(**arguments, is_training=True)
    return _cudnn._dot_product_attention_bwd_impl(**arguments, **dict(zip(_CUDNN_SAVED, saved, strict=True)))


def _argument_attributes(value: Any) -> Any:
    function = getattr(value.owner, "owner", None)  # An argument belongs to a block, and that to a function.
    if function is None or not hasattr(value, "arg_number") or "arg_attrs" not in function.attributes:
        return {}
    return function.attributes["arg_attrs"][value.arg_number]


def is_donated(value: Any) -> bool:
    """Whether an MLIR value is an argument that the caller of the whole program has donated."""
    attributes = _argument_attributes(value)
    return "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes


def stated_sharding(value: Any) -> tuple[dict[str, int], tuple[tuple[str, ...], ...]] | None:
    """The mesh and the spec of an MLIR value that is a sharded argument, a constraint, or a cast of one."""
    while getattr(value.owner, "name", None) == "stablehlo.convert":
        (value,) = value.owner.operands
    if getattr(value.owner, "name", None) == "sdy.sharding_constraint":
        stated = sdy.TensorShardingAttr(value.owner.attributes["sharding"])
    elif "sdy.sharding" in (attributes := _argument_attributes(value)):
        stated = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    else:
        return None
    dimensions = [sdy.DimensionShardingAttr(each) for each in stated.dimension_shardings]
    if not sdy.MeshAttr.isinstance(stated.mesh_or_ref) or not all(each.is_closed for each in dimensions):
        return None
    mesh = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(stated.mesh_or_ref).axes)}
    return mesh, tuple(tuple(sdy.AxisRefAttr(axis).name for axis in each.axes) for each in dimensions)


def before_widening(value: Any) -> tuple[Any, np.dtype] | None:
    """If an MLIR value is a cast from half precision to f32, returns the cast's operand and its dtype."""
    if getattr(value.owner, "name", None) != "stablehlo.convert" or str(value.type.element_type) != "f32":
        return None
    (source,) = value.owner.operands
    dtype = _HALF_DTYPES.get(str(source.type.element_type))
    return None if dtype is None else (source, dtype)

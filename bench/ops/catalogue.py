"""The cases: each op at shapes from real models, a training step, compile times, and the ceilings."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mp_core as mp
from bench import model
from bench.ops import rivals
from bench.ops.case import Case

KERNEL_BACKENDS = ("triton", "mosaic_gpu", "mosaic_tpu")
_DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
# Three times the bounds of docs/numerics.md, since plain jnp and the rivals round more often than once.
_TOLERANCES = {"bf16": 9e-3, "f16": 1.2e-3, "f32": 3e-5}
# Gradients that have passed through several layers of bf16.
_MODEL_TOLERANCE = 0.1
_MODEL_POLICY = "c=bf16"
_EPS = 1e-6
# Small, since PyTorch unscales in place again and again, and must not reach subnormal numbers.
_LOSS_SCALE = 1.25


@dataclasses.dataclass(frozen=True)
class _Sizes:
    copy: int  # f32 elements
    gemm: int
    norms: Sequence[tuple[str, int, int]]  # dtype, rows, width
    add_norms: Sequence[tuple[str, int, int]]
    matmuls: Sequence[tuple[str, int, int, int]]  # dtype, m, n, k
    linears: Sequence[tuple[str, int, int, int]]
    large_leaf: tuple[int, int]
    step: tuple[model.Config, tuple[int, int]]  # with its batch and length


def _sizes(platform: str, quick: bool) -> _Sizes:
    """Widths are those of SmolLM2-135M (576), and of Llama 3 1B (2048), 8B (4096), 70B (8192) and 405B."""
    if platform == "cpu":
        sizes = _Sizes(
            copy=2**25,
            gemm=2048,
            norms=[("bf16", 4096, 4096), ("f16", 4096, 4096), ("bf16", 8192, 576), ("bf16", 512, 16384)],
            add_norms=[("bf16", 2048, 4096)],
            matmuls=[("bf16", 1024, 1024, 1024), ("bf16", 8, 4096, 4096)],
            linears=[("bf16", 1024, 1536, 576)],
            large_leaf=(1024, 2048),
            step=(model.Config(width=256, layers=2, heads=4, hidden=768), (8, 128)),
        )
        more: dict[str, list[Any]] = {
            "norms": [("f32", 4096, 4096), ("bf16", 8192, 2048), ("bf16", 2048, 8192)],
            "add_norms": [("f16", 2048, 4096), ("bf16", 8192, 576), ("bf16", 512, 16384)],
            "matmuls": [("f16", 1024, 1024, 1024), ("bf16", 2048, 2048, 2048), ("bf16", 4096, 1536, 576)],
            "linears": [("f16", 1024, 1536, 576), ("bf16", 8, 14336, 4096)],
        }
    else:
        sizes = _Sizes(
            copy=2**27,
            gemm=8192,
            norms=[("bf16", 16384, 4096), ("bf16", 65536, 576), ("bf16", 4096, 16384)],
            add_norms=[("bf16", 16384, 4096)],
            matmuls=[("bf16", 4096, 4096, 4096), ("bf16", 8, 14336, 4096), ("bf16", 8192, 8192, 8192)],
            linears=[("bf16", 4096, 4096, 4096)],
            large_leaf=(4096, 4096),
            step=(model.Config(width=2048, layers=2, heads=16, hidden=8192), (16, 512)),
        )
        more = {
            "norms": [
                ("f16", 16384, 4096),
                ("f32", 16384, 4096),
                ("bf16", 32768, 2048),
                ("bf16", 8192, 8192),
            ],
            "add_norms": [("f16", 16384, 4096), ("bf16", 65536, 576), ("bf16", 4096, 16384)],
            "matmuls": [
                ("f16", 4096, 4096, 4096),
                ("bf16", 128, 14336, 4096),
                ("bf16", 16384, 1536, 576),
                ("bf16", 8192, 14336, 4096),
                ("bf16", 4096, 50257, 768),
            ],
            "linears": [("f16", 4096, 4096, 4096), ("bf16", 8, 14336, 4096), ("bf16", 8192, 14336, 4096)],
        }
    if quick:
        return sizes
    extended: dict[str, Any] = {name: [*getattr(sizes, name), *extra] for name, extra in more.items()}
    return dataclasses.replace(sizes, **extended)


def cases(platform: str, quick: bool) -> list[Case]:
    """The slowest to compile come last, so that a run that is short of time loses the least."""
    sizes, backends = _sizes(platform, quick), ("auto", *native_backends())
    trees: dict[str, Sequence[Sequence[int]]] = {
        "8-large": [sizes.large_leaf] * 8,
        "1000-small": _small_leaves(1000),
    }
    return [
        *_ceilings(platform, sizes),
        *(case for shape in sizes.norms for case in _norm_cases("rms_norm", backends, *shape)),
        *(case for shape in sizes.add_norms for case in _norm_cases("add_rms_norm", backends, *shape)),
        *(case for shape in sizes.matmuls for case in _product_cases("matmul", backends, *shape)),
        *(case for shape in sizes.linears for case in _product_cases("linear", backends, *shape)),
        *(_unscale_case(backends, label, shapes) for label, shapes in trees.items()),
        _step_case(backends, *sizes.step),
        *(_stats_case(backends, label, shapes) for label, shapes in trees.items()),
        *_compile_cases(),
    ]


def native_backends(target: str | None = None) -> list[str]:
    """The kernel backends that a chip, by default this one, runs compiled. Nothing here is interpreted."""

    def runs(backend: str) -> bool:
        with mp.use_backend(backend):
            return (
                mp.explain(lambda x: mp.rms_norm(x), _shaped("bf16", 1024, 1024), target=target)
                .rows[0]
                .backend
                == backend
            )

    return [backend for backend in KERNEL_BACKENDS if runs(backend)]


def _shaped(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, _DTYPES[dtype])


def _bytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


def _in_f32(function: Callable[..., Any]) -> Callable[..., Any]:
    @jax.jit
    def reference(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*mp.cast_to_full(args))

    return reference


def _ceilings(platform: str, sizes: _Sizes) -> Iterator[Case]:
    x = _shaped("f32", sizes.copy)
    # Negated, since XLA may hand a mere copy to another engine. On a CPU it is done in place: the first touch
    # of a new result's pages takes several times as long as the copy.
    yield Case(
        "ceiling-copy",
        (x,),
        {"XLA": jnp.negative},
        reference=lambda x: -x,
        bytes=2 * _bytes(x),
        kind="ceiling",
        donates=platform == "cpu",
    )
    # Which of the two is quicker on a CPU depends on its instructions.
    for dtype in ("bf16", "f32") if platform == "cpu" else ("bf16",):
        a = _shaped(dtype, sizes.gemm, sizes.gemm)
        yield Case(
            f"ceiling-gemm-{dtype}",
            (a, a),
            {"XLA": jnp.matmul},
            reference=_in_f32(jnp.matmul),
            tolerance=_TOLERANCES[dtype],
            flops=2 * sizes.gemm**3,
            kind="ceiling",
        )


def _directed(direction: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """But for "forward", the first argument is the cotangent. XLA drops what the results don't need."""

    def differentiated(cotangent: Any, *args: jax.Array) -> Any:
        result, pull = jax.vjp(function, *args)
        return pull(cotangent) if direction == "backward" else (result, pull(cotangent))

    return function if direction == "forward" else differentiated


def _op_case(
    op: str,
    direction: str,
    dtype: str,
    label: str,
    args: Sequence[Any],
    backends: Sequence[str],
    **options: Any,
) -> Case:
    plain, exact = (functools.partial(getattr(model.plain_ops(p), op), **options) for p in (dtype, "f32"))
    functions: dict[str, Callable[..., Any]] = {
        backend: functools.partial(getattr(mp, op), backend=backend, **options) for backend in backends
    }
    functions |= rivals.in_jax(op, **options)
    if direction != "forward":
        args = (jax.eval_shape(plain, *args), *args)
    return Case(
        f"{op}-{direction}-{dtype}-{label}",
        tuple(args),
        {name: _directed(direction, function) for name, function in functions.items()}
        | rivals.in_torch(op, direction, **options),
        _directed(direction, plain),
        _in_f32(_directed(direction, exact)),
        _TOLERANCES[dtype],
    )


def _norm_cases(op: str, backends: Sequence[str], dtype: str, rows: int, width: int) -> Iterator[Case]:
    x, scale = _shaped(dtype, rows, width), _shaped(dtype, width)
    if op == "rms_norm":
        args, passes = [x, scale], {"forward": 2, "backward": 3, "both": 4}
    else:  # its backward pass needs the forward's sum, so it is not timed alone
        args, passes = [x, x, scale], {"forward": 4, "both": 8}
    for direction, arrays in passes.items():
        case = _op_case(op, direction, dtype, f"{rows}x{width}", args, backends, eps=_EPS)
        yield dataclasses.replace(case, bytes=arrays * _bytes(x))


def _product_cases(op: str, backends: Sequence[str], dtype: str, m: int, n: int, k: int) -> Iterator[Case]:
    a, b = _shaped(dtype, m, k), _shaped(dtype, k, n)
    options = {"activation": "gelu"} if op == "linear" else {}
    directions = {"forward": 1, "both": 3} if op == "linear" else {"forward": 1, "backward": 2}
    for direction, products in directions.items():
        yield dataclasses.replace(
            _op_case(op, direction, dtype, f"{m}x{n}x{k}", (a, b), backends, **options),
            bytes=min(products, 2) * _bytes(a, b) + (products + 1) // 2 * _bytes(_shaped(dtype, m, n)),
            flops=products * 2 * m * n * k,
            adjust=lambda *args: (*args[:-1], args[-1] * k**-0.5),
        )


def _small_leaves(count: int) -> list[tuple[int, ...]]:
    """Norm scales, biases and low-rank adapters."""
    shapes: list[tuple[int, ...]] = [(1024,), (4096,), (1024, 16), (16, 1024)]
    return [shapes[i % len(shapes)] for i in range(count)]


def _tree_case(
    op: str, label: str, shapes: Sequence[Sequence[int]], backends: Sequence[str], passes: int, **fields: Any
) -> Case:
    """The gradients are f32, as those of master weights are."""
    leaves = [_shaped("f32", *shape) for shape in shapes]
    ours = {backend: functools.partial(getattr(mp, op), backend=backend) for backend in backends}
    return Case(
        f"{op}-f32-{label}",
        (leaves, _shaped("f32")),
        ours | rivals.on_trees(op),
        tolerance=_TOLERANCES["f32"],
        bytes=passes * _bytes(leaves),
        adjust=lambda grads, _: (grads, jnp.float32(_LOSS_SCALE)),
        **fields,
    )


def _unscaled(grads: Sequence[Any], scale: Any, xp: Any) -> tuple[list[Any], Any]:
    inverse = 1 / xp.asarray(scale)
    unscaled = [xp.asarray(grad) * inverse for grad in grads]
    return unscaled, xp.stack([xp.isfinite(grad).all() for grad in unscaled]).all()


def _statistics(grads: Sequence[Any], scale: Any, xp: Any) -> Any:
    unscaled, finite = _unscaled(grads, scale, xp)
    norm = xp.sqrt(xp.stack([xp.sum(grad * grad) for grad in unscaled]).sum())
    return finite, norm, [xp.abs(grad).max() for grad in unscaled]


def _unscale_case(backends: Sequence[str], label: str, shapes: Sequence[Sequence[int]]) -> Case:
    baseline, reference = (functools.partial(_unscaled, xp=xp) for xp in (jnp, np))
    return _tree_case("unscale_and_check", label, shapes, backends, 2, baseline=baseline, reference=reference)


def _stats_case(backends: Sequence[str], label: str, shapes: Sequence[Sequence[int]]) -> Case:
    baseline, reference = (functools.partial(_statistics, xp=xp) for xp in (jnp, np))
    return _tree_case("grad_stats", label, shapes, backends, 1, baseline=baseline, reference=reference)


def _training_step(ops: model.Ops, config: model.Config, params: Any, momentum: Any, tokens: Any) -> Any:
    loss, grads = jax.value_and_grad(functools.partial(model.loss, ops, config))(params, tokens)
    momentum = jax.tree.map(lambda old, grad: 0.9 * old + grad, momentum, grads)
    return loss, jax.tree.map(lambda param, step: param - 1e-2 * step, params, momentum), momentum


def _step_case(backends: Sequence[str], config: model.Config, tokens: tuple[int, int]) -> Case:
    def step(ops: model.Ops) -> Callable[..., Any]:
        return functools.partial(_training_step, ops, config)

    def adjust(params: Any, momentum: Any, tokens: Any) -> tuple[Any, ...]:
        def weight(draw: jax.Array) -> jax.Array:
            return draw * draw.shape[0] ** -0.5 if draw.ndim == 2 else 1 + draw / 8

        # From zero the new momentum is the gradient, which is then what the check sees.
        return jax.tree.map(weight, params), jax.tree.map(jnp.zeros_like, momentum), tokens

    params = jax.eval_shape(lambda: model.init_params(jax.random.key(0), config))
    weights = sum(leaf.size for leaf in jax.tree.leaves(params) if leaf.ndim == 2)
    return Case(
        f"train_step-bf16-width{config.width}-{config.layers}-layers",
        (params, params, jax.ShapeDtypeStruct((tokens[0], tokens[1] + 1), jnp.int32)),
        {backend: step(model.fused_ops(_MODEL_POLICY, backend)) for backend in backends},
        step(model.plain_ops(_MODEL_POLICY)),
        _in_f32(step(model.plain_ops("f32"))),
        _MODEL_TOLERANCE,
        flops=6 * weights * math.prod(tokens),
        adjust=adjust,
    )


def _compile_cases() -> Iterator[Case]:
    """Two sizes of each, whose times show the growth."""
    for leaves in (100, 1000):
        case = _unscale_case(["auto"], "", _small_leaves(leaves))
        yield dataclasses.replace(
            case,
            name=f"compile-unscale-{leaves}-leaves",
            implementations={"auto": case.implementations["auto"]},
            kind="compile",
        )
    for layers in (8, 32):
        case = _step_case(["auto"], model.Config(width=128, layers=layers, heads=2, hidden=256), (2, 64))
        yield dataclasses.replace(case, name=f"compile-model-{layers}-layers", reference=None, kind="compile")

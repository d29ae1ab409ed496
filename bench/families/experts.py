"""`ragged_dot`, and a small mixture-of-experts model under `autocast`. A size is rows × k × n × experts."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mp_core as mp
from bench.workload import (
    TOLERANCES,
    Function,
    Rival,
    Workload,
    Workloads,
    in_float32,
    in_float64,
    shaped,
    size_in_bytes,
    under_use_backend,
)

ORDER = 25

Size = tuple[str, int, int, int, int]  # dtype, rows, k, n, experts
_LARGE: Size = ("bf16", 32768, 2048, 1536, 32)
_EXPERTS_PER_TOKEN = 2
# For gradients that have passed through several products in bf16.
_MODEL_TOLERANCE = 0.03


def for_compile() -> Workloads:
    title = "ragged_dot both, 32768 × 2048 × 1536, 32 experts"
    return {
        "ragged_dot-both": functools.partial(_product, _LARGE, "uneven", title=title),
        "experts": functools.partial(_model, 16384, 2048, 1536, 32),
    }


def for_ops(platform: str, quick: bool) -> Workloads:
    if platform != "cpu":
        return for_chip_timings(False)
    sizes = [("f32", 4096, 256, 256, experts) for experts in (32, 8, 128)]
    if quick:
        return _named("uneven", sizes[:1])
    uneven = _named("uneven", [sizes[0], ("bf16", 4096, 256, 256, 32)])
    return uneven | _named("equal", sizes) | _named_model(2048, 256, 256, 32)


def for_chip_checks(tiny: bool) -> Workloads:
    # Groups of many tiles, and groups so small that several share eight rows.
    sizes = [("bf16", 8192, 1024, 768, 16), ("f16", 1001, 260, 333, 200)]
    return _named("uneven", [("bf16", 20, 8, 8, 3)] if tiny else sizes)


def for_chip_timings(tiny: bool) -> Workloads:
    if tiny:
        return _named("equal", [("bf16", 16, 8, 8, 2)])
    return _named("equal", [_LARGE]) | _named("uneven", [_LARGE]) | _named_model(8192, 1024, 768, 32)


def _named(kind: str, sizes: list[Size]) -> Workloads:
    return {
        "ragged_dot-both-{}-{}x{}x{}-{}-{}-groups".format(*size, kind): functools.partial(
            _product, size, kind
        )
        for size in sizes
    }


def _named_model(tokens: int, width: int, hidden: int, experts: int) -> Workloads:
    name = f"experts-bf16-width{width}-{experts}-experts"
    return {name: functools.partial(_model, tokens, width, hidden, experts)}


def _both(product: Function) -> Function:
    def with_gradients(dy: jax.Array, x: jax.Array, w: jax.Array, sizes: jax.Array, **options: Any) -> Any:
        y, pullback = jax.vjp(lambda x, w: product(x, w, sizes, **options), x, w)
        return y, pullback(dy)

    return with_gradients


def _batched(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """What a dense library can do if all groups are equal."""
    return (x.reshape(len(w), -1, x.shape[1]) @ w).reshape(len(x), -1)


def _product(size: Size, kind: str, **fields: Any) -> Workload:
    """The value and both gradients. Uneven sizes are drawn so that all ways to share the rows are alike."""
    dtype, rows, k, n, experts = size
    generator = np.random.default_rng(0)
    uneven = generator.multinomial(rows, generator.dirichlet(np.ones(experts)))
    sizes = np.full(experts, rows // experts) if kind == "equal" else uneven

    def group_by_group(x: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
        groups = jnp.split(x, list(itertools.accumulate(sizes.tolist()))[:-1])
        return jnp.concatenate([own @ matrix for own, matrix in zip(groups, jnp.unstack(w), strict=True)])

    arrays = shaped(dtype, rows, n), shaped(dtype, rows, k), shaped(dtype, experts, k, n)
    args = (*arrays, jax.ShapeDtypeStruct((experts,), jnp.int32))
    rivals: dict[str, Function | Rival] = {"batched product": _both(_batched)}
    if kind == "uneven":
        # A batched product can't take these sizes, so it is only compiled.
        rivals = {"lax.ragged_dot": _both(lax.ragged_dot), "equal groups": Rival(_both(_batched), args=args)}
    return Workload(
        args,
        _both(mp.ragged_dot),
        rivals,
        reference=in_float64(_both(group_by_group)),
        tolerance=TOLERANCES[dtype],
        rival_tolerance=3 * TOLERANCES[dtype],
        bytes=2 * size_in_bytes(arrays),
        flops=3 * 2 * rows * k * n,
        adjust=lambda dy, x, w, _: (dy, x, w * k**-0.5, jnp.asarray(sizes, jnp.int32)),
        per_backend=False,
        inspect="pallas",
        **fields,
    )


def _loss(dtype: Any, params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """One layer in plain JAX: a router in f32, top-k, a sort, gated experts in `dtype`, and an unsort."""
    scores, chosen = lax.top_k(jnp.dot(x, params["router"], precision="highest"), _EXPERTS_PER_TOKEN)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(params["gate"]))
    tokens = x.astype(dtype)[order // _EXPERTS_PER_TOKEN]
    gate, up = (lax.ragged_dot(tokens, params[name].astype(dtype), sizes) for name in ("gate", "up"))
    outputs = lax.ragged_dot(jax.nn.silu(gate) * up, params["down"].astype(dtype), sizes)
    outputs = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return jnp.mean(jnp.square(x + (outputs * jax.nn.softmax(scores)[..., None]).sum(1)))


def _model(tokens: int, width: int, hidden: int, experts: int) -> Workload:
    """The gradient of the weights: under `autocast`, and with casts to bf16 written by hand."""
    in_f32, by_hand = (functools.partial(_loss, dtype) for dtype in (jnp.float32, jnp.bfloat16))
    params = dict.fromkeys(("gate", "up"), shaped("f32", experts, width, hidden))
    params |= {"down": shaped("f32", experts, hidden, width), "router": shaped("f32", width, experts)}
    return Workload(
        (params, shaped("f32", tokens, width)),
        under_use_backend(jax.grad(mp.autocast(in_f32, "c=bf16"))),
        {"bf16 by hand": jax.grad(by_hand)},
        title=f"layer of {experts} experts, autocast",
        reference=in_float32(jax.grad(in_f32)),
        tolerance=_MODEL_TOLERANCE,
        adjust=lambda params, x: ({name: w * w.shape[-2] ** -0.5 for name, w in params.items()}, x),
        per_backend=False,
        whole_model=True,
    )

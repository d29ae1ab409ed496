"""Checks of attention on the inputs where cuDNN is known to fail or to lose accuracy, and at its size limits.

Each case takes `small=True` for a size that a CPU can run.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.workload import TOLERANCES, Function, Workload, Workloads, op_workload, shaped

ORDER = 27


def for_chip_checks(tiny: bool) -> Workloads:
    return {} if tiny else {f"attention-{name}": build for name, build in CASES.items()}


def _formula(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    """`jax.nn`'s attention in at least f32, since it has no f16 on a CPU."""
    wide = jnp.promote_types(query.dtype, jnp.float32)
    args = (x.astype(wide) for x in (query, key, value))
    return jax.nn.dot_product_attention(*args, **options).astype(query.dtype)


def _check(
    use: Function, *shape: int, dtype: str = "bf16", exact: Function | None = None, **fields: Any
) -> Workload:
    """`use(attend, query, key, value)` calls `attend`, which is our attention or the formula."""

    def ours(*args: jax.Array, **options: Any) -> jax.Array:
        return use(functools.partial(mp.dot_product_attention, **options), *args)

    exact = exact or functools.partial(use, _formula)
    # The weights and their gradient are rounded before the products that use them.
    fields = {"tolerance": 2 * TOLERANCES[dtype], "per_backend": False} | fields
    return op_workload("both", [shaped(dtype, *shape)] * 3, ours=ours, plain=exact, exact=exact, **fields)


def _with_feature(x: jax.Array, by_position: jax.Array) -> jax.Array:
    """Appends one feature to every head. It is a constant, so its gradient is not compared."""
    feature = jnp.broadcast_to(by_position.astype(x.dtype)[:, None, None], (*x.shape[:3], 1))
    return jnp.concatenate([x, feature], -1)


def _low_scores(small: bool = False) -> Workload:
    """A mask, scores near -128, and a length that fills half of cuDNN's last tile."""
    length = 64 if small else 704

    def use(attend: Function, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        # The signs alternate, so that centering the keys does not lift the scores.
        sign = 1 - jnp.arange(length) % 2 * 2
        args = map(_with_feature, (query, key, value), (32 * sign, -32 * sign, 0 * sign))
        return attend(*args, mask=sign[:, None] == sign)[..., :-1]

    return _check(use, 2, length, 2, 63, backends=("cudnn",))


def _large_masked_key(is_causal: bool, small: bool = False) -> Workload:
    """In f16, a masked key whose score is near 40,000, which is more than cuDNN's mask subtracts.

    The key is the last one. Either it is padding, or a dense causal mask hides it from all queries but one.
    """
    length = 16 if small else 256

    def use(attend: Function, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        is_last = jnp.arange(length) == length - 1
        features = jnp.full(length, 320), 1000 * is_last, jnp.zeros(length)
        mask = jnp.tri(length, dtype=bool) if is_causal else ~is_last
        return attend(*map(_with_feature, (query, key, value), features), mask=mask)[..., :-1]

    # cuDNN is known to let the later key through, and `auto` never gives it that case.
    return _check(use, 2, length, 2, 63, dtype="f16", backends=() if is_causal else ("cudnn",))


def _offsets(small: bool = False) -> Workload:
    """Keys with a common offset of 4, and values with one of 16."""
    return _check(
        lambda attend, *args: attend(*args),
        *(2, 128 if small else 1024, 2, 64),
        adjust=lambda dy, query, key, value: (dy, query, key + 4, value + 16),
        # The backward pass starts from the rounded result, and that is about 16 times its usual size.
        tolerance=16 * TOLERANCES["bf16"],
        backends=("mosaic_gpu",),
    )


def _sequences(mapped: int, batch: int, small: bool = False) -> Workload:
    return _check(lambda attend, *args: jax.vmap(attend)(*args), mapped, 8 if small else batch, 8, 1, 16)


def _one_head_at_a_time(options: Callable[[jax.Array], dict[str, Any]]) -> Function:
    """The formula without all the scores in memory. `options` takes a head's index in the batch."""

    @jax.checkpoint
    def one(args: Any) -> jax.Array:
        return _formula(*(x[:, None] for x in args[1:]), **options(args[0]))[:, 0]

    def exact(*args: jax.Array) -> jax.Array:
        batch, length, heads, _ = args[0].shape
        merged = (jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in args)
        y = jax.lax.map(one, (jnp.arange(batch * heads), *merged))
        return y.reshape(batch, heads, length, -1).swapaxes(1, 2)

    return exact


def _shared_mask(small: bool = False) -> Workload:
    """One mask for a batch whose scores would have 2³¹ elements. cuDNN takes it."""
    length = 16 if small else 8192

    def mask() -> jax.Array:
        return jnp.arange(length)[:, None] % 3 != jnp.arange(length) % 5

    exact = _one_head_at_a_time(lambda head: {"mask": mask()})
    return _check(
        lambda attend, *args: attend(*args, mask=mask()), 32, length, 1, 64, exact=exact, backends=("cudnn",)
    )


def _too_large_bias(small: bool = False) -> Workload:
    """A bias that would reach cuDNN as `[2, 32, 8192, 8192]`, and so must go to another backend."""
    length = 16 if small else 8192

    def bias(head: jax.Array) -> jax.Array:
        return ((head + jnp.arange(length)) % 7).astype(jnp.float32) / 4

    def use(attend: Function, *args: jax.Array) -> jax.Array:
        return attend(*args, bias=bias(jnp.arange(64).reshape(2, 32, 1, 1)))

    return _check(use, 2, length, 32, 16, exact=_one_head_at_a_time(lambda head: {"bias": bias(head)}))


CASES: dict[str, Callable[..., Workload]] = {
    "low_scores": _low_scores,
    "large_masked_key": functools.partial(_large_masked_key, False),
    "large_later_key": functools.partial(_large_masked_key, True),
    "offsets": _offsets,
    "most_sequences": functools.partial(_sequences, 3, 21_845),
    "too_many_sequences": functools.partial(_sequences, 2, 32_768),
    "shared_mask": _shared_mask,
    "too_large_bias": _too_large_bias,
}

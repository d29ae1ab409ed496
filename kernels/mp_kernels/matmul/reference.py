"""The product in jnp."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from mp_kernels.matmul.activations import activate
from mp_kernels.op import Axes

# Ways around `compat.CPU_FAILS_ON_MIXED_DOTS`. Widening the factors always works, but across devices each
# product would gather an f32 copy of its own. A fence behind the product does for matrices.
Shield = Literal["widen", "fence"]


def dimension_numbers(lhs: Axes, rhs: Axes, result: Axes) -> Any:
    contracted = [label for label in lhs if label not in result]
    batch = [label for label in result if label in lhs and label in rhs]
    return tuple((positions(lhs, labels), positions(rhs, labels)) for labels in (contracted, batch))


def positions(axes: Axes, labels: Any) -> tuple[int, ...]:
    return tuple(axes.index(label) for label in labels)


def cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Where the factors or the result are partly complex, a real array's cotangent is the real part."""
    drops = jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating)
    return (x.real if drops else x).astype(dtype)


def product(
    a: jax.Array,
    b: jax.Array,
    labels: tuple[Axes, Axes, Axes],
    precision: Any,
    dtype: np.dtype,
    sharding: NamedSharding | None,
    shield: Shield | None,
) -> jax.Array:
    """The sums, of `dtype`, with their axes in the order of the last of `labels`."""
    lhs, rhs, result = labels
    if result and result[-1] not in rhs and any(label not in lhs for label in result):
        a, b, lhs, rhs = b, a, rhs, lhs  # which spares the result a transpose
        precision = precision[::-1] if type(precision) is tuple else precision
    numbers = dimension_numbers(lhs, rhs, result)
    order = (
        *(lhs[i] for i in numbers[1][0]),
        *(label for label in lhs if label not in rhs),
        *(label for label in rhs if label not in lhs),
    )
    if sharding is not None:
        entries = [sharding.spec.partitions[i] for i in positions(result, order)]
        sharding = sharding.update(spec=sharding.spec.update(partitions=entries))
    plain = _is_matrix(lhs, rhs, result) and _is_matrix(rhs, lhs, result)
    if shield == "widen" or (shield == "fence" and not plain):
        # The same products, as XLA forms them for `jnp.matmul`. It can't drop this rounding to bf16.
        a, b = (jax.lax.reduce_precision(x.astype(dtype), 8, 7) for x in (a, b))
    sums = jax.lax.dot_general(a, b, numbers, precision, dtype, out_sharding=sharding)
    if shield == "fence":
        sums = jax.lax.optimization_barrier(sums)
    return sums.transpose(positions(order, result))


def _is_matrix(axes: Axes, other: Axes, result: Axes) -> bool:
    """Whether a factor's free axes and contracted axes merge into two without a transpose."""
    kept = [label in result for label in axes]
    batched = any(label in other and label in result for label in axes)
    return not batched and kept in (sorted(kept), sorted(kept, reverse=True))


def spread(bias: jax.Array, labels: Axes, result: Axes) -> jax.Array:
    """The bias, with an axis of size 1 for each label of the result that it lacks."""
    bias = bias.transpose(positions(labels, [label for label in result if label in labels]))
    return jax.lax.expand_dims(bias, [i for i, label in enumerate(result) if label not in labels])


def epilogue(
    sums: jax.Array, bias: jax.Array | None, activation: str | None, out_dtypes: tuple[np.dtype, ...]
) -> list[jax.Array]:
    """The result, rounded once; then the activation's slope, if there is a dtype for it."""
    if bias is not None:
        sums = sums + bias.astype(sums.dtype)
    values = (sums,) if activation is None else activate(activation, sums)
    return [cast(value, dtype) for value, dtype in zip(values, out_dtypes, strict=False)]

"""The product in jnp."""

from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import NamedSharding

from mp_kernels.core.arrays import cast
from mp_kernels.core.labels import Axes
from mp_kernels.core.op import Dtypes, Named
from mp_kernels.ops.matmul.activations import activate

# The two ways to avoid `compat.CPU_FAILS_ON_MIXED_DOTS`. Casting the factors to f32 always works, but on
# several devices each product then gathers its own f32 copy. An optimization barrier after the product
# avoids that, and works if both factors are plain matrices.
CpuWorkaround = Literal["widen", "barrier"]


def dimension_numbers(lhs: Axes, rhs: Axes, result: Axes) -> Any:
    contracted = [label for label in lhs if label not in result]
    batch = [label for label in result if label in lhs and label in rhs]
    return tuple((positions(lhs, labels), positions(rhs, labels)) for labels in (contracted, batch))


def positions(axes: Axes, labels: Any) -> tuple[int, ...]:
    return tuple(axes.index(label) for label in labels)


def product(
    a: jax.Array,
    b: jax.Array,
    labels: tuple[Axes, Axes, Axes],
    precision: Any,
    dtype: np.dtype,
    sharding: NamedSharding | None,
    workaround: CpuWorkaround | None,
) -> jax.Array:
    """Multiplies `a` and `b` into an array of `dtype`. `labels` are those of `a`, `b` and the result."""
    lhs, rhs, result = labels
    if result and result[-1] not in rhs and any(label not in lhs for label in result):
        a, b, lhs, rhs = b, a, rhs, lhs  # Swapping the factors avoids transposing the result.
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
    if workaround == "widen" or (workaround == "barrier" and not plain):
        # XLA may remove a cast to bf16 and back, but it has to keep `reduce_precision`.
        a, b = (jax.lax.reduce_precision(x.astype(dtype), 8, 7) for x in (a, b))
    sums = jax.lax.dot_general(a, b, numbers, precision, dtype, out_sharding=sharding)
    if workaround == "barrier":
        sums = jax.lax.optimization_barrier(sums)
    return sums.transpose(positions(order, result))


def _is_matrix(axes: Axes, other: Axes, result: Axes) -> bool:
    """Whether a factor's free axes and contracted axes merge into two without a transpose."""
    kept = [label in result for label in axes]
    batched = any(label in other and label in result for label in axes)
    return not batched and kept in (sorted(kept), sorted(kept, reverse=True))


def expand_bias(bias: jax.Array, labels: Axes, result: Axes) -> jax.Array:
    """The bias, with an axis of size 1 for each label of the result that it lacks."""
    bias = bias.transpose(positions(labels, [label for label in result if label in labels]))
    return jax.lax.expand_dims(bias, [i for i, label in enumerate(result) if label not in labels])


def epilogue(sums: jax.Array, bias: jax.Array | None, activation: str | None, out_dtypes: Dtypes) -> Named:
    """Applies the bias and the activation, and rounds once. Returns the results that `out_dtypes` names."""
    if bias is not None:
        sums = sums + bias.astype(sums.dtype)
    values = {"y": sums}
    if activation is not None:
        values["y"], values["derivative"] = activate(activation, sums)
    return {name: cast(values[name], dtype) for name, dtype in out_dtypes.items()}

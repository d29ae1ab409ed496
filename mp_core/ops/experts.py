"""`ragged_dot`."""

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from mp_core.ops import arguments
from mp_core.ops.eager import jitted_when_eager
from mp_core.ops.products import OutSharding, product_fields
from mp_core.policy import Fp8Refused, Policy, PolicyLike
from mp_core.scope import Backend, resolve_backend, resolve_policy
from mp_kernels.core.arrays import BF16
from mp_kernels.core.labels import Axes
from mp_kernels.ops.matmul.shapes import Labelled
from mp_kernels.ops.ragged_dot import shapes
from mp_kernels.ops.ragged_dot.op import RaggedDot
from mp_kernels.runtime.primitive import call


@jitted_when_eager("lhs", "rhs", "group_sizes")
def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows with its own matrix, as `lax.ragged_dot` does.

    This is the product of a mixture-of-experts layer, once its tokens are sorted by expert. The dtypes are
    those of `matmul`. Rows beyond the sum of the sizes give zeros and get a zero gradient, and the matrix of
    an empty group gets a gradient of exactly zero. A NaN or an infinity never reaches another group.

    Args:
        lhs: The rows, `[m, k]`.
        rhs: One matrix for each group, `[groups, k, n]`.
        group_sizes: The number of rows in each group, `[groups]`, of any integer dtype. These are run-time
            values. A negative size counts as zero, and a group that would pass the last row ends there.
        precision: As in `matmul`.
        preferred_element_type: As in `matmul`.
        out_sharding: As in `matmul`.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run this call. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernel in Pallas's interpreter, which works on any machine.

    Returns:
        The product, `[m, n]`, rounded once from its f32 sums.

    Raises:
        TypeError: If an operand is not an array, the shapes do not fit, or the sizes are not integers.
        ValueError: If an option is invalid.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> tokens, experts = jnp.ones((4, 8)), jnp.stack([jnp.ones((8, 1)), -jnp.ones((8, 1))])
        >>> mp.ragged_dot(tokens, experts, jnp.array([1, 2]), policy="c=bf16").tolist()
        [[8.0], [-8.0], [-8.0], [0.0]]
    """
    name = "ragged_dot"
    group_sizes = arguments.integer_array(name, "group_sizes", group_sizes)
    lhs, rhs, group_sizes = arguments.factors(name, out_sharding, lhs=lhs, rhs=rhs, group_sizes=group_sizes)
    labels = shapes.for_ragged_dot(lhs, rhs, group_sizes)
    options = precision, preferred_element_type, out_sharding, resolve_policy(policy)
    return grouped_product(lhs, rhs, group_sizes, labels, *options, backend, interpret)


def grouped_product(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    labels: tuple[Labelled, Axes],
    precision: PrecisionLike,
    preferred: DTypeLike | None,
    out_sharding: OutSharding,
    policy: Policy | None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """`ragged_dot` for operands with any axes. `labels` comes from a function of `ragged_dot.shapes`.

    Without a policy, the operands keep their dtypes, whatever the current policy is.
    """
    own, of_sizes = labels
    sizes = dict(zip(own[0] + own[1] + of_sizes, lhs.shape + rhs.shape + group_sizes.shape, strict=True))
    fields = product_fields("ragged_dot", lhs, rhs, own, sizes, precision, preferred, out_sharding, policy)
    asks_for_fp8 = policy is not None and bool(policy.matmul or isinstance(policy, Fp8Refused))
    op = RaggedDot(**fields, group_sizes=of_sizes, wants_fp8=asks_for_fp8 and fields["compute"] == BF16)
    operands = {"lhs": lhs, "rhs": rhs, "group_sizes": group_sizes}
    return call(op, resolve_backend(op.name, backend, interpret), operands)["y"]

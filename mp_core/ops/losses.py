"""`linear_cross_entropy`."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mp_core.ops import arguments
from mp_core.ops.eager import jitted_when_eager
from mp_core.policy import PolicyLike
from mp_core.scope import Backend, resolve_backend
from mp_kernels.core.arrays import widened
from mp_kernels.core.errors import describe
from mp_kernels.core.op import Dtypes, Named
from mp_kernels.core.sharding import reshard_to_broadcast
from mp_kernels.ops.cross_entropy.op import CrossEntropy
from mp_kernels.ops.cross_entropy.reference import IGNORED, Loss, Term
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import call

_NAME = "linear_cross_entropy"


@jitted_when_eager("x", "w", "labels", "bias", "weights")
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    vocab_axis: int = 1,
    chunk_size: int | None = None,
    policy: PolicyLike | None = None,
    backend: Backend | None = None,
    interpret: bool | None = None,
) -> jax.Array:
    """Computes the softmax cross-entropy of `x @ w + bias` against integer labels, one chunk at a time.

    Only one chunk's logits are in memory at once, and they stay in f32 from the product to the loss. With
    "mean" and "sum", the value and the gradients take three matrix products together. With "none", the
    backward pass recomputes the logits, which takes a fourth.

    Args:
        x: The final hidden states, `[..., width]`.
        w: The output weights, `[width, vocab]`, or `[vocab, width]` with `vocab_axis=0`.
        labels: The right class of each token, `[...]`.
        bias: One value for each class, or None.
        weights: A factor for each token's loss, `[...]`, or None for 1. A boolean mask will do.
        ignore_index: A label whose tokens add nothing to the loss or the gradients, whatever their `x` holds.
        reduction: "mean" divides the sum of the weighted losses by the total weight of the tokens that are
            not ignored, and gives 0 if that is 0. "sum" gives the sum, and "none" the weighted losses
            themselves.
        label_smoothing: The share of the target that is spread evenly over all classes, as in Optax.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        softcap: If given, the logits are replaced by `softcap * tanh(logits / softcap)`.
        vocab_axis: The axis of `w` that runs over the classes. Use 0 for a tied embedding table.
        chunk_size: The most tokens in a chunk. The default is 256 on a CPU. On a GPU or a TPU, it is what
            fits into 1 GiB for each device, or into 2.25 times the size of `w` in f32 if that is more.
        policy: The policy for this call. The default is `current_policy()`.
        backend: The backend that must run the products. The default comes from `use_backend`, or is "auto".
        interpret: Whether to run the kernels in Pallas's interpreter, which works on any machine.

    Returns:
        The loss in f32, whatever the policy's output dtype: a scalar, or `[...]` with "none". It is NaN if a
        label is out of range and is not `ignore_index`.

    Raises:
        TypeError: If `x`, `w` or `bias` is not floating, or `labels` is not an integer array.
        ValueError: If an operand has the wrong shape, or an option is unknown or out of range.
        UnsupportedError: If `backend` names a backend that cannot run this call.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> x, w, labels = jnp.ones((3, 8)), jnp.zeros((8, 4)), jnp.array([0, 3, -100])
        >>> print(f"{mp.linear_cross_entropy(x, w, labels, ignore_index=-100, policy='c=bf16'):.3f}")
        1.386
    """
    arguments.one_of(_NAME, "reduction", reduction, ("mean", "sum", "none"))
    arguments.one_of(_NAME, "vocab_axis", vocab_axis, (0, 1, -1, -2))
    if chunk_size is not None:
        chunk_size = arguments.static_integer(_NAME, "chunk_size", chunk_size, least=1)
    operands = {"x": arguments.floating_array(_NAME, "x", x), "w": arguments.floating_array(_NAME, "w", w)}
    operands["labels"] = arguments.integer_array(_NAME, "labels", labels)
    if bias is not None:
        operands["bias"] = arguments.floating_array(_NAME, "bias", bias)
    if weights is not None:
        operands["weights"] = arguments.array(_NAME, "weights", weights)
    _check_shapes(operands, vocab_axis % 2)
    factors = _term_factors(label_smoothing, z_loss)
    loss = Loss(operands["w"].shape[vocab_axis], tuple(factors), arguments.softcap(_NAME, softcap))
    compute, _ = arguments.policy_dtypes(_NAME, policy, operands["x"], operands["w"])
    wide = widened(compute)

    labels = operands["labels"] = _marked(operands["labels"], ignore_index, loss.vocabulary)
    given = operands.pop("weights").astype(wide) if weights is not None else jnp.ones_like(labels, wide)
    token_weights = jnp.where(labels == IGNORED, 0, given)
    if reduction == "mean":
        total = token_weights.sum()
        token_weights *= (total != 0).astype(wide) / jnp.where(total == 0, 1, total)
    term_weights = jnp.stack([token_weights * factor for factor in factors.values()], -1)
    if reduction != "none":
        operands["weights"] = term_weights
    request = resolve_backend(_NAME, backend, interpret)
    results = token_terms(operands, loss, compute, vocab_axis % 2, request, chunk_size=chunk_size)
    if reduction != "none":
        return results["total"]
    return (results["y"] * reshard_to_broadcast(term_weights, jax.typeof(results["y"]))).sum(-1)


def token_terms(
    operands: Named,
    loss: Loss,
    compute: np.dtype,
    vocab_axis: int,
    request: Request,
    *,
    chunk_size: int | None = None,
    rounds_logits: bool = False,
    with_argmax: bool = False,
) -> Named:
    """Applies `CrossEntropy` to operands that have been checked. `autocast` calls this too."""
    dtypes = dict.fromkeys(("y", "total") if "weights" in operands else ("y",), widened(compute))
    op = CrossEntropy(
        name=_NAME,
        out_dtypes=Dtypes(dtypes | ({"argmax": np.dtype(np.int32)} if with_argmax else {})),
        loss=loss,
        compute=compute,
        precision=arguments.precision_for(_NAME, None, compute),
        chunk_size=chunk_size,
        rounds_logits=rounds_logits,
        has_bias="bias" in operands,
        has_weights="weights" in operands,
        grouped=(False,) * operands["labels"].ndim,
        w_axes="dv" if vocab_axis else "vd",
        summed=operands["labels"].ndim,
    )
    return call(op, request, operands)


def _term_factors(label_smoothing: float, z_loss: float) -> dict[Term, float]:
    smoothing = arguments.static_number(_NAME, "label_smoothing", label_smoothing, least=0)
    if smoothing > 1:
        raise ValueError(f"{_NAME}: label_smoothing must be between 0 and 1, not {label_smoothing!r}.")
    squared = arguments.static_number(_NAME, "z_loss", z_loss, least=0)
    factors: dict[Term, float] = {"label": 1 - smoothing, "uniform": smoothing, "squared": squared}
    return {term: factor for term, factor in factors.items() if factor}


def _marked(labels: jax.Array, ignore_index: int | None, vocabulary: int) -> jax.Array:
    """The labels as int32, with `IGNORED` for the ignored ones and `vocabulary` for others out of range."""
    limits = np.iinfo(labels.dtype)
    in_range = (labels >= 0) & (labels <= np.array(min(vocabulary - 1, limits.max), labels.dtype))
    marked = jnp.where(in_range, labels.astype(np.int32), np.int32(vocabulary))
    if ignore_index is None:
        return marked
    index = arguments.static_integer(_NAME, "ignore_index", ignore_index)
    if not limits.min <= index <= limits.max:
        return marked
    return jnp.where(labels == np.array(index, labels.dtype), np.int32(IGNORED), marked)


def _check_shapes(operands: dict[str, jax.Array], vocab_axis: int) -> None:
    x, w = operands["x"], operands["w"]
    if x.ndim == 0:
        raise ValueError(f"{_NAME}: x must have shape [..., width], but it is {describe(x)}.")
    if w.ndim != 2 or w.shape[1 - vocab_axis] != x.shape[-1] or w.shape[vocab_axis] == 0:
        shape = f"[{x.shape[-1]}, vocab]" if vocab_axis else f"[vocab, {x.shape[-1]}]"
        raise ValueError(
            f"{_NAME}: with vocab_axis={vocab_axis}, w must have shape {shape} to go with x, which is "
            f"{describe(x)}, but it is {describe(w)}. vocab_axis=0 takes an embedding table."
        )
    per_token = x.shape[:-1], f"one value for each row of x, which is {describe(x)}"
    per_class = (w.shape[vocab_axis],), f"one value for each class of w, which is {describe(w)}"
    for name, (wanted, meaning) in {"labels": per_token, "weights": per_token, "bias": per_class}.items():
        if name in operands and operands[name].shape != wanted:
            raise ValueError(
                f"{_NAME}: {name} must have shape {wanted}, {meaning}, but it is {describe(operands[name])}."
            )

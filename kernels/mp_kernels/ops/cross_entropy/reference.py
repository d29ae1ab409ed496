"""The loss of each token, and its derivative, from f32 logits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Labels are int32. This value marks an ignored token, and the vocabulary's size marks a label out of range.
IGNORED = -1


class RowSums(NamedTuple):
    """What a token's loss needs to know about its logits."""

    logsumexp: jax.Array
    picked: jax.Array  # The logit of the label.
    total: jax.Array  # The sum of all logits, which label smoothing uses.


@dataclasses.dataclass(frozen=True)
class Loss:
    """The options of the loss. `vocabulary` is the number of classes on all devices together."""

    vocabulary: int
    label_smoothing: float
    z_loss: float
    softcap: float | None

    def capped(self, logits: jax.Array) -> jax.Array:
        return logits if self.softcap is None else self.softcap * jnp.tanh(logits / self.softcap)

    def of_rows(self, sums: RowSums, labels: jax.Array) -> jax.Array:
        loss = sums.logsumexp - sums.picked
        if self.label_smoothing:
            loss += self.label_smoothing * (sums.picked - sums.total / self.vocabulary)
        if self.z_loss:
            loss += self.z_loss * sums.logsumexp**2
        return jnp.where(labels == IGNORED, 0, loss * self.validity(labels, loss.dtype))

    def validity(self, labels: jax.Array, dtype: np.dtype) -> jax.Array:
        """1, or NaN for a label out of range. As a factor, it reaches the gradients too."""
        return jnp.where(labels < self.vocabulary, np.ones((), dtype), np.full((), np.nan, dtype))

    def softmax_weight(self, logsumexp: jax.Array) -> jax.Array:
        """The factor of the softmax in the derivative."""
        return 1 + 2 * self.z_loss * logsumexp if self.z_loss else jnp.ones_like(logsumexp)

    def derivative(self, capped: jax.Array, is_label: jax.Array, logsumexp: jax.Array) -> jax.Array:
        """The derivative of each token's loss with respect to its logits before the cap."""
        logsumexp = logsumexp[..., None]
        target = (
            is_label.astype(capped.dtype) * (1 - self.label_smoothing)
            + self.label_smoothing / self.vocabulary
        )
        result = jnp.exp(capped - logsumexp) * self.softmax_weight(logsumexp) - target
        return result if self.softcap is None else result * (1 - (capped / self.softcap) ** 2)


def is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, logits.shape, logits.ndim - 1) == labels[..., None]


def row_sums(logits: jax.Array, is_label: jax.Array) -> RowSums:
    return RowSums(jax.nn.logsumexp(logits, -1), jnp.where(is_label, logits, 0).sum(-1), logits.sum(-1))


def row_sums_in_one_pass(logits: jax.Array, is_label: jax.Array) -> RowSums:
    """Like `row_sums`, but it reads the logits once, by rescaling the sum whenever the maximum grows."""

    def merge(a: Any, b: Any) -> tuple[jax.Array, ...]:
        # One exponential suffices, because the side with the larger maximum keeps its sum as it is.
        ratio = jnp.where(a[0] == b[0], 1, jnp.exp(-jnp.abs(a[0] - b[0])))
        total = jnp.where(a[0] >= b[0], a[1] + b[1] * ratio, a[1] * ratio + b[1])
        return jnp.maximum(a[0], b[0]), total, a[2] + b[2], a[3] + b[3]

    terms = logits, jnp.ones_like(logits), jnp.where(is_label, logits, 0), logits
    initial = tuple(np.array(value, logits.dtype) for value in (-np.inf, 0, 0, 0))
    peak, exponentials, picked, total = lax.reduce(terms, initial, merge, (logits.ndim - 1,))
    return RowSums(peak + jnp.log(exponentials), picked, total)


def across_devices(sums: RowSums, axes: tuple[str, ...]) -> RowSums:
    """Combines the sums over each device's part of the vocabulary."""
    peak = lax.pmax(sums.logsumexp, axes)
    exponentials, picked, total = lax.psum((jnp.exp(sums.logsumexp - peak), sums.picked, sums.total), axes)
    return RowSums(peak + jnp.log(exponentials), picked, total)

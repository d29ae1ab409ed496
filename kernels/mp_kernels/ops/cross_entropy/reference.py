"""What a loss needs to know about each token's logits, and the derivative of that, in jnp."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Labels are int32. This value marks an ignored token, and the vocabulary's size marks a label out of range.
IGNORED = -1

# The losses in use are weighted sums of these four numbers for each token:
# - "label": the cross-entropy against the label, which is minus its log-probability.
# - "uniform": the cross-entropy against equal probabilities for all classes, for label smoothing.
# - "logsumexp": the log-sum-exp of the logits.
# - "squared": the square of the log-sum-exp, for the z-loss.
Term = Literal["label", "uniform", "logsumexp", "squared"]


class RowSums(NamedTuple):
    """Sums over a token's logits, which are `Loss.gain` times the values that these fields describe.

    The sums are relative to the largest value. Adding that back would round them away if it is large.
    """

    peak: jax.Array  # The largest value.
    exponentials: jax.Array  # The sum of `exp(gain * (values - peak))`.
    picked: jax.Array  # The value of the label.
    mean_gap: jax.Array  # The mean of `peak - values`.


class Slopes(NamedTuple):
    """A token's derivative is `softmax * (base + growth * logsumexp) - label * one_hot - uniform`."""

    base: jax.Array
    growth: jax.Array
    label: jax.Array
    uniform: jax.Array


@dataclasses.dataclass(frozen=True)
class Loss:
    """The logits are `scale * z`, or `softcap * tanh(scale * z / softcap)`, where `z = x @ w + bias`.

    Attributes:
        vocabulary: The number of classes on all devices together.
        terms: The numbers that are computed for each token.
    """

    vocabulary: int
    terms: tuple[Term, ...]
    softcap: float | None = None
    scale: float = 1.0

    @property
    def gain(self) -> float:
        """The logits' last factor, which is positive.

        It is applied after the maximum has been subtracted. The other way round, a compiler would fuse the
        two steps and skip the rounding between them, and a large logit would miss its own maximum by a lot.
        """
        return self.scale if self.softcap is None else self.softcap

    def before_gain(self, z: jax.Array) -> jax.Array:
        return z if self.softcap is None else jnp.tanh(z * (self.scale / self.softcap))

    def times_gain(self, values: jax.Array) -> jax.Array:
        return values if self.gain == 1 else values * self.gain

    def logsumexp(self, sums: RowSums) -> jax.Array:
        return self.times_gain(sums.peak) + jnp.log(sums.exponentials)

    def of_rows(self, sums: RowSums, labels: jax.Array) -> jax.Array:
        """The terms of each token, along a new last axis."""
        log_sum, logsumexp = jnp.log(sums.exponentials), self.logsumexp(sums)
        values = {
            "label": self.times_gain(sums.peak - sums.picked) + log_sum,
            "uniform": self.times_gain(sums.mean_gap) + log_sum,
            "logsumexp": logsumexp,
            "squared": logsumexp * logsumexp,
        }
        return self._where_valid(jnp.stack([values[term] for term in self.terms], -1), labels)

    def slopes(self, weights: jax.Array, labels: jax.Array) -> Slopes:
        """The derivative of the sum of each token's terms, which have these weights."""
        weights = self._where_valid(weights, labels)
        own: Mapping[str, jax.Array] = dict(zip(self.terms, jnp.unstack(weights, axis=-1), strict=True))
        label, uniform, logsumexp, squared = (
            own.get(term, jnp.zeros_like(labels, weights.dtype))
            for term in ("label", "uniform", "logsumexp", "squared")
        )
        return Slopes(label + uniform + logsumexp, 2 * squared, label, uniform / self.vocabulary)

    def _where_valid(self, values: jax.Array, labels: jax.Array) -> jax.Array:
        """0 for an ignored token, and NaN for a label out of range. As a factor, that reaches gradients."""
        one, nan = (np.full((), value, values.dtype) for value in (1, np.nan))
        validity = jnp.where(labels < self.vocabulary, one, nan)
        return jnp.where((labels == IGNORED)[..., None], 0, values * validity[..., None])

    def softmax_factor(self, slopes: Slopes, sums: RowSums) -> jax.Array:
        """What the derivative multiplies each exponential by."""
        grows = "squared" in self.terms
        return (
            slopes.base + slopes.growth * self.logsumexp(sums) if grows else slopes.base
        ) / sums.exponentials

    def derivative(
        self, values: jax.Array, is_label: jax.Array, peak: Any, factor: Any, label: Any, uniform: Any
    ) -> jax.Array:
        """The derivative with respect to `z`. The last four arguments broadcast against `values`."""
        result = jnp.exp(self.times_gain(values - peak)) * factor - uniform
        result = lax.select(is_label, result - label, result)
        if self.softcap is not None:
            # In this form, the slope of a logit that has reached the cap is exactly zero.
            result = result * (1 - values) * (1 + values)
        return result if self.scale == 1 else result * self.scale


def is_label(values: jax.Array, labels: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1) == labels[..., None]


def row_sums(loss: Loss, values: jax.Array, is_label: jax.Array) -> RowSums:
    # The peak stays finite even if all of one device's classes are ruled out with -inf.
    peak = lax.stop_gradient(values.max(-1, initial=jnp.finfo(values.dtype).min))
    gaps = peak[..., None] - values
    exponentials = jnp.exp(-loss.times_gain(gaps)).sum(-1)
    return RowSums(peak, exponentials, jnp.where(is_label, values, 0).sum(-1), gaps.mean(-1))


def row_sums_in_one_pass(loss: Loss, values: jax.Array, is_label: jax.Array) -> RowSums:
    """Like `row_sums`, but it reads the logits once, by correcting the sums whenever the maximum grows."""

    def merge(a: Any, b: Any) -> tuple[jax.Array, ...]:
        # The side with the larger maximum keeps its sums as they are, so one exponential suffices.
        peak, exponentials, picked, gaps, count = zip(a, b, strict=True)
        rise = jnp.where(peak[0] == peak[1], 0, jnp.abs(peak[0] - peak[1]))
        first_leads = peak[0] >= peak[1]
        kept, lower = (jnp.where(first_leads, *pair) for pair in (exponentials, exponentials[::-1]))
        lower_count = jnp.where(first_leads, count[1], count[0])
        return (
            jnp.maximum(*peak),
            kept + lower * jnp.exp(-loss.times_gain(rise)),
            picked[0] + picked[1],
            gaps[0] + gaps[1] + jnp.where(lower_count == 0, 0, lower_count * rise),
            count[0] + count[1],
        )

    ones = jnp.ones_like(values)
    terms = values, ones, jnp.where(is_label, values, 0), jnp.zeros_like(values), ones
    initial = tuple(np.array(value, values.dtype) for value in (-np.inf, 0, 0, 0, 0))
    peak, exponentials, picked, gaps, count = lax.reduce(terms, initial, merge, (values.ndim - 1,))
    return RowSums(peak, exponentials, picked, gaps / count)


def across_devices(loss: Loss, sums: RowSums, axes: tuple[str, ...]) -> RowSums:
    """Combines the sums over each device's part of the vocabulary. The parts have equal sizes."""
    peak = lax.pmax(sums.peak, axes)
    rise = peak - sums.peak
    exponentials = sums.exponentials * jnp.exp(-loss.times_gain(rise))
    own = exponentials, sums.picked, (sums.mean_gap + rise) / lax.axis_size(axes)
    return RowSums(peak, *lax.psum(own, axes))


def argmax_across_devices(values: jax.Array, first_class: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """The first class with the largest value, given each device's part of the vocabulary."""
    peaks, classes = (lax.all_gather(x, axes) for x in (values.max(-1), values.argmax(-1) + first_class))
    return jnp.take_along_axis(classes, peaks.argmax(0)[None], 0)[0]

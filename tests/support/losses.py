"""The spellings of a language model's loss that autocast replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.nn import log_softmax, logsumexp, one_hot

from tests.support.accuracy import normal

CLASSES, TOKENS = 1024, (4, 6)
# These values are exact in f16, so the errors are those of rounding the logits and their gradient.
X, W = normal(0, (*TOKENS, 16), np.float16), normal(1, (16, CLASSES), np.float16, 0.25)
PARAMS = {"x": np.float32(X), "w": np.float32(W), "bias": normal(2, CLASSES, np.float32)}
PARAMS["weights"] = np.abs(normal(3, TOKENS, np.float32)) * (np.arange(6) != 2)
LABELS = np.random.default_rng(4).integers(CLASSES, size=TOKENS)
# Optax counts -100 from the end, and a one-hot of it is all zeros.
LABELS[0, 1] = -100
LABELS[1:3, 3] = (np.float32(X) @ np.float32(W)).argmax(-1)[1:3, 3]

integer_loss = optax.softmax_cross_entropy_with_integer_labels


def picked(values, labels, **options):
    return jnp.take_along_axis(values, labels[..., None], -1, **options)[..., 0]


def with_metrics(logits, labels, p):
    accuracy = (logits.argmax(-1) == labels).mean()
    z = jnp.square(logsumexp(logits, -1)).mean()
    plain = integer_loss(logits, labels).mean()
    return plain + 0.01 * z, (accuracy, z, integer_loss(logits, labels).sum())


def flax_example(logits, labels, p):
    is_label = labels[..., None] == jnp.arange(CLASSES).reshape(1, 1, -1)
    targets = lax.select(is_label, jnp.full(is_label.shape, 0.9), jnp.full(is_label.shape, 0.1 / 1023))
    return ((-jnp.sum(targets * log_softmax(logits), -1) - 1.02) * p["weights"]).sum() / p["weights"].sum()


def by_hand(logits, labels, p):
    shifted = logits - logits.max(-1, keepdims=True)
    rows = (shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))).reshape(-1, CLASSES)
    return -rows[jnp.arange(len(rows)), labels.ravel()].mean()


def preferences(logits, labels, p):
    chosen, rejected = (picked(log_softmax(logits / 0.7), labels) * p["weights"]).sum(-1).reshape(2, -1)
    return -jax.nn.log_sigmoid(0.1 * (chosen - rejected)).mean()


# Each takes the logits, the labels and the parameters. Their gradients need three products.
WEIGHTED_SUMS = {
    "optax": lambda z, y, p: integer_loss(z, y).mean(),
    "optax on a one-hot": lambda z, y, p: optax.softmax_cross_entropy(z, one_hot(y, CLASSES)).mean(),
    "optax with smoothing": lambda z, y, p: optax.softmax_cross_entropy(
        z, optax.smooth_labels(one_hot(y, CLASSES), 0.1)
    ).mean(),
    "shifted, with a bias and weights": lambda z, y, p: (
        jnp.vdot(integer_loss((z + p["bias"])[:, :-1], y[:, 1:]), p["weights"][:, 1:]) / p["weights"].sum()
    ),
    "shifted log-probabilities": lambda z, y, p: -picked(log_softmax(z)[:, 1::2], y[:, ::2]).sum(1).mean(),
    "flattened": lambda z, y, p: integer_loss(z[:, :-1].reshape(-1, CLASSES), y[:, 1:].ravel()).mean(),
    "last token": lambda z, y, p: integer_loss(z[:, -1], y[:, 0]).mean(),
    "classes first": lambda z, y, p: integer_loss(z.transpose(2, 1, 0), y.T, axis=0).mean(),
    "ignored labels": lambda z, y, p: jnp.where(
        y > 500, integer_loss(z, jnp.where(y > 500, y, 9999)), 0
    ).sum(),
    "clipped labels": lambda z, y, p: -picked(log_softmax(z), y * 2, mode="clip").mean(),
    "soft cap": lambda z, y, p: integer_loss(jnp.tanh((z + p["bias"]) / 2) * 2, y).mean(),
    "temperature and bias": lambda z, y, p: integer_loss(z / 0.7 + p["bias"], y).mean(),
    "one sum for everything": lambda z, y, p: (
        -jnp.sum(one_hot(y, CLASSES) * p["weights"][..., None] * log_softmax(z)) / y.size
    ),
    "a selected one-hot": lambda z, y, p: (
        logsumexp(z, -1) - jnp.where(one_hot(y, CLASSES, dtype=bool), z, 0).sum(-1)
    ).mean(),
    "smoothing by a mean": lambda z, y, p: (
        -(0.9 * picked(logp := log_softmax(z), y) + 0.1 * logp.mean(-1)).mean()
    ),
    "z-loss and metrics": with_metrics,
    "flax's examples": flax_example,
    "by hand": by_hand,
    "jitted": lambda z, y, p: jax.jit(lambda z, y: (integer_loss(z, y).mean(), z.argmax(-1)))(z, y),
    "mapped": lambda z, y, p: jax.vmap(lambda z, y: integer_loss(z, y).mean())(z, y).mean(),
    "a function of the mean": lambda z, y, p: jnp.sqrt(integer_loss(z, y).mean()),
}
# Here a token's weight depends on its loss, so the backward pass computes the logits again.
OTHERS = {
    "preferences": preferences,
    "focal": lambda z, y, p: ((loss := integer_loss(z, y)) * (1 - jnp.exp(-loss / 9)) ** 2).mean(),
    "weighted by accuracy": lambda z, y, p: (integer_loss(z, y) * (z.argmax(-1) != y)).mean(),
    "square of a sum": lambda z, y, p: integer_loss(z, y).mean() + jnp.square(logsumexp(z, -1).mean()),
}


def model(loss):
    def fn(p, labels=LABELS):
        result = loss(p["x"] @ p["w"], jnp.asarray(labels), p)
        return result if isinstance(result, tuple) else (result, ())

    return fn

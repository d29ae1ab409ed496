"""Trains a small ResNet-style Haiku model in f16.

BatchNorm runs in f32, the train state holds a loss scale, and steps with non-finite gradients are skipped.
Needs the `haiku` and `optax` extras.
"""

from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import mp_core as mp
import mp_core.haiku

STEPS, BATCH, SIZE, CLASSES = 60, 16, 8, 4


class ResidualBlock(hk.Module):
    def __call__(self, x, is_training):
        y = x
        for activation in (jax.nn.relu, jax.nn.identity):
            y = hk.Conv2D(x.shape[-1], 3, with_bias=False)(y)
            y = activation(hk.BatchNorm(True, True, decay_rate=0.9)(y, is_training))
        return jax.nn.relu(x + y)


def resnet(images, is_training):
    x = hk.Conv2D(8, 3)(images)
    for _ in range(2):
        x = ResidualBlock()(x, is_training)
    return hk.Linear(CLASSES)(x.mean(axis=(1, 2)))


# Only the logits come out in f32. BatchNorm computes in f32 and hands f16 to the next layer.
forward = mp_core.haiku.with_policy(resnet, "c=f16,o=f32", {hk.BatchNorm: "c=f32,o=f16"})
model = hk.without_apply_rng(hk.transform_with_state(forward))
optimizer = optax.adam(1e-2)


class TrainState(NamedTuple):
    params: hk.Params
    statistics: hk.State
    optimizer: optax.OptState
    loss_scale: mp.LossScale


@jax.jit
def train_step(state, images, labels):
    def scaled_loss(params):
        logits, statistics = model.apply(params, state.statistics, images, is_training=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return state.loss_scale.scale(loss), (loss, statistics)

    grads, (loss, statistics) = jax.grad(scaled_loss, has_aux=True)(state.params)
    grads, finite = mp.unscale_and_check(grads, state.loss_scale)
    updates, optimizer_state = optimizer.update(grads, state.optimizer)
    stepped = optax.apply_updates(state.params, updates), statistics, optimizer_state
    # A skipped step must leave the statistics alone too: a bad batch would stay in them for good.
    kept = mp.select_tree(finite, stepped, (state.params, state.statistics, state.optimizer))
    return TrainState(*kept, state.loss_scale.adjust(finite)), loss, finite


def stripes(rng, count):
    """Noisy images of stripes, labelled by their direction."""
    labels = rng.integers(CLASSES, size=count)
    angles = labels[:, None, None] * np.pi / CLASSES
    rows, columns = np.mgrid[:SIZE, :SIZE]
    phases = 2 * (rows * np.cos(angles) + columns * np.sin(angles)) + rng.uniform(0, 7, (count, 1, 1))
    images = np.sin(phases) + rng.normal(0, 0.3, phases.shape)
    return images[..., None].astype(np.float32), labels


def main():
    rng = np.random.default_rng(0)
    params, statistics = jax.jit(model.init, static_argnums=2)(jax.random.key(0), stripes(rng, 1)[0], True)
    state = TrainState(params, statistics, optimizer.init(params), mp.DynamicLossScale())

    skipped = []
    for step in range(STEPS):
        images, labels = stripes(rng, BATCH)
        if step == 20:
            images[0, 0, 0] = 1e6  # Too large for f16.
        state, loss, finite = train_step(state, images, labels)
        if not finite:
            skipped.append(step)
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss:.3f}  scale {state.loss_scale.loss_scale:.0f}")

    images, labels = stripes(rng, 256)
    logits, _ = jax.jit(model.apply, static_argnums=3)(state.params, state.statistics, images, False)
    accuracy = np.mean(np.argmax(logits, axis=-1) == labels)
    print(f"skipped steps {skipped}, accuracy on new images {accuracy:.1%}")

    assert 20 in skipped
    assert accuracy > 0.9
    floats = [x for x in jax.tree.leaves((state.params, state.statistics)) if x.dtype != jnp.int32]
    assert all(x.dtype == jnp.float32 and np.isfinite(x).all() for x in floats)


if __name__ == "__main__":
    main()

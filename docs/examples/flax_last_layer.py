"""A three-layer Flax model in bf16 with only its last layer in f32, and the same with bf16 parameters.

Needs the `flax` and `optax` extras.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mp_core as mp
from mp_core.flax import with_policy


class MLP(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 64, rngs=rngs)
        self.second = nnx.Linear(64, 64, rngs=rngs)
        self.last = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.second(nnx.relu(self.first(x)))))


def loss_fn(model, x, y):
    return jnp.mean(jnp.square(model(x) - y))


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(loss_fn)(model, x, y)
    optimizer.update(model, grads)
    return loss


def main():
    x = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    y = np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]
    plain = MLP(nnx.Rngs(0))

    # All three layers are of one class, so the rule names the instance; the path "last" would do as well.
    # The root's output dtype is f32, or it would round the last layer's result.
    for policy, stored in (("c=bf16,o=f32", jnp.float32), ("p=bf16,o=f32", jnp.bfloat16)):
        model = with_policy(plain, policy, {plain.last: "f32"})
        print(f"\n{policy}\n{mp.explain(lambda model, x: model(x), model, x)}")

        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        losses = [train_step(model, optimizer, x, y) for _ in range(100)]
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")

        layers = model.first, model.second, model.last
        assert [layer.kernel.dtype for layer in layers] == [stored, stored, jnp.float32]
        results = [jax.eval_shape(layer, jnp.ones(layer.in_features)).dtype for layer in layers]
        assert results == [jnp.bfloat16, jnp.bfloat16, jnp.float32]
        assert losses[-1] < losses[0] / 20


if __name__ == "__main__":
    main()

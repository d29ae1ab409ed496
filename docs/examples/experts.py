"""A mixture-of-experts classifier in plain JAX, trained in f32 and then, unchanged, under `autocast`.

Needs the `optax` extra.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import mp_core as mp

WIDTH, HIDDEN, EXPERTS, EXPERTS_PER_TOKEN, CLASSES = 16, 32, 8, 2, 8
STEPS, BATCH = 300, 256


def init(rng):
    shapes = {
        "router": (WIDTH, EXPERTS),
        "gate": (EXPERTS, WIDTH, HIDDEN),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
        "head": (WIDTH, CLASSES),
    }
    return {name: rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5 for name, shape in shapes.items()}


def experts(params, x):
    scores, chosen = lax.top_k(x @ params["router"], EXPERTS_PER_TOKEN)
    # Each token is copied once for each of its experts, and the copies are sorted by expert.
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=EXPERTS)
    tokens = x[order // EXPERTS_PER_TOKEN]
    gate, up = (lax.ragged_dot(tokens, params[name], sizes) for name in ("gate", "up"))
    outputs = lax.ragged_dot(jax.nn.silu(gate) * up, params["down"], sizes)
    outputs = outputs[jnp.argsort(order)].reshape(len(x), EXPERTS_PER_TOKEN, WIDTH)
    return (outputs * jax.nn.softmax(scores)[..., None]).sum(1)


def loss_fn(params, x, labels):
    logits = (x + experts(params, x)) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def make_data(rng, count):
    """The signs of two features decide which of four noisy linear rules gives the label."""
    x, rules = rng.standard_normal((count, WIDTH), np.float32), rng.standard_normal((4, WIDTH, CLASSES))
    logits = np.einsum("tw,twc->tc", x, rules[2 * (x[:, 0] > 0) + (x[:, 1] > 0)])
    return x, (logits + rng.gumbel(size=logits.shape)).argmax(1).astype(np.int32)


def train(loss_fn, params, x, labels):
    """Trains on all batches but the last twenty, and returns the loss on those before and after."""
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, STEPS))

    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss_fn)(params, *batch), state)
        return (optax.apply_updates(params, updates), state), None

    batches = x[: STEPS * BATCH].reshape(STEPS, BATCH, WIDTH), labels[: STEPS * BATCH].reshape(STEPS, BATCH)
    (trained, _), _ = lax.scan(step, (params, optimizer.init(params)), batches)
    evaluate = jax.jit(loss_fn)
    return [float(evaluate(p, x[STEPS * BATCH :], labels[STEPS * BATCH :])) for p in (params, trained)]


def main():
    rng = np.random.default_rng(0)
    params, (x, labels) = init(rng), make_data(rng, (STEPS + 20) * BATCH)
    fast = mp.autocast(loss_fn, "c=bf16")

    # The router stays in f32, and on a GPU the experts' products get the grouped kernel.
    report = mp.explain(fast, params, x[:BATCH], labels[:BATCH], target="h100")
    print(report)
    assert [row.op for row in report.rows].count("ragged_dot") == 3

    (first, in_f32), (_, in_bf16) = (train(fn, params, x, labels) for fn in (loss_fn, fast))
    print(f"The held-out loss falls from {first:.3f} to {in_f32:.4f} in f32, and to {in_bf16:.4f} in bf16.")
    assert in_f32 < first / 2 and abs(in_bf16 / in_f32 - 1) < 0.01


if __name__ == "__main__":
    main()

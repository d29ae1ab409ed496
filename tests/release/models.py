"""What `write_files.py` stores and the tests open. The pickles name these classes, so they must stay here."""

import pathlib

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

import mp_core as mp
import mp_core.haiku
import mp_core.optax as mpo

FILES = pathlib.Path(__file__).parent / "files"
X = np.float32([[1, -2, 3, 0.5], [0.25, 1, -1, 2]])
WEIGHTS = np.random.default_rng(0).standard_normal((2, 4, 4)).astype(np.float32)
TRAIN_OPTIONS = [
    *("--width=8", "--layers=1", "--heads=2", "--batch=2", "--length=8"),
    *("--backend=jnp", "--policy=c=f16", "--no-reference", "--overflow-at=2"),
    f"--text={FILES / 'text.txt'}",
]


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        for name in ("first", "second"):
            x = linen.Dense(4, use_bias=False, name=name)(x)
        return x


class EquinoxModel(eqx.Module):
    first: eqx.nn.Linear
    second: eqx.nn.Linear

    def __init__(self):
        layer = eqx.nn.Linear(4, 4, use_bias=False, key=jax.random.key(0))
        self.first, self.second = (eqx.tree_at(lambda m: m.weight, layer, jnp.asarray(w.T)) for w in WEIGHTS)

    def __call__(self, x):
        return self.second(self.first(x))


def haiku_model():
    """A Haiku model is a function and can't be pickled, so only its parameters are stored."""

    def forward(x):
        for name, w in zip(("first", "second"), WEIGHTS, strict=True):
            x = hk.Linear(4, with_bias=False, w_init=hk.initializers.Constant(w), name=name)(x)
        return x

    return hk.without_apply_rng(hk.transform(mp_core.haiku.with_policy(forward, "c=f16", {"second": "f32"})))


def optimizer():
    return mpo.loss_scaled(optax.trace(decay=0.5), mp.DynamicLossScale(1024.0, period=3), 2)


def every_op(x, w, scale, leaves):
    """Each op of the release, forward and backward. Enough leaves make the tuning key a hash."""

    def loss(x, w, scale):
        h = mp.linear(mp.rms_norm(x, scale), w, scale, activation="gelu")
        h, stream = mp.add_rms_norm(mp.matmul(h, w), x, scale)
        return h.sum() + stream.sum()

    grads = jax.grad(loss, (0, 1, 2))(x, w, scale)
    return mp.unscale_and_check(grads, 8.0), mp.grad_stats(grads), mp.unscale_and_check(leaves, 8.0)


EVERY_OP_ARGUMENTS = (
    *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(2048, 1024), (1024, 1024), (1024,)]),
    [jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)] * 20,
)
# The backend that the stored tuning cache names for each chip.
WINNERS = {"a100": "triton", "h100": "mosaic_gpu", "b200": "jnp", "v5e": "mosaic_tpu"}

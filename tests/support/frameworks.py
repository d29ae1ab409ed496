"""One small transformer, written in each framework in the usual way, with no casts.

`FRAMEWORKS[name].build(policy, rules)` gives `(params, apply)`. The NNX model is in `nnx_framework.py`,
because NNX does not import on every JAX.
"""

import dataclasses
import io
import pickle
from collections.abc import Callable

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import serialization

import mp_core.equinox
import mp_core.flax
import mp_core.haiku

VOCAB, LENGTH, WIDTH, HEADS, LAYERS = 128, 16, 32, 2, 2
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(4, LENGTH))
CAUSAL = np.tril(np.ones((LENGTH, LENGTH), bool))
# Cheaper to compile than the default generator, which is most of what initialising these models costs.
KEY = jax.random.key(0, impl="unsafe_rbg")


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.RMSNorm()(x), mask=CAUSAL[None, None])
        hidden = nn.Dense(2 * WIDTH, name="up")(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH, name="down")(jax.nn.gelu(hidden))


class LinenTransformer(nn.Module):
    def setup(self):
        self.embed = nn.Embed(VOCAB, WIDTH)
        self.positions = self.param("positions", nn.initializers.zeros, (LENGTH, WIDTH))
        self.blocks = [LinenBlock() for _ in range(LAYERS)]
        self.head = nn.Dense(VOCAB)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[None]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class HaikuBlock(hk.Module):
    def __call__(self, x):
        attention = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=hk.initializers.VarianceScaling())
        normed = hk.RMSNorm(-1)(x)
        x += attention(normed, normed, normed, mask=CAUSAL[None, None])
        hidden = hk.Linear(2 * WIDTH, name="up")(hk.LayerNorm(-1, True, True)(x))
        return x + hk.Linear(WIDTH, name="down")(jax.nn.gelu(hidden))


def haiku_transformer(tokens):
    x = hk.Embed(VOCAB, WIDTH)(tokens) + hk.get_parameter("positions", (LENGTH, WIDTH), init=jnp.zeros)[None]
    for i in range(LAYERS):
        x = HaikuBlock(name=f"blocks_{i}")(x)
    return hk.Linear(VOCAB, name="head")(x)


class EquinoxBlock(eqx.Module):
    norm1: eqx.nn.RMSNorm
    attention: eqx.nn.MultiheadAttention
    norm2: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.norm1, self.norm2 = eqx.nn.RMSNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[0])
        self.up = eqx.nn.Linear(WIDTH, 2 * WIDTH, key=keys[1])
        self.down = eqx.nn.Linear(2 * WIDTH, WIDTH, key=keys[2])

    def __call__(self, x):
        normed = jax.vmap(self.norm1)(x)
        x += self.attention(normed, normed, normed, mask=CAUSAL)
        return x + jax.vmap(lambda row: self.down(jax.nn.gelu(self.up(self.norm2(row)))))(x)


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    positions: jax.Array
    blocks: list[EquinoxBlock]
    head: eqx.nn.Linear

    def __init__(self, key):
        first, last, *keys = jax.random.split(key, 2 + LAYERS)
        self.embed = eqx.nn.Embedding(VOCAB, WIDTH, key=first)
        self.positions = jnp.zeros((LENGTH, WIDTH))
        self.blocks = [EquinoxBlock(key) for key in keys]
        self.head = eqx.nn.Linear(WIDTH, VOCAB, key=last)

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(x)


def _linen(wrap):
    model = wrap(LinenTransformer())
    return model.init(KEY, TOKENS), model.apply


def _haiku(wrap):
    model = hk.without_apply_rng(hk.transform(wrap(haiku_transformer)))
    return model.init(KEY, TOKENS), model.apply


def _equinox(wrap):
    params, static = eqx.partition(wrap(EquinoxTransformer(KEY)), eqx.is_array)
    return params, lambda params, tokens: jax.vmap(eqx.combine(params, static))(tokens)


def through_flax(saved, target):
    return serialization.from_bytes(target, serialization.to_bytes(saved))


def _through_pickle(saved, target):
    return pickle.loads(pickle.dumps(saved))


def _through_equinox(saved, target):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, target)


@dataclasses.dataclass(frozen=True)
class Framework:
    with_policy: Callable
    make: Callable
    through_checkpoint: Callable  # (saved, target) -> restored, the way this framework does it
    block: type
    dense: type
    separator: str  # between "blocks" and the index

    def build(self, policy=None, rules=None, *, plain=False, run=jax.eval_shape):
        """Returns `(params, apply)`. The parameters are only shapes, unless `run` computes them."""
        applies = []

        def init():
            params, apply = self.make(
                lambda model: model if plain else self.with_policy(model, policy, rules)
            )
            applies.append(apply)
            return params

        return run(init), applies[0]

    def path(self, path):
        return path.replace("blocks/", f"blocks{self.separator}")


FRAMEWORKS = {
    "linen": Framework(mp_core.flax.with_policy, _linen, through_flax, LinenBlock, nn.Dense, "_"),
    "haiku": Framework(mp_core.haiku.with_policy, _haiku, _through_pickle, HaikuBlock, hk.Linear, "_"),
    "equinox": Framework(
        mp_core.equinox.with_policy, _equinox, _through_equinox, EquinoxBlock, eqx.nn.Linear, "/"
    ),
}

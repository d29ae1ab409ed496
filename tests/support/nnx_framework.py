"""The transformer of `frameworks.py`, written in Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx

import mp_core.flax
from tests.support.frameworks import CAUSAL, HEADS, KEY, LAYERS, LENGTH, VOCAB, WIDTH, Framework, through_flax


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm1(x), mask=CAUSAL[None, None])
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((LENGTH, WIDTH)))
        self.blocks = nnx.List([NnxBlock(rngs) for _ in range(LAYERS)])
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[None]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def _nnx(wrap):
    graphdef, params = nnx.split(wrap(NnxTransformer(nnx.Rngs(KEY))))
    return params, lambda params, tokens: nnx.merge(graphdef, params)(tokens)


def _through_nnx(saved, target):
    target = jax.tree.map(lambda leaf: leaf, target)
    nnx.replace_by_pure_dict(target, through_flax(nnx.to_pure_dict(saved), nnx.to_pure_dict(target)))
    return target


NNX = Framework(mp_core.flax.with_policy, _nnx, _through_nnx, NnxBlock, nnx.Linear, "/")

"""A catalogue for `python -m bench ops`, with one implementation for each way of going wrong."""

import os

import jax
import jax.numpy as jnp

import mp_core as mp
from bench.ops.case import Case

X = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def plain(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def raises(x):
    raise RuntimeError("planted")


def cases(platform, quick):
    def norm(name, **implementations):
        return Case(name, (X,), implementations, plain, tolerance=1e-5, bytes=2 * 4 * X.size)

    return [
        Case(
            "ceiling-copy",
            (X,),
            {"XLA": jnp.negative},
            None,
            jnp.negative,
            bytes=2 * 4 * X.size,
            kind="ceiling",
            donates=True,
        ),
        norm(
            "first",
            wrong=lambda x: mp.rms_norm(x).at[-1, -1].add(0.01),
            nan=lambda x: mp.rms_norm(x).at[0, 0].set(jnp.nan),
            short=lambda x: mp.rms_norm(x)[:1],
            raises=raises,
            refused=lambda x: mp.rms_norm(x, backend="mosaic_tpu" if platform != "tpu" else "triton"),
            auto=mp.rms_norm,
        ),
        norm("second", crashes=lambda x: os._exit(134), auto=mp.rms_norm),
    ]

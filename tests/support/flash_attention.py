"""Runs attention on our GPU kernels, in JAX's interpreter or on the PTX model, and draws cases."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
from hypothesis import strategies as st

import mp_core as mp
from mp_kernels.core import chips
from mp_kernels.ops.attention.family import FAMILY
from tests.support import attention
from tests.support.accuracy import normal
from tests.support.attention import coins
from tests.support.backends import BF16, F16, F32

OPTIONS = ("causal", "window", "lengths", "segments", "mask", "bias", "softcap", "sinks", "dropout")


@dataclasses.dataclass(frozen=True)
class Case:
    """Sizes and options. The seed decides their values, and the axes of a bias or a mask."""

    queries: int
    keys: int
    options: tuple[str, ...] = ()
    batch: int = 1
    groups: int = 1
    repeats: int = 1
    head_dim: int = 32
    value_dim: int = 32
    dtype: type = BF16
    seed: int = 0

    def operands(self):
        sizes = self.batch, self.queries, self.keys, self.groups * self.repeats, self.groups
        return attention.operands(self.dtype, *sizes, self.head_dim, self.value_dim)

    def keywords(self):
        rng, heads = np.random.default_rng(self.seed), self.groups * self.repeats

        def some_axes():
            return [
                size if rng.random() < 0.7 else 1 for size in (self.batch, heads, self.queries, self.keys)
            ]

        def in_patches(shape):
            """A mask with whole blocks that are visible, whole blocks that are not, and mixed ones."""
            density = rng.choice([0, 0.6, 1, 1], (*shape[:2], -(-shape[2] // 128), -(-shape[3] // 128)))
            density[..., 0] = np.maximum(density[..., 0], 0.6)
            return rng.random(shape) < density.repeat(128, 2).repeat(128, 3)[..., : shape[2], : shape[3]]

        def ids(length):
            runs = np.sort(rng.integers(3, size=(self.batch, length)))
            return np.int32([40, -7, 8])[runs]

        def lengths(size):
            return np.int32([rng.integers(size // 2, size) + 1, *rng.integers(size + 2, size=self.batch - 1)])

        every = {
            "causal": {"is_causal": True},
            "window": {"local_window_size": tuple(rng.integers(20, 150, 2).tolist())},
            "lengths": {
                "query_seq_lengths": lengths(self.queries),
                "key_value_seq_lengths": lengths(self.keys),
            },
            "segments": {
                "segment_ids": ids(self.keys)
                if self.queries == self.keys
                else (ids(self.queries), ids(self.keys))
            },
            "mask": {"mask": in_patches(some_axes())},
            # A bias that all keys share would have a gradient of zero.
            "bias": {"bias": normal(self.seed, (*some_axes()[:3], self.keys), F32)},
            "softcap": {"softcap": 3.0},
            "sinks": {"sinks": normal(self.seed, heads, F32) + 2},
            "dropout": {"dropout_mask": coins(self.seed, some_axes(), 0.9), "dropout_rate": 0.1},
        }
        return {name: value for option in self.options for name, value in every[option].items()}


def cases(longest, widest):
    head_sizes = st.integers(8, widest) | st.sampled_from(
        [size for size in (32, 64, 128, 256) if size <= widest]
    )
    lengths = st.integers(17, longest) | st.sampled_from([64, 128])
    return st.builds(
        lambda case, is_square: dataclasses.replace(case, keys=case.queries) if is_square else case,
        st.builds(
            Case,
            queries=lengths,
            keys=lengths,
            options=st.tuples(*(st.sampled_from([(name,), ()]) for name in OPTIONS)).map(
                lambda x: sum(x, ())
            ),
            batch=st.integers(1, 2),
            groups=st.integers(1, 2),
            repeats=st.integers(1, 2),
            head_dim=head_sizes,
            value_dim=head_sizes,
            dtype=st.sampled_from([BF16, F16]),
            seed=st.integers(0, 1000),
        ),
        st.booleans(),
    )


@contextlib.contextmanager
def as_on(target, **changes):
    """Makes ops choose as they would on that chip, and changes these fields of attention's tiles."""
    kernels = FAMILY.kernels("mosaic_gpu")
    candidates = kernels.candidates
    with (
        mock.patch.object(chips, "identify", lambda *_: chips.CHIPS[target]),
        mock.patch.object(
            kernels, "candidates", lambda *args: [dataclasses.replace(candidates(*args)[0], **changes)]
        ),
    ):
        yield


interpreted = functools.partial(mp.dot_product_attention, backend="mosaic_gpu", interpret=True)


def both_passes(args, options, attend=interpreted):
    return jax.device_get(jax.jit(attention.both_passes(attend, options))(*args))


def forward_pass(args, options, attend=interpreted):
    return {"y": np.asarray(jax.jit(functools.partial(attend, **options))(*args[1:]))}


def check(case, attend=interpreted, passes=both_passes):
    """Compares with float64. The kernels get NaN beyond the lengths."""
    args, options = case.operands(), case.keywords()
    given = attention.with_padding(args, options, np.nan) if "lengths" in case.options else args
    attention.assert_right(passes(given, options, attend), args, options)

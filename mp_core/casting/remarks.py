"""Lets `autocast` tell `explain` about decisions that leave no mark in the traced program."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
from jax.extend.core import JaxprEqn

# The equation that gives the source line, and the op and the reason that `explain` prints.
Remark = tuple[JaxprEqn, str, str]


@dataclasses.dataclass(eq=False)
class _Collector:
    remarks: list[Remark]


# JAX offers no way to return these with the trace. A note on an equation is a named scope or XLA metadata, so
# it would end up in every user's compiled program, and differentiation may drop or repeat the equation. So
# remarks are made while tracing, which a cached `jit` skips. A user context is part of jit's cache key, and
# each new collector therefore has such a function traced again.
_collector = jax.make_user_context(None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Remark]]:
    collector = _Collector([])
    with _collector(collector):
        yield collector.remarks


def add(eqn: JaxprEqn, op: str, reason: str) -> None:
    if (collector := _collector.value) is not None:
        collector.remarks.append((eqn, op, reason))

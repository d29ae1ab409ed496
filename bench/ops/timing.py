"""Seconds a call: by the wall clock on a CPU, and without the host's dispatch cost on an accelerator.

There the calls are queued behind other work, which keeps the device busy until the host has queued them all.
The time from the end of that work to the end of the last call is the device's alone.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# 512 MiB of f32, so the busy work also empties the device's cache.
_BUSY_ELEMENTS = 2**27
_FIRST_REPEATS, _MOST_REPEATS = 16, 1024

Calls = Sequence[Callable[[], Any]]


def wall_seconds(calls: Iterator[Callable[[], Any]]) -> float:
    """Of the next call."""
    call = next(calls)
    start = time.perf_counter()
    results = jax.block_until_ready(call())
    seconds = time.perf_counter() - start
    del results  # freed off the clock
    return seconds


@dataclasses.dataclass
class QueuedTimer:
    """Lengthens the busy work until the host gets ahead of the device."""

    # Given the calls and the length of the busy work: their seconds, and whether the host was ahead.
    attempt: Callable[[Calls, int], tuple[float, bool]]
    calls: Calls
    repeats: int = _FIRST_REPEATS
    hid_dispatch: bool = True

    def __call__(self) -> float:
        seconds, ahead = self.attempt(self.calls, self.repeats)
        while not ahead and self.repeats < _MOST_REPEATS:
            self.repeats *= 4
            seconds, ahead = self.attempt(self.calls, self.repeats)
        self.hid_dispatch &= ahead
        return seconds / len(self.calls)


@functools.partial(jax.jit, static_argnums=1)
def _busy_work(x: jax.Array, repeats: int) -> jax.Array:
    # The count is static: for any other loop the host would wait for the device at each step.
    return jax.lax.fori_loop(0, repeats, lambda _, x: x * 0.5 + 1, x)


def queued_in_jax(calls: Calls, repeats: int, elements: int = _BUSY_ELEMENTS) -> tuple[float, bool]:
    busy = _busy_work(jnp.zeros(elements, jnp.float32), repeats)
    results = [call() for call in calls]
    last = jax.tree.leaves(results[-1])[-1]  # a call's results are all ready together
    ahead = not busy.is_ready()
    busy.block_until_ready()
    start = time.perf_counter()
    last.block_until_ready()
    return time.perf_counter() - start, ahead


def queued_in_torch(calls: Calls, repeats: int) -> tuple[float, bool]:
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    busy = torch.zeros(_BUSY_ELEMENTS, device="cuda")
    for _ in range(repeats):
        busy.add_(1)
    start.record()
    for call in calls:
        call()
    end.record()
    ahead = not start.query()
    end.synchronize()
    return start.elapsed_time(end) / 1000, ahead

"""Seconds per call: by the wall clock on a CPU, and without the host's dispatch cost on an accelerator.

On an accelerator the calls are queued behind other work, which keeps the device busy while the host gets
ahead. From the end of that work to the end of the last call, the device then never waits for the host.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# 512 MiB of f32, so the busy work also empties the device's cache.
_BUSY_ELEMENTS = 2**27
_FIRST_REPEATS, _MOST_REPEATS = 16, 1024
# The host notices the end of a call tens of microseconds late, which must be small beside what is timed.
_WINDOW_SECONDS = 5e-3
# JAX makes the host wait once 32 calls are in flight.
_MOST_QUEUED = 24

Calls = Sequence[Callable[[], Any]]


def wall_seconds(calls: Iterator[Callable[[], Any]]) -> float:
    """Times the next call."""
    call = next(calls)
    start = time.perf_counter()
    results = jax.block_until_ready(call())
    seconds = time.perf_counter() - start
    del results  # freeing them is not timed
    return seconds


@dataclasses.dataclass
class QueuedTimer:
    """Each call returns one sample. It adapts the length of the busy work and the number of timed calls."""

    # Given the calls and the length of the busy work, returns their seconds and whether the host was ahead.
    attempt: Callable[[Calls, int], tuple[float, bool]]
    calls: Calls  # the same function, on different arguments
    repeats: int = _FIRST_REPEATS
    hid_dispatch: bool = True
    rounds: int = 1  # how often a sample goes through `calls`
    most_calls: int = 1024

    def __call__(self) -> float:
        while True:
            calls = list(self.calls) * self.rounds
            seconds, ahead = self.attempt(calls, self.repeats)
            most_rounds = max(1, self.most_calls // len(self.calls))
            if not ahead and self.hid_dispatch:
                self._give_the_host_more_time()
            elif seconds < _WINDOW_SECONDS and self.rounds < most_rounds:
                wanted = math.ceil(1.2 * self.rounds * _WINDOW_SECONDS / max(seconds, 1e-6))
                self.rounds = min(wanted, most_rounds)
            else:
                return seconds / len(calls)

    def _give_the_host_more_time(self) -> None:
        if self.repeats < _MOST_REPEATS:
            self.repeats *= 4
        elif self.rounds * len(self.calls) > max(_MOST_QUEUED, len(self.calls)):
            # The host is slower than the device, so time only as many calls as can be queued beforehand.
            self.most_calls, self.rounds, self.repeats = _MOST_QUEUED, 1, _FIRST_REPEATS
        else:
            # The program itself makes the host wait, as `lax.cond` does on a GPU. Busy work can't help.
            self.hid_dispatch, self.repeats = False, 0


@functools.partial(jax.jit, static_argnums=1)
def _busy_work(x: jax.Array, repeats: int) -> jax.Array:
    # The count is static, because in any other loop the host waits for the device at each step.
    return jax.lax.fori_loop(0, repeats, lambda _, x: x * 0.5 + 1, x)


def queued_in_jax(calls: Calls, repeats: int, elements: int | None = None) -> tuple[float, bool]:
    busy = _busy_work(jnp.zeros(elements or _BUSY_ELEMENTS, jnp.float32), repeats)
    # Only the latest results are kept, so that the device can reuse the memory of the others.
    for call in calls[:_MOST_QUEUED]:
        results = call()
    ahead = not busy.is_ready()
    # If the host was late, some of those calls have already run. Then all calls are timed again.
    jax.block_until_ready(busy if ahead else results)
    remaining = calls[_MOST_QUEUED:] if ahead else calls
    start = time.perf_counter()
    for call in remaining:
        # A call's results all become ready together. If they are, the device has run out of work.
        ahead = ahead and not jax.tree.leaves(results)[-1].is_ready()
        results = call()
    jax.block_until_ready(results)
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

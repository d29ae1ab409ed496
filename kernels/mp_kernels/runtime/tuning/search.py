"""Times the candidates for an op on one device, after checking each one's result."""

import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mp_kernels.backends.table import BACKENDS
from mp_kernels.core import chips
from mp_kernels.core.arrays import F32, widened
from mp_kernels.core.errors import describe
from mp_kernels.core.op import Avals, KernelOp, Named, Op
from mp_kernels.runtime import dispatch
from mp_kernels.runtime.dispatch import Request, Site
from mp_kernels.runtime.primitive import call
from mp_kernels.runtime.tuning import cache

# A kernel has to win by this much: XLA can fuse its own code with the op's neighbours, and timings are noisy.
_MARGIN = 1.03
_SAMPLES = 7
# One launch runs the op this many times, on different copies of the operands, which hides the host's dispatch
# cost behind the device's work and keeps the operands out of the device's cache.
_MOST_COPIES = 16
_BYTES_FOR_COPIES = 512 * chips.MIB
# Random integer operands stay below this, so that every integer dtype holds them.
_INTEGER_LIMIT = 8


def tune(jobs: Sequence[tuple[Op, Avals]], device: Any) -> None:
    """Finds the winner for each distinct job, and stores it as soon as it is known."""
    chip = chips.of_device(device)
    distinct = {
        cache.key(chip, op.name, op.problem(avals)): (op, avals)
        for op, avals in jobs
        if isinstance(op, KernelOp)
        and not dispatch.is_empty(op, avals)
        and not op.refusal_of_all_kernels()
        and (not op.family.tunes_only_tiles or len(list(_requests(op, avals, chip))) > 1)
    }
    winners: dict[str, cache.Winner] = {}
    leader = jax.process_index() == 0
    for number, (key, (op, avals)) in enumerate(distinct.items() if leader else (), 1):
        types = " ".join(map(describe, list(avals.values())[:3]))
        _say(f"autotune [{number}/{len(distinct)}] {op.name} {types}")
        # `avals` are the types of one device's shards, so they are timed outside any mesh.
        with jax.default_device(device), jax.set_mesh(None):
            winners[key] = _search(op, avals, list(_requests(op, avals, chip)))
        cache.store({key: winners[key]})
    if jax.process_count() > 1:
        shared = cache.decode(_from_first_process(cache.encode(winners)))
        cache.store(shared)


def _requests(op: KernelOp, avals: Avals, chip: chips.Chip) -> Iterator[Request]:
    backends = list(BACKENDS)
    if op.family.tunes_only_tiles:
        default = dispatch.choose(op, avals, Request(), Site(chip))
        backends = [backend for backend in backends if backend == (default.otherwise or default).backend]
    else:
        yield Request("jnp")
    for backend in backends:
        choice = dispatch.choose(op, avals, Request(backend), Site(chip))
        if choice.backend == backend:
            for tiles in op.family.kernels(backend).candidates(choice.problem, chip):
                yield Request(backend, required=True, tiles=tiles)


def _search(op: KernelOp, avals: Avals, requests: Sequence[Request]) -> cache.Winner:
    size = sum(aval.size * aval.dtype.itemsize for aval in avals.values())
    copies = max(1, min(_MOST_COPIES, _BYTES_FOR_COPIES // size, 256 // len(avals)))
    operands = [_random_operands(op, avals, seed) for seed in range(copies)]
    expected = jax.jit(op.reference)(operands[0])
    timed = []
    for request in requests:
        tiles = None if request.tiles is None else dataclasses.asdict(request.tiles)
        label = " ".join([request.backend, *(f"{name}={value}" for name, value in (tiles or {}).items())])
        run = jax.jit(lambda sets, request=request: [call(op, request, args) for args in sets])
        if not all(_agrees(result, expected[name]) for name, result in run(operands)[0].items()):
            _say(f"  {label}: wrong result, left out")
            continue
        seconds = _seconds(lambda run=run: run(operands)) / copies  # type: ignore[misc]
        _say(f"  {label}: {seconds * 1e6:.1f} µs")
        timed.append(cache.Winner(request.backend, tiles, seconds))
    if not timed:
        raise RuntimeError(f"autotune: no candidate for {op.name} agrees with its definition, not even XLA.")
    return min(timed, key=lambda winner: winner.seconds * (1 if winner.backend == "jnp" else _MARGIN))


def _random_operands(op: KernelOp, avals: Avals, seed: int) -> Named:
    generator = np.random.default_rng(seed)
    chosen = op.family.tuning_operands(avals, generator)

    def values(name: str, aval: Any) -> Any:
        if name in chosen:
            return chosen[name]
        if jnp.issubdtype(aval.dtype, jnp.inexact):
            # These are small enough that sums of their products fit f16.
            return generator.standard_normal(aval.shape, np.float32) * 0.25
        return generator.integers(2 if aval.dtype == np.bool_ else _INTEGER_LIMIT, size=aval.shape)

    return {name: jnp.asarray(np.asarray(values(name, a)).astype(a.dtype)) for name, a in avals.items()}


@jax.jit
def _agrees(actual: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        return (actual == expected).all()
    # Two correct results can differ by a rounding, and two f32 sums by the order of their terms.
    bound = max(2 * float(jnp.finfo(actual.dtype).eps), 1e-4)
    actual, expected = (x.astype(widened(x.dtype)) for x in (actual, expected))
    # A result may hold intended infinities, which must then be the same in both.
    error = jnp.where(actual == expected, 0, jnp.abs(actual - expected)).astype(F32)
    size = jnp.where(jnp.isfinite(expected), jnp.abs(expected), 0).astype(F32)
    return error.max(initial=0) <= bound * size.max(initial=0)


def _seconds(run: Callable[[], Any]) -> float:
    def sample(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            results = run()
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / launches

    launches = min(math.ceil(0.01 / sample(1)), 8)
    return statistics.median(sample(launches) for _ in range(_SAMPLES))


def _from_first_process(data: bytes) -> bytes:
    from jax.experimental.multihost_utils import broadcast_one_to_all

    length = int(broadcast_one_to_all(np.int32(len(data))))
    buffer = np.frombuffer(data[:length].ljust(length), np.uint8)
    return np.asarray(broadcast_one_to_all(buffer), np.uint8).tobytes()


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

"""One measurement: compile an implementation, check its result, then time it beside the baseline."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mp_core as mp
from bench.backends import KERNEL_BACKENDS
from bench.ops import data, timing
from bench.ops.case import Case, TorchFunction
from bench.ops.records import Result

Sampler = Callable[[], float]
# Calls `before` and then `sample` the given number of times, and returns what `sample` returned.
Repeat = Callable[[Callable[[], None], Sampler, int], Sequence[float]]

_OURS = ("auto", *KERNEL_BACKENDS)
# A norm over millions of elements hides a few wrong ones. So no single error may exceed this many times the
# tolerance, relative to the largest element.
_ELEMENT_FACTOR = 4
# Temporary memory is reported once an implementation or its baseline holds this much.
_NOTABLE_BYTES = 16 << 20
# An eager call takes microseconds, so this many are timed together.
_EAGER_CALLS = 100


class WrongResult(Exception):
    pass


class Unavailable(Exception):
    """The implementation does not run on this device."""


@dataclasses.dataclass(frozen=True)
class _Runner:
    results: Any  # on the first set of arguments
    sample: Sampler
    temporary_bytes: int | None = None


class Prepared:
    """What the implementations of a case share: its arguments, the right results, and the baseline."""

    def __init__(
        self, case: Case, platform: str, *, copies: int | None = None, rehearse: bool = False
    ) -> None:
        """`rehearse` uses the timer for accelerators even on a CPU."""
        self.case, self.platform, self.rehearse = case, platform, rehearse
        self.sets = data.argument_sets(case, platform, copies)
        # Shared by all implementations, so that none runs on arguments that another just left in the cache.
        self._turns = itertools.cycle(range(len(self.sets)))
        self.baseline = None if case.baseline is None else self._runner(case.baseline)
        if case.reference is not None:
            self.expected = case.reference(*self.sets[0])
        elif self.baseline is not None:
            self.expected = self.baseline.results
        else:
            raise ValueError(f"{case.name} has neither a reference nor a baseline to be checked against.")
        if self.baseline is not None:
            self._check(case.baseline_name, self.baseline)

    def measure(self, name: str, rounds: int, repeat: Repeat) -> Result:
        """Checks one implementation, and then times it unless `rounds` is 0."""
        case, function = self.case, self.case.implementations[name]
        if isinstance(function, TorchFunction):
            notes, runner = [], self._torch_runner(function)
        else:
            notes, runner = list(self._backends_used(name, function)), self._runner(function)
        error = self._check(name, runner)
        baseline_seconds = []

        def sample_baseline() -> None:
            if self.baseline is not None:
                baseline_seconds.append(self.baseline.sample())

        if rounds and case.kind != "compile":
            runner.sample()  # warms up the allocator
        seconds = tuple(repeat(sample_baseline, runner.sample, rounds))
        for whose, timed in ((name, runner), (case.baseline_name, self.baseline)):
            if timed and isinstance(timed.sample, timing.QueuedTimer) and not timed.sample.hid_dispatch:
                notes.append(f"{whose} includes dispatch")
        held = runner.temporary_bytes, self.baseline and self.baseline.temporary_bytes
        if rounds and None not in held and any(size >= _NOTABLE_BYTES for size in held):  # type: ignore[operator]
            notes.append("holds {:,.0f} MiB against {:,.0f}".format(*(size / 2**20 for size in held)))  # type: ignore[operator]
        return Result(
            case.name,
            name,
            "ok",
            "; ".join(notes),
            case.kind,
            case.bytes,
            case.flops,
            seconds,
            tuple(baseline_seconds),
            error,
            case.baseline_name,
        )

    def _backends_used(self, name: str, function: Callable[..., Any]) -> Iterator[str]:
        """A note on what really runs. Raises if a backend's name would be put on XLA's results."""
        if name not in _OURS or self.case.kind != "op":
            return
        rows = [row for row in mp.explain(function, *self.case.args).rows if row.backend != "xla"]
        used = {row.backend for row in rows}
        if name != "auto" and name not in used:
            raise mp.UnsupportedError(f"no op ran on {name}: {rows[0].reason if rows else 'there is none'}")
        if used - {name}:
            yield "ran " + ", ".join(sorted(used))
        # An op on a pytree may run its kernel on some of the leaves only.
        yield from {row.reason for row in rows if row.backend == name and "jnp" in row.reason}

    def _runner(self, function: Callable[..., Any]) -> _Runner:
        if self.case.kind == "compile":
            compiled, first = _timed_compile(function, self.sets[0])
            again = (_timed_compile(function, self.sets[0])[1] for _ in itertools.count())
            return _Runner(compiled(*self.sets[0]), itertools.chain([first], again).__next__)
        if self.case.kind == "eager":
            repeated = functools.partial(_call_repeatedly, function, self.sets[0])
            return _Runner(
                function(*self.sets[0]),
                lambda: timing.wall_seconds(itertools.repeat(repeated)) / _EAGER_CALLS,
            )
        donated = 1 if self.case.donates else self.case.state_args
        compiled = jax.jit(function, donate_argnums=tuple(range(donated))).lower(*self.sets[0]).compile()

        def initial_state() -> Any:
            # A copy, because donation deletes it and the other implementations start from the same state.
            return jax.tree.map(jnp.copy, self.sets[0][:donated])

        state = initial_state()

        def call(args: tuple[Any, ...]) -> Any:
            nonlocal state
            results = compiled(*state, *args[donated:])
            if donated:
                state = (results,) if self.case.donates else results[:donated]
            return results

        calls = [functools.partial(call, args) for args in self.sets]
        attempt = functools.partial(timing.queued_in_jax, elements=1024 if self.rehearse else None)
        first = compiled(*initial_state(), *self.sets[0][donated:])
        memory = getattr(compiled.memory_analysis(), "temp_size_in_bytes", None)
        return _Runner(first, self._sampler(calls, attempt), memory)

    def _torch_runner(self, rival: TorchFunction) -> _Runner:
        import torch

        if self.platform != "cpu" and not (self.platform == "gpu" and torch.cuda.is_available()):
            raise Unavailable(f"this PyTorch does not run on the {self.platform.upper()}")
        # Cloned, since PyTorch may work in place.
        sets = jax.tree.map(lambda x: torch.from_dlpack(x).clone(), self.sets)
        calls = [functools.partial(rival.function, *args) for args in sets]
        results = jax.tree.map(lambda x: x.detach().float().cpu().numpy().copy(), calls[0]())
        return _Runner(results, self._sampler(calls, timing.queued_in_torch))

    def _sampler(self, calls: timing.Calls, attempt: Callable[..., tuple[float, bool]]) -> Sampler:
        if self.platform == "cpu" and not self.rehearse:
            return functools.partial(timing.wall_seconds, (calls[turn] for turn in self._turns))
        return timing.QueuedTimer(attempt, calls)

    def _check(self, name: str, runner: _Runner) -> float:
        """Returns the largest relative error of any result."""
        case = self.case
        actual, expected = (
            jax.tree.leaves(case.compared(results) if case.compared else results)
            for results in (runner.results, self.expected)
        )
        if (shapes := list(map(np.shape, actual))) != list(map(np.shape, expected)) or not shapes:
            raise WrongResult(f"{name} gives results of the wrong shapes, {shapes[:4]}")
        tolerance = case.tolerance if name in _OURS else case.rival_tolerance or case.tolerance
        errors = np.array(jax.device_get(list(map(_relative_errors, actual, expected))))
        limits = {"result": tolerance, "worst element of result": _ELEMENT_FACTOR * tolerance}
        for column, (what, limit) in zip(errors.T, limits.items(), strict=True):
            worst = int(np.argmax(column))  # the first NaN, if there is one
            if not column[worst] <= limit:
                raise WrongResult(f"{name}'s {what} {worst} is off by {column[worst]:.2g} > {limit:g}")
        return float(errors[:, 0].max())


@jax.jit
def _relative_errors(actual: jax.Array, expected: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In the 2-norm, and in the maximum norm."""
    expected = expected.astype(jnp.float32)
    error = jnp.abs(actual.astype(jnp.float32) - expected)
    squared_error, largest_error = jnp.sum(jnp.square(error)), error.max(initial=0)
    return (
        jnp.where(squared_error == 0, 0, jnp.sqrt(squared_error / jnp.sum(jnp.square(expected)))),
        jnp.where(largest_error == 0, 0, largest_error / jnp.abs(expected).max(initial=0)),
    )


def _call_repeatedly(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return [function(*args) for _ in range(_EAGER_CALLS)]


def _timed_compile(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, float]:
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, time.perf_counter() - start


def repeat_plainly(before: Callable[[], None], sample: Sampler, rounds: int) -> list[float]:
    """A `Repeat` that does not need pytest-benchmark."""
    seconds = []
    for _ in range(rounds):
        before()
        seconds.append(sample())
    return seconds

"""One measurement: compile an implementation, check its result, then time it in turn with plain jnp."""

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
from bench.ops import data, timing
from bench.ops.case import Case, TorchFunction
from bench.ops.records import BASELINE, Result

Sampler = Callable[[], float]
# Calls `before` and then `sample`, so many times, and returns what `sample` returned.
Repeat = Callable[[Callable[[], None], Sampler, int], Sequence[float]]


class WrongResult(Exception):
    pass


class Unavailable(Exception):
    """The implementation does not run on this device."""


@dataclasses.dataclass(frozen=True)
class _Runner:
    results: Any  # on the first set of arguments
    sample: Sampler


class Prepared:
    """What a case's implementations share: its arguments, the right results, and plain jnp."""

    def __init__(self, case: Case, platform: str) -> None:
        self.case, self.platform = case, platform
        self.sets = data.argument_sets(case, platform)
        # One turn for all, so that no call runs on the arguments that the one before it left in the cache.
        self._turns = itertools.cycle(range(len(self.sets)))
        self.baseline = None if case.baseline is None else self._runner(case.baseline)
        if case.reference is not None:
            self.expected = case.reference(*self.sets[0])
        elif self.baseline is not None:
            self.expected = self.baseline.results
        else:
            raise ValueError(f"{case.name} has neither a reference nor a baseline to be checked against.")
        if self.baseline is not None:
            self._check(BASELINE, self.baseline)

    def measure(self, name: str, rounds: int, repeat: Repeat) -> Result:
        case, function = self.case, self.case.implementations[name]
        runner = (
            self._torch_runner(function) if isinstance(function, TorchFunction) else self._runner(function)
        )
        error = self._check(name, runner)
        baseline_seconds = []

        def sample_baseline() -> None:
            if self.baseline is not None:
                baseline_seconds.append(self.baseline.sample())

        if case.kind != "compile":
            runner.sample()  # warms the allocator up
        seconds = tuple(repeat(sample_baseline, runner.sample, rounds))
        note = "; ".join(self._notes(name, runner))
        return Result(
            case.name,
            name,
            "ok",
            note,
            case.kind,
            case.bytes,
            case.flops,
            seconds,
            tuple(baseline_seconds),
            error,
        )

    def _notes(self, name: str, runner: _Runner) -> Iterator[str]:
        function = self.case.implementations[name]
        if name == "auto" and self.case.kind == "op" and not isinstance(function, TorchFunction):
            backends = {row.backend for row in mp.explain(function, *self.case.args).rows} - {"xla"}
            yield "ran " + ", ".join(sorted(backends))
        for whose, timed in ((name, runner), (BASELINE, self.baseline)):
            if timed and isinstance(timed.sample, timing.QueuedTimer) and not timed.sample.hid_dispatch:
                yield f"{whose} includes dispatch"

    def _runner(self, function: Callable[..., Any]) -> _Runner:
        if self.case.kind == "compile":
            compiled, first = _timed_compile(function, self.sets[0])
            again = (_timed_compile(function, self.sets[0])[1] for _ in itertools.count())
            return _Runner(compiled(*self.sets[0]), itertools.chain([first], again).__next__)
        compiled = (
            jax.jit(function, donate_argnums=0 if self.case.donates else ()).lower(*self.sets[0]).compile()
        )

        def call(turn: int) -> Any:
            results = compiled(*self.sets[turn])
            if self.case.donates:
                self.sets[turn] = (results,)
            return results

        calls = [functools.partial(call, turn) for turn in range(len(self.sets))]
        return _Runner(calls[0](), self._sampler(calls, timing.queued_in_jax))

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
        if self.platform == "cpu":
            return functools.partial(timing.wall_seconds, (calls[turn] for turn in self._turns))
        return timing.QueuedTimer(attempt, calls)

    def _check(self, name: str, runner: _Runner) -> float:
        actual, expected = jax.tree.leaves(runner.results), jax.tree.leaves(self.expected)
        if (shapes := list(map(np.shape, actual))) != list(map(np.shape, expected)):
            raise WrongResult(f"{name} gives results of the wrong shapes, {shapes[:4]}")
        errors = np.array(jax.device_get(list(map(_relative_error, actual, expected))))
        worst = int(np.argmax(errors))  # the first NaN, if there is one
        if not errors[worst] <= self.case.tolerance:
            raise WrongResult(
                f"{name}'s result {worst} is off by {errors[worst]:.2g} > {self.case.tolerance:g}"
            )
        return float(errors[worst])


@jax.jit
def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    squared_error = jnp.sum(jnp.square(actual - expected))
    return jnp.where(squared_error == 0, 0, jnp.sqrt(squared_error / jnp.sum(jnp.square(expected))))


def _timed_compile(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, float]:
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, time.perf_counter() - start


def repeat_plainly(before: Callable[[], None], sample: Sampler, rounds: int) -> list[float]:
    """For a machine without pytest-benchmark."""
    seconds = []
    for _ in range(rounds):
        before()
        seconds.append(sample())
    return seconds

"""The cases of each command, and its tasks in the order in which they run."""

import dataclasses
import functools
import importlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from bench import backends, families
from bench.ops.case import Case, TorchFunction, Unavailable
from bench.ops.records import Options, Task
from bench.workload import TOLERANCES, Function, Workload, in_float32, shaped, size_in_bytes

_MANY_LEAVES = 500


class Catalogue:
    """Builds each case on first use, because building one may trace a whole model."""

    def __init__(self, options: Options) -> None:
        self.options, self.platform = options, jax.default_backend()
        self.backends = (
            [backends.quickest_interpreted_backend()] if options.rehearse else backends.native_backends()
        )
        self.absent_rivals: set[str] = set()
        if options.families:
            families.__path__ = [options.families]
        checks: dict[str, families.Entry] = {}
        timings: dict[str, families.Entry] = {}
        ready = list(ceilings(self.platform, options.rehearse))
        if options.command == "chip":
            checks = families.collect("for_chip_checks", options.rehearse)
            timings = families.collect("for_chip_timings", options.rehearse)
        elif options.catalogue:
            ready = importlib.import_module(options.catalogue).cases(self.platform, options.quick)
        else:
            timings = families.collect("for_ops", self.platform, options.quick)
        # Both are keyed by whether the case is only checked, and by its name.
        self._entries = {(True, name): entry for name, entry in checks.items()}
        self._entries |= {(False, name): entry for name, entry in timings.items()}
        self._cases = {(case.kind == "check", case.name): case for case in ready}
        if len(self._cases) < len(ready):
            raise ValueError(f"Each case needs a name of its own, got {sorted(case.name for case in ready)}.")

    def case(self, task: Task) -> Case:
        key = task.kind == "check", task.case
        if key not in self._cases:
            if missing := self._entries[key].missing:
                raise Unavailable(missing)
            workload = self._entries[key].build()
            self.absent_rivals |= workload.rivals.keys() - workload.available_rivals().keys()
            self._cases[key] = as_case(task.case, workload, self.backends, self.options.rehearse, key[0])
        return self._cases[key]

    def tasks(self) -> list[Task]:
        """Every task, the most valuable first."""
        ranked = []
        for is_check, name in dict.fromkeys([*self._cases, *self._entries]):
            family = self._entries[is_check, name].family if (is_check, name) in self._entries else ""
            task = Task("check" if is_check else "op", name, "auto", family)
            try:
                case = self.case(task)
            except Exception:  # The task meets the same error when it runs, and that is then its result.
                ranked.append((0, task))
                continue
            planned = [(case.kind, implementation) for implementation in case.implementations]
            for kind, implementation in planned + [("tune", "auto")] * case.autotune:
                task = Task(kind, name, implementation, family, self.options.case_limit or self._limit(case))
                ranked.append((_rank(task, case), task))
        return [task for _, task in sorted(ranked, key=lambda pair: pair[0])]

    def _limit(self, case: Case) -> int:
        if self.options.command == "ops":
            return (1200 if self.platform == "cpu" else 240) * (3 if case.kind == "compile" else 1)
        return 60 if case.kind in ("check", "ceiling") else 240 if case.whole_model else 150


def _rank(task: Task, case: Case) -> int:
    """What compiles slowly, or can't be compiled ahead, comes last. A time limit then costs the least."""
    if task.kind in ("check", "ceiling", "compile", "tune"):
        return {"check": 0, "ceiling": 1, "compile": 6, "tune": 7}[task.kind]
    if case.whole_model:
        return 5 if isinstance(case.implementations[task.implementation], TorchFunction) else 2
    return 4 if len(jax.tree.leaves(case.args)) > _MANY_LEAVES else 3


def as_case(
    name: str, workload: Workload, kernels: Sequence[str], interpret: bool = False, is_check: bool = False
) -> Case:
    """A timing has `auto`, the backends in `kernels` and the rivals. A check has only the backends."""
    dtypes = {x.dtype for x in jax.tree.leaves(workload.args) if jnp.issubdtype(x.dtype, jnp.floating)}
    implementations: dict[str, Function | TorchFunction] = {"auto": workload.on("auto")}
    if workload.per_backend and not workload.times_compilation:
        implementations = {} if is_check else implementations
        for backend in kernels:
            # This leaves out a backend that lacks one of the dtypes, as `mosaic_tpu` lacks float16.
            if not any(backends.refusal(backend, interpret=interpret, dtype=dtype) for dtype in dtypes):
                implementations[backend] = workload.on(backend, interpret)
    for backend in workload.backends:
        if not interpret and not backends.refusal(backend):
            implementations[backend] = workload.on(backend)
    (baseline_name, baseline), *others = workload.available_rivals().items()
    for label, rival in [] if is_check else others:
        if rival.args is None:
            in_torch = TorchFunction(rival.function, rival.is_factory, rival.summary)
            implementations[label] = in_torch if rival.torch else rival.function
    shared = {field.name for field in dataclasses.fields(Case)} & vars(workload).keys()
    kind = "compile" if workload.times_compilation else "eager" if workload.is_eager else "op"
    return Case(
        name,
        implementations=implementations,
        baseline=None if is_check and workload.reference else baseline.function,
        kind="check" if is_check else kind,  # type: ignore[arg-type]
        baseline_name=baseline_name,
        state_args=workload.donated,
        **{field: getattr(workload, field) for field in shared},
    )


def ceilings(platform: str, tiny: bool = False) -> Iterator[Case]:
    """A copy and a large matrix product, which show the best rates that the device reaches."""
    elements, side = (2**10, 32) if tiny else (2**25, 2048) if platform == "cpu" else (2**27, 8192)
    ceiling, x = functools.partial(Case, kind="ceiling"), shaped("f32", elements)
    # The copy negates, because XLA may hand a plain copy to a DMA engine. On a CPU it works in place,
    # because the first write to newly allocated pages takes several times as long as the copy.
    yield ceiling(
        "ceiling-copy",
        (x,),
        {"XLA": jnp.negative},
        reference=lambda x: -x,
        bytes=2 * size_in_bytes(x),
        donates=platform == "cpu",
    )
    # Which of the two dtypes is faster on a CPU depends on its instruction set.
    for dtype in ("bf16", "f32") if platform == "cpu" else ("bf16",):
        yield ceiling(
            f"ceiling-gemm-{dtype}",
            (shaped(dtype, side, side),) * 2,
            {"XLA": jnp.matmul},
            reference=in_float32(jnp.matmul),
            tolerance=3 * TOLERANCES[dtype],
            flops=2 * side**3,
        )

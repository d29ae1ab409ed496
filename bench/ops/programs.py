"""Compiled programs, and the folder through which the compilers hand them to the worker.

A compiler claims a program by creating its file, and holds a lock on it until the program is written. A file
that stays empty means that compiling failed. The worker then compiles it too, and so meets the error itself.
"""

import dataclasses
import fcntl
import hashlib
import pathlib
import pickle
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import serialize_executable

import mp_core as mp
from bench.backends import KERNEL_BACKENDS
from bench.ops.case import Case, TorchFunction
from bench.workload import Function, Reference

OURS = ("auto", "cudnn", *KERNEL_BACKENDS)
# These stand for a case's reference and baseline, where the name of an implementation is expected.
REFERENCE, BASELINE = "(reference)", "(baseline)"


@dataclasses.dataclass(frozen=True)
class Program:
    compiled: Any
    temporary_bytes: int | None
    notes: tuple[str, ...]  # on what really runs


def needed(case: Case, name: str) -> list[str]:
    """The programs that one implementation's task needs, and that can be compiled ahead."""
    present = {
        REFERENCE: isinstance(case.reference, Reference),
        BASELINE: case.baseline is not None,
        name: not isinstance(case.implementations[name], TorchFunction),
    }
    return [] if case.kind in ("compile", "eager") else [each for each in present if present[each]]


@dataclasses.dataclass(frozen=True)
class Programs:
    folder: pathlib.Path
    wall_clock: bool = False  # whether a GPU is timed without CUPTI
    loads: bool = True  # False ignores the compilers' work

    def get(self, case: Case, name: str) -> Program:
        """Waits for a compiler that is at work on the program, or else compiles it here."""
        with self._path(case, name).open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            data = file.read()
        if not data or not self.loads:
            return self._compile(case, name)
        program = pickle.loads(data)
        code, takes, gives = program.compiled
        loaded = serialize_executable.deserialize_and_load(code, takes, gives, None, jax.devices()[:1])
        return dataclasses.replace(program, compiled=loaded)

    def compile_ahead(self, case: Case, name: str) -> None:
        """Raises `FileExistsError` if another process has claimed the program."""
        with self._path(case, name).open("xb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            program = self._compile(case, name)
            serialized = serialize_executable.serialize(program.compiled)
            file.write(pickle.dumps(dataclasses.replace(program, compiled=serialized)))

    def _path(self, case: Case, name: str) -> pathlib.Path:
        return self.folder / hashlib.sha256(f"{case.kind} {case.name} {name}".encode()).hexdigest()

    def _compile(self, case: Case, name: str) -> Program:
        function: Any = {REFERENCE: case.reference, BASELINE: case.baseline, **case.implementations}[name]
        notes = tuple(_backends_used(case, name, function)) if name in OURS else ()
        jitted = function if name == REFERENCE else jax.jit(function, donate_argnums=range(case.donated))
        on_gpu: Any = {
            # XLA times its GEMMs as it compiles. With one cache, all variants get the same one for a shape.
            "xla_gpu_per_fusion_autotune_cache_dir": str(self.folder),
            # A kernel that is launched before the previous one ends would count that wait as its own time.
            **({} if self.wall_clock else {"xla_gpu_enable_pdl": False}),
        }
        compiled = jitted.lower(*case.args).compile(on_gpu if jax.default_backend() == "gpu" else None)
        return Program(compiled, getattr(compiled.memory_analysis(), "temp_size_in_bytes", None), notes)


def _backends_used(case: Case, name: str, function: Function) -> Iterator[str]:
    """Raises if a backend's name would be put on XLA's results."""
    rows = [row for row in mp.explain(function, *case.args).rows if row.backend != "xla"]
    used = {row.backend for row in rows}
    if name != "auto" and name not in used:
        raise mp.UnsupportedError(f"no op ran on {name}: {rows[0].reason if rows else 'there is none'}")
    if used - {name}:
        yield "ran " + ", ".join(sorted(used))
    # An op on a pytree may run its kernel on some of the leaves only.
    yield from {row.reason for row in rows if row.backend == name and "jnp" in row.reason}

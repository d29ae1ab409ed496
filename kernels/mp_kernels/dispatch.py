"""The one place where a backend is chosen or refused. Everything here is decided from facts, beforehand."""

import contextlib
import dataclasses
import functools
import importlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from mp_kernels import compat, defaults
from mp_kernels.backend import BF16, F16, F32, Kernels
from mp_kernels.chips import CHIPS, Chip
from mp_kernels.matmul.problem import MatmulProblem
from mp_kernels.op import Arrays, Avals, Op, describe
from mp_kernels.tuning import cache


class UnsupportedError(ValueError):
    """A backend that was asked for by argument can't run this op here."""


@dataclasses.dataclass(frozen=True)
class Backend:
    runs_on: str
    model_chip: Chip  # whose tiles the interpreter runs, away from a chip of this kind
    dtypes: tuple[np.dtype, ...] = (BF16, F16, F32)
    capabilities: tuple[tuple[int, int], tuple[int, int]] = ((0, 0), (99, 0))  # lowest and highest
    least_jax: tuple[int, ...] = ()
    takes_auto_axes: bool = True
    interpreted_on_host: bool = False  # through a callback, which `custom_partitioning` can't hold


BACKENDS = {
    "triton": Backend(
        "NVIDIA GPUs of compute capability 8.0 and up", CHIPS["h100"], capabilities=((8, 0), (99, 0))
    ),
    "mosaic_gpu": Backend(
        "Hopper GPUs",
        CHIPS["h100"],
        capabilities=((9, 0), (9, 0)),
        least_jax=(0, 11, 2),
        interpreted_on_host=True,
    ),
    "mosaic_tpu": Backend("TPU v4 to v7x", CHIPS["v5e"], dtypes=(BF16, F32), takes_auto_axes=False),
}
# Kernels index with int32.
_TOO_MANY_ELEMENTS = 2**31
_FALL_BACK = "backend='auto' to fall back to XLA"


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller asked for. The backward pass inherits it."""

    backend: str = "auto"
    insist: bool = False  # named by argument: run it or raise
    interpret: bool = False
    tiles: Any = None  # set only while candidates are being timed


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an op is being compiled."""

    chip: Chip
    auto_axes: bool = False  # XLA decides how the operands are split between devices
    partly_manual: bool = False
    splits_rows: bool = False  # Explicit axes split something that a kernel must see all of


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    problem: Any = None
    tiles: Any = None
    taken: tuple[bool, ...] = ()  # which of the op's parts go to the kernel


@dataclasses.dataclass(frozen=True)
class _Refusal:
    why: str
    way_out: str = ""
    of_parts: bool = False  # it is about the operands, not about the machine


def choose(op: Op, avals: Avals, request: Request, site: Site) -> Choice:
    """`avals` are one device's operands."""
    if request.backend == "jnp":
        return Choice("jnp", "asked for")
    if op.family is None:
        return Choice("jnp", "forward-mode tangents have no kernel")
    if not op.independent_operands and any(aval.size == 0 for aval in avals):
        return Choice("jnp", "empty arrays need no kernel")
    if request.backend == "auto":
        return _choose_auto(op, avals, site)
    outcome = _offer(op, avals, request, site)
    if isinstance(outcome, Choice):
        return outcome
    if request.insist and not (outcome.of_parts and op.independent_operands):
        raise _error(op, request.backend, outcome)
    return Choice("jnp", f"{request.backend} {outcome.why}")


def check_early(op: Op, avals: Avals, request: Request) -> None:
    """Raises, when the op is called, the refusals that no chip or mesh could lift."""
    if not request.insist or request.backend not in BACKENDS or op.family is None:
        return
    if op.independent_operands or any(aval.size == 0 for aval in avals):
        return
    refusal = _missing(op.family, request.backend) or _dtype_refusal(op.parts(avals)[0], request.backend)
    if refusal:
        raise _error(op, request.backend, _naming_operands(refusal, avals))


def run(op: Op, choice: Choice, request: Request, *args: jax.Array) -> Arrays:
    """Traces the chosen kernel."""
    module = kernels(cast(str, op.family), choice.backend)
    launch = functools.partial(module.run, choice.problem, choice.tiles, interpret=request.interpret)
    return op.in_kernel(launch, choice.taken, *args)


def kernels(family: str, backend: str) -> Kernels:
    """Imported on first use, so that a backend's removal from JAX costs that backend and nothing else."""
    return cast(Kernels, importlib.import_module(f"mp_kernels.{family}.{backend}"))


@contextlib.contextmanager
def quietly(backend: str) -> Iterator[None]:
    """That JAX has deprecated Pallas Triton is nothing that a caller of `auto` can act on."""
    if backend != "triton":
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Triton.*", DeprecationWarning)
        yield


def _choose_auto(op: Op, avals: Avals, site: Site) -> Choice:
    chip = site.chip
    if _is_symbolic(avals):
        return Choice("jnp", "kernels need concrete shapes")
    problem = whole_problem(op, avals)
    if (winner := cache.lookup(chip, op.name, problem)) is not None:
        if winner.backend == "jnp":
            return Choice("jnp", "tuned: XLA was the fastest")
        if winner.backend in BACKENDS:
            outcome = _offer(op, avals, Request(winner.backend), site, winner.tiles)
            if isinstance(outcome, Choice):
                return dataclasses.replace(outcome, reason=_joined("tuned: the fastest", outcome.taken))
    if chip.platform not in ("cuda", "tpu"):
        return Choice("jnp", f"no kernel runs on {chip.name}")
    if chip.name not in CHIPS:
        return Choice("jnp", f"untuned, and no kernel is known to beat XLA on {chip.name}")
    reasons = []
    for backend in defaults.untuned(op.name, problem, chip):
        outcome = _offer(op, avals, Request(backend), site)
        if isinstance(outcome, Choice):
            return dataclasses.replace(outcome, reason=_joined(f"the default on {chip.name}", outcome.taken))
        reasons.append(f"{backend} {outcome.why}")
    return Choice("jnp", "; ".join(reasons) or f"untuned, and XLA's own code is as good on {chip.name}")


def whole_problem(op: Op, avals: Avals) -> Any:
    """The problem that a timing is filed under."""
    return op.problem(avals, (True,) * (len(avals) - 1 if op.independent_operands else 1))


def _offer(op: Op, avals: Avals, request: Request, site: Site, tuned: Any = None) -> Choice | _Refusal:
    name, family = request.backend, cast(str, op.family)
    backend = BACKENDS[name]
    chip = site.chip
    if request.interpret and _chip_refusal(backend, chip):
        chip = backend.model_chip
    refusal = _chip_refusal(backend, chip) or _missing(family, name) or _mesh_refusal(backend, request, site)
    if refusal:
        return refusal
    if _is_symbolic(avals):
        return _Refusal("needs concrete shapes")
    module = kernels(family, name)
    parts = op.parts(avals)
    verdicts = {part: _part_refusal(module, name, part, chip) for part in dict.fromkeys(parts)}
    taken = tuple(verdicts[part] is None for part in parts)
    refusal = next(filter(None, verdicts.values()), None)
    if refusal and not any(taken):
        return refusal if op.independent_operands else _naming_operands(refusal, avals)
    problem = op.problem(avals, taken)
    candidates = module.candidates(problem, chip)
    # Stored tiles count only if they are among today's candidates, all of which are known to be right.
    tiles = request.tiles or next((c for c in candidates if dataclasses.asdict(c) == tuned), candidates[0])
    reason = _joined("asked for, interpreted" if request.interpret else "asked for", taken)
    return Choice(name, f"{reason} ({name} {refusal.why})" if refusal else reason, problem, tiles, taken)


def _chip_refusal(backend: Backend, chip: Chip) -> _Refusal | None:
    interpret = "interpret=True to run the kernel on any machine"
    if chip.platform != backend.model_chip.platform:
        return _Refusal(f"runs on {backend.runs_on}, not on {chip.name}", interpret)
    if not chip.kind:
        return _Refusal(
            f"needs to know which {chip.platform} chip it is lowered for",
            "an abstract mesh that has an abstract_device",
        )
    lowest, highest = backend.capabilities
    if not lowest <= chip.capability <= highest or (chip.platform == "tpu" and chip.name not in CHIPS):
        return _Refusal(f"runs on {backend.runs_on}, not on {chip.kind}", interpret)
    return None


def _missing(family: str, name: str) -> _Refusal | None:
    least = BACKENDS[name].least_jax
    if least > compat.JAX_VERSION:
        return _Refusal(
            f"needs JAX {'.'.join(map(str, least))} or later (this is {jax.__version__})", "a newer JAX"
        )
    try:
        kernels(family, name)
    except ImportError as error:
        return _Refusal(f"can't be imported with JAX {jax.__version__} ({error})", "another backend")
    return None


def _mesh_refusal(backend: Backend, request: Request, site: Site) -> _Refusal | None:
    if site.auto_axes and (site.partly_manual or not backend.takes_auto_axes):
        where = " in a partly manual shard_map" if backend.takes_auto_axes else ""
        return _Refusal(
            f"can't be split over Auto mesh axes{where}", "Explicit axes or a shard_map over every axis"
        )
    if site.splits_rows and not request.insist:
        return _Refusal("would have to gather the feature axis, which is split between devices")
    return None


def _part_refusal(module: Kernels, name: str, part: Any, chip: Chip) -> _Refusal | None:
    if refusal := _dtype_refusal(part, name):
        return refusal
    sizes = [math.prod(shape) for shape in part.array_shapes()]
    if 0 in sizes:
        return _Refusal("is not needed for an empty array", of_parts=True)
    if max(sizes) >= _TOO_MANY_ELEMENTS:
        return _Refusal("takes arrays of under 2³¹ elements", "smaller shards", of_parts=True)
    why = module.refusal(part, chip)
    return _Refusal(why, of_parts=True) if why else None


def _dtype_refusal(problem: Any, name: str) -> _Refusal | None:
    allowed = BACKENDS[name].dtypes
    for dtype in problem.array_dtypes():
        if dtype not in allowed:
            return _Refusal(f"has no {dtype}", "bfloat16", of_parts=True)
    if isinstance(problem, MatmulProblem) and problem.dtype == F32:
        halves = " or ".join(str(dtype) for dtype in allowed if dtype != F32)
        return _Refusal(f"multiplies {halves} operands, not float32", "policy='c=bf16'", of_parts=True)
    return None


def _is_symbolic(avals: Avals) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape)


def _joined(reason: str, taken: Sequence[bool]) -> str:
    left = len(taken) - sum(taken)
    return f"{reason}; {left} of {len(taken)} leaves go to jnp" if left else reason


def _naming_operands(refusal: _Refusal, avals: Avals) -> _Refusal:
    return dataclasses.replace(refusal, why=f"{refusal.why} (given {', '.join(map(describe, avals))})")


def _error(op: Op, backend: str, refusal: _Refusal) -> UnsupportedError:
    ways = f"{refusal.way_out}, or {_FALL_BACK}" if refusal.way_out else _FALL_BACK
    return UnsupportedError(f"{op.name}: backend {backend!r} {refusal.why}.\nUse {ways}.")

"""Chooses the backend and the tiles for an op. It decides from facts, and never by trying to compile."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from mp_kernels import compat
from mp_kernels.backends.table import BACKENDS, Backend
from mp_kernels.core.chips import CHIPS, Chip
from mp_kernels.core.errors import Refusal, describe
from mp_kernels.core.family import Family, Problem
from mp_kernels.core.op import Avals, KernelOp, Named, Op
from mp_kernels.runtime.tuning import cache

# Kernels index with int32.
_TOO_MANY_ELEMENTS = 2**31
_NO_KERNEL = Refusal("has no kernel for this op")


@dataclasses.dataclass(frozen=True)
class Request:
    """The backend that the caller asked for. The ops of the backward pass inherit it.

    Attributes:
        backend: "auto", "jnp" or a key of `BACKENDS`.
        required: True to raise if that backend cannot run the op, and False to fall back to jnp.
        interpret: True to run the kernel in Pallas's interpreter.
        tiles: The tiles to use in place of the default ones. Only `autotune` sets them.
    """

    backend: str = "auto"
    required: bool = False
    interpret: bool = False
    tiles: Any = None


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an op is being compiled.

    Attributes:
        chip: The target chip.
        auto_devices: The number of devices between which XLA will split the operands as it sees fit, or 0.
        split_operand: The name of an operand that is split along an axis that a kernel must see in full.
        exporting: True under `jax.export`.
    """

    chip: Chip
    auto_devices: int = 0
    split_operand: str | None = None
    exporting: bool = False


@dataclasses.dataclass(frozen=True)
class Choice:
    """The chosen backend with the reason that `explain` prints, and for a kernel, what to launch."""

    backend: str
    reason: str
    problem: Any = None
    tiles: Any = None
    leaves: tuple[str, ...] = ()  # For a pytree op, the leaves that the kernel accepted.
    otherwise: "Choice | None" = None  # If this is the family's shortcut, the choice for all other operands.


def choose(op: Op, avals: Avals, request: Request, site: Site) -> Choice:
    """Chooses a backend for one device's operands, or raises `UnsupportedError` if a required one refuses."""
    if request.backend == "jnp":
        return Choice("jnp", "asked for")
    if not isinstance(op, KernelOp):
        return Choice("jnp", "this op has no kernel")
    if is_empty(op, avals):
        return Choice("jnp", "empty arrays need no kernel")
    # Naming the Pallas backend of a whole program should not take another backend's kernel away from an op
    # that has none in the named one. If an op's own `backend=` names that, `check_at_call` has raised.
    lacks_kernel = request.backend not in op.family.modules
    if request.backend == "auto" or (lacks_kernel and BACKENDS[request.backend].is_pallas):
        return _with_shortcut(op.family, _choose_auto(op, avals, site), site)
    outcome = _try_backend(op, avals, request, site, "asked for")
    if isinstance(outcome, Choice):
        return outcome
    # A pytree op computes refused leaves in jnp, even if that turns out to be all of them.
    if request.required and not (outcome.about_operands and op.leaves):
        raise outcome.error(op.name, request.backend)
    return Choice("jnp", f"{request.backend} {outcome.reason}")


def check_at_call(op: Op, avals: Avals, request: Request) -> None:
    """Raises the refusals that hold on every chip and mesh, so that the traceback points at the call."""
    if not request.required or request.backend not in BACKENDS or op.is_composite:
        return
    if not isinstance(op, KernelOp) or request.backend not in op.family.modules:
        raise _NO_KERNEL.error(op.name, request.backend)
    if not op.leaves and not is_empty(op, avals):
        backend = BACKENDS[request.backend]
        if refusal := backend.version_refusal() or _dtype_refusal(op.family, backend, op.problem(avals)):
            raise _with_operands(refusal, avals).error(op.name, request.backend)


def run(op: Op, choice: Choice, request: Request, args: Named) -> Named:
    """Traces the chosen kernel."""
    assert isinstance(op, KernelOp)
    launch = functools.partial(_launch, op.family, choice, request.interpret)
    return op.with_accepted(choice.leaves).in_kernel(launch, args)


def _launch(family: Family, choice: Choice, interpret: bool, *arrays: jax.Array) -> Sequence[jax.Array]:
    kernel = functools.partial(
        family.kernels(choice.backend).run, choice.problem, choice.tiles, interpret=interpret
    )
    if (general := choice.otherwise) is None:
        return kernel(*arrays)
    shortcut = family.shortcut(general.problem)
    assert shortcut is not None
    applies, simpler = shortcut.convert(*arrays)
    return jax.lax.cond(
        applies, lambda: list(kernel(*simpler)), lambda: list(_launch(family, general, interpret, *arrays))
    )


def is_empty(op: KernelOp, avals: Avals) -> bool:
    return not op.leaves and any(aval.size == 0 for aval in avals.values())


def _choose_auto(op: KernelOp, avals: Avals, site: Site) -> Choice:
    chip = site.chip
    if _has_symbolic_shape(avals):
        return Choice("jnp", "kernels need concrete shapes")
    if site.exporting:
        return Choice("jnp", "an exported program with kernels would not be portable")
    problem = op.problem(avals)
    # A timing holds for the shapes on one device, and under Auto axes those are not known yet.
    if not site.auto_devices and (winner := cache.lookup(chip, op.name, problem)) is not None:
        if winner.backend == "jnp":
            return Choice("jnp", "tuned: XLA was the fastest")
        if winner.backend in BACKENDS:
            outcome = _try_backend(
                op, avals, Request(winner.backend), site, "tuned: the fastest", winner.tiles
            )
            if isinstance(outcome, Choice):
                return outcome
    if chip.platform not in ("cuda", "tpu"):
        return Choice("jnp", f"no kernel runs on {chip.name}")
    defaults = op.family.defaults(op.name, problem, chip)
    if chip.name not in CHIPS:
        # Our kernels' tiles are made for the listed chips. A vendor's library chooses its own for any chip.
        defaults = [backend for backend in defaults if not BACKENDS[backend].is_pallas]
    reasons = []
    for backend in defaults:
        outcome = _try_backend(op, avals, Request(backend), site, f"the default on {chip.name}")
        if isinstance(outcome, Refusal):
            reasons.append(f"{backend} {outcome.reason}")
        elif reason := op.family.auto_refusal(backend, problem):
            reasons.append(f"{backend} {reason}")
        else:
            return outcome
    return Choice("jnp", "; ".join(reasons) or f"untuned, and no kernel is known to beat XLA on {chip.name}")


def _with_shortcut(family: Family, choice: Choice, site: Site) -> Choice:
    if choice.backend == "jnp" or (shortcut := family.shortcut(choice.problem)) is None:
        return choice
    backend, chip, problem = BACKENDS[shortcut.backend], site.chip, shortcut.problem
    if (
        backend.chip_refusal(chip)
        or backend.version_refusal()
        or _mesh_refusal(backend, Request(), site)
        or _problem_refusal(family, backend, chip, site.auto_devices or 1, problem)
    ):
        return choice
    reason = f"if {shortcut.condition} at run time, and otherwise {choice.backend}: {choice.reason}"
    tiles = family.kernels(backend.name).candidates(problem, chip)[0]
    return Choice(backend.name, reason, problem, tiles, otherwise=choice)


def _try_backend(
    op: KernelOp, avals: Avals, request: Request, site: Site, reason: str, tuned_tiles: Any = None
) -> Choice | Refusal:
    backend, chip = BACKENDS[request.backend], site.chip
    if backend.name not in op.family.modules:
        return _NO_KERNEL
    if refusal := op.refusal_of_all_kernels():
        return refusal
    if request.interpret and not backend.is_pallas:
        return Refusal("has no interpreter")
    if request.interpret:
        reason += ", interpreted"
        chip = backend.model_chip if backend.chip_refusal(chip) else chip
    if (
        refusal := backend.chip_refusal(chip)
        or backend.version_refusal()
        or _mesh_refusal(backend, request, site)
    ):
        return refusal
    if _has_symbolic_shape(avals):
        return Refusal("needs concrete shapes")

    refusal_of = functools.cache(
        functools.partial(_problem_refusal, op.family, backend, chip, site.auto_devices or 1)
    )
    leaves: tuple[str, ...] = ()
    if op.leaves:
        refusals = {leaf: refusal_of(op.with_accepted([leaf]).problem(avals)) for leaf in op.leaves}
        leaves = tuple(leaf for leaf in op.leaves if refusals[leaf] is None)
        if refusal := next(filter(None, refusals.values()), None):
            if not leaves:
                return refusal
            refused = len(refusals) - len(leaves)
            reason += f"; {refused} of {len(refusals)} leaves go to jnp ({backend.name} {refusal.reason})"
        problem = op.with_accepted(leaves).problem(avals)
    elif refusal := refusal_of(problem := op.problem(avals)):
        return _with_operands(refusal, avals)

    kernels = op.family.kernels(backend.name)
    candidates = kernels.candidates(problem, chip)
    # Stored tiles are used only if they are still candidates, because only candidates are tested.
    tiles = request.tiles or next((c for c in candidates if _is_stored(c, tuned_tiles)), candidates[0])
    if hasattr(kernels, "padding") and (padding := kernels.padding(problem, tiles)):
        reason += f"; {padding}"
    return Choice(backend.name, reason, problem, tiles, leaves)


def _is_stored(tiles: Any, stored: Any) -> bool:
    """A field that was added after the tiles were stored is taken to have its default value."""
    defaults = {field.name: field.default for field in dataclasses.fields(tiles)}
    return isinstance(stored, dict) and dataclasses.asdict(tiles) == defaults | stored


def auto_axes_refusal() -> Refusal | None:
    """Why XLA cannot call back for one device's code under Auto mesh axes, or None if it can."""
    remedy = "Explicit axes or a shard_map over every axis"
    if not compat.HAS_PARTITIONER:
        return Refusal(f"can't be split over Auto mesh axes in JAX {jax.__version__}", remedy)
    if not compat.uses_shardy():
        return Refusal("can't be split over Auto mesh axes without the Shardy partitioner", remedy)
    return None


def _mesh_refusal(backend: Backend, request: Request, site: Site) -> Refusal | None:
    if site.auto_devices and not backend.takes_auto_axes:
        return Refusal(
            "needs to know its operands' shardings, and under Auto mesh axes XLA chooses those later",
            "with_sharding_constraint on the operands, Explicit axes, or a shard_map over every axis",
        )
    if site.auto_devices:
        return auto_axes_refusal()
    if site.split_operand and not request.required:
        return Refusal(f"needs all of an axis of {site.split_operand} that is split between devices")
    return None


def _problem_refusal(
    family: Family, backend: Backend, chip: Chip, shards: int, problem: Problem
) -> Refusal | None:
    if refusal := _dtype_refusal(family, backend, problem):
        return refusal
    sizes = [math.prod(shape) for shape in problem.array_shapes()]
    if 0 in sizes:
        return Refusal("is not needed for an empty array", about_operands=True)
    if max(sizes) >= _TOO_MANY_ELEMENTS * shards and not family.cuts_large_arrays:
        return Refusal("takes arrays of under 2³¹ elements", "smaller shards", about_operands=True)
    reason = family.kernels(backend.name).refusal(problem, chip)
    return Refusal(reason, about_operands=True) if reason else None


def _dtype_refusal(family: Family, backend: Backend, problem: Problem) -> Refusal | None:
    for dtype in problem.array_dtypes():
        if dtype not in backend.dtypes:
            return Refusal(f"has no {dtype}", "bfloat16", about_operands=True)
    return family.dtype_refusal(problem, backend.dtypes)


def _has_symbolic_shape(avals: Avals) -> bool:
    return any(jax.export.is_symbolic_dim(size) for aval in avals.values() for size in aval.shape)


def _with_operands(refusal: Refusal, avals: Avals) -> Refusal:
    if not refusal.about_operands:
        return refusal
    operands = ", ".join(f"{name} is {describe(aval)}" for name, aval in avals.items())
    return dataclasses.replace(refusal, reason=f"{refusal.reason} ({operands})")

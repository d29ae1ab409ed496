"""The cases of `bench ops`: the device's ceilings, and the families' workloads."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from bench import families
from bench.backends import native_backends
from bench.ops.case import Case, TorchFunction
from bench.workload import TOLERANCES, Function, Workload, in_float32, shaped, size_in_bytes

_MANY_LEAVES = 500


def cases(platform: str, quick: bool) -> list[Case]:
    """Those that compile slowly come last, so that a run with a time limit loses the least."""
    backends = native_backends()
    found = [
        as_case(name, entry.build(), backends)
        for name, entry in families.collect("for_ops", platform, quick).items()
        if not entry.missing
    ]
    found.sort(key=lambda case: (case.kind == "compile", len(jax.tree.leaves(case.args)) > _MANY_LEAVES))
    return [*ceilings(platform), *found]


def notes(platform: str, quick: bool) -> Iterator[str]:
    """Says what `cases` leaves out because a package is not installed."""
    absent: set[str] = set()
    for entry in families.collect("for_ops", platform, quick).values():
        if entry.missing:
            yield f"The {entry.family} family was left out. It {entry.missing}"
        else:
            workload = entry.build()
            absent |= workload.rivals.keys() - workload.available_rivals().keys()
    if absent:
        yield f"Not installed, so not timed: {', '.join(sorted(absent))}."


def as_case(name: str, workload: Workload, backends: Sequence[str], interpret: bool = False) -> Case:
    """The implementations are `auto`, each of `backends`, and the rivals other than the baseline."""
    ours = {"auto": workload.on("auto")}
    if workload.per_backend and not workload.times_compilation:
        ours |= {backend: workload.on(backend, interpret) for backend in backends}
    (baseline_name, baseline), *others = workload.available_rivals().items()
    rivals: dict[str, Function | TorchFunction] = {
        name: TorchFunction(rival.function) if rival.torch else rival.function
        for name, rival in others
        if rival.args is None
    }
    return Case(
        name,
        workload.args,
        {**ours, **rivals},
        baseline.function,
        workload.reference,
        workload.tolerance,
        workload.bytes,
        workload.flops,
        "compile" if workload.times_compilation else "eager" if workload.is_eager else "op",
        adjust=workload.adjust,
        baseline_name=baseline_name,
        rival_tolerance=workload.rival_tolerance,
        compared=workload.compared,
        state_args=workload.donated,
    )


def ceilings(platform: str, tiny: bool = False) -> Iterator[Case]:
    """A copy and a large matrix product, which show the best rates that the device reaches."""
    elements, side = (2**10, 32) if tiny else (2**25, 2048) if platform == "cpu" else (2**27, 8192)
    x = shaped("f32", elements)
    # The copy negates, because XLA may hand a plain copy to a DMA engine. On a CPU it works in place,
    # because the first write to newly allocated pages takes several times as long as the copy.
    yield Case(
        "ceiling-copy",
        (x,),
        {"XLA": jnp.negative},
        reference=lambda x: -x,
        bytes=2 * size_in_bytes(x),
        kind="ceiling",
        donates=platform == "cpu",
    )
    # Which of the two dtypes is faster on a CPU depends on its instruction set.
    for dtype in ("bf16", "f32") if platform == "cpu" else ("bf16",):
        a = shaped(dtype, side, side)
        yield Case(
            f"ceiling-gemm-{dtype}",
            (a, a),
            {"XLA": jnp.matmul},
            reference=in_float32(jnp.matmul),
            tolerance=3 * TOLERANCES[dtype],
            flops=2 * side**3,
            kind="ceiling",
        )

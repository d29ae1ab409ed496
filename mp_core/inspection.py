"""`explain` and `autotune`: find the ops in a function, without running it."""

import collections
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import dot_general_p

import mp_kernels
from mp_kernels import chips, dispatch, partition
from mp_kernels.op import describe
from mp_kernels.primitive import is_op
from mp_kernels.tuning import search

# A row's source line is the caller's, not ours.
for _package in (__file__, mp_kernels.__file__):
    source_info_util.register_exclusion(os.path.dirname(_package) + os.sep)

_MOST_TYPES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    backend: str
    reason: str
    operands: str
    results: str
    tiles: str
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """One row for each op, in program order. Printed, equal rows are counted."""

    target: str
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        if not self.rows:
            return f"No ops or dots, on {self.target}."
        columns = ("op", "backend", "operands", "results", "tiles", "reason", "source")
        lines = [("n", *columns)] + [
            (str(count), *(getattr(row, column) for column in columns))
            for row, count in collections.Counter(self.rows).items()
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([f"On {self.target}:", *table])


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Report:
    """Which backend each op in `fn` gets, and why; and which dots bypass our ops. Runs nothing.

    `args` may be `jax.ShapeDtypeStruct`s. `target` names a chip, which need not be there; None is the
    default device.
    """
    if target is not None and target not in chips.CHIPS:
        raise ValueError(f"explain: target must be None or one of {tuple(chips.CHIPS)}, not {target!r}.")
    chip = chips.CHIPS[target] if target else chips.of_device(_default_device())
    rows = [
        _op_row(eqn, chip) if is_op(eqn) else _dot_row(eqn)
        for eqn in _equations(fn, args)
        if is_op(eqn) or eqn.primitive is dot_general_p
    ]
    return Report(chip.name, tuple(rows))


def autotune(fn: Callable[..., Any], *args: Any) -> Report:
    """Times every candidate for the ops in `fn` on the default device, XLA among them, and keeps the winners.

    `fn` itself is traced, not run. Returns what `explain` then says.
    """
    device = _default_device()
    placements = [_placement(eqn, chips.of_device(device)) for eqn in _equations(fn, args) if is_op(eqn)]
    search.tune([(placement.op, placement.avals) for placement in placements], device)
    return explain(fn, *args)


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _equations(fn: Callable[..., Any], args: Sequence[Any]) -> Iterator[JaxprEqn]:
    leaves, structure = jax.tree.flatten(args)
    traced = [isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for leaf in leaves]

    def on_arrays(*arrays: Any) -> list[jax.Array]:
        remaining = iter(arrays)
        filled = [
            next(remaining) if is_traced else leaf for leaf, is_traced in zip(leaves, traced, strict=True)
        ]
        return [
            leaf
            for leaf in jax.tree.leaves(fn(*jax.tree.unflatten(structure, filled)))
            if isinstance(leaf, jax.Array)
        ]

    arrays = [leaf for leaf, is_traced in zip(leaves, traced, strict=True) if is_traced]
    return _walk(jax.make_jaxpr(on_arrays)(*arrays).jaxpr)


def _walk(jaxpr: Any) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _walk(inner)


def _operands(eqn: JaxprEqn) -> list[Any]:
    return [v.aval for v in eqn.invars]


def _placement(eqn: JaxprEqn, chip: chips.Chip) -> partition.Placement:
    avals = _operands(eqn)
    with eqn.ctx.manager:
        mesh = partition.mesh_of(avals)
    return partition.place(eqn.params["op"], avals, chip, mesh, 1 if mesh.empty else mesh.size)


def _op_row(eqn: JaxprEqn, chip: chips.Chip) -> Row:
    op, placement = eqn.params["op"], _placement(eqn, chip)
    choice = dispatch.choose(placement.op, placement.avals, eqn.params["request"], placement.site)
    fields = dataclasses.asdict(choice.tiles) if choice.tiles else {}
    tiles = " ".join(f"{name}={value}" for name, value in fields.items())
    with eqn.ctx.manager:
        # As the arithmetic sees them: a product's factors are cast inside the op.
        plain = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in _operands(eqn)]
        operands = jax.eval_shape(op.prepare, *plain)
    return _row(eqn, op.name, choice.backend, choice.reason, operands, tiles)


def _dot_row(eqn: JaxprEqn) -> Row:
    operands = _operands(eqn)
    dtypes = " × ".join(str(aval.dtype) for aval in operands)
    backward = "transpose(" in str(eqn.source_info.name_stack)
    return _row(
        eqn, "dot_general" + "_bwd" * backward, "xla", f"bypasses mp_core; runs in {dtypes}", operands, ""
    )


def _row(eqn: JaxprEqn, op: str, backend: str, reason: str, operands: Sequence[Any], tiles: str) -> Row:
    source = source_info_util.summarize(eqn.source_info).rpartition(os.sep)[2]
    return Row(op, backend, reason, _types(operands), _types([v.aval for v in eqn.outvars]), tiles, source)


def _types(avals: Sequence[Any]) -> str:
    shown = [describe(aval) for aval in avals[:_MOST_TYPES_SHOWN]]
    return " ".join(shown) + (f" and {len(avals) - len(shown)} more" if len(avals) > len(shown) else "")

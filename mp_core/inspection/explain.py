"""`explain`."""

import collections
import dataclasses
import os
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from mp_core import compat
from mp_core.casting.exemptions import Exemption
from mp_core.casting.remarks import collecting
from mp_core.inspection import program
from mp_kernels.core import chips
from mp_kernels.core.errors import describe
from mp_kernels.runtime import auto_axes, dispatch
from mp_kernels.runtime.primitive import is_op

Target: TypeAlias = Literal["a100", "h100", "b200", "v4", "v5e", "v5p", "v6e", "v7x"]

_MOST_TYPES_SHOWN = 3
_WIDTH = 120


@dataclasses.dataclass(frozen=True)
class Row:
    """One op or dot: its name, its backend and the reason, its types, its tiles and its source line."""

    op: str
    backend: str
    reason: str
    operands: str
    results: str
    tiles: str
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """One row for each op, in program order. It prints them grouped by reason, and counts equal ones."""

    target: str
    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        if not self.rows:
            return f"No ops or dots, on {self.target}."
        groups = collections.defaultdict(list)
        for row, count in collections.Counter(self.rows).items():
            groups[row.op, row.backend, row.reason].append((row, count))
        lines = [f"On {self.target}:"]
        for (op, backend, reason), rows in groups.items():
            lines += ["", *_wrapped(f"{op} [{backend}]: {reason}", "", " " * 2)]
            for row, count in rows:
                lines += _row_lines(row, count)
        return "\n".join(lines)


def _row_lines(row: Row, count: int) -> list[str]:
    indent, types = " " * 8, _abbreviated(f"{row.operands} -> {row.results}")
    lines = _wrapped(types, f"{count:5} × ", indent)
    if len(lines[-1]) + len(source := f"  {row.source}".rstrip()) <= _WIDTH:
        lines[-1] += source
    else:
        lines += _wrapped(row.source, indent, indent)
    return lines + (_wrapped(f"tiles: {row.tiles}", indent, indent) if row.tiles else [])


def _wrapped(text: str, first: str, later: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def _abbreviated(types: str) -> str:
    """Writes `bfloat16[8, 128]` as `bf16[8,128]`, as a jaxpr does. A line then breaks only between types."""
    return types.replace("float", "f").replace("uint", "u").replace("int", "i").replace(", ", ",")


def explain(fn: Callable[..., Any], *args: Any, target: Target | None = None) -> Report:
    """Reports which backend each op in `fn` would use and why, and which dots bypass this library.

    Args:
        fn: The function to examine. It is traced, but not run.
        *args: Its arguments. Arrays may be replaced by `jax.ShapeDtypeStruct`s. Arguments that are not arrays
            are static. Shardings are read from the arrays, from `jit(in_shardings=...)` and from the
            constraints in `fn`. If there are none and no mesh is set, the report is for one device.
        target: The chip to report on, which does not have to be present. The default is the default device.

    Returns:
        A report to print. Each of its `rows` has an `op`, a `backend` and a `reason`. The ops
        of the backward pass end in "_bwd", and a dot that bypasses this library has the backend "xla".
        The reason of a product that `autocast` keeps out of half precision says why it does.
        Rows whose op is "near miss" come last, and say why `autocast` left some code unfused.

    Raises:
        ValueError: If the target is unknown.
        UnsupportedError: If an op's `backend=` names a backend that cannot run it on the target.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> x = jnp.ones((8, 128))
        >>> report = mp.explain(lambda x: mp.rms_norm(x) @ x.T, x, target="v5e")
        >>> [(row.op, row.backend) for row in report.rows]
        [('rms_norm', 'mosaic_tpu'), ('dot_general', 'xla')]
    """
    if target is not None and target not in chips.CHIPS:
        raise ValueError(f"explain: target must be None or one of {tuple(chips.CHIPS)}, not {target!r}.")
    chip = chips.CHIPS[target] if target else chips.of_device(program.default_device())
    with collecting() as remarks:
        equations = program.equations(fn, args, chip)
    rows = [
        _with_exemption(_op_row(each, chip) if is_op(each.eqn) else _dot_row(each.eqn), each.exemption)
        for each in equations
        if is_op(each.eqn)
        or each.eqn.primitive.name in ("dot_general", "ragged_dot_general")
        or (each.exemption and each.eqn.primitive.name == "conv_general_dilated")
    ]
    rows += [
        _row(eqn, op, "xla", reason, [v.aval for v in eqn.invars[:1]], "") for eqn, op, reason in remarks
    ]
    return Report(chip.name, tuple(rows))


def _with_exemption(row: Row, exemption: Exemption | None) -> Row:
    if exemption is None:
        return row
    return dataclasses.replace(row, reason=f"{row.reason}; not in half precision, because {exemption.value}")


def _op_row(equation: program.Equation, chip: chips.Chip) -> Row:
    eqn, placement = equation.eqn, equation.placement(chip)
    op, request = eqn.params["op"], eqn.params["request"]
    choice = dispatch.choose(placement.op, placement.avals, request, placement.site)
    if placement.site.auto_devices and choice.backend != "jnp":
        choice = auto_axes.foreseen(choice, request, placement, equation.stated_by_name)
    fields = dataclasses.asdict(choice.tiles) if choice.tiles else {}
    tiles = " ".join(f"{name}={value}" for name, value in fields.items())
    # A product casts its factors inside the op. The row shows the dtypes that are multiplied.
    given = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in program.operand_types(eqn).items()}
    with eqn.ctx.manager:
        cast = jax.eval_shape(op.cast_operands, given)
    reason = "; ".join(filter(None, (op.remark(given, chip), choice.reason)))
    return _row(eqn, op.name, choice.backend, reason, [cast[name] for name in given], tiles)


def _dot_row(eqn: JaxprEqn) -> Row:
    operands: list[Any] = [v.aval for v in eqn.invars[:2]]
    dtypes = " × ".join(str(aval.dtype) for aval in operands)
    return _row(
        eqn,
        eqn.primitive.name + "_bwd" * compat.is_transposed(eqn),
        "xla",
        f"bypasses mp_core; runs in {dtypes}",
        operands,
        "",
    )


def _row(eqn: JaxprEqn, op: str, backend: str, reason: str, operands: Sequence[Any], tiles: str) -> Row:
    source = source_info_util.summarize(eqn.source_info).rpartition(os.sep)[2]
    return Row(op, backend, reason, _types(operands), _types([v.aval for v in eqn.outvars]), tiles, source)


def _types(avals: Sequence[Any]) -> str:
    shown = [describe(aval) for aval in avals[:_MOST_TYPES_SHOWN]]
    return " ".join(shown) + (f" and {len(avals) - len(shown)} more" if len(avals) > len(shown) else "")

"""What autocast must know of a value besides its dtype: where it comes from, and what it feeds."""

import dataclasses
import enum
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mp_core.casting import table
from mp_core.casting.table import Kind


class Use(enum.Flag):
    """What a value reaches by way of allow-listed ops alone."""

    NONE = 0
    SUM = enum.auto()
    POLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Boundary:
    """What a jaxpr's caller knows about its inputs and outputs."""

    literals: tuple[float | None, ...]  # for each input, the one value that all its elements have, if known
    origins: tuple[int, ...]  # inputs with the same number are multiples of one array
    uses: tuple[Use, ...]  # for each output

    @classmethod
    def unknown(cls, num_inputs: int, uses: Sequence[Use]) -> "Boundary":
        return cls((None,) * num_inputs, tuple(range(num_inputs)), tuple(uses))

    def with_inputs(self, sources: Sequence[int | None]) -> "Boundary":
        """The boundary of a jaxpr whose inputs are these inputs of ours; None for one that isn't."""
        return Boundary(
            tuple(None if source is None else self.literals[source] for source in sources),
            tuple(-1 - i if source is None else self.origins[source] for i, source in enumerate(sources)),
            self.uses,
        )


# Arithmetic on literals gives a literal, so that `scores / jnp.sqrt(width)` stays in half precision.
_FOLDS: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: np.power(x, -0.5),
}


def dtype_of(atom: Var | Literal) -> Any:
    """The traced dtype; None for a token."""
    return getattr(atom.aval, "dtype", None)


def open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


class Dataflow:
    """The literals, origins and uses of one jaxpr's variables."""

    def __init__(self, jaxpr: Any, boundary: Boundary) -> None:
        self._literals: dict[Var, float | None] = dict(zip(jaxpr.invars, boundary.literals, strict=True))
        self._origins: dict[Var, object] = dict(zip(jaxpr.invars, boundary.origins, strict=True))
        self._expressions: dict[object, Var] = {}
        self._uses = _find_uses(jaxpr, boundary.uses)
        for eqn in jaxpr.eqns:
            if len(eqn.outvars) == 1 and eqn.invars:
                self._follow(eqn)

    def literal(self, atom: Var | Literal) -> float | None:
        if not isinstance(atom, Literal):
            return self._literals.get(atom)
        dtype = dtype_of(atom)
        is_real = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
        return _comparable(np.asarray(atom.val)) if is_real and np.ndim(atom.val) == 0 else None

    def origin(self, atom: Var | Literal) -> object:
        return object() if isinstance(atom, Literal) else self._origins.get(atom, atom)

    def boundary(self, eqn: JaxprEqn) -> Boundary:
        origins = [self.origin(atom) for atom in eqn.invars]
        numbers = {origin: number for number, origin in enumerate(origins)}
        return Boundary(
            tuple(self.literal(atom) for atom in eqn.invars),
            tuple(numbers[origin] for origin in origins),
            tuple(self._uses[var] for var in eqn.outvars),
        )

    def needs_range(self, eqn: JaxprEqn) -> bool:
        """Whether this allow-listed equation is one of the table's exceptions."""
        kind, use = table.kind_of(eqn), self._uses[eqn.outvars[0]]
        if kind is Kind.SQUASH:
            return Use.POLE in use
        if kind is not Kind.PRODUCT:
            return False
        left, right = eqn.invars
        if eqn.primitive.name == "div":
            return bool(use) or self.literal(right) is None
        return bool(use) or self.origin(left) == self.origin(right)

    def _follow(self, eqn: JaxprEqn) -> None:
        (result,), kind, name = eqn.outvars, table.kind_of(eqn), eqn.primitive.name
        if not table.is_floating(dtype_of(result)) and name == "convert_element_type":
            return
        literals = [self.literal(atom) for atom in eqn.invars]
        arrays = [atom for atom, literal in zip(eqn.invars, literals, strict=True) if literal is None]
        if kind is Kind.VIEW:
            self._literals[result] = literals[0]
            self._origins[result] = self.origin(eqn.invars[0])
        elif not arrays and name in _FOLDS and table.is_floating(dtype_of(result)):
            with np.errstate(all="ignore"):
                self._literals[result] = _comparable(_FOLDS[name](*literals))
        elif len(arrays) == 1 and name in ("mul", "div", "neg", "abs"):
            self._origins[result] = self.origin(arrays[0])
        elif kind is not None:
            # `(h - 1) * (h - 1)` is a square too, though each factor is traced as an equation of its own.
            terms = [self.origin(a) if x is None else (x,) for a, x in zip(eqn.invars, literals, strict=True)]
            # Each call makes new parameters for a nested jaxpr. Taking two for one only widens a product.
            params = eqn.params.get("name") if kind is Kind.NESTED else repr(eqn.params)
            self._origins[result] = self._expressions.setdefault((name, params, *terms), result)


def _comparable(value: Any) -> float:
    # Boundaries are cache keys, and NaN never equals itself. Infinity fits every dtype just as NaN does.
    return math.inf if math.isnan(float(value)) else float(value)


def _find_uses(jaxpr: Any, output_uses: Sequence[Use]) -> dict[Var, Use]:
    uses: dict[Var, Use] = defaultdict(lambda: Use.NONE)

    def record(atoms: Sequence[Var | Literal], found: Sequence[Use]) -> None:
        for atom, use in zip(atoms, found, strict=True):
            if use and not isinstance(atom, Literal) and table.is_floating(dtype_of(atom)):
                uses[atom] |= use

    record(jaxpr.outvars, output_uses)
    for eqn in reversed(jaxpr.eqns):
        record(eqn.invars, _operand_uses(eqn, [uses[var] for var in eqn.outvars]))
    return uses


def _operand_uses(eqn: JaxprEqn, result_uses: Sequence[Use]) -> list[Use]:
    kind, name = table.kind_of(eqn), eqn.primitive.name
    if kind is Kind.NESTED:
        return _nested_uses(eqn, result_uses)
    use = Use.NONE
    if name in table.SUMS or (kind is Kind.DOT and not table.is_matrix_product(eqn)):
        use = Use.SUM
    elif name in table.POLES:
        use = Use.POLE
    elif kind in table.ALLOW_LIST and kind is not Kind.SQUASH:
        for result_use in result_uses:
            use |= result_use
    if name == "div":
        return [use, use | Use.POLE]
    return [use] * len(eqn.invars)


def _nested_uses(eqn: JaxprEqn, result_uses: Sequence[Use]) -> list[Use]:
    params = eqn.params
    bodies = params.get("branches") or [params[key] for key in _BODY_KEYS if key in params]
    found = [Use.NONE] * len(eqn.invars)
    for body in map(open_jaxpr, bodies):
        uses = _find_uses(body, body_uses(eqn, result_uses))
        # A body takes the last operands: a branch lacks the index, a loop its condition's constants.
        for position, var in enumerate(body.invars, len(found) - len(body.invars)):
            found[position] |= uses[var]
    return found


_BODY_KEYS = ("jaxpr", "call_jaxpr", "body_jaxpr")


def body_uses(eqn: JaxprEqn, result_uses: Sequence[Use]) -> tuple[Use, ...]:
    """The uses of a nested jaxpr's outputs. A loop's carry counts as a sum, as it often is one."""
    if eqn.primitive.name == "while":
        carried = [True] * len(result_uses)
    elif eqn.primitive.name == "scan":
        carried = same_rank(eqn.outvars, open_jaxpr(eqn.params["jaxpr"]).outvars)
    else:
        return tuple(result_uses)
    return tuple(use | Use.SUM if carry else use for use, carry in zip(result_uses, carried, strict=True))


def same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> list[bool]:
    """Which of a scan's operands or results are not scanned over. Each JAX says so in other parameters."""
    return [
        getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in zip(outer, inner, strict=True)
    ]

"""Runs a jaxpr one equation at a time, and checks every result that is rounded to half precision."""

import collections
import dataclasses
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from mp_core.casting import nesting, table
from mp_core.casting.equations import actual_dtype, bind, convert
from mp_core.inspection.audit import checks, in_f32, provenance
from mp_core.inspection.audit.provenance import Origin, Place
from mp_core.inspection.audit.report import AuditReport, Finding, Recorder
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.op import Dot
from mp_kernels.runtime.primitive import by_name

_CALLS = table.CALLS - {"shard_map"}
# These may add up in their own dtype, so their real result is compared. Any other op rounds once.
_ACCUMULATING = table.SUMS | table.names("reduce_prod cumprod")
_EXACT = (table.COPIES - {"convert_element_type"}) | table.names(
    "select_n neg abs max min reduce_max reduce_min"
)
_SECONDS_BETWEEN_REPORTS = 5
_JAX = os.path.dirname(jax.__file__) + os.sep


@dataclasses.dataclass(frozen=True)
class _Value:
    """One array of the running program.

    Attributes:
        traced: What the program computes. Where that overflowed or underflowed it is the f32 result instead,
            so that later problems can still be found.
        exact: What it would be if nothing had been rounded since the last product, or None if that is the
            same.
        beyond: If it is out of range because of an overflow that is already reported, that range's limit.
        underflowed: True if it depends on an underflow that is already reported.
        cast: If it is a cast that has a problem, the finding, which belongs to the product that reads it.
    """

    traced: Any
    origin: Origin = dataclasses.field(default_factory=Origin)
    exact: Any = None
    beyond: float | None = None
    underflowed: bool = False
    cast: Finding | None = None


class Interpreter:
    def __init__(self, closed: Any) -> None:
        self._closed, self._recorder = closed, Recorder()
        self._done, self._total, self._last_report = 0, _length(closed.jaxpr), time.monotonic()
        # A backward product may read no weight, but it has the traceback of its forward product.
        self._product_paths: dict[Any, str] = {}

    def report(self, arguments: Sequence[tuple[Any, Origin]]) -> AuditReport:
        results = self._run(self._closed, [_Value(_private(x), origin) for x, origin in arguments], Place())
        floating = [x.traced for x in results if table.is_floating(actual_dtype(x.traced))]
        return self._recorder.report(has_nan=any(jnp.isnan(x).any() for x in floating))

    def _run(self, body: Any, inputs: Sequence[_Value], place: Place) -> list[_Value]:
        jaxpr = nesting.open_jaxpr(body)
        consts = [_Value(_private(const)) for const in getattr(body, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
        atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
        readers = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))
        del inputs

        def read(atom: Any) -> _Value:
            if isinstance(atom, Literal):
                return _Value(jnp.asarray(atom.val, table.dtype_of(atom)))
            readers[atom] -= 1
            return values[atom] if readers[atom] else values.pop(atom)

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                results = self._equation(eqn, [read(atom) for atom in eqn.invars], place.inside(eqn))
            values.update((var, x) for var, x in zip(eqn.outvars, results, strict=True) if readers[var])
            del results
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: JaxprEqn, operands: list[_Value], place: Place) -> list[_Value]:
        name = eqn.primitive.name
        if name in _CALLS:
            ((body, _),) = nesting.bodies(eqn)
            in_library = name != "remat2" and (
                nesting.open_jaxpr(body).debug_info.func_filename or ""
            ).startswith(_JAX)
            return self._run(
                body, operands, dataclasses.replace(place, in_library=place.in_library or in_library)
            )
        if name == "cond":
            branches = eqn.params["branches"]
            return self._run(
                branches[min(max(int(operands[0].traced), 0), len(branches) - 1)], operands[1:], place
            )
        if name in ("scan", "while"):
            return (self._scan if name == "scan" else self._while)(eqn, operands, place)
        self._advance()
        if name == "optimization_barrier":
            return operands
        if name.startswith("debug_") and not eqn.outvars:
            return []
        return self._primitive(eqn, operands, place)

    def _scan(self, eqn: JaxprEqn, operands: list[_Value], place: Place) -> list[_Value]:
        body, carries = eqn.params["jaxpr"], sum(nesting.carried_results(eqn))
        whole = sum(nesting.same_rank(eqn.invars, nesting.open_jaxpr(body).invars))
        consts, carry, stacked = (
            operands[: whole - carries],
            operands[whole - carries : whole],
            operands[whole:],
        )
        steps = range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]
        if not steps:
            return self._as_traced(eqn, operands)
        rows = []
        for step in steps:
            slices = [
                dataclasses.replace(
                    x, traced=x.traced[step], exact=None if x.exact is None else x.exact[step]
                )
                for x in stacked
            ]
            here = dataclasses.replace(place, iteration=(*place.iteration, step))
            results = self._run(body, [*consts, *carry, *slices], here)
            carry = results[:carries]
            rows.append([dataclasses.replace(x, exact=None) for x in results[carries:]])
        columns = zip(*rows[:: steps.step], strict=True)
        return [
            *carry,
            *(
                _following(column, _stacked([x.traced for x in column]), column[0].origin)
                for column in columns
            ),
        ]

    def _while(self, eqn: JaxprEqn, operands: list[_Value], place: Place) -> list[_Value]:
        first, last = eqn.params["cond_nconsts"], len(operands) - len(eqn.outvars)
        carry, step = operands[last:], 0
        while self._run(eqn.params["cond_jaxpr"], [*operands[:first], *carry], place)[0].traced:
            here = dataclasses.replace(place, iteration=(*place.iteration, step))
            carry, step = self._run(eqn.params["body_jaxpr"], [*operands[first:last], *carry], here), step + 1
        return carry

    def _as_traced(self, eqn: JaxprEqn, operands: list[_Value]) -> list[_Value]:
        arrays = [
            x.traced if isinstance(x.traced, jax.Ref) else convert(x.traced, table.dtype_of(atom))
            for x, atom in zip(operands, eqn.invars, strict=True)
        ]
        origin = provenance.derived(eqn, [x.origin for x in operands])
        return [_following(operands, result, origin) for result in bind(eqn, arrays)]

    def _primitive(self, eqn: JaxprEqn, operands: list[_Value], place: Place) -> list[_Value]:
        name, is_product = eqn.primitive.name, provenance.is_product(eqn)
        has_exact = any(x.exact is not None for x in operands) and not is_product
        if not in_f32.is_possible(eqn):
            if any(in_f32.uses_half(each) for body in jaxprs_in_params(eqn.params) for each in body.eqns):
                self._recorder.skipped(name, place)
            return self._as_traced(eqn, operands)
        is_as_stored = all(
            actual_dtype(x.traced) == table.dtype_of(a) for x, a in zip(operands, eqn.invars, strict=True)
        )
        if not (is_product or has_exact) and is_as_stored and (name in _EXACT or not in_f32.uses_half(eqn)):
            return self._as_traced(eqn, operands)

        origin = provenance.derived(eqn, [x.origin for x in operands])
        path = place.scope_path or origin.path
        if is_product:
            key = eqn.source_info.traceback, place.scope_path
            weight = provenance.weight_path([x.origin for x in operands])
            known = self._product_paths.get(key, "") if place.is_backward else ""
            path = self._product_paths[key] = known or weight or place.scope_path
            origin, operands = Origin(None, path), self._factors(eqn, operands, place, path)
        unrounded = in_f32.run(eqn, [x.traced for x in operands])
        exact = (
            in_f32.run(eqn, [x.traced if x.exact is None else x.exact for x in operands])
            if has_exact
            else unrounded
        )
        real = self._as_traced(eqn, operands) if name in _ACCUMULATING and is_as_stored else None
        results = []
        for i, var in enumerate(eqn.outvars):
            dtype = table.dtype_of(var)
            own = exact[i] if has_exact and table.is_floating(dtype) else None
            value = dataclasses.replace(_following(operands, unrounded[i], origin), exact=own)
            if table.is_half(dtype) and name not in _EXACT:
                half = real[i].traced if real else convert(unrounded[i], dtype)
                value = self._rounded(eqn, operands, value, half, place, path)
                value = dataclasses.replace(value, exact=None) if is_product else value
            elif table.is_half(dtype) and is_as_stored:
                value = dataclasses.replace(value, traced=convert(value.traced, dtype))
            results.append(value)
        return results

    def _factors(self, eqn: JaxprEqn, operands: list[_Value], place: Place, path: str) -> list[_Value]:
        """Rounds the operands that a product casts by itself, and hands it the findings of earlier casts."""
        dtype, positions = in_f32.inner_casts(eqn)
        factors = list(operands)
        for i, x in enumerate(operands):
            if x.cast is not None:
                self._recorder.assign(x.cast, path, place)
            if i in positions and table.dtype_of(eqn.invars[i]) != dtype:
                wide = dataclasses.replace(x, traced=in_f32.widened(x.traced), exact=None)
                factors[i] = self._rounded(eqn, [x], wide, convert(wide.traced, dtype), place, path)
            if x.beyond is not None and in_f32.uses_half(eqn):
                self._recorder.add_rule(path, place)
        op = eqn.params["op"] if positions else None
        if isinstance(op, Dot) and op.fp8 is not None:
            # The policy is audited as it runs on a chip that has fp8, whichever device runs the audit.
            avals = by_name(op, [atom.aval for atom in eqn.invars])
            for i, name in enumerate(("lhs", "rhs") if op.fp8_refusal(avals, CHIPS["h100"]) is None else ()):
                rounded = op.rounded_to_fp8(name, factors[i].traced)
                statistics = checks.compare_scaled(rounded, factors[i].traced)
                if statistics.kind is not None:
                    finding = self._recorder.found(
                        statistics.kind, op.name, path, place, op.fp8.dtype(name), statistics
                    )
                    self._recorder.assign(finding, path, place)
                else:
                    factors[i] = dataclasses.replace(factors[i], traced=rounded)
        return factors

    def _rounded(
        self, eqn: JaxprEqn, operands: list[_Value], value: _Value, half: Any, place: Place, path: str
    ) -> _Value:
        """Checks the half-precision form of `value`, and returns what the program continues with."""
        name, is_product = eqn.primitive.name, provenance.is_product(eqn)
        exact = value.traced if value.exact is None else value.exact
        statistics = checks.compare(
            half, value.traced, exact, [x.traced for x in operands] if name == "add" else []
        )
        self._recorder.measured(path, place, half.dtype, statistics)
        kind = statistics.kind
        if kind is None:
            return dataclasses.replace(value, traced=half, exact=exact, beyond=None)
        is_inherited = {
            "overflow": any(x.beyond for x in operands),
            "underflow": value.underflowed,
            "error": False,
        }[kind]
        finding = None
        if not is_inherited:
            op = eqn.params["op"].name if "op" in eqn.params else name
            finding = self._recorder.found(kind, op, path, place, half.dtype, statistics)
            if is_product:
                self._recorder.assign(finding, path, place)
        elif is_product and not (kind == "underflow" and place.is_backward):
            self._recorder.add_rule(path, place)
        if kind == "error":
            return dataclasses.replace(value, traced=half, exact=None)
        # The program continues with the f32 result.
        beyond = float(jnp.finfo(half.dtype).max) if kind == "overflow" else None
        cast = finding if name == "convert_element_type" or (not is_product and "op" in eqn.params) else None
        return _Value(
            exact, value.origin, None, beyond, value.underflowed or kind == "underflow", cast or value.cast
        )

    def _advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._last_report > _SECONDS_BETWEEN_REPORTS:
            self._last_report = time.monotonic()
            print(
                f"audit: {self._done:,} of about {max(self._total, self._done):,} ops",
                file=sys.stderr,
                flush=True,
            )


def _following(operands: Sequence[_Value], result: Any, origin: Origin) -> _Value:
    """A result that inherits the problems of its operands, for as long as they still show in it."""
    limit = min((x.beyond for x in operands if x.beyond is not None), default=None)
    if limit is not None and not (
        table.is_floating(actual_dtype(result)) and checks.largest_finite(in_f32.widened(result)) > limit
    ):
        limit = None
    cast = operands[0].cast if len(operands) == 1 else None
    return _Value(result, origin, None, limit, any(x.underflowed for x in operands), cast)


def _stacked(arrays: Sequence[Any]) -> Any:
    is_mixed = len({actual_dtype(x) for x in arrays}) > 1
    return jnp.stack([in_f32.widened(x) for x in arrays] if is_mixed else arrays)


def _private(value: Any) -> Any:
    """Copies a mutable reference, so that the audit's writes do not reach the caller."""
    return jax.new_ref(value[...]) if isinstance(value, jax.Ref) else value


def _length(jaxpr: Any) -> int:
    """The number of equations that will run, counting a while loop's body once."""
    return sum(
        max(eqn.params.get("length", 1) * sum(map(_length, jaxprs_in_params(eqn.params))), 1)
        if eqn.primitive.name in table.NESTED
        else 1
        for eqn in jaxpr.eqns
    )

"""Runs one equation in half precision and in f32, and decides whether it is to blame for a problem.

Some values leave the range of half precision and do no harm: a mask of -1e9 becomes -inf, and an epsilon of
1e-8 becomes 0. Only their use tells them from faults. So such a value is at first a candidate for a finding,
and the ops that follow run both with it and with its f32 value. The candidate is dropped as soon as the two
agree, as after the exponential of a softmax. It is reported if they are far apart at a product or a result.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from mp_core.casting import nesting, table
from mp_core.casting.equations import actual_dtype
from mp_core.inspection import program
from mp_core.inspection.audit import checks, constants, in_f32, outcome, provenance
from mp_core.inspection.audit.checks import Kind, Statistics
from mp_core.inspection.audit.provenance import Place
from mp_core.inspection.audit.recorder import CONSTANT, Recorder
from mp_core.inspection.audit.values import Value, candidates_of, following
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.op import Dot
from mp_kernels.runtime.primitive import is_op

# These may round more than once, so their real result is compared. Any other op rounds once.
_ACCUMULATING = table.SUMS | in_f32.COMBINING | table.names("reduce_prod cumprod")
_EXACT = (table.COPIES - {"convert_element_type"}) | table.names(
    "select_n neg abs max min reduce_max reduce_min"
)


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What does not depend on an equation's operands."""

    in_f32: dict[str, Any] | None  # Its parameters in f32, or None if it can only run as traced.
    is_product: bool
    is_floating: bool  # Whether any of its results is.
    rounded_to: tuple[np.dtype | None, ...]  # For each result that is rounded to half precision, the dtype.

    @staticmethod
    def of(eqn: JaxprEqn) -> "_Facts":
        name, dtypes = eqn.primitive.name, [table.dtype_of(var) for var in eqn.outvars]
        is_exact = name in _EXACT or (name == "scatter" and eqn.params["update_jaxpr"] is None)
        return _Facts(
            in_f32.parameters(eqn) if in_f32.is_possible(eqn) else None,
            provenance.is_product(eqn),
            any(map(table.is_floating, dtypes)),
            tuple(dtype if table.is_half(dtype) and not is_exact else None for dtype in dtypes),
        )


class Checker:
    def __init__(self, originals: constants.Constants, recorder: Recorder) -> None:
        self._originals, self._recorder = originals, recorder
        self._facts: dict[JaxprEqn, _Facts] = {}
        # A backward product may read no weight, but it has the traceback of its forward product.
        self._product_paths: dict[Any, str] = {}

    def literal(self, atom: Literal, reader: JaxprEqn | None, place: Place) -> Value:
        dtype = table.dtype_of(atom)
        if not table.is_half(dtype):
            return Value(atom.val if dtype == jax.dtypes.float0 else jnp.asarray(atom.val, dtype))
        half = np.asarray(atom.val, dtype)
        original = self._originals.original(atom.val, dtype, reader)
        if original is None and reader is not None and (guess := constants.guess(atom, reader)) is not None:
            return self._rounded_constant(half, guess, place, is_guess=True)
        return (
            Value(jnp.asarray(half.astype(np.float32)))
            if original is None
            else self._rounded_constant(half, original, place)
        )

    def constant(self, array: Any, place: Place) -> Value:
        dtype = actual_dtype(array)
        original = self._originals.original(array, dtype, None) if table.is_half(dtype) else None
        return (
            Value(array) if original is None else self._rounded_constant(np.asarray(array), original, place)
        )

    def _rounded_constant(
        self, half: np.ndarray, original: np.ndarray, place: Place, is_guess: bool = False
    ) -> Value:
        held = half.astype(np.float32)
        is_lost = ~np.isclose(held, original, rtol=checks.SAME, atol=0, equal_nan=True)
        if not is_lost.any():
            return Value(jnp.asarray(held), exact=jnp.asarray(original))
        overflowed = bool(np.isinf(held[is_lost]).any())
        size = math.nan if is_guess else float(np.abs(original[is_lost]).max())
        statistics = Statistics(size, size, size, size, overflowed, False, 1.0, 1.0)
        kind: Kind = "overflow" if overflowed else "underflow"
        return Value(
            jnp.asarray(np.where(is_lost, original, held)),
            unrepaired=jnp.asarray(held),
            candidates=self._recorder.candidate(
                kind, CONSTANT, place.scope_path, place, half.dtype, statistics
            ),
        )

    def settled(self, value: Value) -> Value:
        """Reports the value's candidates if they have done harm, and returns it without them."""
        if not value.candidates:
            return value
        error = outcome.large_error(value.unrepaired, value.traced)
        result = dataclasses.replace(value, candidates={}, unrepaired=None)
        for candidate in value.candidates.values():
            # A guessed original can explain a NaN, but its size is too uncertain to measure an error with.
            if error == math.inf or (error and not candidate.is_guess):
                finding = self._recorder.confirm(candidate)
                result = _reported(result, finding.kind, finding.dtype)
                result = dataclasses.replace(result, cast=finding) if candidate.is_cast else result
        return following([result], result.traced, result.origin, result.exact)

    def product_path(self, eqn: JaxprEqn, operands: Sequence[Value], place: Place) -> str:
        if place.fused_op:
            return place.fused_path
        key = eqn.source_info.traceback, place.scope_path
        known = self._product_paths.get(key, "") if place.is_backward else ""
        path = known or provenance.weight_path([x.origin for x in operands]) or place.scope_path
        self._product_paths[key] = path
        return path

    def run_as_traced(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        """Runs an equation that has no f32 form, on the values that the program really gives it."""
        origin = provenance.derived(eqn, [x.origin for x in operands])
        results = in_f32.run_as_traced(eqn, [x.unrepaired_or_traced for x in operands])
        return [following(operands, result, origin) for result in results]

    def run(self, eqn: JaxprEqn, operands: list[Value], place: Place) -> list[Value]:
        facts = self._facts.get(eqn) or self._facts.setdefault(eqn, _Facts.of(eqn))
        if facts.in_f32 is None:
            inner = nesting.all_equations(jaxprs_in_params(eqn.params))
            if any(map(in_f32.uses_half, inner)):
                self._recorder.skipped(eqn.primitive.name, place)
            return self.run_as_traced(eqn, operands)
        if place.fused_op and place.is_backward and not any(x.is_cotangent for x in operands):
            # A fused backward pass computes forward values again, and no loss scale would change those.
            place = dataclasses.replace(place, is_backward=False)
        if facts.is_product:
            path = self.product_path(eqn, operands, place)
            origin, operands = provenance.of_product(path), self._factors(eqn, operands, place, path)
        else:
            origin = provenance.derived(eqn, [x.origin for x in operands])
            path = place.fused_path or place.scope_path or origin.path

        traced = [x.traced for x in operands]
        exact = unrounded = in_f32.run(eqn, traced, facts.in_f32)
        if in_f32.may_add_a_mask(eqn):
            exact = [in_f32.masked_sum(*(x.exact_or_traced for x in operands))]
        elif facts.is_floating and not facts.is_product and any(x.exact is not None for x in operands):
            exact = in_f32.run(eqn, [x.exact_or_traced for x in operands], facts.in_f32)
        unrepaired = real = None
        if candidates := candidates_of(operands):
            unrepaired = in_f32.run(eqn, [x.unrepaired_or_traced for x in operands], facts.in_f32)
        is_repaired = any(x.beyond or x.underflowed for x in operands)
        if eqn.primitive.name in _ACCUMULATING and any(facts.rounded_to) and not is_repaired:
            real = in_f32.run_as_traced(eqn, [x.unrepaired_or_traced for x in operands])

        results = []
        for i, dtype in enumerate(facts.rounded_to):
            has_exact = exact is not unrounded and table.is_floating(table.dtype_of(eqn.outvars[i]))
            value = following(operands, unrounded[i], origin, exact[i] if has_exact else None)
            differing = None
            if facts.is_floating and _is_cancelled(eqn, operands, exact[i]):
                value = dataclasses.replace(value, is_cancelled=True)
            if unrepaired is not None:
                mask, differs = checks.differing(unrepaired[i], unrounded[i])
                if differs:
                    value = dataclasses.replace(value, candidates=candidates, unrepaired=unrepaired[i])
                    differing = mask
            if dtype is not None:
                value = self._rounded(eqn, operands, value, dtype, place, path, real and real[i], differing)
            results.append(dataclasses.replace(value, exact=None) if facts.is_product else value)
        return results

    def _factors(self, eqn: JaxprEqn, operands: list[Value], place: Place, path: str) -> list[Value]:
        """Rounds the operands that a product casts by itself, and hands it the findings of earlier casts."""
        casts = in_f32.inner_casts(eqn)
        factors = [*map(self.settled, operands[:2]), *operands[2:]]
        for i, x in enumerate(factors):
            if x.cast is not None:
                self._recorder.assign(x.cast, path, place)
            if i in casts and table.dtype_of(eqn.invars[i]) != casts[i]:
                wide = dataclasses.replace(x, traced=in_f32.widened(x.traced), exact=None)
                factors[i] = self.settled(self._rounded(eqn, [x], wide, casts[i], place, path))
            if x.beyond is not None and in_f32.uses_half(eqn):
                self._recorder.add_rule(path, place)
        op = eqn.params["op"] if casts else None
        if isinstance(op, Dot) and op.fp8 is not None:
            # The policy is audited as it runs on a chip that has fp8, whichever device runs the audit.
            runs_in_fp8 = op.fp8_refusal(program.operand_types(eqn), CHIPS["h100"]) is None
            self._recorder.uses_fp8 |= runs_in_fp8
            for i, name in enumerate(("lhs", "rhs") if runs_in_fp8 else ()):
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
        self,
        eqn: JaxprEqn,
        operands: Sequence[Value],
        value: Value,
        dtype: np.dtype,
        place: Place,
        path: str,
        real: Any = None,
        differing: Any = None,
    ) -> Value:
        """Checks the half-precision form of `value`, and returns what the program continues with.

        `differing` marks the elements that its candidates have changed. Those are not blamed a second time.
        """
        exact = value.exact_or_traced
        half, statistics = checks.compare(dtype, value.traced, exact, real, differing)
        kind = statistics.kind
        if value.is_cancelled and kind != "overflow":
            kind = None
        else:
            self._recorder.measured(path, place, dtype, statistics)
        unrepaired = None if differing is None else checks.rounded(dtype, value.unrepaired)
        if kind is None:
            return dataclasses.replace(value, traced=half, exact=exact, beyond=None, unrepaired=unrepaired)

        name, is_product = eqn.primitive.name, self._facts[eqn].is_product
        is_cast = name == "convert_element_type"
        op = place.fused_op or (eqn.params["op"].name if is_op(eqn) else name)
        # The product that reads a cast, or the result of a norm or a gate, decides which dtype that has.
        belongs_to_reader = not place.fused_op and (is_cast or (is_op(eqn) and not is_product))
        is_responsible = is_product or bool(place.fused_op)
        if kind == "overflow":
            is_inherited = any(x.beyond for x in operands)
            # A mask is a cast or a very low number, and no product computes one.
            may_be_harmless = not is_product and (is_cast or not statistics.too_large)
        else:
            is_inherited = kind == "underflow" and value.underflowed
            may_be_harmless = kind == "underflow" and is_cast and half.size == 1 and not place.is_backward

        if may_be_harmless and not is_inherited:
            if is_cast and not half.ndim and getattr(eqn.invars[0].aval, "weak_type", False):
                op, belongs_to_reader = CONSTANT, False
            own = self._recorder.candidate(
                kind, op, path, place, dtype, statistics, is_responsible, belongs_to_reader
            )
            return dataclasses.replace(
                value,
                traced=checks.repaired(half, value.traced, exact) if kind == "overflow" else value.traced,
                exact=exact,
                beyond=None,
                candidates={**own, **value.candidates},
                unrepaired=half if unrepaired is None else unrepaired,
            )
        finding = None
        if not is_inherited:
            finding = self._recorder.found(kind, op, path, place, dtype, statistics)
            if is_responsible:
                self._recorder.assign(finding, path, place)
        elif is_responsible and not (kind == "underflow" and place.is_backward):
            self._recorder.add_rule(path, place)
        if kind == "error":
            return dataclasses.replace(value, traced=half, exact=None, unrepaired=unrepaired)
        # The program continues with the f32 result.
        cast = finding if belongs_to_reader and finding else value.cast
        continued = dataclasses.replace(value, traced=exact, exact=None, beyond=None, cast=cast)
        return _reported(continued, kind, dtype)


def _is_cancelled(eqn: JaxprEqn, operands: Sequence[Value], exact: jax.Array) -> bool:
    """Whether a result is zero but for rounding, as the gradient of a key bias or the mean of a norm is.

    If such a value does matter, the ops that use it or the comparison of the final results will show that.
    """
    name = eqn.primitive.name
    if name == "reduce_sum":
        return operands[0].is_cancelled or bool(checks.cancels(operands[0].exact_or_traced, exact))
    if name == "mul":
        return any(x.is_cancelled for x in operands)
    if name in ("add", "add_any", "sub"):
        return all(x.is_cancelled for x in operands)
    return (name in ("div", "neg") or name in table.COPIES) and operands[0].is_cancelled


def _reported(value: Value, kind: Kind, dtype: np.dtype) -> Value:
    """Marks a value, so that the ops which inherit its problem are not blamed for it."""
    if kind == "overflow":
        return dataclasses.replace(value, beyond=float(jnp.finfo(dtype).max))
    return dataclasses.replace(value, underflowed=True)

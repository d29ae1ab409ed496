"""Decides which results of an autocast function are returned in half precision.

Arithmetic between products runs in f32, but a result such as `relu(x @ w)` is handed back in the policy's
output dtype, as a mixed-precision layer's would be. This module only picks those results. Nothing in it
affects a value inside the function.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from mp_core.casting import exemptions, table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.nesting import bodies, carried_results
from mp_core.casting.table import dtype_of

_SATURATING = table.names("tanh logistic")
# The result of these is half precision if all their array operands are, and their constants fit.
_KEEP_HALF = (
    table.COPIES
    | _SATURATING
    | table.names(
        "mul div add add_any sub neg abs sign max min clamp select_n scatter "
        "reduce_window_max reduce_window_min"
    )
)
_SINGULAR = table.names("log log1p log2 rsqrt atanh erf_inv")
# A constant fits a dtype if it is this factor inside the normal range: about 1e-3 to 4e3 for f16.
_MARGIN = 16.0


@dataclasses.dataclass(eq=False)
class _Value:
    """A value of the program, with calls inlined."""

    dtype: Any
    constant: float | None = None
    name: str = ""  # the primitive, if it is in `_KEEP_HALF`
    operands: Sequence["_Value"] = ()
    origin: object = dataclasses.field(default_factory=object)  # equal for multiples of one array
    uses: set[str] = dataclasses.field(default_factory=set)  # whether it feeds a "sum" or a "singularity"


def result_dtypes(flow: Dataflow) -> list[Any]:
    """Returns the dtype of each of the jaxpr's outputs, before the policy's output dtype is applied."""
    graph = _Graph()
    results = graph.add(flow, [_Value(dtype_of(var)) for var in flow.jaxpr.invars])
    for value in graph.derived:
        value.dtype = _dtype(value)
    return [value.dtype for value in results]


class _Graph:
    def __init__(self) -> None:
        self.derived: list[_Value] = []
        self._origins: dict[Any, object] = {}

    def add(self, flow: Dataflow, inputs: Sequence[_Value]) -> list[_Value]:
        values = dict(zip(flow.jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Value:
            known = not isinstance(atom, Literal) and atom in values
            return values[atom] if known else _Value(dtype_of(atom), flow.facts(atom).constant)

        for eqn in flow.jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if eqn in flow.nested:
                results = self._add_nested(eqn, flow.nested[eqn], operands)
            elif eqn in flow.products:
                results = [_Value(np.dtype(flow.products[eqn].output_dtype))]
            else:
                results = [_Value(dtype_of(var), flow.facts(var).constant) for var in eqn.outvars]
                self._connect(eqn, operands, results)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in flow.jaxpr.outvars]

    def _add_nested(self, eqn: JaxprEqn, flows: list[Dataflow], operands: list[_Value]) -> list[_Value]:
        for flow, (_, sources) in zip(flows, bodies(eqn), strict=True):
            pairs = zip(sources, flow.jaxpr.invars, strict=True)
            results = self.add(
                flow, [_Value(dtype_of(var)) if i is None else operands[i] for i, var in pairs]
            )
        carried = carried_results(eqn)
        _mark([result for result, carry in zip(results, carried, strict=True) if carry], "sum")
        return [
            _Value(dtype_of(var)) if carry or eqn.primitive.name == "cond" else result
            for var, result, carry in zip(eqn.outvars, results, carried, strict=True)
        ]

    def _connect(self, eqn: JaxprEqn, operands: list[_Value], results: list[_Value]) -> None:
        name = eqn.primitive.name
        if name in table.SUMS or (name == "dot_general" and not table.is_product(eqn)):
            _mark(operands, "sum")
        elif name in _SINGULAR or name == "div":
            _mark(operands[-1:], "singularity")
        if name not in _KEEP_HALF or eqn.params.get("update_jaxpr") or exemptions.is_from_inner_autocast(eqn):
            return
        floating = [
            x for x, atom in zip(operands, eqn.invars, strict=True) if table.is_floating(dtype_of(atom))
        ]
        if {dtype_of(atom) for atom in eqn.invars if table.is_floating(dtype_of(atom))} != {results[0].dtype}:
            return  # It converts between dtypes.
        if (fill := eqn.params.get("fill_value")) is not None:
            floating.append(_Value(results[0].dtype, float(fill)))
        arrays = [x for x in operands if x.constant is None]
        # `(h - 1) * (h - 1)` is a square too, although each factor is traced as an equation of its own.
        expression = (
            name,
            repr(eqn.params),
            *(x.origin if x.constant is None else x.constant for x in operands),
        )
        is_multiple = len(arrays) == 1 and (name in table.VIEWS or name in ("mul", "div", "neg", "abs"))
        for i, result in enumerate(results):
            result.name, result.operands = name, floating
            result.origin = (
                arrays[0].origin if is_multiple else self._origins.setdefault((i, expression), object())
            )
        self.derived += results


def _mark(values: Sequence[_Value], use: str) -> None:
    pending = list(values)
    while pending:
        value = pending.pop()
        if use not in value.uses:
            value.uses.add(use)
            pending += () if value.name in _SATURATING else value.operands


def _dtype(value: _Value) -> Any:
    dtypes = {x.dtype for x in value.operands if x.constant is None}
    if len(dtypes) == 1 and table.is_half(own := next(iter(dtypes))) and not _needs_range(value):
        info = jnp.finfo(own)
        sizes = [abs(x.constant) for x in value.operands if x.constant and math.isfinite(x.constant)]
        if all(float(info.tiny) * _MARGIN <= size <= float(info.max) / _MARGIN for size in sizes):
            return own
    return table.widest({value.dtype, *dtypes})


def _needs_range(value: _Value) -> bool:
    if value.name in _SATURATING:
        return "singularity" in value.uses
    if value.name not in ("mul", "div"):
        return False
    left, right = value.operands
    return bool(value.uses) or (
        right.constant is None if value.name == "div" else left.origin is right.origin
    )

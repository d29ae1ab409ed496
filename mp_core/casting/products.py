"""Builds the steps for products: the casts of their operands, and the scale that may follow them."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from mp_core.casting import table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.equations import F32, as_stored, bind, convert, run_product
from mp_core.casting.patterns import head
from mp_core.casting.regions import Step
from mp_core.casting.table import shape_of, size_of
from mp_core.policy import Policy

_RESHAPES = table.names("reshape squeeze transpose")
# A scale outside this range could push an f16 result out of range, so the scaled result stays in f32.
_SAFE_F16_SCALES = (2.0**-10, 1.0)


def product_step(eqn: JaxprEqn, policy: Policy, precision: str | None) -> Step:
    casts = dict.fromkeys((0, 1), np.dtype(policy.compute_dtype))
    return Step(
        eqn.invars,
        eqn.outvars,
        lambda xs: [as_stored(run_product(eqn, xs, policy, precision))],
        eqn,
        True,
        casts=casts,
    )


def with_scales_and_casts(
    steps: Mapping[JaxprEqn, Step], flow: Dataflow, precision: str | None, center_heads: bool
) -> list[Step]:
    """Lists the steps, with each scale merged into its product, heads centered, and operands' casts added."""
    readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
    uses = [(step.own_equation, step.inputs) for step in steps.values()]
    for reader, atoms in [*uses, (None, flow.jaxpr.outvars)]:
        for atom in atoms:
            if not isinstance(atom, Literal):
                readers[atom].append(reader)
    producers = {var: eqn for eqn, step in steps.items() for var in step.outputs if step.recomputed}
    placed = {eqn: [step] for eqn, step in steps.items()}

    for eqn, step in steps.items():
        is_product = step.own_equation in flow.products
        if is_product and (chain := _scaling_chain(eqn, flow.products[eqn], readers, flow)):
            # The scalar may be traced after the product, so the product moves to where it is scaled.
            placed.update({link: [] for link in (eqn, *chain)})
            producers.pop(chain[-1].outvars[0], None)
            step = dataclasses.replace(
                _scaled_product(eqn, flow.products[eqn], precision, chain, flow), casts=step.casts
            )
            placed[chain[-1]].append(step)
        elif is_product and center_heads and (side := head.side_to_center(eqn, flow)) is not None:
            placed[eqn] = head.centered_steps(step, eqn, side)
            step = placed[eqn][0]
        for i, dtype in step.casts.items():
            # An activation is cast by the region that computes it, so that it and its cotangent reach memory
            # in half precision. A weight is cast inside the product, which writes its gradient unrounded.
            atom = step.inputs[i]
            if flow.facts(atom).is_activation and atom in producers and table.is_half(dtype):
                cast = _cast(atom, dtype, producers[atom])
                placed[producers[atom]].append(cast)
                step.inputs = [*step.inputs[:i], cast.outputs[0], *step.inputs[i + 1 :]]
    return [step for own in placed.values() for step in own]


def _cast(var: Any, dtype: np.dtype, producer: JaxprEqn) -> Step:
    result = Var(var.aval.update(dtype=dtype, weak_type=False))
    return Step([var], [result], lambda xs: [convert(xs[0], dtype)], producer, recomputed=True, linear=True)


def _scaling_chain(
    product: JaxprEqn, policy: Policy, readers: Mapping[Var, Sequence[JaxprEqn | None]], flow: Dataflow
) -> list[JaxprEqn]:
    """Returns the equations from a product to a scale that should precede its rounding, if there is one."""
    chain, var = [], product.outvars[0]
    while len(readers[var]) == 1 and (reader := readers[var][0]) is not None:
        chain.append(reader)
        if reader.primitive.name in _RESHAPES:
            var = reader.outvars[0]
            continue
        name, (left, right) = reader.primitive.name, (*reader.invars, None)[:2]
        if not (name == "mul" or (name == "div" and left is var)) or reader.params.get("out_dtype"):
            break
        scalar: Any = right if left is var else left
        constant = flow.facts(scalar).constant
        if shape_of(reader.outvars[0]) != shape_of(var) or (constant is None and size_of(scalar) != 1):
            break
        stored = np.dtype(policy.output_dtype)
        # bf16 has the exponents of f32, so a power of two gives the same result before and after rounding.
        is_exact = stored.name == "bfloat16" and constant is not None and abs(math.frexp(constant)[0]) == 0.5
        return chain if table.is_half(stored) and not is_exact else []
    return []


def _scaled_product(
    eqn: JaxprEqn, policy: Policy, precision: str | None, chain: Sequence[JaxprEqn], flow: Dataflow
) -> Step:
    *reshapes, scaling = chain
    scaled = (reshapes[-1] if reshapes else eqn).outvars[0]
    (scalar,) = (atom for atom in scaling.invars if atom is not scaled)
    constant, divides = flow.facts(scalar).constant, scaling.primitive.name == "div"
    stored = np.dtype(policy.output_dtype)
    factor = abs(1 / constant if divides else constant) if constant else math.inf
    if stored == np.float16 and not _SAFE_F16_SCALES[0] <= factor <= _SAFE_F16_SCALES[1]:
        stored = F32
    unrounded = dataclasses.replace(policy, output_dtype=F32)

    def run(operands: list[Any]) -> list[Any]:
        y = run_product(eqn, operands[:-1], unrounded, precision)
        scale = lax.reshape(convert(operands[-1], F32), ()) if constant is None else np.float32(constant)
        y = as_stored(convert(y / scale if divides else y * scale, stored))
        for link in reshapes:
            (y,) = bind(link, [y])
        return [y]

    return Step([*eqn.invars, scalar], scaling.outvars, run, eqn, takes_stored=True)

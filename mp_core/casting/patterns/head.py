"""Keeps the part of the logits that all classes share out of half precision.

In a trained language model, some features have nearly the same output weight for every token of the
vocabulary. GPT-2's add about -100 to all logits, where bf16 has steps of 0.5. A softmax ignores that shared
part, but not the rounding errors that it causes in the weights and in the logits. So the output head is
computed as `x @ (w - offset) + x @ offset`, with the second term, one number per row, in f32. A fused loss
does this, and so does a head whose logits go into a softmax that is not fused.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from mp_core.casting import remarks, table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.equations import F32, convert
from mp_core.casting.regions import Step
from mp_core.casting.table import dtype_of, shape_of
from mp_core.casting.uses import Use
from mp_kernels.core.sharding import explicit_sharding

# A head with fewer classes is cheap enough to be kept in f32 by a rule.
_LEAST_CLASSES = 1024
# How many standard deviations a feature's mean weight must be from zero. GPT-2 has features at about 200.
# Below 8 there is little to gain, and centering can move the largest logits away from zero, as it would T5's.
_LEAST_DEVIATIONS = 8


def weight_side(eqn: JaxprEqn, flow: Dataflow) -> int | None:
    """If a product has the form of a half-precision output head, returns which operand is its weight."""
    if eqn.primitive.name != "dot_general" or not table.is_half(np.dtype(flow.products[eqn].compute_dtype)):
        return None
    contracted, batch = eqn.params["dimension_numbers"]
    if batch[0] or len(contracted[0]) != 1:
        return None
    for side in (1, 0):
        shape = shape_of(eqn.invars[side])
        if len(shape) == 2 and not flow.facts(eqn.invars[side]).is_activation:
            classes = shape[1 - contracted[side][0]]
            return side if isinstance(classes, int) and classes >= _LEAST_CLASSES else None
    return None


def side_to_center(eqn: JaxprEqn, flow: Dataflow) -> int | None:
    """Like `weight_side`, for a head whose f32 logits go into a softmax."""
    (logits,) = eqn.outvars
    is_head = Use.SOFTMAX in flow.use(logits) and not table.is_half(dtype_of(logits))
    return weight_side(eqn, flow) if is_head else None


def centered(x: jax.Array, w: jax.Array, x_axis: int, w_axis: int) -> tuple[jax.Array, jax.Array]:
    """Returns `w - offset` and `x @ offset`, given the axes that the product contracts."""
    w = convert(w, F32)
    offset = _offset(lax.stop_gradient(w), 1 - w_axis)
    return w - _spread(offset, w, [w_axis]), (convert(x, F32) * _spread(offset, x, [x_axis])).sum(x_axis)


def centered_steps(product: Step, eqn: JaxprEqn, side: int) -> list[Step]:
    """Splits a head's step into the product with the centered weight, and the sum that restores the logits.

    The sum is a step of its own so that it joins the softmax's region, which then keeps the half-precision
    logits for the backward pass.
    """
    remarks.add(eqn, "output head", "the part of the logits that all classes share is added in f32")
    contracted = eqn.params["dimension_numbers"][0]
    (w_axis,), (x_axis,) = contracted[side], contracted[1 - side]
    (logits,) = eqn.outvars
    class_axis = (len(shape_of(logits)) - 1) * side
    row_axes = [axis for axis in range(len(shape_of(logits))) if axis != class_axis]

    def multiply(operands: list[Any]) -> list[Any]:
        x = operands[1 - side]
        w, shared = centered(x, operands[side], x_axis, w_axis)
        return [*product.run([x, w] if side else [w, x]), shared]

    def add(terms: list[Any]) -> list[Any]:
        rest, shared = (convert(term, dtype_of(logits)) for term in terms)
        return [rest + _spread(shared, rest, row_axes)]

    terms = [Var(logits.aval), Var(jax.core.ShapedArray([shape_of(logits)[i] for i in row_axes], F32))]
    return [
        dataclasses.replace(product, outputs=terms, run=multiply),
        Step(terms, [logits], add, eqn, recomputed=True, linear=True),
    ]


def _offset(w: jax.Array, class_axis: int) -> jax.Array:
    """Returns each feature's mean weight where all classes have nearly that weight, and otherwise 0.

    A feature with a non-finite weight fails the comparison, so that weight affects its own class alone.
    """
    mean = w.mean(class_axis)
    variance = (w * w).mean(class_axis) - mean * mean
    return jnp.where(mean * mean > _LEAST_DEVIATIONS**2 * variance, mean, 0)


def _spread(value: jax.Array, like: jax.Array, axes: list[int]) -> jax.Array:
    """Broadcasts to the shape of `like`, and to its sharding if the mesh has Explicit axes."""
    return lax.broadcast_in_dim(value, like.shape, axes, out_sharding=explicit_sharding(jax.typeof(like)))

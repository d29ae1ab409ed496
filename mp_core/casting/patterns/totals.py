"""Finds the scalar that is a weighted sum of a loss's terms, and works out the weights.

If the weights are known before the logits are, the op computes the gradients while it has the logits at hand.
Otherwise the backward pass has to compute the logits again, which is one more product.
"""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mp_core.casting import table
from mp_core.casting.patterns.graph import Node, Value

# In these, each element of the result comes from one element of the operand, if only one operand varies.
_ELEMENTWISE = table.names(
    "copy convert_element_type reshape squeeze transpose slice broadcast_in_dim sharding_constraint reshard "
    "pvary gather pad neg add sub mul div select_n"
)
_SUMS = table.names("reduce_sum add sub select_n concatenate dot_general")


class Form(enum.IntEnum):
    """How a node depends on the terms."""

    ONE_LOGSUMEXP = 1  # Each element is linear in the log-sum-exp of one token.
    LINEAR = 2
    WITH_SQUARES = 3  # It is linear in the terms and in the square of each token's log-sum-exp.


def find(
    nodes: Sequence[Node], forms: Mapping[Node, Form], changed: Collection[Node], outputs: Sequence[Node]
) -> tuple[Node, Form] | None:
    """The first such scalar through which all of the loss's gradient passes.

    `forms` holds the readers of the logits, and `changed` all nodes that depend on them. The loss is the
    first output that has a gradient, as with `jax.grad(..., has_aux=True)`.
    """
    reached = _with_gradient(forms, None)
    loss = next((output for output in outputs if output in reached), None)
    # In f16 the weights can underflow, since they are computed without the loss scale.
    known = {node: form for node, form in forms.items() if node.aval.dtype != jnp.float16}
    for node in nodes:
        if node in reached and node not in known and (form := _form(node, known, changed)) is not None:
            known[node] = form
        if (
            node in known
            and node.aval.size == 1
            and loss is not None
            and loss not in _with_gradient(forms, node)
        ):
            return node, known[node]
    return None


def _with_gradient(sources: Collection[Node], barrier: Node | None) -> set[Node]:
    found = {node for node in sources if node is not barrier}
    pending = list(found)
    while pending:
        for reader in pending.pop().readers:
            is_new = reader is not None and reader is not barrier and reader not in found
            if (
                is_new
                and reader
                and reader.name != "stop_gradient"
                and table.is_floating(getattr(reader.aval, "dtype", None))
            ):
                found.add(reader)
                pending.append(reader)
    return found


def _form(node: Node, known: Mapping[Node, Form], changed: Collection[Node]) -> Form | None:
    varying = [operand for operand in node.operands if operand in changed]
    if not all(operand in known for operand in varying) or (
        node.name == "div" and node.operands[1] in changed
    ):
        return None
    if node.aval.dtype == jnp.float16:
        return None
    form = max(known[operand] for operand in varying)
    if _is_square(node):
        return Form.WITH_SQUARES if form is Form.ONE_LOGSUMEXP else None
    if node.name in _ELEMENTWISE and len(varying) == 1:
        return form
    if node.name == "dot_general" and (len(varying) > 1 or table.is_product(node.eqn)):
        return None
    return max(form, Form.LINEAR) if node.name in _SUMS else None


def _is_square(node: Node) -> bool:
    if node.name == "pow":
        return Value(node.operands[1], ()).constant == 2
    if node.name == "mul":
        return node.operands[0] is node.operands[1]
    return node.name == "square" or (node.name == "integer_pow" and node.eqn.params["y"] == 2)


def weights_of(
    total: Callable[[dict[str, jax.Array]], jax.Array], zeros: dict[str, jax.Array], form: Form
) -> dict[str, jax.Array]:
    """The weight of each term in `total(terms)`, with that of the log-sum-exp's square as "squared"."""
    gradient = jax.grad(lambda terms: total(terms).sum())
    if form is not Form.WITH_SQUARES:
        return gradient(zeros)
    direction = zeros | {"logsumexp": zeros["logsumexp"] + 1}
    weights, curvature = jax.jvp(gradient, (zeros,), (direction,))
    return weights | {"squared": curvature["logsumexp"] / 2}


@jax.custom_jvp
def with_derivative_of(value: jax.Array, other: jax.Array) -> jax.Array:
    """Returns `value`, but differentiates `other`, which is the same function in exact arithmetic."""
    return value


@with_derivative_of.defjvp
def _derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    return with_derivative_of(*primals), jnp.asarray(tangents[1])

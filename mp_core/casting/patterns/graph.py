"""A jaxpr as a graph in which the different spellings of one formula look alike."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec

from mp_core import compat
from mp_core.casting import exemptions, table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.patterns import constants
from mp_kernels.core.sharding import device_count

# One label for each axis of an array, or None for an axis of size 1.
Labels = tuple[str | None, ...]

# A longer function is a whole layer, and is searched on its own.
_LONGEST_INLINED = 40
# Constants and masks are made in a few steps. The limit keeps the recursion shallow on long chains.
_DEEPEST_CONSTANT = 24
_LEAST_UNEVEN = 1024


@dataclasses.dataclass(eq=False)
class Node:
    """One value. Short calls are inlined, so it may lie inside one.

    Attributes:
        aval: Its type.
        name: The primitive that computes it, or "" for an input or a result that no pattern may look behind.
        eqn: The equation that computes it, and `flow` the facts about that equation's jaxpr.
        outer: The equation of the searched jaxpr that is, or contains, `eqn`.
        atom: Its variable in the searched jaxpr, if it has one there.
        position: The index of `outer`. It is -1 for an input.
        readers: The live nodes that use it, with None for the jaxpr's results and for side effects.
        literal: Its value, if it is a literal or a concrete constant.
    """

    aval: Any
    name: str = ""
    operands: Sequence["Node"] = ()
    eqn: Any = None
    flow: Any = None
    outer: Any = None
    atom: Any = None
    position: int = -1
    readers: list["Node | None"] = dataclasses.field(default_factory=list)
    literal: Any = None
    steps_from_constants: int | None = None

    @functools.cached_property
    def static(self) -> np.ndarray | None:
        """Its value, in the compact form of `constants`, if it depends on no input."""
        if self.steps_from_constants is None:
            return None
        if self.literal is not None:
            return np.asarray(self.literal, self.aval.dtype)
        operands: list[Any] = [operand.static for operand in self.operands]
        if any(operand is None for operand in operands):
            return None
        first = self.operands[0].aval if operands else None
        return constants.evaluate(self.name, self.eqn.params, operands, first, self.aval)


def build(flow: Dataflow) -> list[Node]:
    """Returns the nodes that the jaxpr's results depend on, in program order."""
    nodes: list[Node] = []

    def add(flow: Dataflow, inputs: Sequence[Node], outer: Any = None, position: int = -1) -> list[Node]:
        values = dict(zip(flow.jaxpr.invars, inputs, strict=True))
        for var, const in zip(flow.jaxpr.constvars, flow.consts, strict=True):
            values[var] = _input(var, const, is_visible=outer is None)

        def read(atom: Any) -> Node:
            return _input(atom, atom.val, is_visible=True) if isinstance(atom, Literal) else values[atom]

        for index, eqn in enumerate(flow.jaxpr.eqns):
            operands = [read(atom) for atom in eqn.invars]
            place = {
                "outer": outer or eqn,
                "position": position if outer else index,
                "eqn": eqn,
                "flow": flow,
            }
            if _is_inlined(eqn, flow):
                results = add(flow.nested[eqn][0], operands, place["outer"], place["position"])
                made = [Node(result.aval, "copy", [result], **place) for result in results]
            else:
                is_plain = len(eqn.outvars) == 1 and not exemptions.is_from_inner_autocast(eqn)
                name = "copy" if _moves_nothing(eqn) else eqn.primitive.name
                made = [Node(var.aval, name * is_plain, operands, **place) for var in eqn.outvars]
            for var, node in zip(eqn.outvars, made, strict=True):
                node.atom, values[var] = None if outer else var, node
                _note_if_static(node)
            for operand in operands if eqn.effects else ():
                operand.readers.append(None)
            nodes.extend(made)
        return [read(atom) for atom in flow.jaxpr.outvars]

    for result in add(flow, [_argument(var, flow.facts(var).constant) for var in flow.jaxpr.invars]):
        result.readers.append(None)
    for node in reversed(nodes):
        for operand in node.operands if node.readers else ():
            operand.readers.append(node)
    return [node for node in nodes if node.readers]


def _argument(var: Any, constant: float | None) -> Node:
    if constant is None or var.aval.shape:
        return Node(var.aval, atom=var)
    return _input(var, constant, is_visible=True)


def _input(atom: Any, value: Any, is_visible: bool) -> Node:
    dtype = table.dtype_of(atom)
    is_number = dtype is not None and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)
    node = Node(atom.aval, atom=atom if is_visible else None)
    is_here = (
        getattr(value, "is_fully_addressable", True) if not isinstance(value, jax.core.Tracer) else False
    )
    if is_number and is_here and (isinstance(value, jax.Array) or not hasattr(atom.aval, "inner_aval")):
        node.literal, node.steps_from_constants = value, 0
    return node


def _note_if_static(node: Node) -> None:
    steps: list[Any] = [operand.steps_from_constants for operand in node.operands]
    if node.name not in constants.PRIMITIVES or None in steps or max(steps, default=0) >= _DEEPEST_CONSTANT:
        return
    if not any(map(jax.export.is_symbolic_dim, node.aval.shape)):
        node.steps_from_constants = 1 + max(steps, default=0)


def _moves_nothing(eqn: Any) -> bool:
    """JAX inserts such a reshard wherever an array that was placed on a mesh meets one that was not."""
    return (
        eqn.primitive.name == "reshard"
        and eqn.invars[0].aval.sharding.spec == eqn.outvars[0].aval.sharding.spec
    )


def _is_inlined(eqn: JaxprEqn, flow: Dataflow) -> bool:
    if eqn not in flow.nested or eqn.effects:
        return False
    body = flow.nested[eqn][0].jaxpr
    if eqn.primitive.name == "custom_jvp_call":
        # A user's own derivative may differ from that of the formula. JAX's rule for softmax does not.
        return compat.is_softmax(eqn)
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return (
        eqn.primitive.name in ("jit", "closed_call") and not is_placed and len(body.eqns) <= _LONGEST_INLINED
    )


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A `with_sharding_constraint`, and the labels of the array that it was written for."""

    sharding: NamedSharding
    labels: Labels

    def applied(self, x: Any, labels: Labels) -> Any:
        """Constrains those axes of `x` that the original array has too, and leaves the others to XLA."""
        spec, mesh = self.sharding.spec, self.sharding.mesh
        entries = dict(zip(self.labels, (*spec, *[None] * len(self.labels)), strict=False))

        def entry(label: str | None, size: int) -> Any:
            axes = None if label is None else entries.get(label, PartitionSpec.UNCONSTRAINED)
            if axes is None or axes is PartitionSpec.UNCONSTRAINED:
                return axes
            # There can be too few key heads for the constraint's devices. A vocabulary can be split unevenly.
            divides = size % device_count(axes if isinstance(axes, tuple) else (axes,), mesh.shape) == 0
            return axes if divides or size >= _LEAST_UNEVEN else PartitionSpec.UNCONSTRAINED

        own = PartitionSpec(*map(entry, labels, np.shape(x)))
        return jax.lax.with_sharding_constraint(x, self.sharding.update(spec=own)) if any(labels) else x


@dataclasses.dataclass(frozen=True)
class Input:
    """A variable of the searched jaxpr, the labels of its axes, and the nearest constraint after it."""

    atom: Any
    labels: Labels
    constraint: Constraint | None = None

    def constrained(self, x: Any) -> Any:
        """Applies the constraint to the variable's value. A replacement removes the array that had it."""
        return x if self.constraint is None else self.constraint.applied(x, self.labels)


@dataclasses.dataclass(frozen=True)
class Value:
    """A node whose axes are labelled. Two values are equal if they have the same elements at the same labels.

    `input` is the same data as a variable of the searched jaxpr, if it is available as one.
    `constraint` is the nearest one on the way from the node to the end of the pattern.
    """

    node: Node
    labels: Labels
    input: Input | None = dataclasses.field(default=None, compare=False)
    constraint: Constraint | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def constant(self) -> float | None:
        """The number that all its elements equal, if that is known."""
        static = self.node.static if self.node.literal is None or self.node.aval.size == 1 else None
        return (
            float(static.item())
            if static is not None and static.size == 1 and static.dtype.kind != "c"
            else None
        )

    @property
    def operands(self) -> list["Value"]:
        """The operands of an elementwise operation."""
        return [
            value_of(operand, self.labels[: operand.aval.ndim], self.constraint)
            for operand in self.node.operands
        ]

    def reduced(self, name: str, label: str) -> "Value | None":
        """If this is the reduction `name` along one axis, returns its operand with `label` on that axis."""
        if self.name != name or label in self.labels:
            return None
        (operand,), axes, kept = self.node.operands, self.node.eqn.params["axes"], iter(self.labels)
        if sum(operand.aval.shape[axis] != 1 for axis in axes) != 1:
            return None
        labels = [label if axis in axes else next(kept) for axis in range(operand.aval.ndim)]
        return value_of(operand, labels, self.constraint)


def value_of(node: Node, labels: Sequence[str | None], constraint: Constraint | None = None) -> Value:
    """Labels a node's axes, and follows the labels back through everything that only moves or casts it."""
    found = None
    while True:
        own = tuple(None if size == 1 else label for label, size in zip(labels, node.aval.shape, strict=True))
        found = found if node.atom is None else Input(node.atom, own, constraint)
        if (behind := _behind(node, own)) is None:
            return Value(node, own, found, constraint)
        if node.name == "sharding_constraint" and isinstance(node.eqn.params["sharding"], NamedSharding):
            constraint = Constraint(node.eqn.params["sharding"], own)
        node, labels = behind


def _behind(node: Node, labels: Labels) -> tuple[Node, Sequence[str | None]] | None:
    if not node.name or not node.operands:
        return None
    source, params = node.operands[0], node.eqn.params
    if node.name in ("copy", "pvary", "sharding_constraint"):
        return source, labels
    if node.name == "convert_element_type":
        dtypes = source.aval.dtype, node.aval.dtype
        return (source, labels) if dtypes[0] == dtypes[1] or all(map(is_at_most_f32, dtypes)) else None
    if node.name == "broadcast_in_dim":
        return source, [labels[axis] for axis in params["broadcast_dimensions"]]
    if node.name == "transpose":
        return source, [labels[axis] for axis in np.argsort(params["permutation"])]
    if node.name == "squeeze" or (node.name == "reshape" and params["dimensions"] is None):
        axes = constants.source_axes(node.aval.shape, source.aval.shape)
        return None if axes is None else (source, [None if axis is None else labels[axis] for axis in axes])
    if node.name in ("add", "sub") and Value(node.operands[1], ()).constant == 0:
        return source, labels[: source.aval.ndim]
    if node.name == "dot_general" and not params["dimension_numbers"][0][0]:
        # This is an elementwise product. BERT multiplies its attention weights by a mask of ones in this way.
        for side, other in enumerate(reversed(node.operands)):
            if Value(other, ()).constant == 1:
                return node.operands[side], dot_operand_labels(node, labels, None)[side]
    if node.name == "select_n" and (which := Value(source, ()).constant) is not None:
        return node.operands[1 + int(which)], labels
    return None


def dot_operand_labels(node: Node, labels: Labels, contracted: str | None) -> list[list[str | None]]:
    """The labels of a `dot_general`'s operands, given those of its result and of its contracted axes."""
    summed, batch = node.eqn.params["dimension_numbers"]
    free, found = iter(labels[len(batch[0]) :]), []
    for side, operand in enumerate(node.operands):
        known = dict.fromkeys(summed[side], contracted) | dict(zip(batch[side], labels, strict=False))
        found.append([known[axis] if axis in known else next(free) for axis in range(operand.aval.ndim)])
    return found


def is_at_most_f32(dtype: Any) -> bool:
    return table.is_floating(dtype) and dtype.itemsize <= 4


def without_constant_factor(value: Value) -> tuple[float, Value]:
    """Splits `c * x` or `x / c` into the constant and `x`. Any other value has the factor 1."""
    factor = 1.0
    while value.name in ("mul", "div") and value.constant is None:
        left, right = value.operands
        if _is_factor(right.constant):
            factor, value = factor * (right.constant if value.name == "mul" else 1 / right.constant), left
        elif value.name == "mul" and _is_factor(left.constant):
            factor, value = factor * left.constant, right
        else:
            break
    return factor, value


def _is_factor(constant: float | None) -> TypeGuard[float]:
    return constant is not None and constant != 0 and math.isfinite(constant)


def computed_from(source: Node, root: Node) -> set[Node]:
    """The nodes up to `root` that depend on `source`, with `source` itself."""
    pending, found = [source], {source}
    while pending:
        for reader in pending.pop().readers:
            if reader is not None and reader.position <= root.position and reader not in found:
                found.add(reader)
                pending.append(reader)
    return found


def is_used_outside(parts: Sequence[Node], root: Node) -> bool:
    """Whether anything that is computed from these nodes, other than through `root`, is needed after it."""
    pending, seen = list(parts), {root}
    while pending:
        for reader in pending.pop().readers:
            if reader is None or reader.position > root.position:
                return True
            if reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return False

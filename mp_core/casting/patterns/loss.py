"""Matches an output head whose logits go only into a loss, and replaces it with `linear_cross_entropy`.

`readers` finds each step that turns a token's logits into a number. The op computes those numbers without
holding the logits, and the arithmetic after them stays as it was written.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_core import scope
from mp_core.casting import table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.equations import F32, convert
from mp_core.casting.patterns import evaluation, graph, head, readers, scores, totals
from mp_core.casting.patterns.evaluation import Evaluator
from mp_core.casting.patterns.graph import Input, Node, Value
from mp_core.casting.patterns.logits import CLASSES, Head, labelled, token_type
from mp_core.casting.patterns.match import Match, NearMiss, arranged, inputs_of, typed_like
from mp_core.casting.patterns.readers import Reader
from mp_core.casting.patterns.totals import Form
from mp_core.ops.losses import token_terms
from mp_core.policy import Policy
from mp_kernels.ops.cross_entropy.reference import IGNORED, Loss, Term

PATTERN = "a cross-entropy"
_WIDTH = "width"
_TERMS: tuple[Term, ...] = ("label", "uniform", "logsumexp", "squared")
# The op applies the logits' factors in another order than the traced code, which shows if one is extreme.
_LEAST_FACTOR = 2.0**-20


def candidates(nodes: Sequence[Node]) -> list[list[Reader]]:
    """For each output head from whose logits labels are picked, the readers of those logits."""
    by_product: dict[Node, list[Reader]] = collections.defaultdict(list)
    for reader in filter(None, map(readers.match, nodes)):
        product = reader.logits.product.node
        side = head.weight_side(product.eqn, product.flow) if product.eqn in product.flow.products else None
        if side is not None and reader.logits.head.class_axis == (product.aval.ndim - 1) * side:
            by_product[product].append(reader)
    found = [own for own in by_product.values() if any(reader.labels for reader in own)]
    return sorted(found, key=lambda own: -own[0].logits.product.node.position)


def match(
    found: Sequence[Reader], nodes: Sequence[Node], flow: Dataflow, replaced: Collection[Node]
) -> Match:
    """`replaced` holds the results of the replacements that have been chosen already."""
    product = found[0].logits.product.node
    found = _outermost(found, product)
    picks = [reader for reader in found if reader.labels]
    _check(found, picks, product)
    own = picks[0].logits.head
    changed, known = _dependents([product]), [reader.node for reader in found]
    needs = [*(bias for bias, _ in own.biases), *(node for reader in found for node in reader.needs)]
    if not changed.isdisjoint(needs):
        raise NearMiss(product, PATTERN, "its labels or its weights are computed from its logits")
    # The replacement runs once all of its inputs exist, so none of them may have to wait for it.
    effects = [node for node in nodes if node.eqn.effects and node.position > product.position]
    later = _dependents([*replaced, *effects])

    def results_and_inputs(*more: Node) -> tuple[list[Node], list[Node]] | None:
        # A jitted function is one equation, so all of its results are replaced together.
        equations = {node.outer for node in (*known, *more)}
        results = [node for node in nodes if node.atom is not None and node.outer in equations]
        inputs = evaluation.inputs_for([*results, *needs], known, changed | _dependents(results))
        return None if inputs is None or not later.isdisjoint([*results, *inputs]) else (results, inputs)

    forms = {
        reader.node: Form.ONE_LOGSUMEXP if reader.terms == ("logsumexp",) else Form.LINEAR
        for reader in found
        if reader.terms != ("argmax",)
    }
    by_atom = {node.atom: node for node in nodes if node.atom is not None}
    outputs = [by_atom[atom] for atom in flow.jaxpr.outvars if not hasattr(atom, "val") and atom in by_atom]
    total = totals.find(nodes, forms, changed, outputs)
    if total is None or (parts := results_and_inputs(total[0])) is None:
        total, parts = None, results_and_inputs()
    if parts is None:
        raise NearMiss(product, PATTERN, "a jitted function holds a part of it together with other work")
    results, inputs = parts
    x, w = _factors(picks[0], own)
    policy = product.flow.products[product.eqn]
    replacement = _Replacement(own, policy, found, picks[0], x, w, inputs, total, results)
    atoms = [x.atom, w.atom, *(node.atom for node in inputs)]
    return Match(product, atoms, results, replacement.run, {0: np.dtype(policy.compute_dtype)})


def _dependents(sources: Collection[Node]) -> set[Node]:
    pending, found = list(sources), set(sources)
    while pending:
        fresh = {reader for reader in pending.pop().readers if reader is not None} - found
        found |= fresh
        pending += fresh
    return found


def _outermost(found: Sequence[Reader], product: Node) -> list[Reader]:
    """Drops the readers that only serve log-probabilities, and checks that nothing else reads the logits."""
    by_node, needed = {reader.node: reader for reader in found}, set()
    pending, seen = [product], {product}
    while pending:
        for reader in pending.pop().readers:
            if reader is None or not reader.name or table.is_product(reader.eqn):
                raise NearMiss(product, PATTERN, "its logits are also returned or used elsewhere")
            if reader in by_node:
                needed.add(reader)
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader)

    def is_read(node: Node) -> bool:
        """Whether the node reaches anything but other readers."""
        pending, visited = [node], set()
        while pending:
            for reader in pending.pop().readers:
                if reader is None:
                    return True
                if reader not in by_node and reader not in visited:
                    visited.add(reader)
                    pending.append(reader)
        return False

    return [reader for reader in found if reader.node in needed and is_read(reader.node)]


def _check(found: Sequence[Reader], picks: Sequence[Reader], product: Node) -> None:
    if not picks or not all(evaluation.are_the_same(pick.node, picks[0].node) for pick in picks):
        raise NearMiss(product, PATTERN, "it picks labels from its logits in several ways")
    own, policy = picks[0].logits.head, product.flow.products[product.eqn]
    if any(reader.logits.head != own for reader in found):
        raise NearMiss(product, PATTERN, "its logits are used with different biases, factors or caps")
    if not all(_LEAST_FACTOR <= factor <= 1 / _LEAST_FACTOR for factor in (own.scale, own.softcap or 1)):
        raise NearMiss(product, PATTERN, f"its logits are multiplied by {own.scale:g}")
    if policy.matmul:
        raise NearMiss(product, PATTERN, "a rule runs its product in fp8")
    varying = product.aval.manual_axis_type.varying
    if any(reader.node.aval.manual_axis_type.varying != varying for reader in found):
        raise NearMiss(
            product, PATTERN, "its labels or its bias differ between devices that share its logits"
        )


def _factors(pick: Reader, own: Head) -> tuple[Input, Input]:
    """The hidden states and the weight, with the labels of the product's axes."""
    labels = labelled(own.product.aval.ndim, own.class_axis)
    whole = graph.value_of(own.product, labels)
    # A constraint on logits that were sliced or reshaped has other labels, and is lost.
    constraint = pick.logits.product.constraint
    if constraint is not None:
        renamed = dict(zip(pick.logits.product.labels, whole.labels, strict=True))
        constraint = dataclasses.replace(constraint, labels=tuple(map(renamed.get, constraint.labels)))
    factors = scores.factors_of(Value(own.product, whole.labels, None, constraint), _WIDTH) or []
    if [factor.node.aval.size for factor in factors] != [
        operand.aval.size for operand in own.product.operands
    ]:
        raise NearMiss(own.product, PATTERN, "an operand of its product is broadcast")
    x, w = inputs_of(sorted(factors, key=lambda factor: CLASSES in factor.labels), own.product, PATTERN)
    return x, w


@dataclasses.dataclass(frozen=True)
class _Replacement:
    head: Head
    policy: Policy
    readers: Sequence[Reader]
    pick: Reader
    x: Input
    w: Input
    inputs: Sequence[Node]
    total: tuple[Node, Form] | None
    results: Sequence[Node]

    def run(self, arrays: list[Any]) -> list[Any]:
        own, given = self.head, dict(zip(self.inputs, arrays[2:], strict=True))
        tokens, evaluate = token_type(own.product.aval, own.class_axis), Evaluator(given)
        zeros = typed_like(jnp.zeros((), F32), tokens)
        operands, vocab_axis, shared = self._operands(arrays[0], arrays[1], evaluate, zeros)
        used = sorted({term for reader in self.readers for term in reader.terms})

        def evaluator(terms: dict[str, jax.Array], values: dict[Node, Any]) -> Evaluator:
            """Evaluates the nodes after the readers, from the op's results."""
            if "logsumexp" in terms:
                terms = terms | {"logsumexp": terms["logsumexp"] + shared}
            result = Evaluator(values)
            for reader in self.readers:
                if terms.keys() >= set(reader.terms):
                    value = reader.value(terms, result).astype(reader.node.aval.dtype)
                    result.values[reader.node] = typed_like(value, reader.node.aval)
            return result

        weights: dict[str, jax.Array] = {term: zeros for term in used if term != "argmax"}
        at_zero = dict(weights)
        if self.total is not None:
            root, form = self.total
            weights = totals.weights_of(lambda terms: evaluator(terms, given)(root), at_zero, form)
        names = tuple(term for term in _TERMS if term in weights)
        if self.total is not None:
            operands["weights"] = jnp.stack([weights[name].squeeze(own.class_axis) for name in names], -1)
        compute = np.dtype(self.policy.compute_dtype)
        # In f16, a product may overflow before a factor brings it back into range.
        rounds = table.is_half(np.dtype(self.policy.output_dtype)) and (
            compute != np.float16 or own.scale == 1
        )
        loss = Loss(own.product.aval.shape[own.class_axis], names, own.softcap, own.scale)
        request = scope.resolve_backend("autocast", None, None)
        out = token_terms(
            operands, loss, compute, vocab_axis, request, rounds_logits=rounds, with_argmax="argmax" in used
        )
        columns = dict(zip(cast(Sequence[str], names), jnp.unstack(out["y"], axis=-1), strict=True)) | out
        terms = {name: typed_like(jnp.expand_dims(columns[name], own.class_axis), tokens) for name in used}
        evaluate = evaluator(terms, given)
        if self.total is not None:
            # The value is the traced code's own, in which a `where` may hide a token whose loss is NaN.
            constant = evaluator(at_zero, given)(root)
            other = constant + out["total"].astype(root.aval.dtype)
            evaluate.values[root] = totals.with_derivative_of(lax.stop_gradient(evaluate(root)), other)
        return [evaluate(node) for node in self.results]

    def _operands(
        self, x: Any, w: Any, evaluate: Evaluator, zeros: jax.Array
    ) -> tuple[dict[str, Any], int, Any]:
        """Returns the op's operands, the weight's axis of classes, and what was taken off all the logits."""
        own = self.head
        axes = [label for label in labelled(zeros.ndim, own.class_axis) if label != CLASSES]
        x = arranged(self.x.constrained(x), self.x.labels, [*axes, _WIDTH])
        order = [label for label in self.w.labels if label is not None]
        w, vocab_axis = arranged(self.w.constrained(w), self.w.labels, order), order.index(CLASSES)
        shared: Any = 0
        if own.softcap is None:
            w, shared = head.centered(x, w, x.ndim - 1, 1 - vocab_axis)
            shared = typed_like(jnp.expand_dims(shared * own.scale, own.class_axis), jax.typeof(zeros))
        operands = {"x": x, "w": w}
        if own.biases:
            terms = [
                convert(jnp.ravel(evaluate(bias)), F32) * np.float32(factor) for bias, factor in own.biases
            ]
            operands["bias"] = sum(terms[1:], terms[0])
        operands["labels"] = self._labels(evaluate, zeros, operands.get("bias")).squeeze(own.class_axis)
        return operands, vocab_axis, shared

    def _labels(self, evaluate: Evaluator, zeros: jax.Array, bias: jax.Array | None) -> jax.Array:
        """A label for each of the product's tokens, of which the readers may see only a slice."""

        def put_back(reader: Reader, values: Any, axes: graph.Labels) -> jax.Array:
            moved, back = jax.vjp(lambda tokens: reader.logits.arrange(tokens, axes), zeros)
            return back(typed_like(jnp.asarray(values, F32), jax.typeof(moved)))[0].astype(np.int32)

        def is_read_by(reader: Reader) -> jax.Array:
            return put_back(reader, 1, reader.logits.moved.labels) > 0

        # Transposing the slices and reshapes takes floats, which hold the two halves of an int32 exactly.
        assert self.pick.labels is not None
        halves = jnp.divmod(self.pick.labels(evaluate).astype(np.int32), 2**16)
        high, low = (put_back(self.pick, half, self.pick.axes) for half in halves)
        if not self.pick.logits.moves:
            return high * 2**16 + low
        # The other tokens have weights of zero, which would not cancel a loss that is infinite.
        is_read = functools.reduce(jnp.logical_or, map(is_read_by, self.readers))
        spare = 0 if bias is None else lax.argmax(bias, 0, np.int32)
        return jnp.where(is_read_by(self.pick), high * 2**16 + low, jnp.where(is_read, spare, IGNORED))

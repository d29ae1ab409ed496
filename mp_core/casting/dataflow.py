"""Works out where each value of a jaxpr comes from, and from that the policy of each product."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from mp_core.casting import exemptions, fp8, marks, rules, table
from mp_core.casting.exemptions import Exemption
from mp_core.casting.nesting import bodies, consts_of, open_jaxpr
from mp_core.casting.rules import Rule
from mp_core.casting.table import dtype_of, shape_of, size_of
from mp_core.casting.uses import Use, uses_in
from mp_core.policy import Fp8Refused, Policy, as_policy
from mp_core.rules import Path
from mp_kernels.runtime.primitive import is_op


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known about a value before it is computed."""

    constant: float | None = None  # the value of all its elements
    is_activation: bool = False  # it depends on a product, an embedding lookup or a loop carry
    parameters: frozenset[Path] = frozenset()  # the arguments that it is a form of; for rules and `audit`
    is_widened: bool = False  # it is a half-precision array that `with_policy` shows as f32


ACTIVATION = Facts(is_activation=True)

# Arithmetic on constants gives a constant, so that a scale such as `1 / jnp.sqrt(width)` is known.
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


class Dataflow:
    """The facts about one jaxpr's variables, and about the jaxprs nested in it.

    Attributes:
        inputs: The facts about the jaxpr's inputs.
        products: For each product that autocast changes, its policy. The policy's output dtype is the dtype
            in which the result is stored.
        exemptions: For each product that stays in f32, or equation with such products inside, the reason.
        nested: For each equation that autocast reaches inside, the dataflow of each of its `bodies`.
        paths: The parameter paths and scopes of all products, nested ones included, if there are rules.
        output_uses: What each output is used for. If that is unknown, it is taken to feed more products.
    """

    def __init__(
        self,
        body: Any,
        inputs: Sequence[Facts],
        policy: Policy,
        rules: Sequence[Rule],
        scope: Path = (),
        output_uses: tuple[Use, ...] | None = None,
    ) -> None:
        self.body, self.jaxpr, self.inputs = body, open_jaxpr(body), tuple(inputs)
        self.consts = consts_of(body)
        self.policy, self.rules, self.scope = policy, rules, scope
        self.products: dict[JaxprEqn, Policy] = {}
        self.nested: dict[JaxprEqn, list[Dataflow]] = {}
        self.exemptions: dict[JaxprEqn, Exemption] = {}
        self.paths: set[Path] = set()
        self.output_uses = output_uses or (Use.PRODUCT,) * len(self.jaxpr.outvars)
        self._uses, self._nested_uses = uses_in(self.jaxpr, self.output_uses)
        self._facts = dict(zip(self.jaxpr.invars, inputs, strict=True))
        for eqn in self.jaxpr.eqns:
            self._facts.update(zip(eqn.outvars, self._follow(eqn), strict=True))

    def facts(self, atom: Var | Literal) -> Facts:
        if not isinstance(atom, Literal):
            return self._facts.get(atom, Facts())
        is_real = jnp.issubdtype(dtype_of(atom), jnp.floating) or jnp.issubdtype(dtype_of(atom), jnp.integer)
        return _constant(atom.val, dtype_of(atom)) if is_real and not shape_of(atom) else Facts()

    def use(self, var: Var) -> Use:
        return self._uses.get(var, Use.NOTHING)

    def all_policies(self) -> list[Policy]:
        inner = (policy for flows in self.nested.values() for flow in flows for policy in flow.all_policies())
        policies = [*self.products.values(), *inner]
        if {Exemption.ANGLE, Exemption.ROUTER}.intersection(self.exemptions.values()):
            policies.append(as_policy("f32"))
        return policies

    def _follow(self, eqn: JaxprEqn) -> list[Facts]:
        operands = [self.facts(atom) for atom in eqn.invars]
        if eqn.primitive.name in table.NESTED:
            return self._follow_nested(eqn, operands)
        if table.is_product(eqn):
            self._choose_policy(eqn, operands)
        elif not is_op(eqn):
            self._exempt(eqn, exemptions.of_other_equation(eqn))
            return [derived(eqn, operands)] * len(eqn.outvars)
        elif exemptions.is_from_inner_autocast(eqn):
            self._record_paths(eqn, operands)
        return [ACTIVATION] * len(eqn.outvars)

    def _follow_nested(self, eqn: JaxprEqn, operands: list[Facts]) -> list[Facts]:
        scope = rules.scope_of(eqn, self.scope) if self.rules else ()
        flows = [
            Dataflow(
                body,
                [ACTIVATION if i is None else operands[i] for i in sources],
                *self._policy_and_rules(eqn),
                scope,
                uses,
            )
            for (body, sources), uses in zip(bodies(eqn), self._nested_uses[eqn], strict=True)
        ]
        if marks.policy_around(eqn) is None:
            self.paths.update(*(flow.paths for flow in flows))
        if exemptions.is_from_numerical_routine(eqn):
            self._exempt(eqn, Exemption.ROUTINE)
        elif not exemptions.is_from_inner_autocast(eqn):
            self.nested[eqn] = flows
        if eqn.primitive.name not in table.CALLS:
            return [ACTIVATION] * len(eqn.outvars)
        # The result of a custom derivative may be constant and still have a tangent.
        return [dataclasses.replace(flows[0].facts(atom), constant=None) for atom in flows[0].jaxpr.outvars]

    def _choose_policy(self, eqn: JaxprEqn, operands: list[Facts]) -> None:
        paths = self._record_paths(eqn, operands) if marks.policy_around(eqn) is None else frozenset({()})
        if exemptions.is_from_inner_autocast(eqn):
            return
        default, own_rules = self._policy_and_rules(eqn)
        by_rule, use = rules.winning_policy(own_rules, paths), self.use(eqn.outvars[0])
        exemption = exemptions.of_product(eqn)
        if by_rule is None:
            exemption = exemption or exemptions.by_use(eqn, use, [x.is_activation for x in operands])
        if exemption:
            self._exempt(eqn, exemption)
            return
        policy = by_rule or default.with_output_dtype(default.compute_dtype)
        if not table.is_half(np.dtype(policy.compute_dtype)):
            self._exempt(eqn, Exemption.RULE if by_rule else Exemption.POLICY)
        if policy.matmul and (reason := fp8.refusal(eqn, use, by_rule is not None)):
            policy = Fp8Refused(policy.param_dtype, policy.compute_dtype, policy.output_dtype, reason=reason)
        traced = dtype_of(eqn.outvars[0])
        if all(traced.itemsize > dtype_of(atom).itemsize for atom in eqn.invars[:2]):
            # The function asked for a result wider than the operands, with `preferred_element_type`.
            policy = policy.with_output_dtype(traced)
        self.products[eqn] = policy

    def _policy_and_rules(self, eqn: JaxprEqn) -> tuple[Policy, Sequence[Rule]]:
        """The policy that `with_policy` gives a module overrides autocast's own, and its rules."""
        if (marked := marks.policy_around(eqn)) is None:
            return self.policy, self.rules
        policy, is_rule = marked
        return policy, (Rule("**", policy),) if is_rule else ()

    def _exempt(self, eqn: JaxprEqn, exemption: Exemption | None) -> None:
        if exemption and not exemptions.is_from_inner_autocast(eqn):
            self.exemptions[eqn] = exemption

    def _record_paths(self, eqn: JaxprEqn, operands: list[Facts]) -> frozenset[Path]:
        if not self.rules:
            return frozenset()
        paths = rules.scope_paths(rules.scope_of(eqn, self.scope)).union(*(x.parameters for x in operands))
        self.paths |= paths
        return paths


def _constant(value: Any, dtype: Any) -> Facts:
    with np.errstate(all="ignore"):
        number = float(np.asarray(value).astype(dtype) if table.is_floating(dtype) else value)
    # Facts are cache keys, where NaN would never equal itself, and -0.0 would be taken for 0.0.
    is_negative_zero = number == 0 and math.copysign(1, number) < 0
    return Facts(None if math.isnan(number) or is_negative_zero else number)


def derived(eqn: JaxprEqn, operands: list[Facts]) -> Facts:
    """Returns the facts about the results of an equation that is neither a product nor nested."""
    name = eqn.primitive.name
    if not eqn.outvars or not operands:
        return Facts()
    result = eqn.outvars[0]
    is_floating = table.is_floating(dtype_of(result))
    if marks.is_widening(eqn) or (table.is_update(eqn) and operands[0].is_widened):
        return dataclasses.replace(operands[0], is_widened=True, constant=None)
    if (
        name == "broadcast_in_dim"
        and _is_matrix(shape_of(result))
        and not _is_matrix(shape_of(eqn.invars[0]))
    ):
        return dataclasses.replace(operands[0], parameters=frozenset())  # It is a bias or a gain.
    if name in table.VIEWS and (is_floating or name != "convert_element_type"):
        if operands[0].constant is not None:
            return _constant(operands[0].constant, dtype_of(result))
        return operands[0]
    if name in _FOLDS and is_floating and all(x.constant is not None for x in operands):
        with np.errstate(all="ignore"):
            return _constant(_FOLDS[name](*(x.constant for x in operands)), dtype_of(result))
    # Looking up vectors gives embeddings. Looking up matrices gives weights, such as those of experts.
    if name == "gather" and not _is_matrix(eqn.params["slice_sizes"]):
        return ACTIVATION
    if not is_floating:
        return Facts()
    is_activation = any(x.is_activation for x in operands)

    def is_main_operand(atom: Var | Literal, facts: Facts) -> bool:
        # A scaled, masked or LoRA-updated weight is still that weight. A bias or a norm's gain must not pass
        # its path on, or a rule for one layer would follow the residual stream into all later layers.
        fills_result = size_of(atom) == size_of(result) and not facts.is_activation
        return name in table.COPIES or (fills_result and (not is_activation or _is_matrix(shape_of(atom))))

    sources = [x.parameters for atom, x in zip(eqn.invars, operands, strict=True) if is_main_operand(atom, x)]
    return Facts(None, is_activation, frozenset().union(*sources))


def _is_matrix(shape: Sequence[Any]) -> bool:
    return sum(size != 1 for size in shape) > 1

"""Runs a jaxpr, choosing each equation's dtypes from the table."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from mp_core import scope
from mp_core.casting import control_flow, derivatives, equations, table
from mp_core.casting.dataflow import Boundary, Dataflow, open_jaxpr
from mp_core.casting.table import Kind
from mp_core.policy import Policy
from mp_kernels.dispatch import Request
from mp_kernels.primitive import is_op

# The named scope around all that an autocast emits. It survives jit, grad and checkpoint, so an outer
# autocast can tell which equations are settled.
SETTLED = "mp_autocast"

_NESTED_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "jit": control_flow.run_jit,
    "closed_call": control_flow.run_call,
    "remat2": control_flow.run_call,
    "scan": control_flow.run_scan,
    "while": control_flow.run_while,
    "cond": control_flow.run_cond,
    "shard_map": control_flow.run_shard_map,
    "custom_jvp_call": derivatives.run_custom_jvp,
    "custom_vjp_call": derivatives.run_custom_vjp,
}


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Holds the scopes of the call, since derivative rules are traced after those have closed."""

    policy: Policy
    request: Request

    def trace(self, fn: Callable[..., Any], *args: Any) -> Any:
        """The user's code as a closed jaxpr. Our own ops in it take our policy."""
        with self._scopes():
            return jax.make_jaxpr(fn)(*args)

    def run(self, closed: Any, boundary: Boundary, args: Sequence[Any]) -> list[Any]:
        jaxpr = open_jaxpr(closed)
        flow = Dataflow(jaxpr, boundary)
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        with self._scopes(), jax.named_scope(SETTLED):
            for eqn, finished in zip(jaxpr.eqns, _last_reads(jaxpr), strict=True):
                names = source_info_util.current_name_stack() + eqn.source_info.name_stack
                source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
                with source, eqn.ctx.manager:
                    results = self._run_equation(eqn, [read(atom) for atom in eqn.invars], flow)
                values.update(zip(eqn.outvars, results, strict=True))
                # Outside jit these are real arrays, and a model's worth of them would not fit.
                for var in finished:
                    del values[var]
        return [read(atom) for atom in jaxpr.outvars]

    def _run_equation(self, eqn: JaxprEqn, operands: list[Any], flow: Dataflow) -> Sequence[Any]:
        if SETTLED in str(eqn.source_info.name_stack):
            return equations.run_as_traced(eqn, operands)
        if is_op(eqn):
            return equations.run_our_op(eqn, operands)
        kind = table.kind_of(eqn)
        if kind is Kind.DOT:
            return equations.run_dot(eqn, operands, self.policy)
        if kind is Kind.CONVOLUTION:
            return equations.run_convolution(eqn, operands, self.policy)
        if kind is Kind.NESTED:
            return _NESTED_RULES[eqn.primitive.name](self, eqn, operands, flow.boundary(eqn))
        if kind in table.ALLOW_LIST:
            return equations.run_allow_listed(eqn, operands, flow)
        return equations.run_as_traced(eqn, operands)

    @contextlib.contextmanager
    def _scopes(self) -> Iterator[None]:
        backend = scope.use_backend(self.request.backend, interpret=self.request.interpret)
        with scope.use_policy(self.policy), backend:
            yield


def _last_reads(jaxpr: Any) -> list[set[Any]]:
    """For each equation, the variables that nothing reads after it."""
    needed = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    last_reads = []
    for eqn in reversed(jaxpr.eqns):
        last_reads.append({atom for atom in eqn.invars if not isinstance(atom, Literal)} - needed)
        needed |= last_reads[-1]
    return last_reads[::-1]

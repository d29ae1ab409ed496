"""Traces the user's code, and runs the trace with half-precision products."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from mp_core import scope
from mp_core.casting import equations, exemptions, marks, products, regions, table
from mp_core.casting.dataflow import Dataflow
from mp_core.casting.patterns import search
from mp_core.casting.regions import Step
from mp_core.policy import Policy
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import is_op

# Other nested primitives get their traced dtypes, since their transposes may add up an operand's cotangents.
_TAKE_STORED_OPERANDS = table.names("jit closed_call remat2 scan while cond")


# JAX's caches are keyed on a function's identity. With one function for each way of running a jaxpr, repeated
# layers are traced once, and a second call outside jit compiles nothing.
_functions: weakref.WeakKeyDictionary[Any, dict[Any, Callable[..., Any]]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """The settings of one call. They are kept here because derivative rules are traced after it returns."""

    policy: Policy
    request: Request  # the backend of the enclosing `use_backend`
    precision: str | None  # the enclosing `jax.default_matmul_precision`
    fuse: bool  # whether to replace norms, attention and losses with our ops, and to center an output head
    run_nested: Callable[..., Sequence[Any]]  # `control_flow.run_nested`, which calls back for each body
    recompute: bool = True  # False where the user's code has chosen what the backward pass keeps
    in_scan: bool = False
    in_derivative_rule: bool = False

    def trace(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Returns the user's code as a closed jaxpr. Our own ops in it take our policy."""
        with self._scopes(), marks.tracing(self.in_derivative_rule), jax.default_matmul_precision(None):
            return jax.make_jaxpr(fn)(*args)

    def run(self, flow: Dataflow, args: Sequence[Any], computed: dict[Any, Any] | None = None) -> list[Any]:
        """Runs `flow.body`. Arguments and results may be stored in other dtypes than the traced ones."""
        jaxpr = flow.jaxpr
        by_equation = {eqn: self._step(eqn, flow) for eqn in jaxpr.eqns}
        if self.fuse and (matches := search.find(flow)):
            for match in matches:
                last = max(match.results, key=lambda result: result.position).outer
                for other in {result.outer for result in match.results} - {last}:
                    del by_equation[other]
                outputs = [result.atom for result in match.results]
                by_equation[last] = Step(match.inputs, outputs, match.run, last, True, casts=match.casts)
            by_equation = regions.in_runnable_order(regions.without_dead_steps(by_equation, jaxpr.outvars))
        steps = products.with_scales_and_casts(by_equation, flow, self.precision, center_heads=self.fuse)
        for step in steps:
            if step.eqn in flow.exemptions:
                step.run = jax.named_scope(flow.exemptions[step.eqn].scope)(step.run)
        if self.recompute:
            # A scan's forward and backward loops are separate, so XLA cannot merge their computations.
            steps = regions.group(steps, jaxpr.outvars, prevent_cse=not self.in_scan)
        inputs = dict(zip(jaxpr.constvars, flow.consts, strict=True))
        inputs.update(zip(jaxpr.invars, args, strict=True))
        with self._scopes(), jax.named_scope(exemptions.SCOPE):
            return regions.evaluate(steps, inputs, jaxpr.outvars, computed)

    def recast(
        self, flow: Dataflow, operands: Sequence[Any] = (), keeps_dtype: Sequence[bool] | bool = False
    ) -> Any:
        """Returns `flow.body` under autocast, as a jaxpr.

        Its inputs have the dtypes of `operands`, if they are given. The outputs that `keeps_dtype` marks have
        their traced dtypes, and the others have the dtypes in which they are stored.
        """
        jaxpr = flow.jaxpr
        avals = [var.aval for var in jaxpr.invars]
        for i, operand in enumerate(operands):
            if equations.actual_dtype(operand) != table.dtype_of(jaxpr.invars[i]):
                avals[i] = avals[i].update(dtype=equations.actual_dtype(operand), weak_type=False)
        keeps = [keeps_dtype] * len(jaxpr.outvars) if isinstance(keeps_dtype, bool) else keeps_dtype
        dtypes = tuple(
            table.dtype_of(atom) if keep else None for atom, keep in zip(jaxpr.outvars, keeps, strict=True)
        )
        # The function must not refer to the body strongly, or the cache would keep the body alive.
        body = weakref.ref(flow.body)
        context = flow.inputs, flow.policy, flow.rules, flow.scope, flow.output_uses

        def autocast_body(*args: Any) -> list[Any]:
            return list(map(equations.convert, self.run(Dataflow(body(), *context), args), dtypes))

        function = _functions.setdefault(flow.body, {}).setdefault((self, context, dtypes), autocast_body)
        closed = jax.make_jaxpr(function)(*avals)
        return closed if isinstance(flow.body, ClosedJaxpr) else closed.jaxpr

    def without_recomputation(self) -> "Interpreter":
        return dataclasses.replace(self, recompute=False)

    def inside_custom_derivative(self) -> "Interpreter":
        return dataclasses.replace(self, recompute=False, fuse=False, in_derivative_rule=True)

    def _step(self, eqn: JaxprEqn, flow: Dataflow) -> Step:
        if eqn in flow.products:
            return products.product_step(eqn, flow.products[eqn], self.precision)
        if marks.is_widening(eqn):
            return Step(eqn.invars, eqn.outvars, list, eqn, takes_stored=True, linear=True)
        if table.is_update(eqn) and flow.facts(eqn.invars[0]).is_widened:
            return Step(eqn.invars, eqn.outvars, functools.partial(equations.run_update, eqn), eqn, True)
        name, recomputed = eqn.primitive.name, _is_recomputed(eqn, flow)
        run: Callable[[list[Any]], Sequence[Any]]
        if eqn in flow.nested:
            inner = self.without_recomputation() if recomputed else self
            run = functools.partial(self.run_nested, inner, eqn, flow.nested[eqn])
            takes_stored = name in _TAKE_STORED_OPERANDS and not recomputed
        elif takes_stored := name in table.MOVEMENT or name == "convert_element_type":
            run = functools.partial(equations.bind, eqn)
        elif takes_stored := is_op(eqn):
            run = functools.partial(equations.run_our_op, eqn)
        elif equations.picks_one_per_row(eqn):
            run = functools.partial(equations.run_pick, eqn)
        elif equations.sums_in_half_precision(eqn):
            run = functools.partial(equations.run_in_f32, eqn)
        else:
            run = functools.partial(equations.run_as_traced, eqn, default_precision=self.precision)
        return Step(eqn.invars, eqn.outvars, run, eqn, takes_stored, recomputed, _is_linear(eqn, flow))

    @contextlib.contextmanager
    def _scopes(self) -> Iterator[None]:
        backend = scope.use_backend(self.request.backend, interpret=self.request.interpret)  # type: ignore[arg-type]
        with scope.use_policy(self.policy), backend:
            yield


def _is_recomputed(eqn: JaxprEqn, flow: Dataflow) -> bool:
    name = eqn.primitive.name
    if eqn.effects or exemptions.is_from_inner_autocast(eqn):
        return False
    if name in ("jit", "closed_call", "custom_jvp_call") and eqn in flow.nested:
        (inner,) = flow.nested[eqn]
        return all(_is_recomputed(each, inner) for each in inner.jaxpr.eqns)
    return name in table.RECOMPUTED


def _is_linear(eqn: JaxprEqn, flow: Dataflow) -> bool:
    name = eqn.primitive.name
    if name == "jit" and eqn in flow.nested:
        (inner,) = flow.nested[eqn]
        return all(_is_linear(each, inner) for each in inner.jaxpr.eqns)
    if name in ("mul", "div"):
        return any(flow.facts(atom).constant is not None for atom in eqn.invars[name == "div" :])
    if equations.picks_one_per_row(eqn):
        return False  # Its derivative uses a mask of the operand's size.
    return name in table.LINEAR or not any(table.is_floating(table.dtype_of(var)) for var in eqn.outvars)

"""Runs a whole jaxpr as one compiled program, either as it is or in f32.

Its control flow is traced, with `lax.scan` and the like. `interpreter` cannot share it, because it reads each
op's values on the host to decide what the next op gets, and so runs loops in Python.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from mp_core.casting import nesting, table
from mp_core.casting.equations import bind, bind_shard_map
from mp_core.inspection.audit import in_f32
from mp_core.inspection.audit.constants import Constants


def only_reports(eqn: JaxprEqn) -> bool:
    """Whether an equation only prints or calls the host, which an audit must not do on the user's behalf."""
    return not eqn.outvars and eqn.primitive.name.startswith(("debug_", "io_callback"))


def private(value: Any) -> Any:
    """Copies a mutable reference, so that the audit's writes do not reach the caller."""
    return jax.new_ref(value[...]) if isinstance(value, jax.Ref) else value


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """The numbers of a scan's constant operands and of its carries. The other operands are scanned over."""
    carries = sum(nesting.carried_results(eqn))
    return sum(
        nesting.same_rank(eqn.invars, nesting.open_jaxpr(eqn.params["jaxpr"]).invars)
    ) - carries, carries


def compiled(jaxpr: Any, constants: Constants | None) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function from the values of the jaxpr's constants and arguments to its results.

    Given `constants`, it runs in f32 and uses their unrounded values.
    """
    run = jax.jit(lambda inputs: _Replay(constants).evaluate(jaxpr, inputs))
    return lambda inputs: run([private(x) for x in inputs])


@dataclasses.dataclass(frozen=True)
class _Replay:
    constants: Constants | None

    def evaluate(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atom: Any, reader: JaxprEqn | None) -> Any:
            if isinstance(atom, Literal):
                return self._constant(atom.val, table.dtype_of(atom), reader)
            return values[atom] if self.constants is None else in_f32.widened(values[atom])

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                results = self._equation(eqn, [read(atom, eqn) for atom in eqn.invars])
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, None) for atom in jaxpr.outvars]

    def _constant(self, value: Any, dtype: Any, reader: JaxprEqn | None) -> Any:
        if self.constants is None or not table.is_half(dtype):
            return value
        original = self.constants.original(value, dtype, reader)
        return in_f32.widened(value) if original is None else original

    def _call(self, body: Any, operands: Sequence[Any]) -> list[Any]:
        jaxpr = nesting.open_jaxpr(body)
        consts = zip(nesting.consts_of(body), jaxpr.constvars, strict=True)
        return self.evaluate(
            jaxpr, [*(self._constant(private(x), table.dtype_of(var), None) for x, var in consts), *operands]
        )

    def _equation(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if only_reports(eqn):
            return []
        if eqn.primitive.name in table.NESTED and (self.constants is not None or eqn.effects):
            return self._nested(eqn, operands)
        if self.constants is None or not in_f32.is_possible(eqn):
            return in_f32.run_as_traced(eqn, operands)
        if in_f32.changes_nothing(eqn):
            return operands
        if in_f32.may_add_a_mask(eqn):
            return [in_f32.masked_sum(*operands)]
        return in_f32.run(eqn, operands, in_f32.parameters(eqn))

    def _nested(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name == "scan":
            fixed, carries = scan_layout(eqn)

            def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
                results = self._call(params["jaxpr"], [*operands[:fixed], *carry, *slices])
                return results[:carries], results[carries:]

            initial, scanned = operands[fixed : fixed + carries], operands[fixed + carries :]
            final, stacked = lax.scan(step, initial, scanned, params["length"], params["reverse"])
            return [*final, *stacked]
        if name == "while":
            first, last = params["cond_nconsts"], len(operands) - len(eqn.outvars)
            return lax.while_loop(
                lambda carry: self._call(params["cond_jaxpr"], [*operands[:first], *carry])[0].any(),
                lambda carry: self._while_step(eqn, operands[:first], operands[first:last], carry),
                operands[last:],
            )
        if name == "cond":
            # Binding the primitive keeps its other parameters, such as the platform of each branch.
            def traced(branch: Any) -> Any:
                return jax.make_jaxpr(lambda *xs: self._call(branch, xs))(*operands[1:])

            return bind(eqn, operands, branches=tuple(map(traced, params["branches"])))
        ((body, _),) = nesting.bodies(eqn)
        if name == "shard_map":
            return bind_shard_map(eqn, operands, lambda shards: self._call(body, shards))
        return self._call(body, operands)

    def _while_step(
        self, eqn: JaxprEqn, test_consts: list[Any], body_consts: list[Any], carry: list[Any]
    ) -> list[Any]:
        new = self._call(eqn.params["body_jaxpr"], [*body_consts, *carry])
        if not table.shape_of(nesting.open_jaxpr(eqn.params["cond_jaxpr"]).outvars[0]):
            return new
        (running,) = self._call(eqn.params["cond_jaxpr"], [*test_consts, *carry])
        return [where_running(running, *pair) for pair in zip(new, carry, strict=True)]


@jax.jit
def where_running(running: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Under `vmap`, a while loop has a condition for each index, and the finished ones stand still."""
    return lax.select(lax.broadcast_in_dim(running, new.shape, range(running.ndim)), new, old)

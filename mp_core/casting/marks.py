"""The named scopes through which `with_policy` tells `autocast` about the modules in a trace.

A named scope survives `jit`, loops and `checkpoint`, so one trace of a whole model can hold many policies.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from mp_core import compat
from mp_core.casting.exemptions import SCOPE
from mp_core.policy import Policy, as_policy

_POLICY, _RULE, _WIDENED = f"{SCOPE}_policy", f"{SCOPE}_rule", f"{SCOPE}_widened"
_DERIVATIVE = "derivative"
# The innermost policy's scope, or None if autocast is not tracing. Outside any scope it is "", or _DERIVATIVE
# in a custom derivative rule. It is in jit's cache key.
_innermost = jax.make_user_context(None)


def tracing(is_derivative_rule: bool) -> Any:
    return _innermost(_DERIVATIVE if is_derivative_rule else "")


def in_derivative_rule() -> bool:
    """Such a rule is traced after the module that uses it has returned, but is still that module's code."""
    return _innermost.value == _DERIVATIVE


def is_tracing() -> bool:
    return _innermost.value is not None


@contextlib.contextmanager
def products_under(policy: Policy, is_rule: bool) -> Iterator[None]:
    """Gives the products that are traced inside this policy, as if it were autocast's own or a rule's."""
    name = f"{_RULE if is_rule else _POLICY}({policy})"
    if _innermost.value in (None, name):
        yield
    else:
        with _innermost(name), jax.named_scope(name):
            yield


def policy_around(eqn: JaxprEqn) -> tuple[Policy, bool] | None:
    """The arguments of the innermost `products_under` around an equation, within its own jaxpr."""
    names = (name for name in reversed(compat.named_scopes(eqn)) if name.startswith((_POLICY, _RULE)))
    return next(map(_parse, names), None)


@functools.cache
def _parse(name: str) -> tuple[Policy, bool]:
    kind, _, policy = name.removesuffix(")").partition("(")
    return as_policy(policy), kind == _RULE


def widen(x: Any) -> jax.Array:
    """Makes a half-precision array f32 in the trace. Autocast goes on storing it in half precision."""
    with jax.named_scope(_WIDENED):
        return jnp.asarray(x).astype(jnp.float32)


def is_widening(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "convert_element_type" and compat.named_scopes(eqn)[-1:] == [_WIDENED]

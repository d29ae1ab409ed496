"""Makes an op as quick to call outside `jit` as a jnp function is."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from mp_core import compat

P = ParamSpec("P")
R = TypeVar("R")


def jitted_when_eager(*operands: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Runs eager calls through `jit`, which checks the arguments only once for each signature.

    `operands` names the parameters that hold arrays. Under a transformation the op is called directly, so
    that it leaves no `jit` in the trace. So is a call with unusual arguments, which then gets the op's own
    error.
    """

    def decorate(op: Callable[P, R]) -> Callable[P, R]:
        names = list(inspect.signature(op).parameters)
        jitted = jax.jit(op, static_argnames=[name for name in names if name not in operands])

        @functools.wraps(op)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not compat.is_eager():
                return op(*args, **kwargs)
            for name, value in itertools.chain(zip(names, args, strict=False), kwargs.items()):
                if not (_is_operand(name, value) if name in operands else _is_option(value)):
                    return op(*args, **kwargs)
            return jitted(*args, **kwargs)

        return call

    return decorate


def _is_operand(name: str, value: Any) -> bool:
    if isinstance(value, jax.Array) or value is None:
        return True
    if name == "loss_scale" and type(value) in (int, float):
        return type(value) is float or abs(value) < 2**31
    leaves = jax.tree.leaves(value)
    return all(isinstance(x, jax.Array) or (type(x) is np.ndarray and x.dtype.kind == "f") for x in leaves)


def _is_option(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True

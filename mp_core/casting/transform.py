"""`autocast` itself: from a Python call to a jaxpr of its arrays, and back."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mp_core import scope
from mp_core.casting import table
from mp_core.casting.dataflow import Boundary, Use
from mp_core.casting.equations import actual_dtype, convert, restore
from mp_core.casting.interpreter import Interpreter
from mp_core.policy import Policy, as_policy
from mp_core.rules import policy_or_ambient

Function = Callable[..., Any]


@overload
def autocast(fn: Function, policy: Any = None) -> Function: ...
@overload
def autocast(fn: None = None, policy: Any = None) -> Callable[[Function], Function]: ...
def autocast(fn: Function | None = None, policy: Any = None) -> Function:
    """`fn`, with its dots and convolutions in the policy's compute dtype and its fragile ops as written.

    `fn` is traced, as under `jax.jit`; arguments that aren't arrays are passed to it as they are. With no
    `policy`, each call takes the ambient one. As a decorator: `@autocast(policy="c=bf16")`.
    """
    fixed = None if policy is None else as_policy(policy)
    if fn is None:
        return functools.partial(autocast, policy=fixed)
    if not callable(fn):
        raise TypeError(
            f"autocast: fn must be callable, got {fn!r}. As a decorator, write @autocast(policy=...)."
        )

    # A module's __dict__ holds its weights, which have no business on the wrapper.
    @functools.wraps(fn, updated=())
    def autocast_fn(*args: Any, **kwargs: Any) -> Any:
        request = scope.settle_backend("autocast", None, None)
        interpreter = Interpreter(policy_or_ambient(fixed, "autocast"), request)
        return _call(interpreter, (_as_pytree(fn), args, kwargs))

    return autocast_fn


def _as_pytree(fn: Function) -> Function:
    """Lays open the modules that a bound method or a partial holds, so that their updates can be seen."""
    if inspect.ismethod(fn):
        return Partial(fn.__func__, fn.__self__)
    if type(fn) is functools.partial:
        return Partial(_apply, _as_pytree(fn.func), *fn.args, **fn.keywords)
    return fn


def _apply(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _is_variable(node: Any) -> bool:
    # Nobody can hold an NNX variable without having imported Flax.
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """A pytree's arrays, and a function that builds it again around other arrays."""
    leaves, treedef = jax.tree.flatten(tree)
    is_array = [
        isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")
        for leaf in leaves
    ]
    others = [None if flag else leaf for leaf, flag in zip(leaves, is_array, strict=True)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            treedef, [next(remaining) if flag else x for x, flag in zip(others, is_array, strict=True)]
        )

    return [leaf for leaf, flag in zip(leaves, is_array, strict=True) if flag], rebuild


def _call(interpreter: Interpreter, call: tuple[Function, Any, Any]) -> Any:
    # Each object once: a variable that two layers share must still be one variable inside the trace.
    nodes, treedef = jax.tree.flatten(call, is_leaf=_is_variable)
    keys = [id(node) if _is_variable(node) else -i for i, node in enumerate(nodes)]
    originals = dict(zip(keys, nodes, strict=True))
    arrays, rebuild_inputs = _split_arrays(list(originals.values()))
    rebuilders: list[Any] = []

    def flat_fn(*tracers: Any) -> tuple[list[Any], list[Any]]:
        copies = dict(zip(originals, rebuild_inputs(tracers), strict=True))
        fn, args, kwargs = inner_call = jax.tree.unflatten(treedef, [copies[key] for key in keys])
        variables = {key: copy for key, copy in copies.items() if _is_variable(copy)}
        before = {key: variable.get_raw_value() for key, variable in variables.items()}
        try:
            result = fn(*args, **kwargs)
        except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
            error.add_note(
                "autocast writes back the NNX variables of fn itself and of its arguments. Pass the module "
                "as an argument, and not in a closure; a module with pytree=False needs with_policy."
            )
            raise
        if variables:
            _refuse_new_variables(inner_call, list(variables.values()))
        after = {key: variable.get_raw_value() for key, variable in variables.items()}
        results, rebuild_result = _split_arrays(result)
        updates, rebuild_updates = _split_arrays({k: new for k, new in after.items() if new is not before[k]})
        rebuilders.extend([len(results), rebuild_result, rebuild_updates])
        return results, updates

    traced = interpreter.trace(flat_fn, *arrays)
    num_results, rebuild_result, rebuild_updates = rebuilders
    outputs = traced.jaxpr.outvars
    flat = interpreter.run(traced, Boundary.unknown(len(arrays), [Use.NONE] * len(outputs)), arrays)
    flat = [value if isinstance(value, jax.Array) else jnp.asarray(value) for value in flat]

    for key, value in rebuild_updates(restore(flat[num_results:], outputs[num_results:])).items():
        originals[key].set_raw_value(value)
    return rebuild_result([_as_result(value, interpreter.policy) for value in flat[:num_results]])


def _refuse_new_variables(call: Any, known: Sequence[Any]) -> None:
    """We work on copies of the modules, so a variable that is added to one would be lost without a word."""
    known_ids = set(map(id, known))
    for path, node in jax.tree.leaves_with_path(call, is_leaf=_is_variable):
        if _is_variable(node) and id(node) not in known_ids:
            raise ValueError(
                f"autocast: the function created the NNX variable {jax.tree_util.keystr(path[-1:])}, but "
                "only variables that exist before the call can be written back. Create it beforehand, return "
                "its value, or use mp_core.flax.with_policy."
            )


def _as_result(value: jax.Array, policy: Policy) -> jax.Array:
    if not table.is_half(actual_dtype(value)):
        return value
    # A scalar is most likely a loss, which is about to be multiplied by a loss scale.
    return convert(value, np.dtype(np.float32 if value.ndim == 0 else policy.output_dtype))

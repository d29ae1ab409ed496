"""`autocast` itself: turns a Python call into a jaxpr, and the jaxpr's outputs into a result."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mp_core import compat, scope
from mp_core.casting import derivatives, table
from mp_core.casting import rules as rule_matching
from mp_core.casting.dataflow import Dataflow, Facts
from mp_core.casting.equations import F32, convert, restore
from mp_core.casting.interpreter import Interpreter
from mp_core.casting.result_dtypes import result_dtypes
from mp_core.casting.rules import Rule
from mp_core.casting.uses import Use
from mp_core.ops import arguments
from mp_core.policy import Policy, PolicyLike, as_policy
from mp_core.rules import Path, policy_or_ambient

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]
Rules = Mapping[str, PolicyLike]


@overload
def autocast(
    fn: Callable[P, R], policy: PolicyLike | None = None, rules: Rules | None = None, *, fuse: bool = True
) -> Callable[P, R]: ...
@overload
def autocast(
    fn: None = None, policy: PolicyLike | None = None, rules: Rules | None = None, *, fuse: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def autocast(
    fn: Function | None = None,
    policy: PolicyLike | None = None,
    rules: Rules | None = None,
    *,
    fuse: bool = True,
) -> Function:
    """Runs a function that was written for float32 with half-precision matrix products.

    Dots, ragged dots and convolutions take operands in the policy's compute dtype, sum in float32, and store
    their result in the compute dtype. All arithmetic between them runs in the dtype that it was written in.
    The backward pass keeps the half-precision values and recomputes the float32 ones; no product runs twice.

    `fn` is traced, as under `jax.jit`. Apply `jax.grad` outside `autocast`.

    Args:
        fn: The function to transform. Its arguments may be any pytrees: arrays are traced, and everything
            else is passed as it is. Omit `fn` to get a decorator, as in `@autocast(policy="c=bf16")`.
        policy: The policy of the products. None means the ambient policy at each call.
        rules: Other policies for some products, by pattern. A pattern matches the path of a weight within its
            argument, an ancestor of that path, or the `jax.named_scope` names around the product. `*` stands
            for one segment and `**` for any number. A rule's output dtype is the dtype in which its products'
            results are stored, so `"c=bf16,o=f32"` keeps logits unrounded.
        fuse: Whether to replace the RMSNorms, LayerNorms and softmax attention in `fn` with this library's
            ops, and to keep the part of a large output head's logits that all classes share in float32.
            `explain` lists the replacements, and the code that resembles one of those but was left alone.

    Returns:
        A function with the signature of `fn`. A result that is a product, or follows from one by data
        movement and simple elementwise ops, has the policy's output dtype, or float32 if it is a scalar.
        Other results keep their dtypes. Flax NNX variables that `fn` updates are written back.

    Raises:
        TypeError: If `fn` is not callable or `rules` is not a dict from strings to policies. At a call, if
            `fn` returns arrays inside an object that is not a pytree.
        ValueError: If a policy cannot be parsed. At a call, if there is no policy, if a rule matches no
            product, or if `fn` creates an NNX variable.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> def loss(params, x):
        ...     hidden = jax.nn.gelu(x @ params["up"])
        ...     return jax.nn.logsumexp(hidden @ params["head"])
        >>> params = {"up": jnp.ones((4, 8)), "head": jnp.ones((8, 2))}
        >>> fast = mp.autocast(loss, "c=bf16", {"head": "f32"})
        >>> value, grads = jax.value_and_grad(fast)(params, jnp.ones((2, 4)))
        >>> print(value.dtype, grads["up"].dtype)
        float32 float32
    """
    fixed = None if policy is None else as_policy(policy)
    parsed = rule_matching.parse(rules)
    arguments.one_of("autocast", "fuse", fuse, (False, True))
    if fn is None:
        return functools.partial(autocast, policy=fixed, rules=rules, fuse=fuse)
    if not callable(fn):
        raise TypeError(
            f"autocast: fn must be callable, got {fn!r}. As a decorator, write @autocast(policy=...)."
        )

    # `updated=()` keeps a module's __dict__, which holds its weights, off the wrapper.
    @functools.wraps(fn, updated=())
    def autocast_fn(*args: Any, **kwargs: Any) -> Any:
        request = scope.resolve_backend("autocast", None, None)
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        interpreter = Interpreter(policy_or_ambient(fixed, "autocast"), request, precision, bool(fuse))
        return _call(interpreter, parsed, *_unwrap(fn, args, kwargs))

    return autocast_fn


def _unwrap(fn: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """Returns the function followed by all its arguments, and the keywords of the last ones.

    The arguments that a bound method or a partial holds are included, so that their weights have paths and
    their updates are written back. Keywords are kept apart because flattening a dict would sort them.
    """
    if inspect.ismethod(fn):
        return _unwrap(fn.__func__, (fn.__self__, *args), kwargs)
    if type(fn) in (functools.partial, Partial):
        return _unwrap(fn.func, (*fn.args, *args), fn.keywords | kwargs)  # type: ignore[attr-defined]
    return [fn, *args, *kwargs.values()], list(kwargs)


def _is_variable(node: Any) -> bool:
    # An NNX variable can exist only if Flax has been imported, so this need not import it.
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")


def _split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns a pytree's arrays, and a function that rebuilds the pytree around other arrays."""
    leaves, treedef = jax.tree.flatten(tree)
    is_array = [_is_array(leaf) for leaf in leaves]
    others = [None if flag else leaf for leaf, flag in zip(leaves, is_array, strict=True)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            treedef, [next(remaining) if flag else x for x, flag in zip(others, is_array, strict=True)]
        )

    return [leaf for leaf, flag in zip(leaves, is_array, strict=True) if flag], rebuild


def _call(interpreter: Interpreter, rules: tuple[Rule, ...], call: list[Any], keywords: list[str]) -> Any:
    # Each NNX variable is traced once, so that one shared by two layers is still shared inside the trace.
    nodes, treedef = jax.tree.flatten(call, is_leaf=_is_variable)
    keys = [id(node) if _is_variable(node) else -i for i, node in enumerate(nodes)]
    originals = dict(zip(keys, nodes, strict=True))
    arrays, rebuild_inputs = _split_arrays(list(originals.values()))
    rebuilders: list[Any] = []

    def flat_fn(*tracers: Any) -> tuple[list[Any], list[Any]]:
        copies = dict(zip(originals, rebuild_inputs(tracers), strict=True))
        fn, *args = inner_call = jax.tree.unflatten(treedef, [copies[key] for key in keys])
        variables = {key: copy for key, copy in copies.items() if _is_variable(copy)}
        before = {key: variable.get_raw_value() for key, variable in variables.items()}
        positional = len(args) - len(keywords)
        try:
            result = fn(*args[:positional], **dict(zip(keywords, args[positional:], strict=True)))
        except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
            error.add_note(
                "autocast writes back the NNX variables of fn itself and of its arguments. Pass the module "
                "as an argument, and not in a closure; a module with pytree=False needs with_policy."
            )
            raise
        _refuse_hidden_arrays(result)
        if variables:
            _refuse_new_variables(inner_call, list(variables.values()))
        after = {key: variable.get_raw_value() for key, variable in variables.items()}
        results, rebuild_result = _split_arrays(result)
        updates, rebuild_updates = _split_arrays({k: new for k, new in after.items() if new is not before[k]})
        rebuilders.extend([len(results), rebuild_result, rebuild_updates])
        return results, updates

    traced = interpreter.trace(flat_fn, *arrays)
    num_results, rebuild_result, rebuild_updates = rebuilders
    facts = [Facts()] * len(arrays)
    if rules:
        paths = _paths_by_node(call, keys)
        facts = [
            Facts(parameters=paths[key])
            for key, node in originals.items()
            for leaf in jax.tree.leaves(node)
            if _is_array(leaf)
        ]
    facts = [
        dataclasses.replace(x, is_differentiated=compat.is_differentiated(a))
        for x, a in zip(facts, arrays, strict=True)
    ]
    flow = Dataflow(traced, facts, interpreter.policy, rules, (), (Use.NOTHING,) * len(traced.out_avals))
    for policy in (interpreter.policy, *(rule.policy for rule in rules)):
        arguments.check_compute_dtype("autocast", policy)
    rule_matching.check_all_match(rules, flow.paths)
    with derivatives.resolving_closures(traced, arrays):
        flat = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in interpreter.run(flow, arrays)]

    for key, value in rebuild_updates(restore(flat[num_results:], flow.jaxpr.outvars[num_results:])).items():
        originals[key].set_raw_value(value)
    results = zip(flat[:num_results], result_dtypes(flow), strict=False)
    return rebuild_result([_as_result(value, dtype, interpreter.policy) for value, dtype in results])


def _paths_by_node(call: list[Any], keys: Sequence[int]) -> dict[int, frozenset[Path]]:
    """Returns the paths of each leaf or NNX variable within its argument. A shared variable has several."""
    paths = dict.fromkeys(keys, frozenset[Path]())
    for key, (path, _) in zip(keys, jax.tree.leaves_with_path(call, is_leaf=_is_variable), strict=True):
        paths[key] |= rule_matching.parameter_paths(path[1:])
    return paths


def _refuse_hidden_arrays(result: Any) -> None:
    """Raises if a result holds tracers in an object that JAX cannot flatten, since they would escape."""

    def attributes(node: Any) -> Iterator[Any]:
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            yield from (getattr(node, field.name, None) for field in dataclasses.fields(node))
        elif not callable(node) and not inspect.ismodule(node):
            yield from getattr(node, "__dict__", {}).values()

    for leaf in jax.tree.leaves(result):
        pending, seen = [] if _is_array(leaf) else [leaf], set()
        while pending:
            node = pending.pop()
            if isinstance(node, jax.core.Tracer):
                raise TypeError(
                    f"autocast: the function returned arrays inside a {type(leaf).__name__}, which is not a "
                    "pytree. Register the class, for example with jax.tree_util.register_dataclass, or "
                    "return a dict or a NamedTuple."
                )
            if id(node) not in seen and not _is_array(node):
                seen.add(id(node))
                pending += jax.tree.leaves(list(attributes(node)))


def _refuse_new_variables(call: Any, known: Sequence[Any]) -> None:
    """Raises if the function added a variable to a module. It ran on a copy, so that would be lost."""
    known_ids = set(map(id, known))
    for path, node in jax.tree.leaves_with_path(call, is_leaf=_is_variable):
        if _is_variable(node) and id(node) not in known_ids:
            raise ValueError(
                f"autocast: the function created the NNX variable {jax.tree_util.keystr(path[-1:])}, but "
                "only variables that exist before the call can be written back. Create it beforehand, return "
                "its value, or use mp_core.flax.with_policy."
            )


def _as_result(value: jax.Array, dtype: Any, policy: Policy) -> jax.Array:
    if table.is_half(dtype):
        # A scalar is most likely a loss, which is about to be multiplied by a loss scale.
        dtype = F32 if value.ndim == 0 else np.dtype(policy.output_dtype)
    return convert(value, dtype)

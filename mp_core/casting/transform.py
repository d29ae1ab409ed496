"""`autocast` itself: traces a call, and runs the trace in mixed precision."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from mp_core import scope
from mp_core.casting import closures, control_flow
from mp_core.casting import rules as rule_matching
from mp_core.casting.calls import Call
from mp_core.casting.dataflow import Dataflow, Facts
from mp_core.casting.equations import restore
from mp_core.casting.interpreter import Interpreter
from mp_core.casting.rules import Rule
from mp_core.casting.uses import Use
from mp_core.ops import arguments
from mp_core.policy import PolicyLike, as_policy
from mp_core.rules import policy_or_ambient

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
    Products that compute angles or route tokens to experts stay in float32, and `explain` says which.

    `fn` is traced, as under `jax.jit`. Apply `jax.grad` outside `autocast`.

    Args:
        fn: The function to transform. Its arguments may be any pytrees: arrays are traced, and everything
            else is passed as it is. Omit `fn` to get a decorator, as in `@autocast(policy="c=bf16")`.
        policy: The policy of the products. None means the ambient policy at each call.
        rules: Other policies for some products, by pattern. A pattern matches the path of a weight within its
            argument, an ancestor of that path, or the `jax.named_scope` names around the product. `*` stands
            for one segment and `**` for any number. A rule's output dtype is the dtype in which its products'
            results are stored, so `"c=bf16,o=f32"` keeps logits unrounded.
        fuse: Whether to replace the norms, the attention and the cross-entropy in `fn` with this library's
            ops, and to keep the part of a large output head's logits that all classes share in float32.
            `explain` lists the replacements, and the code that resembles one of those but was left alone.

    Returns:
        A function with the signature of `fn`. Its results have the dtypes that `fn` gives them, unless the
        policy's output dtype differs from its compute dtype. Then floating-point results are cast to the
        output dtype. Changes that `fn` makes to Flax NNX variables and modules are written back.

    Raises:
        TypeError: If `fn` is not callable or `rules` is not a dict from strings to policies. At a call, if
            `fn` returns arrays inside an object that is not a pytree.
        ValueError: If a policy cannot be parsed. At a call, if there is no policy or a rule matches no
            product.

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
        chosen = policy_or_ambient(fixed, "autocast")
        interpreter = Interpreter(chosen, request, precision, bool(fuse), control_flow.run_nested)
        return _call(interpreter, parsed, Call(fn, args, kwargs, with_paths=bool(parsed)))

    return autocast_fn


def _call(interpreter: Interpreter, rules: tuple[Rule, ...], call: Call) -> Any:
    traced, policy = interpreter.trace(call.run, *call.arrays), interpreter.policy
    facts = [Facts(parameters=paths) for paths in call.paths]
    flow = Dataflow(traced, facts, policy, rules, (), (Use.NOTHING,) * len(traced.out_avals))
    for each in (policy, *(rule.policy for rule in rules)):
        arguments.check_compute_dtype("autocast", each)
    rule_matching.check_all_match(rules, flow.paths)
    with closures.resolving(traced) as computed:
        flat = restore(interpreter.run(flow, call.arrays, computed), flow.jaxpr.outvars)
    keeps_dtypes = np.dtype(policy.output_dtype) == np.dtype(policy.compute_dtype)
    arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in flat]
    return call.finish(arrays, list if keeps_dtypes else policy.cast_to_output)

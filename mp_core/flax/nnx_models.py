"""`with_policy` for Flax NNX: a copy of the model in which each module has a subclass with a policy."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp

from mp_core.casting.calls import Call
from mp_core.casting.table import widest
from mp_core.modules import arrays, calls, subclasses
from mp_core.policy import Policy, PolicyLike
from mp_core.rules import Matcher, Path, Setting, parse_rules
from mp_core.scope import current_policy

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"NNX models need flax.nnx, which Flax {flax.__version__} can't import on JAX {jax.__version__} "
        f"({error}). Install a newer Flax or an older JAX. Linen models work without NNX."
    ) from error

_OPAQUE = (nnx.Pytree, nnx.Variable)
# These methods set a module up, and do not compute its results.
_UNCAST_METHODS = ("set_view", "initialize_carry")


def with_policy(model: Any, policy: Policy | None, rules: Mapping[Any, PolicyLike] | None) -> Any:
    matcher = Matcher(parse_rules(rules, nnx.Module, instances=True))
    keep_earlier = subclasses.setting_of(model) is None
    copy = nnx.clone(model)
    # Instance rules refer to the caller's modules, so rules are matched on `model` and applied to the copy.
    chosen: dict[int, tuple[Any, Setting]] = {}

    # A shared module has several paths, and gets the highest-ranking rule that matches any of them.
    paths: dict[int, list[Path]] = collections.defaultdict(list)
    for path, module in _descendants(model, (), (id(model),)):
        paths[id(module)].append(path)
    root = matcher.match([()], model) or Setting(policy)

    def visit(module: Any, clone: Any, path: Path, setting: Setting, ancestors: tuple[int, ...]) -> None:
        # If a module has two parents, it inherits from the one that a rule matches.
        if id(clone) not in chosen or chosen[id(clone)][1] == root.inherited():
            chosen[id(clone)] = clone, setting
        clones = dict(_members(clone))
        for keys, child in _children(module, ancestors):
            below = subclasses.child_setting(matcher, path + keys, child, len(path), setting, keep_earlier)
            below = matcher.match(paths[id(child)], child) or below
            visit(child, clones[keys], path + keys, below, (*ancestors, id(child)))

    visit(model, copy, (), root, (id(model),))
    matcher.check_all_used()
    _store_parameters(chosen.values())
    for module, setting in chosen.values():
        _cast_cache(module, setting.policy or current_policy())
        object.__setattr__(module, "__class__", _subclass(subclasses.original_class(module), setting))
    return copy


def _children(module: Any, ancestors: tuple[int, ...]) -> list[tuple[Path, Any]]:
    return [(keys, x) for keys, x in _members(module) if isinstance(x, nnx.Module) and id(x) not in ancestors]


def _descendants(module: Any, path: Path, ancestors: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
    for keys, child in _children(module, ancestors):
        yield path + keys, child
        yield from _descendants(child, path + keys, (*ancestors, id(child)))


def _is_member(node: Any) -> bool:
    return isinstance(node, _OPAQUE) and not isinstance(node, nnx.List | nnx.Dict)


def _members(module: Any) -> Iterator[tuple[Path, Any]]:
    """Returns the child modules and variables of `module`, including those in lists and dicts."""
    attributes = {name: value for name, value in vars(module).items() if not name.startswith("_pytree__")}
    nodes = jax.tree.leaves_with_path(attributes, is_leaf=_is_member)
    return ((subclasses.path_of(keys), node) for keys, node in nodes if _is_member(node))


def _store_parameters(modules: Iterable[tuple[Any, Setting]]) -> None:
    """Casts parameters to their storage dtype. A tied parameter gets the widest dtype of its modules."""
    wanted: dict[int, tuple[Any, list[Any]]] = {}
    for module, setting in modules:
        for _, member in _members(module):
            if isinstance(member, nnx.Param) and (dtype := setting.param_dtype()) is not None:
                wanted.setdefault(id(member), (member, []))[1].append(jnp.dtype(dtype))
    for param, choices in wanted.values():
        param.set_raw_value(arrays.stored(param.get_raw_value(), widest(choices)))


def _cast_cache(module: Any, policy: Policy | None) -> None:
    """Stores a module's cached keys and values in the compute dtype."""
    for name, cache in vars(module).items():
        if policy is not None and isinstance(cache, nnx.Cache) and arrays.is_kv_cache(str(name)):
            cache.set_raw_value(arrays.stored(cache.get_raw_value(), policy.compute_dtype))


@functools.cache
def _subclass(cls: Any, setting: Setting) -> type:
    methods = (name for name in subclasses.public_methods(cls, nnx.Module) if name not in _UNCAST_METHODS)
    # NNX registers every subclass as a pytree, even if its base class opted out.
    is_pytree = jax.tree_util.is_tree_node(cls)
    return subclasses.derive_with_setting(cls, setting, methods, _call, _blank, pytree=is_pytree)


def _blank(cls: type, setting: Setting) -> Any:
    """Creates an empty module. Pickles refer to this function, so keep its name, module and arguments."""
    return subclasses.instance(_subclass(cls, setting), {})


def _call(module: Any, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if name != "init_cache":
        return subclasses.call(module, name, args, kwargs, _OPAQUE, _trace)
    result = subclasses.original_class(module).init_cache(module, *args, **kwargs)
    _cast_cache(module, subclasses.setting_of(module).resolve())
    return result


def _trace(run: Callable[..., Any], args: Any, kwargs: Any, module: Any) -> Any:
    """Runs the method on copies of the NNX objects, and writes their changes back in the stored dtypes."""
    given = dict(enumerate(args)) | dict(kwargs)
    # The other arguments reach the method as they are.
    keys = [key for key, x in given.items() if any(isinstance(y, _OPAQUE) for y in arrays.leaves(x, _OPAQUE))]

    def on_copies(module: Any, *copies: Any) -> Any:
        values = given | dict(zip(keys, copies, strict=True))
        return run([values[i] for i in range(len(args))], {name: values[name] for name in kwargs}, module)

    call = Call(on_copies, [module, *(given[key] for key in keys)], {}, with_paths=False)
    variables = [(x, x.get_raw_value()) for x in call.objects if isinstance(x, nnx.Variable)]
    attributes = [(vars(x), *y) for x in call.objects if isinstance(x, nnx.Pytree) for y in vars(x).items()]
    policy = subclasses.setting_of(module).resolve()
    result = call.finish(calls.under_autocast(lambda: call.run(*arrays.widened(call.arrays)), policy), list)
    for variable, old in variables:
        if variable.get_raw_value() is not old:
            variable.set_raw_value(arrays.narrowed(variable.get_raw_value(), old))
    for now, name, old in attributes:
        if now.get(name, old) is not old:
            now[name] = arrays.narrowed(now[name], old, _OPAQUE)
    return result

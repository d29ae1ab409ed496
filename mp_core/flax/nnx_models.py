"""`with_policy` for Flax NNX: a copy of the model in which each module's class is a casting subclass."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import flax
import jax
import jax.numpy as jnp

from mp_core.casting.table import widest
from mp_core.flax import layers
from mp_core.modules import calls, dtype_fields, subclasses
from mp_core.modules.calls import Role
from mp_core.ops import products
from mp_core.policy import Policy, PolicyLike
from mp_core.rules import Matcher, Path, Setting, parse_rules
from mp_core.scope import current_policy

try:
    from flax import nnx
    from flax.nnx.nn import dtypes
except ImportError as error:
    raise ImportError(
        f"NNX models need flax.nnx, which Flax {flax.__version__} can't import on JAX {jax.__version__} "
        f"({error}). Install a newer Flax or an older JAX. Linen models work without NNX."
    ) from error

_OPAQUE = (nnx.Pytree, nnx.Variable)
_CONTAINERS = (nnx.List, nnx.Dict)
_BIASED_CALLS = [cls.__call__ for cls in (nnx.Conv, nnx.ConvTranspose, nnx.Einsum)]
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
            below = subclasses.child_setting(matcher, path + keys, child, path, setting, keep_earlier)
            below = matcher.match(paths[id(child)], child) or below
            visit(child, clones[keys], path + keys, below, (*ancestors, id(child)))

    visit(model, copy, (), root, (id(model),))
    matcher.check_all_used()
    _store_parameters(chosen.values())
    for module, setting in chosen.values():
        _apply_setting(module, setting)
    return copy


def _children(module: Any, ancestors: tuple[int, ...]) -> list[tuple[Path, Any]]:
    return [(keys, x) for keys, x in _members(module) if isinstance(x, nnx.Module) and id(x) not in ancestors]


def _descendants(module: Any, path: Path, ancestors: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
    for keys, child in _children(module, ancestors):
        yield path + keys, child
        yield from _descendants(child, path + keys, (*ancestors, id(child)))


def _is_member(node: Any) -> bool:
    return isinstance(node, _OPAQUE) and not isinstance(node, _CONTAINERS)


def _attributes(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_pytree__")}


def _members(module: Any) -> Iterator[tuple[Path, Any]]:
    """Yields the child modules and variables of `module`, including those in lists and dicts."""
    for keys, node in jax.tree.leaves_with_path(_attributes(module), is_leaf=_is_member):
        if _is_member(node):
            yield subclasses.path_of(keys), node


def _store_parameters(modules: Iterable[tuple[Any, Setting]]) -> None:
    """Casts parameters to their storage dtype. A tied parameter gets the widest dtype of its modules."""
    wanted: dict[int, tuple[Any, list[Any]]] = {}
    for module, setting in modules:
        dtype = subclasses.storage_dtype(setting)
        for _, member in _members(module):
            if isinstance(member, nnx.Param) and dtype is not None:
                wanted.setdefault(id(member), (member, []))[1].append(jnp.dtype(dtype))
    for param, choices in wanted.values():
        param.set_raw_value(subclasses.stored(param.get_raw_value(), widest(choices)))


def _apply_setting(module: Any, setting: Setting) -> None:
    _cast_cache(module, setting.policy or current_policy())
    object.__setattr__(module, "__class__", _subclass(subclasses.original_class(module), setting))


def _cast_cache(module: Any, policy: Policy | None) -> None:
    """Casts the decoding cache, which must have the dtype of the keys and values that are written to it."""
    if isinstance(module, nnx.MultiHeadAttention) and policy is not None:
        for cache in (module.cached_key, module.cached_value):
            if cache is not None:
                cache.set_raw_value(subclasses.stored(cache.get_raw_value(), policy.compute_dtype))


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
    cls, policy = subclasses.original_class(module), subclasses.setting_of(module).resolve()
    role, hooks, replacement = _prepare_call(module, getattr(cls, name), policy, args, kwargs)
    carry = layers.CARRY if name == "__call__" and isinstance(module, nnx.RNNCellBase) else None
    with _view(module, policy, role, hooks) as view:
        result = calls.call(replacement or getattr(view, name), args, kwargs, policy, role, carry, _OPAQUE)
    if name == "init_cache":
        _cast_cache(module, policy)
    return module if result is view else result


@contextlib.contextmanager
def _view(module: Any, policy: Policy, role: Role, hooks: Mapping[str, Any]) -> Iterator[Any]:
    """Yields a shallow copy of `module` with cast parameters, on which its original methods run.

    Changes that they make to the copy, such as `sow`, are then written back to `module`.
    """
    params = {id(node): node for _, node in _members(module) if isinstance(node, nnx.Param)}
    copies = {key: calls.cast_parameters(param, policy, role) for key, param in params.items()}
    given = {key: copy.get_raw_value() for key, copy in copies.items() if copy is not params[key]}
    rebuilt = _swapped(_attributes(module), copies)
    contents = {key: _contents(container) for key, container in rebuilt.items()}
    shown = {**vars(module), **rebuilt, **hooks}
    view = subclasses.instance(subclasses.original_class(module), shown)
    yield view

    changed = {key: x for key, x in vars(view).items() if key not in hooks and shown.get(key, view) is not x}
    # A list or dict that holds a parameter was copied too, and the method may have changed it in place.
    for key in rebuilt.keys() & vars(view).keys() - changed.keys():
        (old, old_structure), (new, new_structure) = contents[key], _contents(rebuilt[key])
        if old_structure != new_structure or any(map(operator.is_not, old, new)):
            changed[key] = rebuilt[key]
    vars(module).update(changed | _swapped(changed, {id(copies[key]): params[key] for key in given}))
    for attribute in shown.keys() - vars(view).keys():
        del vars(module)[attribute]
    for key, value in given.items():
        if (returned := copies[key].get_raw_value()) is not value:
            params[key].set_raw_value(jax.tree.map(_merge, params[key].get_raw_value(), value, returned))


def _contents(container: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(container, is_leaf=_is_member)


def _swapped(attributes: Mapping[str, Any], replacements: Mapping[int, Any]) -> dict[str, Any]:
    """Returns the attributes that contain a variable in `replacements`, with that variable replaced."""
    rebuilt = {}
    for name, value in attributes.items():
        nodes, treedef = _contents(value)
        if any(replacements.get(id(node), node) is not node for node in nodes):
            rebuilt[name] = jax.tree.unflatten(treedef, [replacements.get(id(node), node) for node in nodes])
    return rebuilt


def _merge(stored: Any, given: Any, returned: Any) -> Any:
    """Keeps the stored value wherever the method left the cast parameter unchanged.

    NNX transforms write every variable back, changed or not, and that must not round the f32 weights.
    """
    if jnp.shape(returned) != jnp.shape(given):
        return calls.cast(returned, stored.dtype)
    return jnp.where(calls.cast(returned, given.dtype) == given, stored, calls.cast(returned, stored.dtype))


def _prepare_call(
    module: Any, function: Any, policy: Policy, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Role, dict[str, Any], Callable[..., Any] | None]:
    """Returns how to cast this call, the attributes to override during it, and any method to run instead."""
    hooks: dict[str, Any]
    if function is nnx.RMSNorm.__call__ and layers.can_fuse_norm(module, *args, **kwargs):
        scale = None if module.scale is None else module.scale[...]
        return Role.FUSED_NORM, {}, lambda x, mask=None: layers.rms_norm(module, policy, x, scale)
    if function is nnx.LayerNorm.__call__ and layers.can_fuse_norm(module, *args, **kwargs):
        own = [None if param is None else param[...] for param in (module.scale, module.bias)]
        return Role.FUSED_NORM, {}, lambda x, mask=None: layers.layer_norm(module, policy, x, *own)
    if isinstance(module, nnx.Linear | nnx.LinearGeneral) and layers.has_default_product(module):
        if function is nnx.Linear.__call__:
            return Role.STORED, {}, functools.partial(_linear, module, policy)
        dense = layers.DenseHooks(policy)
        hooks = {
            "promote_dtype": lambda arrays, **_: dense.promote(*arrays),
            "dot_general": dense.dot_general,
        }
        return Role.STORED, hooks, None
    if function in _BIASED_CALLS and module.promote_dtype is dtypes.promote_dtype:
        hooks = {"promote_dtype": lambda arrays, **_: layers.promote_all_but_bias(policy, *arrays)}
        return Role.BIASED, hooks, None
    if function is nnx.Embed.__call__:
        return Role.STORED, {"dtype": None}, None
    if isinstance(module, nnx.MultiHeadAttention) and module.attention_fn is nnx.dot_product_attention:
        hooks = {
            "dtype": policy.compute_dtype,
            "attention_fn": layers.fused_attention(module.attention_fn, policy),
        }
        return Role.PLAIN, hooks, None
    role = Role.NORM if calls.is_norm(module) or function is nnx.PReLU.__call__ else Role.PLAIN
    if not layers.is_builtin_with_dtype(module):
        return role, dtype_fields.overrides(module, policy, role), None
    return role, {"dtype": None if role is Role.NORM else policy.compute_dtype}, None


def _linear(layer: Any, policy: Policy, inputs: Any, out_sharding: Any = None) -> jax.Array:
    return products.linear(
        calls.dense_input(inputs, policy),
        layer.kernel[...],
        None if layer.bias is None else layer.bias[...],
        precision=layer.precision,
        preferred_element_type=layer.preferred_element_type,
        out_sharding=out_sharding,
        policy=policy,
    )

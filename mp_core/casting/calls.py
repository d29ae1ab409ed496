"""Turns a Python call into a function of arrays, and writes its changes to Flax NNX objects back."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from mp_core import compat
from mp_core.casting import rules
from mp_core.rules import Path


class Call:
    """A function together with its arguments.

    The function runs on copies of the NNX modules and variables. Each is copied once, so that one which two
    layers share is still shared.

    Attributes:
        arrays: The arrays in the arguments, and in the function if it is a pytree.
        paths: For each of them, its paths within its argument. `run` fills them in, if they are asked for.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], with_paths: bool
    ) -> None:
        self._root, self._keywords = _unwrap(fn, args, kwargs)
        self._with_paths = with_paths
        # Each object comes after the objects that it holds, unless they form a cycle. The call comes last.
        self._contents: dict[int, tuple[Any, list[Any], Any]] = {}
        self._add(self._root, set())
        self.arrays = [x for _, leaves, _ in self._contents.values() for x in leaves if _is_array(x)]
        self.paths = [frozenset[Path]()] * len(self.arrays)

    @property
    def objects(self) -> list[Any]:
        return [node for node, _, _ in self._contents.values()]

    def _add(self, node: Any, seen: set[int]) -> None:
        seen.add(id(node))
        leaves, structure = _flatten(node)
        for leaf in leaves:
            if _is_nnx_object(leaf) and id(leaf) not in seen:
                self._add(leaf, seen)
        self._contents[id(node)] = node, leaves, structure

    def run(self, *arrays: Any) -> list[Any]:
        """Calls the function on other arrays. Returns those of its result, and of the objects it changed."""
        remaining = iter(arrays)
        # The modules are filled in afterwards, because one may refer to its parent.
        copies: dict[int, Any] = {id(x): object.__new__(type(x)) for x in self.objects if _is_module(x)}
        for key, (_, leaves, structure) in self._contents.items():
            copy = structure.unflatten(
                [next(remaining) if _is_array(x) else copies.get(id(x), x) for x in leaves]
            )
            if copies.setdefault(key, copy) is not copy:
                vars(copies[key]).update(vars(copy))
        fn, *args = call = copies.pop(id(self._root))
        if self._with_paths:
            self.paths = _paths(call, arrays)
        before = {key: _flatten(copy) for key, copy in copies.items()}
        attributes = [(copy, dict(vars(copy))) for copy in copies.values() if not _is_variable(copy)]
        positional = len(args) - len(self._keywords)
        with _advice_on_outer_modules():
            result = fn(*args[:positional], **dict(zip(self._keywords, args[positional:], strict=True)))
        _refuse_hidden_arrays(result)
        for module, old_attributes in attributes:
            _mark_new_arrays_as_data(module, old_attributes)

        originals = {id(copy): self._contents[key][0] for key, copy in copies.items()}
        self._changes: list[tuple[Any, _Flat]] = []
        self._created: dict[int, _Flat] = {}
        found: list[Any] = []

        def flattened(node: Any) -> _Flat:
            """The tracers must not outlive their trace, so this moves them to `found`."""
            leaves, structure = _flatten(node)
            for i, leaf in enumerate(leaves):
                if _is_array(leaf):
                    leaves[i] = _Array(len(found))
                    found.append(leaf)
                elif id(leaf) in originals:
                    leaves[i] = originals[id(leaf)]
                elif _is_nnx_object(leaf):
                    leaves[i] = _Created(id(leaf))
                    if id(leaf) not in self._created:
                        self._created[id(leaf)] = flattened(leaf)
            return leaves, structure

        self._result = flattened([result])
        self._result_count = len(found)
        for key, copy in copies.items():
            (old, old_structure), (new, structure) = before[key], _flatten(copy)
            if structure != old_structure or any(a is not b for a, b in zip(old, new, strict=True)):
                self._changes.append((originals[id(copy)], flattened(copy)))
        return found

    def finish(self, arrays: Sequence[Any], cast: Callable[[Any], Any]) -> Any:
        """Given the values of the arrays that `run` returned, applies the changes and returns the result.

        `cast` is applied to the result, except to the NNX objects in it that existed before the call.
        """
        arrays = [*cast(arrays[: self._result_count]), *arrays[self._result_count :]]
        created = dict[int, Any]()

        def rebuilt(leaves: list[Any], structure: Any) -> Any:
            return structure.unflatten(
                [
                    arrays[x.index]
                    if isinstance(x, _Array)
                    else created[x.key]
                    if isinstance(x, _Created)
                    else x
                    for x in leaves
                ]
            )

        for key, flat in self._created.items():
            created[key] = rebuilt(*flat)
        with _advice_on_outer_modules():
            for original, flat in self._changes:
                _assign(original, rebuilt(*flat))
        return rebuilt(*self._result)[0]


_Flat = tuple[list[Any], Any]


@dataclasses.dataclass(frozen=True)
class _Array:
    """Stands for one of the arrays that `run` returns."""

    index: int


@dataclasses.dataclass(frozen=True)
class _Created:
    """Stands for an NNX object that the function created, which several others may share."""

    key: int


@contextlib.contextmanager
def _advice_on_outer_modules() -> Iterator[None]:
    try:
        yield
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
        error.add_note(
            "Pass the module as an argument, and not in a closure. That holds for the function that autocast "
            "wraps, and for one that is given to jit, grad, explain or audit: "
            "mp.explain(mp.autocast(lambda model, x: model(x), policy), model, x)."
        )
        raise


def _unwrap(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], list[str]]:
    """Returns the function followed by all its arguments, and the keywords of the last ones.

    The arguments that a bound method or a partial holds are included, so that their weights have paths and
    their updates are written back. Keywords are kept apart because flattening a dict would sort them.
    """
    if inspect.ismethod(fn):
        return _unwrap(fn.__func__, (fn.__self__, *args), kwargs)
    if type(fn) in (functools.partial, Partial):
        return _unwrap(fn.func, (*fn.args, *args), fn.keywords | kwargs)  # type: ignore[attr-defined]
    return [fn, *args, *kwargs.values()], list(kwargs)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")


def _is_variable(node: Any) -> bool:
    # An NNX object can exist only if Flax has been imported, so this need not import it.
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _is_module(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Pytree", ()))


def _is_nnx_object(node: Any) -> bool:
    return _is_variable(node) or _is_module(node)


def _flatten(node: Any) -> _Flat:
    """Flattens a node as far as the NNX objects inside it."""
    if _is_module(node) and not jax.tree_util.is_tree_node(type(node)):
        attributes = {name: x for name, x in vars(node).items() if name != compat.NNX_STATE}
        leaves, structure = jax.tree.flatten(attributes, is_leaf=_is_nnx_object)
        return leaves, _Attributes(type(node), type(vars(node)[compat.NNX_STATE]), structure)
    return jax.tree.flatten(node, is_leaf=lambda x: x is not node and _is_nnx_object(x))


@dataclasses.dataclass(frozen=True)
class _Attributes:
    """The structure of a module with `pytree=False`."""

    cls: type
    state: type
    attributes: Any

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        module: Any = object.__new__(self.cls)
        vars(module).update(self.attributes.unflatten(leaves), **{compat.NNX_STATE: self.state()})
        return module


def _mark_new_arrays_as_data(module: Any, old_attributes: dict[str, Any]) -> None:
    """Flax may take a tracer for a static value, which would then escape from the trace."""
    for name, value in list(vars(module).items()) if jax.tree_util.is_tree_node(type(module)) else ():
        if value is not old_attributes.get(name) and any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
        ):
            setattr(module, name, sys.modules["flax.nnx"].data(value))


def _assign(original: Any, new: Any) -> None:
    """Gives an NNX object the contents of another. Flax raises if it belongs to an outer transformation."""
    if _is_variable(original):
        original.set_raw_value(new.get_raw_value())
        original.copy_from(new)
    else:
        original.is_being_updated = True  # Only an assignment makes Flax check the transformation.
        vars(original).clear()
        vars(original).update(vars(new))


def _paths(call: list[Any], arrays: Sequence[Any]) -> list[frozenset[Path]]:
    """Returns the paths of each array within its argument. One in a shared object has several."""
    paths = dict.fromkeys(map(id, arrays), frozenset[Path]())
    for path, node in jax.tree.leaves_with_path(call, is_leaf=_is_variable):
        for leaf in jax.tree.leaves(node):
            if id(leaf) in paths:
                paths[id(leaf)] |= rules.parameter_paths(path[1:])
    return [paths[id(array)] for array in arrays]


def _refuse_hidden_arrays(result: Any) -> None:
    """Raises if a result holds tracers in an object that JAX cannot flatten, since they would escape."""

    def attributes(node: Any) -> Iterator[Any]:
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            yield from (getattr(node, field.name, None) for field in dataclasses.fields(node))
        elif not callable(node) and not inspect.ismodule(node):
            yield from getattr(node, "__dict__", {}).values()

    for leaf in jax.tree.leaves(result, is_leaf=_is_nnx_object):
        pending, seen = [] if _is_array(leaf) or _is_nnx_object(leaf) else [leaf], set()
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

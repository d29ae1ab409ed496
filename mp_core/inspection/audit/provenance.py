"""Names the layer that a value belongs to, in a form that `autocast` accepts as a rule."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from mp_core import compat
from mp_core.casting import exemptions, rules, table
from mp_core.rules import Path
from mp_kernels.runtime.primitive import is_op

# A layer's path is that of its weight without one of these last segments.
_WEIGHT_NAMES = ("kernel", "weight", "w", "embedding")
_TRACING_LIBRARIES = ("jax", "mp_core", "mp_kernels")
_LIBRARIES = (*_TRACING_LIBRARIES, "flax", "haiku", "equinox", "jaxtyping", "optax")


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a value comes from.

    Attributes:
        argument: If the value is an argument, or a cast or rearranged one, that argument's position.
        path: That argument's path, or else the path of the nearest product before the value.
    """

    argument: int | None = None
    path: str = ""


def of_argument(key_path: Sequence[Any]) -> Origin:
    path = min(rules.parameter_paths(key_path[1:]), key=len)
    return Origin(
        key_path[0].idx, "/".join(path[:-1] if len(path) > 1 and path[-1] in _WEIGHT_NAMES else path)
    )


def of_result(key_path: Sequence[Any]) -> str:
    return "result" + jax.tree_util.keystr(tuple(key_path))


@dataclasses.dataclass(frozen=True)
class Place:
    """What the enclosing equations say about an equation."""

    scope: Path = ()
    source: str = ""
    in_autocast: bool = False
    is_backward: bool = False
    # It is inside a function of JAX's, whose cached trace has another caller's line.
    in_library: bool = False
    # Inside one of our fused ops, its name and its path. The op is blamed for everything in it.
    fused_op: str = ""
    fused_path: str = ""

    def inside(self, eqn: JaxprEqn) -> "Place":
        own = "" if self.in_library else _users_line(eqn)
        return dataclasses.replace(
            self,
            scope=rules.scope_of(eqn, self.scope),
            source=own or self.source,
            in_autocast=self.in_autocast or exemptions.is_from_inner_autocast(eqn),
            is_backward=(self.is_backward or compat.is_transposed(eqn)) and not compat.is_recomputed(eqn),
        )

    @property
    def scope_path(self) -> str:
        return "/".join(name for name in self.scope if name not in compat.CHECKPOINT_SCOPES)


def _users_line(eqn: JaxprEqn) -> str:
    """The innermost line of the equation's traceback that is not inside a library."""
    for file, line, function in compat.calling_lines(eqn):
        if not _is_library(file):
            return f"{os.path.basename(file)}:{line} ({function})"
    return ""


def expression(eqn: JaxprEqn | None = None) -> tuple[Any, ...]:
    """Identifies the expression outside JAX and this library that made an equation, or that runs now."""
    return compat.calling_expression(eqn, lambda file: _is_library(file, _TRACING_LIBRARIES))


@functools.cache
def _is_library(file: str, libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    modules = [sys.modules[name] for name in libraries if name in sys.modules]
    is_standard = os.path.dirname(file) == os.path.dirname(os.__file__)
    return is_standard or any(
        file.startswith(folder + os.sep) for module in modules for folder in module.__path__
    )


def is_product(eqn: JaxprEqn) -> bool:
    """Whether an equation is a product, or one of our ops that holds one."""
    return eqn.primitive.name in table.PRODUCTS or (is_op(eqn) and eqn.params["op"].has_products)


def weight_path(origins: Sequence[Origin]) -> str:
    """The path of a product's weight. Parameters come before the batch, so the earliest argument is taken."""
    named = [origin for origin in origins[:2] if origin.argument is not None and origin.path]
    return min(reversed(named), key=lambda origin: origin.argument or 0).path if named else ""


def derived(eqn: JaxprEqn, origins: Sequence[Origin]) -> Origin:
    """The origin of the results of an equation that is not a product."""
    arrays = [origin for origin, atom in zip(origins, eqn.invars, strict=True) if table.size_of(atom) != 1]
    is_lookup = eqn.primitive.name == "gather"
    if origins and not is_lookup and (eqn.primitive.name in table.COPIES or len(arrays) == 1):
        return (arrays or origins)[0]
    computed = [origin for origin in origins if origin.argument is None and origin.path]
    return Origin(None, next((origin.path for origin in (*reversed(computed), *origins) if origin.path), ""))

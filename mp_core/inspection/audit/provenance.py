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
from mp_core.casting import dataflow, exemptions, rules, table
from mp_core.casting.dataflow import Facts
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
        path: The path of the nearest product before the value, or else of the nearest argument.
        facts: What `dataflow` knows of it. Its parameters are pairs of an argument's position and layer.
    """

    path: str = ""
    facts: Facts = dataclasses.field(default_factory=Facts)

    @property
    def weights(self) -> frozenset[Path]:
        """The arguments that the value is a form of, so that their rules apply to a product with it."""
        return frozenset() if self.facts.is_activation else self.facts.parameters


def of_argument(key_path: Sequence[Any]) -> Origin:
    # An NNX variable holds its array in this attribute, which is not part of a rule's path.
    is_boxed = len(key_path) > 1 and key_path[-1] == jax.tree_util.GetAttrKey("value")
    path = min(rules.parameter_paths(key_path[1 : -1 if is_boxed else None]), key=len)
    layer = "/".join(path[:-1] if len(path) > 1 and path[-1] in _WEIGHT_NAMES else path)
    return Origin(layer, Facts(parameters=frozenset({(str(key_path[0].idx), layer)})))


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
    # Within one argument, the second factor is the weight, and a layer is preferred to a mask inside it.
    named = [
        (int(position), -side, len(layer), layer)
        for side, origin in enumerate(origins[:2])
        for position, layer in origin.weights
        if layer
    ]
    return min(named)[-1] if named else ""


def of_product(path: str) -> Origin:
    return Origin(path, dataflow.ACTIVATION)


def derived(eqn: JaxprEqn, origins: Sequence[Origin]) -> Origin:
    """The origin of the results of an equation that is not a product."""
    computed = [origin for origin in reversed(origins) if origin.facts.is_activation]
    path = next((origin.path for origin in (*computed, *origins) if origin.path), "")
    return Origin(path, dataflow.derived(eqn, [origin.facts for origin in origins]))

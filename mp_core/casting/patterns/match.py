"""What a pattern reports, and the helpers that its replacement uses."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_core.casting.patterns.graph import Input, Labels, Node, Value
from mp_kernels.core.sharding import explicit_sharding

INSIDE_A_CALL = "a jitted function holds a part of it together with other work"


@dataclasses.dataclass(frozen=True)
class Match:
    """A part of a jaxpr that one of our ops computes.

    Attributes:
        anchor: The node that identifies the pattern, whichever of its later nodes the search started from.
        inputs: The variables that `run` takes, in the dtypes in which they are stored.
        results: The nodes that `run` returns. The replacement takes the place of their equations.
        casts: For the inputs that `run` casts at once, by index, the dtype that it casts them to.
    """

    anchor: Node
    inputs: Sequence[Any]
    results: Sequence[Node]
    run: Callable[[list[Any]], Sequence[Any]]
    casts: Mapping[int, np.dtype] = dataclasses.field(default_factory=dict)


class NearMiss(Exception):
    """Code that resembles a pattern and is left alone. The message says how it differs."""

    def __init__(self, anchor: Node, pattern: str, difference: str) -> None:
        super().__init__(f"looks like {pattern}, but {difference}")
        self.anchor = anchor


def inputs_of(values: Sequence[Value], anchor: Node, pattern: str) -> list[Input]:
    found = [value.input for value in values if value.input is not None]
    if len(found) < len(values):
        raise NearMiss(anchor, pattern, INSIDE_A_CALL)
    return found


def arranged(x: Any, labels: Labels, wanted: Sequence[str | None]) -> jax.Array:
    """Reorders the axes of `x` as in `wanted`, with an axis of size 1 for each label that it lacks."""
    x = lax.squeeze(jnp.asarray(x), [axis for axis, label in enumerate(labels) if label is None])
    own = [label for label in labels if label is not None]
    x = x.transpose([own.index(label) for label in wanted if label in own])
    return lax.expand_dims(x, [axis for axis, label in enumerate(wanted) if label not in own])


def typed_like(x: jax.Array, aval: Any) -> jax.Array:
    """Gives a result the shape, the sharding and the varying axes of the value that it replaces."""
    explicit = explicit_sharding(aval)
    if x.shape != aval.shape:
        x = jnp.broadcast_to(x, aval.shape, out_sharding=explicit)
    if explicit is not None and jax.typeof(x).sharding.spec != explicit.spec:
        x = jax.sharding.reshard(x, explicit)
    missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

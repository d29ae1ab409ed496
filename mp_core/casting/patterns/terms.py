"""The small arrays in attention, such as biases and masks, without the broadcasts that the code gave them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mp_core.casting.patterns.graph import Value

# Returns an input's array, with the same axes for all inputs and a size of 1 where it is broadcast.
Read = Callable[[Value], jax.Array]

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": lax.div, "neg": jnp.negative},
    **{"max": jnp.maximum, "min": jnp.minimum, "abs": jnp.abs},
    **{"eq": jnp.equal, "ne": jnp.not_equal, "lt": jnp.less, "le": jnp.less_equal},
    **{"gt": jnp.greater, "ge": jnp.greater_equal},
    **{"and": jnp.bitwise_and, "or": jnp.bitwise_or, "not": jnp.invert},
    "select_n": lambda which, no, yes=None: no if yes is None else jnp.where(which, yes, no),
    "convert_element_type": jnp.asarray,
    "stop_gradient": lax.stop_gradient,
}
_DEEPEST = 6


@dataclasses.dataclass(frozen=True)
class Term:
    """A constant, an input of the replacement, or an elementwise operation that the replacement repeats."""

    value: Value
    operands: tuple["Term", ...] = ()

    @property
    def inputs(self) -> list[Value]:
        if self.operands or self.value.constant is not None:
            return [value for operand in self.operands for value in operand.inputs]
        return [self.value]

    @property
    def labels(self) -> set[str]:
        """The axes along which it may vary."""
        return {label for value in self.inputs for label in value.labels if label is not None}

    def compute(self, read: Read) -> Any:
        node = self.value.node
        if not self.operands:
            return read(self.value) if self.inputs else np.reshape(node.static, ())  # type: ignore[arg-type]
        operands = [
            jnp.asarray(term.compute(read), source.aval.dtype)
            for term, source in zip(self.operands, node.operands, strict=True)
        ]
        return _ELEMENTWISE[node.name](*operands).astype(node.aval.dtype)


def term_of(value: Value, depth: int = _DEEPEST) -> Term | None:
    """Returns None if the value lies inside a jitted function, and does not follow from that one's inputs."""
    whole = Term(value) if value.input is not None or value.constant is not None else None
    if not depth or value.constant is not None or value.name not in _ELEMENTWISE or len(value.operands) > 3:
        return whole
    operands = [term_of(operand, depth - 1) for operand in value.operands]
    if None in operands:
        return whole
    repeated = Term(value, tuple(filter(None, operands)))
    return repeated if whole is None or repeated.labels < whole.labels else whole

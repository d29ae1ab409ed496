"""Follows labelled axes through reshapes that split or merge them, as grouped queries do with their heads."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax

from mp_core.casting.patterns.graph import Labels, Value, value_of
from mp_kernels.core.sharding import device_count, spec_of


class Regrouping:
    """Records which labels stand for several axes. The axis labelled `whole` is never split or merged."""

    def __init__(self, whole: str) -> None:
        self._whole = whole
        self._parts: dict[str, tuple[str, ...]] = {}
        self._sizes: dict[str, Any] = {}

    def behind(self, value: Value) -> Value:
        """The same elements before any reshapes that this class can follow."""
        while value.name == "reshape" and (labels := self._source_labels(value)) is not None:
            value = value_of(value.node.operands[0], labels, value.constraint)
        return value

    def flat(self, labels: Iterable[str | None]) -> tuple[str, ...]:
        """The labels of the smallest axes that these axes consist of."""
        return tuple(
            part
            for label in labels
            if label is not None
            for part in (self.flat(self._parts[label]) if label in self._parts else (label,))
        )

    def sizes(self, labels: Labels, shape: Sequence[Any]) -> dict[str, Any]:
        """The size of each of the smallest axes, in order."""
        return {
            part: size if part == label else self._sizes[part]
            for label, size in zip(labels, shape, strict=True)
            for part in self.flat([label])
        }

    def split(self, x: jax.Array, labels: Labels) -> jax.Array:
        """Gives an array one axis for each label in `flat(labels)`."""
        x = lax.squeeze(x, [axis for axis, label in enumerate(labels) if label is None])
        shape = tuple(self.sizes(tuple(filter(None, labels)), x.shape).values())
        return x if shape == x.shape else x.reshape(shape)

    def can_split(self, aval: Any, labels: Labels) -> bool:
        """Under Explicit mesh axes, the first part of a split axis must take all of its devices."""
        return all(
            self._sizes[self.flat([label])[0]] % device_count(axes, aval.sharding.mesh.shape) == 0
            for label, axes in zip(labels, spec_of(aval.sharding.spec, aval.ndim), strict=True)
            if label in self._parts and axes
        )

    def _source_labels(self, value: Value) -> list[str | None] | None:
        if value.node.eqn.params["dimensions"] is not None or 0 in value.node.aval.shape:
            return None
        self._sizes |= self.sizes(value.labels, value.node.aval.shape)
        pending, labels = list(self.flat(value.labels)), list[str | None]()
        for size in value.node.operands[0].aval.shape:
            if (group := self._take(pending, size)) is None or (self._whole in group and len(group) > 1):
                return None
            labels.append("*".join(group) or None)
            if len(group) > 1:
                self._parts["*".join(group)] = tuple(group)
        return labels

    def _take(self, pending: list[str], size: Any) -> list[str] | None:
        """Removes the first labels from `pending`, as many as make up an axis of this size."""
        group = []
        while size != 1:
            label = pending.pop(0)
            own = self._sizes[label]
            if own != size and any(map(jax.export.is_symbolic_dim, (own, size))):
                return None
            if own != size and size % own:
                if own % size or label == self._whole:
                    return None
                self._parts[label] = label, rest = f"{label}.major", f"{label}.minor"
                self._sizes |= {label: size, rest: own // size}
                pending.insert(0, rest)
            group.append(label)
            size //= self._sizes[label]
        return group

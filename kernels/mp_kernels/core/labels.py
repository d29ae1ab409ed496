"""The names of an op's axes. Result shapes, partition specs and collectives are all derived from them."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

Axes = tuple[str, ...]


class Reduction(enum.Enum):
    """How the results that devices compute from their own shards combine into the whole result."""

    SUM = enum.auto()
    MAX = enum.auto()


@dataclasses.dataclass(frozen=True)
class Labels:
    """An op's operands and results by name, each with one label for each of its axes, as in einsum.

    Attributes:
        operands: The labels of each operand. The primitive takes the operands in this order.
        results: The labels of each result. The primitive returns the results in this order.
        reductions: For a result that lacks some of its operands' labels, how partial results combine. If
            such a result is not listed, the labels that it lacks are never split between devices.
        unsplittable: Other labels that one device must see in full, such as the axis of a softmax.
        sizes: The sizes of labels that no operand has.
        sources: For a result that depends on only some of the operands, the names of those operands.
    """

    operands: Mapping[str, Axes]
    results: Mapping[str, Axes]
    reductions: Mapping[str, Reduction] = dataclasses.field(default_factory=dict)
    unsplittable: Axes = ()
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    sources: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def sources_of(self, result: str) -> Iterable[str]:
        """The operands that a result depends on."""
        return self.sources.get(result, self.operands)

    def reduced(self, result: str) -> Axes:
        """The labels that this result's operands have and the result lacks."""
        labels = (label for name in self.sources_of(result) for label in self.operands[name])
        return tuple(dict.fromkeys(label for label in labels if label not in self.results[result]))

    def never_split(self) -> Axes:
        """Every label that a kernel must see in full."""
        undeclared = (result for result in self.results if result not in self.reductions)
        reduced = (label for result in undeclared for label in self.reduced(result))
        return tuple(dict.fromkeys((*self.unsplittable, *reduced, *self.sizes)))

    def label_sizes(self, operands: Mapping[str, Any]) -> dict[str, int]:
        """The size of every label, given the operands or their types."""
        return dict(self.sizes) | {
            label: size
            for name, labels in self.operands.items()
            for label, size in zip(labels, operands[name].shape, strict=True)
        }

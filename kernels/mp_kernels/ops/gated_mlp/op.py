"""The step between a gated MLP's products."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from mp_kernels.core.arrays import widened
from mp_kernels.core.gradient import CustomGradient
from mp_kernels.core.labels import Labels
from mp_kernels.core.op import Avals, Call, Named, Op
from mp_kernels.ops.matmul.activations import activate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gate(CustomGradient):
    """`y = activation(gate) * up`, computed in f32. The backward pass keeps only the two operands."""

    activation: str
    rank: int

    def labels(self) -> Labels:
        axes = tuple(f"a{axis}" for axis in range(self.rank))
        return Labels({"gate": axes, "up": axes}, {"y": axes})

    def reference(self, args: Named) -> Named:
        gate, up = (args[name].astype(widened(args[name].dtype)) for name in ("gate", "up"))
        return {"y": (activate(self.activation, gate)[0] * up).astype(self.out_dtypes["y"])}

    def gradient(self, call: Call, saved: Named, dy: jax.Array, wanted: Avals) -> Named:
        gate, up, dy = (x.astype(widened(x.dtype)) for x in (saved["gate"], saved["up"], dy))
        value, derivative = activate(self.activation, gate)
        return {"gate": dy * up * derivative, "up": dy * value}

    def batched(self, mapped: Collection[str], mesh_axes: Any) -> tuple[Op, Collection[str]]:
        return dataclasses.replace(self, rank=self.rank + 1), ("gate", "up")

"""Translates between XLA's shardings, which list devices, and partition specs over a mesh.

XLA's partitioner does not say which mesh a sharding came from. A program can have several, and a reshape can
split an array over a part of one axis. So the devices are arranged in a mesh of their own, with one axis for
each prime factor of their number. Every axis of the user's meshes is a run of those axes.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mp_kernels import compat
from mp_kernels.core.sharding import Spec, device_count


@dataclasses.dataclass(frozen=True)
class DeviceGrid:
    """The devices, numbered in row-major order over axes of these sizes."""

    sizes: tuple[int, ...]

    @property
    def shape(self) -> dict[str, int]:
        return {f"grid{axis}": size for axis, size in enumerate(self.sizes)}

    def spec_of(self, sharding: Any, rank: int) -> Spec | None:
        """The axes that split each dimension, or None if the sharding does not follow this grid."""
        if not sharding.is_tiled() or sharding.is_replicated():
            return ((),) * rank
        devices = np.array(sharding.tile_assignment_devices())
        if devices.size != math.prod(self.sizes):
            return None
        tile_of_device = np.unravel_index(np.argsort(devices), sharding.tile_assignment_dimensions())
        spec = []
        for tiles in (each.reshape(self.sizes) for each in tile_of_device[:rank]):
            # One step along an axis of the grid moves this many tiles on.
            steps = [int(tiles.take(1, axis).flat[0]) for axis in range(tiles.ndim)]
            order = sorted(np.flatnonzero(steps), key=lambda axis: -steps[axis])
            expected = np.zeros_like(tiles)
            for axis in order:
                expected = expected * self.sizes[axis] + np.indices(self.sizes, sparse=True)[axis]
            if not np.array_equal(tiles, expected):
                return None
            spec.append(tuple(list(self.shape)[axis] for axis in order))
        return tuple(spec)

    def sharding_of(self, spec: Spec) -> Any:
        names, used = list(self.shape), [axis for axes in spec for axis in axes]
        order = [names.index(axis) for axis in (*used, *(axis for axis in names if axis not in used))]
        return compat.tiled_sharding([device_count(axes, self.shape) for axes in spec], self.sizes, order)


def fitting(devices: int, shardings: Sequence[tuple[Any, int]]) -> DeviceGrid:
    """The grid that describes the most of these shardings, each of which comes with its array's rank."""
    grids = [DeviceGrid(sizes) for sizes in _prime_factorizations(devices)]
    if len(grids) == 1:
        return grids[0]
    return min(grids, key=lambda grid: sum(grid.spec_of(*pair) is None for pair in shardings))


def _prime_factorizations(number: int) -> Iterator[tuple[int, ...]]:
    """The prime factors of a number, in each of their distinct orders."""
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _prime_factorizations(number // factor))

"""How the Mosaic GPU pytree kernels divide the leaves among launches and programs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from mp_kernels.core.arrays import ceil_div
from mp_kernels.core.chips import Chip


@dataclasses.dataclass(frozen=True)
class MosaicGpuTiles:
    """How a pytree is divided among launches and programs. Tuning caches store these fields by name.

    Attributes:
        piece: The number of elements in a full chunk, which a program loads at once.
        programs: Roughly how many programs share a launch's full chunks. Each writes one partial result.
        leaves: The largest number of leaves in one launch.
    """

    piece: int
    programs: int
    leaves: int


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The work of one program: `count` consecutive chunks of `length` elements from one flattened leaf.

    They start at element `first`, which is a multiple of `gcd(length, 128)`.
    """

    leaf: int
    first: int
    length: int
    count: int


def mosaic_gpu_candidates(chip: Chip) -> list[MosaicGpuTiles]:
    # In half precision, 4096 elements are four 128-bit loads for each lane, which leaves enough registers for
    # 8 programs on an SM. Then 64 programs for each SM run in 8 waves, so a half-empty last wave costs
    # little. The pointers to 128 leaves and their results take half of the 4 KiB of kernel parameters that
    # every CUDA version allows.
    options = ((4096, 64), (4096, 16), (2048, 64))
    return [MosaicGpuTiles(chunk, chip.cores * programs, 128) for chunk, programs in options]


def _split_leaf(leaf: int, size: int, chunk: int, chunks_per_program: int) -> Iterator[Assignment]:
    """Splits a leaf into full chunks, one shorter chunk that 128 lanes can share, chunks of 16, and scalars.

    A program handles its chunks one after another, so chunks of 16 save most of the steps that scalars take.
    """
    done = 0
    for length in (chunk, size % chunk // 128 * 128, 16, 1):
        most = chunks_per_program if length == chunk else size
        while length and (count := min((size - done) // length, most)):
            yield Assignment(leaf, done, length, count)
            done += count * length


def assign_programs(
    shapes: Sequence[tuple[int, ...]], groups: int, tiles: MosaicGpuTiles
) -> list[Assignment]:
    """Returns the work of each of a group's programs, in leaf order. Each element is covered once."""
    sizes = [math.prod(shape) for shape in shapes]
    full_chunks = groups * sum(size // tiles.piece for size in sizes)
    chunks_per_program = max(ceil_div(full_chunks, tiles.programs), 1)
    return [
        assignment
        for leaf, size in enumerate(sizes)
        for assignment in _split_leaf(leaf, size, tiles.piece, chunks_per_program)
    ]

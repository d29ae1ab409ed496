"""Runs one program (thread block) of a kernel from its PTX, and models memory, barriers, TMA and wgmma.

This finds faults that JAX's Mosaic GPU interpreter can't: wrongly compiled layouts and indices, misaligned or
out-of-bounds accesses, and asynchronous work that isn't awaited. Warps run as far ahead of each other as the
barriers allow, and asynchronous work happens either as early or as late as it may. It is only a model: it
ignores proxy fences, and wgmma adds in NumPy's order.
"""

import dataclasses
import functools

import numpy as np

from tests.simulators.ptx_warp import LANES, S32, TYPES, U32, U64, UNSIGNED, Warp, names, split

# Shared memory has the lowest addresses, buffer `i` starts at `(i + 1) * SPACE`, tensor maps come last.
SPACE = 1 << 40
TENSOR_MAPS = 1 << 60
_TENSOR_MAP_BYTES = 128
_SHARED_BYTES = 228 * 1024
_RUN_OTHERS_FIRST = object()  # Yielded by a warp that could continue, but lets all the others run first.


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """What the host tells TMA about an array. Sizes are in elements, major axis first."""

    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    itemsize: int
    swizzle: int


@dataclasses.dataclass
class _Barrier:
    arrivals: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    loads: list = dataclasses.field(default_factory=list)  # Loads that have been issued but not completed.

    def update(self, arrived=0, awaited_bytes=0):
        self.arrived += arrived
        self.awaited_bytes += awaited_bytes
        assert self.arrived <= self.arrivals, "a barrier has too many arrivals"
        if self.arrived == self.arrivals and not self.awaited_bytes:
            self.arrived, self.phase = 0, self.phase + 1


class _Groups:
    """The commit groups of one kind of asynchronous work in a warp. The work is done when it is awaited."""

    def __init__(self):
        self.groups = [[]]

    def add(self, work):
        self.groups[-1].append(work)

    def commit(self):
        self.groups.append([])

    def wait(self, pending):
        while len(self.groups) - 1 > pending:
            for work in self.groups.pop(0):
                work()


def _swizzled(addresses, swizzle):
    return addresses ^ ((addresses >> 7) & (swizzle // 16 - 1)) << 4


@dataclasses.dataclass
class Program:
    buffers: list[np.ndarray]  # global memory, as bytes
    tensor_maps: list[TensorMap]
    # If True, loads complete as late as they may, and wgmmas and stores at once. If False, the reverse.
    late_loads: bool

    def __post_init__(self):
        self.shared = np.full(_SHARED_BYTES, 255, np.uint8)  # NaN, in every dtype
        self.barriers = {}

    def run(self, code, symbols, index, rng):
        warps = [_HopperWarp(self, code, symbols, index, i).run() for i in range(code.threads // 32)]
        rng.shuffle(warps)
        while warps:
            if rng.random() < 0.02:
                rng.shuffle(warps)
            for warp in warps:  # Advance the first warp that isn't blocked.
                if (progress := next(warp, None)) is None:
                    warps.remove(warp)
                if progress is _RUN_OTHERS_FIRST:
                    warps.append(warps.pop(warps.index(warp)))
                if progress is not False:
                    break
            else:
                raise AssertionError("deadlock")
        assert not any(barrier.loads for barrier in self.barriers.values()), "a load outlives its program"

    def locate(self, addresses, size):
        """Checks accesses of `size` bytes, and returns their memory and the indices of their bytes in it."""
        space = int(addresses[0]) // SPACE
        memory, offsets = [self.shared, *self.buffers][space], addresses - space * SPACE
        assert offsets.min() >= 0 and offsets.max() + size <= len(memory), "an access is out of bounds"
        assert not (offsets % min(size, 16)).any(), "an access is misaligned"
        return memory, offsets[:, None] + np.arange(size)

    def box(self, tensor_map, corner, address):
        """Returns a TMA box's global memory, indices there, in-bounds mask, shared memory, indices there."""
        tensor = self.tensor_maps[(tensor_map - TENSOR_MAPS) // _TENSOR_MAP_BYTES]
        assert max(tensor.box) <= 256 and address % (8 * tensor.swizzle) == 0
        assert not any(stride * tensor.itemsize % 16 for stride in tensor.strides[:-1])
        indices = np.indices(tensor.box).reshape(len(corner), -1).T + corner[::-1]
        inside = ((indices >= 0) & (indices < tensor.shape)).all(1)
        places = (
            _swizzled(address + np.arange(len(inside)) * tensor.itemsize, tensor.swizzle) // tensor.itemsize
        )
        element = UNSIGNED[tensor.itemsize]
        return (
            self.buffers[tensor.buffer].view(element),
            indices @ tensor.strides,
            inside,
            self.shared.view(element),
            places,
        )

    def matrix(self, descriptor, rows, transposed, dtype):
        """Returns `[rows, 16]` of the wgmma operand that a shared memory descriptor describes."""
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        swizzle = {1: 128, 2: 64, 3: 32}[descriptor >> 62]
        row, k, across = rows[:, None], np.arange(16), swizzle // 2
        if transposed:
            offsets = row // across * leading + row % across * 2 + k // 8 * stride + k % 8 * swizzle
        else:
            offsets = row // 8 * stride + row % 8 * swizzle + k * 2
        return self.shared.view(dtype)[_swizzled(start + offsets, swizzle) // 2].astype(np.float32)


class _HopperWarp(Warp):
    def __init__(self, program, *args):
        super().__init__(*args)
        self.program, self.wgmmas, self.stores = program, _Groups(), _Groups()
        self.loads = _Groups()  # Ampere's `cp.async`.

    def address(self, operand):
        return int(self.addresses(operand)[self.active][0])

    def do_ret(self, i):
        assert not any(self.loads.groups), "a load outlives its program"
        assert not any(self.stores.groups + self.wgmmas.groups), "asynchronous work outlives its program"
        super().do_ret(i)

    def do_fence(self, i):
        pass

    do_prefetch = do_setmaxnreg = do_fence

    def do_ld(self, i):
        if i.op[1].startswith("param"):
            return self.put(i.args[0], self.addresses(i.args[1]))
        size = i.type.itemsize * len(names(i.args[0]))
        memory, places = self.program.locate(self.addresses(i.args[1])[self.active], size)
        loaded = np.zeros((32, size), np.uint8)
        loaded[self.active] = memory[places]
        return self.scatter(i.args[0], loaded.view(i.type))

    def do_st(self, i):
        stored = self.gather(i.args[1], i.type).view(np.uint8)[self.active]
        memory, places = self.program.locate(self.addresses(i.args[0])[self.active], stored.shape[1])
        memory[places] = stored

    def _matrix_words(self, i, address, vector):
        """Each group of eight lanes names the rows of one 8 × 8 matrix, and a lane holds a word of each."""
        assert self.active.all()
        rows = self.addresses(address)[LANES[:, None] // 4 + 8 * np.arange(len(names(vector)))]
        assert not (rows % 16).any(), "an access is misaligned"
        return rows // 4 + LANES[:, None] % 4

    def do_ldmatrix(self, i):
        words = self.program.shared.view(U32)[self._matrix_words(i, *i.args[::-1])]
        if "trans" in i.op:
            matrices = np.ascontiguousarray(words.T).view(np.uint16).reshape(-1, 8, 8)
            words = np.ascontiguousarray(matrices.swapaxes(1, 2)).view(U32).reshape(-1, 32).T
        self.scatter(i.args[0], words)

    def do_stmatrix(self, i):
        assert "trans" not in i.op
        self.program.shared.view(U32)[self._matrix_words(i, *i.args)] = self.gather(i.args[1], U32)

    def do_bar(self, i):
        assert self.active.all() and i.op[1] == "sync"
        threads = self.uniform(i.args[1]) if i.args[1:] else self.code.threads
        barrier = self.program.barriers.setdefault(f"named {self.uniform(i.args[0])}", _Barrier(threads))
        phase = barrier.phase
        barrier.update(arrived=32)
        yield True
        while barrier.phase == phase:
            yield False

    def do_mbarrier(self, i):
        if i.op[1] == "init":
            self.program.barriers[self.address(i.args[0])] = _Barrier(self.uniform(i.args[1]))
            return
        barrier = self.program.barriers[self.address(i.args[1])]
        if i.op[1] == "arrive":
            for count in self.get(i.args[2], U32)[self.active].tolist():
                barrier.update(*((1, count) if "expect_tx" in i.op else (count, 0)))
        else:
            assert i.op[1:3] == ["try_wait", "parity"]
            while barrier.phase % 2 == self.uniform(i.args[2]):
                if barrier.loads:
                    barrier.loads.pop(0)()
                else:
                    yield False
            self.put(i.args[0], self.active)
        yield True

    def do_mma(self, i):
        """Each register of an operand, and each pair of the sums, is this lane's part of an 8 × 8 matrix."""
        assert self.active.all() and i.op[3:6] == ["m16n8k16", "row", "col"]

        def matrices(vector):
            words = np.ascontiguousarray(self.gather(vector, U32).T)
            return words.view(TYPES[i.op[-2]]).reshape(-1, 8, 8).astype(np.float32)

        a, b = matrices(i.args[1]), matrices(i.args[2])
        product = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.hstack(b).T
        own = np.hstack(product.reshape(2, 32, 2))
        self.scatter(i.args[0], self.gather(i.args[3], i.type) + own)

    def _ampere_copy(self, i):
        if i.op[2] == "commit_group":
            return self.loads.commit()
        if i.op[2] == "wait_group":
            return self.loads.wait(int(i.args[0]))
        size = self.uniform(i.args[2])
        shared, slots = self.program.locate(self.addresses(i.args[0])[self.active], size)
        memory, places = self.program.locate(self.addresses(i.args[1])[self.active], size)
        load = functools.partial(shared.put, slots, memory[places])
        return self.loads.add(load) if self.program.late_loads else load()

    def do_cp(self, i):
        if i.op[2] != "bulk":
            self._ampere_copy(i)
        elif i.op[3] == "commit_group":
            self.stores.commit()
        elif i.op[3] == "wait_group":
            self.stores.wait(int(i.args[0]))
        else:
            self._copy(i)
            yield True

    def _copy(self, i):
        assert self.active.sum() == 1
        is_load = "bulk_group" not in i.op
        far, near = i.args[1::-1] if is_load else i.args[:2]
        if i.op[3] == "tensor":
            tensor_map, corner = split(far.strip("[] "))
            corner = [self.uniform(name, S32) for name in names(corner)]
            memory, places, inside, shared, slots = self.program.box(
                self.uniform(tensor_map, U64), corner, self.address(near)
            )
        else:
            size = self.uniform(i.args[2])
            memory, places = self.program.locate(np.array([self.address(far)]), size)
            shared, slots = self.program.locate(np.array([self.address(near)]), size)
            inside = np.ones(places.shape, bool)

        def load(barrier):
            shared[slots] = 0
            shared[slots[inside]] = memory[places[inside]]
            barrier.update(awaited_bytes=-slots.size * shared.itemsize)

        def store():
            memory[places[inside]] = shared[slots[inside]]

        if not is_load:
            return store() if self.program.late_loads else self.stores.add(store)
        barrier = self.program.barriers[self.address(i.args[-1])]
        return (
            barrier.loads.append(functools.partial(load, barrier))
            if self.program.late_loads
            else load(barrier)
        )

    def do_wgmma(self, i):
        if i.op[1] == "commit_group":
            self.wgmmas.commit()
        elif i.op[1] == "wait_group":
            yield _RUN_OTHERS_FIRST  # This gives the other warps a chance to overwrite an operand.
            self.wgmmas.wait(int(i.args[0]))
        elif i.op[1] == "mma_async":
            sums, a, b, accumulate, sign_a, sign_b, *transposes = i.args
            assert self.active.all() and self.uniform(accumulate) and sign_a == sign_b == "1"
            if a.startswith("{"):
                left = functools.partial(self._fragment, a, self.gather(a, U32), i.type)
            else:
                rows = self.index % 4 * 16 + np.arange(16)
                left = functools.partial(
                    self.program.matrix, self.uniform(a, U64), rows, transposes[0] == "1", i.type
                )
            work = functools.partial(
                self._multiply, sums, left, (self.uniform(b, U64), transposes[-1] == "1"), i.type
            )
            work() if self.program.late_loads else self.wgmmas.add(work)

    def _fragment(self, vector, issued, dtype):
        """This warp's `[16, 16]` of a left operand in registers, which wgmma may read until it ends."""
        assert (self.gather(vector, U32) == issued).all(), "an operand of a running wgmma has changed"
        a = np.ascontiguousarray(issued.T).view(dtype).reshape(4, 8, 8).astype(np.float32)
        return np.block([[a[0], a[2]], [a[1], a[3]]])

    def _multiply(self, sums, left, b, dtype):
        """Computes this warp's 16 of the product's 64 rows."""
        register, lane = np.arange(len(names(sums))), LANES[:, None]
        product = left() @ self.program.matrix(b[0], np.arange(2 * len(register)), b[1], dtype).T
        own = product[lane // 4 + register // 2 % 2 * 8, register // 4 * 8 + lane % 4 * 2 + register % 2]
        self.scatter(sums, self.gather(sums, TYPES["f32"]) + own)

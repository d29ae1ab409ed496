"""Compiles a Mosaic GPU kernel, and runs the resulting PTX on the model in `ptx_program`."""

import dataclasses
import functools
import itertools
import os
import pathlib
import random
import re
import tempfile
from unittest import mock

import jax
import numpy as np
from jax.experimental.mosaic.gpu import launch_context
from jax.experimental.pallas import mosaic_gpu as plgpu

from bench.compile.targets import lower_on, target_mesh
from tests.simulators.ptx_program import SPACE, TENSOR_MAPS, Program, TensorMap
from tests.simulators.ptx_warp import parse
from tests.support import hopper

_SHARED_MEMORY = {"__dynamic_shmem__0": 1024}
_serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Binary:
    ptx: str
    tensor_maps: list[TensorMap]
    buffers: list[int | None]  # The buffer that each parameter points to, or None for the tensor maps.


def _recording_tensor_maps(tensor_maps):
    """Records TMA's tensor maps during lowering. Host code builds them, so they are not in the PTX."""
    original = launch_context.LaunchContext._get_tma_desc

    def record(context, ref, transforms, peer, box, swizzle, *args, **kwargs):
        descriptor = original(context, ref, transforms, peer, box, swizzle, *args, **kwargs)
        if len(context.tma_descriptors) > len(tensor_maps):
            argument = launch_context._find_kernel_argument_for_gmem_ref(ref)
            view = functools.reduce(lambda ref, transform: transform.apply(ref), transforms, argument).type
            buffer = argument.owner.attributes[launch_context.KERNEL_ARG_ID_ATTR].value
            strides, itemsize = view.get_strides_and_offset()[0], view.element_type.width // 8
            tensor_maps.append(
                TensorMap(buffer, tuple(view.shape), tuple(strides), box, itemsize, int(swizzle))
            )
        return descriptor

    return mock.patch.object(launch_context.LaunchContext, "_get_tma_desc", record)


def _buffers_of_parameters(passes):
    """The kernel takes its pointers in order of first use. This reads that order from the host code."""
    launch = passes.index("gpu.launch_func")
    host = passes[passes.rindex("IR Dump", 0, launch) : passes.index("\n", launch)]
    offsets = dict(re.findall(r"(%\S+) = llvm.getelementptr %\S+\[(\d+)\]", host))
    pointers = dict(re.findall(r"(%\S+) = llvm.load (%\S+) : !llvm.ptr -> !llvm.ptr", host))
    arguments = re.findall(r"(%\S+) :", host[host.rindex("args(") :])
    return [int(offsets.get(pointers[name], 0)) if name in pointers else None for name in arguments]


def _under_a_new_name():
    """Gives each kernel a unique name, because Mosaic GPU dumps the same kernel only once in a process."""
    original = plgpu.kernel

    def renamed(body, *, kernel_name, **options):
        return original(body, kernel_name=f"{kernel_name}_{next(_serial_numbers)}", **options)

    return mock.patch.object(plgpu, "kernel", renamed)


@functools.cache
def build(problem, tiles, target="h100"):
    return build_launch(hopper.kernel(problem, tiles), hopper.operand_types(problem), target)


def build_launch(function, types, target):
    """Compiles a function that launches exactly one kernel.

    Mosaic GPU keeps the first architecture that a process compiles for, so use one target per process.
    """
    tensor_maps = []
    with (
        tempfile.TemporaryDirectory() as dump,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=dump),
        _recording_tensor_maps(tensor_maps),
        _under_a_new_name(),
    ):
        lower_on(target_mesh(target), function, types, ()).compile()
        (ptx,), (passes,) = (list(pathlib.Path(dump).glob(pattern)) for pattern in ("*.ptx", "*passes.log"))
        return Binary(ptx.read_text(), tensor_maps, _buffers_of_parameters(passes.read_text()))


def run_programs(binary, arrays, programs, *, late_loads):
    """Runs the programs in random order. `arrays` holds the operands, and then the results to write."""
    code, rng = parse(binary.ptx), random.Random(late_loads)
    pointers = [TENSOR_MAPS if buffer is None else (buffer + 1) * SPACE for buffer in binary.buffers]
    symbols = _SHARED_MEMORY | dict(zip(code.parameters, pointers, strict=True))
    buffers = [array.reshape(-1).view(np.uint8) for array in arrays]
    with np.errstate(all="ignore"):
        for index in rng.sample(range(programs), programs):
            Program(buffers, binary.tensor_maps, late_loads).run(code, symbols, index, rng)


def execute(binary, problem, tiles, arrays, *, late_loads):
    """Calls the module's `run`, with the binary in place of its kernel."""

    def launch(*operands, out_type, grid, **_):
        operands = jax.tree.leaves(operands)
        inputs = [np.array(operand[...]) for operand in operands]
        outputs = jax.tree.map(lambda kind: np.full(kind.shape, np.nan, kind.dtype), out_type)
        in_place = [
            (ref, array) for ref, array in zip(operands, inputs, strict=True) if isinstance(ref, jax.Ref)
        ]
        every = [*inputs, *jax.tree.leaves(outputs), *(array for _, array in in_place)]
        run_programs(binary, every, *grid, late_loads=late_loads)
        for ref, array in in_place:
            ref[...] = array
        return outputs

    with mock.patch.object(plgpu, "kernel", lambda body, **options: functools.partial(launch, **options)):
        return hopper.kernel(problem, tiles)(*arrays)

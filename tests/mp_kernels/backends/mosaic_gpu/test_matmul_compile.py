"""The real compiler takes the Mosaic GPU matmul on every GPU generation, and its kernels do not spill."""

import contextlib
import dataclasses
import functools

import jax
import pytest
from jax.experimental import topologies

import mp_core as mp
from bench.compile.harness import missing_toolchain
from bench.compile.targets import _gpu_description
from bench.compile.worker import Worker
from mp_kernels.core.arrays import BF16, F16, F32
from mp_kernels.core.chips import CHIPS, KIB
from tests.support import gpu_checks, hopper
from tests.support import kernel_cases as cases
from tests.support.backends import needs_mosaic_gpu
from tests.support.toolchain import MIB, Case, compiled, on, on_gpus, shaped

pytestmark = needs_mosaic_gpu

INSTRUCTIONS = {"a100": "mma.sync", "h100": "wgmma.mma_async", "b200": "mma.sync"}
GELU = {"bias_dtype": F32, "activation": "gelu", "with_slope": True}
LINEAR_TO_F32 = cases.matmul(4096, 4096, 4096, dtype=F16, out_dtype=F32, **GELU)
AWKWARD = {
    "ragged": cases.matmul(1000, 50257, 577, transpose_a=True, transpose_b=True, **GELU),
    "many small": cases.matmul(3, 5, 7, batch=70000, dtype=F16, out_dtype=F32),
    "vector × matrix": cases.matmul(1, 4095, 4095, **GELU),
    "split along k": cases.matmul(2, 2, 2**30 - 1, **GELU),
}


def linear_with_gradients():
    def both(x, w, cotangent):
        y, pullback = jax.vjp(functools.partial(mp.linear, activation="gelu", backend="mosaic_gpu"), x, w)
        return y, pullback(cotangent)

    return Case(both, [shaped((4096, 4096), BF16)] * 3)


def kernel_case(problem, chip, tiles=None):
    node = topologies.get_topology_desc(
        platform="cuda", target_config=_gpu_description(chip), topology="1x1x1"
    )
    kernel = hopper.kernel(problem, tiles or hopper.candidates(problem, chip)[0])
    return Case(kernel, hopper.operand_types(problem), mesh=jax.sharding.Mesh(node.devices, ("x",)))


@on_gpus
def test_linear_and_its_gradients(target):
    report = compiled(target, linear_with_gradients)
    assert (report.launches, report.pallas_launches) == (4, 3) and report.bytes_moved <= 416 * MIB
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_async_copies(report)
    gpu_checks.assert_matrix_instructions(report, INSTRUCTIONS[target])


@on_gpus
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes(target, name):
    gpu_checks.assert_no_spills(compiled(target, kernel_case, AWKWARD[name], CHIPS[target]))


@pytest.mark.slow
@on("a100", "b200")
def test_every_candidate(target):
    candidates = hopper.candidates(LINEAR_TO_F32, CHIPS[target])
    assert len(candidates) > 1
    for tiles in candidates:
        gpu_checks.assert_no_spills(compiled(target, kernel_case, LINEAR_TO_F32, CHIPS[target], tiles))


@pytest.mark.slow
@pytest.mark.gpu_toolchain
@pytest.mark.skipif(bool(missing_toolchain("a100")), reason=str(missing_toolchain("a100")))
@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (12, 0)], ids=str)
def test_unlisted_gpus_with_the_least_shared_memory(capability):
    chip = dataclasses.replace(CHIPS["a100"], kind="NVIDIA GPU", capability=capability, fast_memory=99 * KIB)
    with contextlib.closing(Worker("a100")) as worker:  # A process can assemble for one GPU only.
        report = worker.compile(kernel_case, LINEAR_TO_F32, chip)
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_matrix_instructions(report, "mma.sync")

"""Assertions about the machine code of GPU kernels, for both GPU backends.

Each takes the `Report` that `toolchain.compiled` returns, and checks all of its Pallas kernels.
"""

from mp_kernels.core.chips import CHIPS

MATRIX_INSTRUCTIONS = {"a100": "mma.sync", "h100": "wgmma.mma_async", "b200": "tcgen05.mma"}
# Ampere's copies and TMA's. The other instructions that start with "cp.async" only commit or wait.
ASYNC_COPIES = ("cp.async.ca", "cp.async.cg", "cp.async.bulk.tensor", "cp.async.bulk.shared")


def pallas_kernels(report):
    kernels = [kernel for kernel in report.kernels if kernel.pallas]
    assert kernels, f"no Pallas kernel in {report}"
    return kernels


def assert_no_spills(report):
    for kernel in pallas_kernels(report):
        assert kernel.spill_bytes == 0, f"spills: {kernel}"


def assert_fits_shared_memory(report):
    """A Mosaic GPU kernel has no figure in the report, but its lowering raises if it needs too much."""
    for kernel in pallas_kernels(report):
        assert (kernel.shared_bytes or 0) <= CHIPS[report.target].fast_memory, f"shared memory: {kernel}"


def assert_matrix_instructions(report, instruction=None):
    """Every kernel uses tensor cores through `instruction`, by default the newest that the chip has."""
    instruction = instruction or MATRIX_INSTRUCTIONS[report.target]
    for kernel in pallas_kernels(report):
        assert kernel.count(instruction), f"no matrix instruction {instruction}: {kernel}"
        assert "serializ" not in kernel.log, f"serialised matrix instructions: {kernel.log}"


def assert_async_copies(report):
    for kernel in pallas_kernels(report):
        assert kernel.count(*ASYNC_COPIES), f"no async copy: {kernel}"


def assert_wide_loads(report, *, scalars=0):
    """Every load from global memory is at least 128 bits wide, except for up to `scalars` per kernel."""
    for kernel in pallas_kernels(report):
        loads = kernel.global_accesses("ld")
        narrow = sum(count for bits, count in loads.items() if bits < 128)
        wide = sum(loads.values()) - narrow + kernel.count(*ASYNC_COPIES)
        assert wide and narrow <= scalars, f"narrow loads, by bits {loads}: {kernel}"


def assert_no_strays(report):
    assert not report.strays(), f"stray copy, pad or transpose: {report.strays()}"

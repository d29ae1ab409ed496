"""Launches and bytes of `backend="triton"` through the public ops, compiled for an H100."""

import functools
import math

import jax
import pytest

import mp_core as mp
from bench.compile.programs import build
from tests.support import gpu_checks
from tests.support.toolchain import MIB, Case, compiled, on, shaped

pytestmark = on("h100")

ROWS = 16384 * 4096 * 2  # bytes of the norms' bf16 x
SQUARE = 4096 * 4096 * 2  # bytes of one operand of a product
PARTIALS = 16 * MIB
SLACK = 1.005  # flags, scales and biases


@pytest.mark.parametrize(
    ("program", "launches", "bytes_moved"),
    [
        ("rms_norm-forward", 1, 2 * ROWS * SLACK),
        ("rms_norm-backward", 2, 400 * MIB),
        ("rms_norm-both", 3, 660 * MIB),
        ("add_rms_norm-forward", 1, 4 * ROWS * SLACK),
        ("matmul-both", 3, 9 * SQUARE),
        ("linear-forward", 1, 3 * SQUARE),
        # The activation's derivative is written once, and one more launch multiplies the cotangent by it.
        ("linear-both", 4, 13 * SQUARE),
    ],
)
def test_op_stays_within_its_budget(target, program, launches, bytes_moved):
    report = compiled(target, build, program, "triton")
    assert report.launches <= launches, report
    assert report.bytes_moved <= bytes_moved, report
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_no_strays(report)


def add_rms_norm_backward():
    """Starts from the saved residuals, so that the forward pass is not counted."""
    rows, scale = shaped((16384, 4096), "bfloat16"), shaped((4096,), "bfloat16")

    def forward(*args):
        return jax.vjp(functools.partial(mp.add_rms_norm, backend="triton"), *args)

    cotangents, pull = jax.eval_shape(forward, rows, rows, scale)
    # `x` and `residual` have the same gradient, so only one of the two is returned.
    return Case(lambda pull, cotangents: pull(cotangents)[1:], (pull, cotangents))


def test_add_rms_norm_backward_moves_each_array_once(target):
    report = compiled(target, add_rms_norm_backward)
    assert report.launches <= 2, report
    assert report.bytes_moved <= 4 * ROWS + PARTIALS, report
    gpu_checks.assert_no_spills(report)


def linear_with_bias():
    square = shaped((4096, 4096), "float16")
    linear = functools.partial(mp.linear, activation="silu", backend="triton")
    return Case(linear, (square, square, shaped((4096,), "float32")))


def test_bias_and_activation_take_no_launch(target):
    report = compiled(target, linear_with_bias)
    assert report.launches == report.pallas_launches == 1, report


LEAVES = [(1024, 1024 + 8 * i) if i % 2 else (1024 + i,) for i in range(100)]
ELEMENTS = sum(map(math.prod, LEAVES))
# At 64 registers a thread an SM still holds half of its 2,048 threads, which keeps enough loads in flight.
MOST_REGISTERS = 64


def tree(op, dtype, donate=()):
    leaves = [shaped(shape, dtype) for shape in LEAVES]
    return Case(functools.partial(getattr(mp, op), backend="triton"), (leaves, shaped((), "float32")), donate)


def assert_high_occupancy(report):
    gpu_checks.assert_no_spills(report)
    gpu_checks.assert_no_strays(report)
    assert max(kernel.registers for kernel in gpu_checks.pallas_kernels(report)) <= MOST_REGISTERS, report


def test_unscale_reads_and_writes_100_leaves_once(target):
    report = compiled(target, tree, "unscale_and_check", "float16")
    assert report.launches <= 4, report
    assert report.bytes_moved <= (2 + 4) * ELEMENTS * SLACK, report
    assert_high_occupancy(report)


def test_unscale_works_in_place_on_donated_leaves(target):
    report = compiled(target, tree, "unscale_and_check", "float32", donate=(0,))
    assert report.launches <= 4, report
    assert report.aliased_bytes >= 4 * ELEMENTS
    assert report.temporary_bytes < MIB, report
    assert_high_occupancy(report)


def test_statistics_read_100_leaves_once(target):
    report = compiled(target, tree, "grad_stats", "float16")
    assert report.pallas_launches == 2, report
    assert report.launches <= 8, report
    assert report.bytes_moved <= 2 * ELEMENTS * SLACK, report
    assert_high_occupancy(report)

"""What the real compiler makes of an AdamW step on bf16 parameters."""

import pytest

from bench.compile import programs
from tests.support.toolchain import MIB, compiled, on


@on("h100")
@pytest.mark.parametrize(("rounding", "limit"), [("stochastic", 0.6), ("kahan", 0.75)])
def test_the_step_moves_fewer_bytes_than_in_f32_and_holds_no_f32_copy(target, rounding, limit):
    ours = compiled(target, programs.build, f"half_precision-{rounding}", "auto")
    full = compiled(target, programs.build, "half_precision-stochastic", programs.BASELINE)
    assert 0 < ours.bytes_moved <= limit * full.bytes_moved
    # The smaller of the two matrices would take 4 MiB in f32.
    assert ours.temporary_bytes < MIB

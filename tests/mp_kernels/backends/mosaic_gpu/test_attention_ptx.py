"""Flash attention against float64, from the PTX that the compiler emits.

JAX's interpreter has neither `mma`, `cp.async` nor register layouts, and its wgmma is synchronous. Only these
tests exercise them.
"""

import dataclasses
import functools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given

import mp_core as mp
from bench.compile.harness import missing_toolchain
from tests.simulators import ptx_launch
from tests.support import flash_attention, oracles
from tests.support.backends import F16, needs_mosaic_gpu
from tests.support.flash_attention import OPTIONS, Case, as_on, both_passes, forward_pass
from tests.support.toolchain import GPUS, on, on_gpus

pytestmark = [needs_mosaic_gpu, pytest.mark.slow]

CASES = {
    "everything": Case(70, 70, OPTIONS, repeats=2, value_dim=16, seed=3),
    # More steps than stages, so that the ring is used again.
    "long": Case(40, 520, head_dim=64, value_dim=64),
    "causal": Case(256, 256, ("causal",), head_dim=64, value_dim=64, dtype=F16),
    "wide": Case(64, 100, ("causal", "dropout"), head_dim=256, value_dim=192),
    "narrow strips": Case(64, 128, ("lengths",), batch=2, head_dim=80, value_dim=128),
}


def use_the_cpu():
    jax.config.update("jax_platforms", "cpu")


@pytest.fixture(scope="module")
def build():
    """Compiles in one process per target, because a process assembles for its first GPU only."""
    if advice := missing_toolchain("h100"):
        pytest.skip(advice)
    pools = {
        target: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_the_cpu) for target in GPUS
    }

    @functools.cache
    def binary(target, launch, static, types):
        return (
            pools[target]
            .submit(ptx_launch.build_launch, functools.partial(launch, *static), types, target)
            .result()
        )

    yield binary
    for pool in pools.values():
        pool.shutdown()


def check(build, target, case, passes=both_passes, edit=lambda ptx: ptx, **tiles):
    launched = []

    def start(name, launch, kernel, tiles, arrays, interpret):
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        binary = build(target, launch, (name, kernel, tiles), types)
        binary = dataclasses.replace(binary, ptx=edit(binary.ptx))

        def run(*operands):
            results = [np.full(shape, np.nan, dtype) for _, shape, dtype in kernel.results]
            launched.append(name)
            ptx_launch.run_programs(
                binary, [*map(np.array, operands), *results], kernel.programs, late_loads=late_loads
            )
            return results

        return jax.pure_callback(run, [jax.ShapeDtypeStruct(*kind) for _, *kind in kernel.results], *arrays)

    with as_on(target, **tiles), mock.patch("mp_kernels.ops.attention.mosaic_gpu.pipeline.start", start):
        for late_loads in (False, True):  # noqa: B007 (`run` reads it)
            flash_attention.check(
                case, functools.partial(mp.dot_product_attention, backend="mosaic_gpu"), passes
            )
    assert launched


@on_gpus
@pytest.mark.parametrize("name", CASES)
def test_ptx_of_both_passes(build, target, name):
    check(build, target, CASES[name])


@on_gpus
def test_ptx_of_decoding(build, target):
    case = Case(3, 330, ("lengths", "mask", "sinks", "softcap"), batch=2, repeats=4, seed=1)
    check(build, target, case, forward_pass, splits=2)


@on("h100", "a100")
@pytest.mark.parametrize("tiles", [{"block": 32, "stages": 2}, {"consumers": 1, "stages": 1}], ids=str)
def test_ptx_of_other_tiles(build, target, tiles):
    check(build, target, Case(130, 200, ("window", "bias"), head_dim=64), **tiles)


@on_gpus
@oracles.seeded(4)
@given(case=flash_attention.cases(longest=140, widest=64))
def test_ptx_of_any_case(build, target, case):
    check(build, target, case)


def without(pattern):
    return lambda ptx: re.sub(pattern, "fence.sc", ptx)


FAULTS = {
    "h100": {
        "products are not awaited": without(r"wgmma.wait_group\S*\s+0"),
        "warps do not wait for each other": without(r"bar.sync\s+%r\d+, 128"),
    },
    "a100": {
        "a block is read before it arrives": lambda ptx: re.sub(r"(cp.async.wait_group\s+)2", r"\g<1>4", ptx),
        "warps do not wait for each other": without(r"bar.sync\s[^;]*"),
    },
}


@on(*FAULTS)
@pytest.mark.parametrize("fault", range(2))
def test_ptx_with_a_missing_wait_is_caught(build, target, fault):
    with pytest.raises(Exception, match=r"error \S+ > |a running wgmma|outlives its program"):
        check(build, target, CASES["long"], edit=list(FAULTS[target].values())[fault])

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from bench.compile.harness import missing_toolchain
from tests.simulators import ptx_launch
from tests.support import hopper
from tests.support.toolchain import GPUS


@pytest.fixture(scope="module")
def build():
    """`ptx_launch.build` in one process per target, because a process assembles for its first GPU only."""
    if advice := missing_toolchain("a100"):
        pytest.skip(advice)
    context = multiprocessing.get_context("spawn")
    pools = {target: ProcessPoolExecutor(1, context, hopper.use_the_cpu) for target in GPUS}
    yield lambda target, *args: pools[target].submit(ptx_launch.build, *args, target).result()
    for pool in pools.values():
        pool.shutdown()

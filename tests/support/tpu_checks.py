"""Builds the Mosaic TPU kernels for a problem, and runs them in the TPU interpreter."""

import functools

import jax
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.mosaic_tpu import kernel as matmul_kernels
from mp_kernels.ops.matmul.problem import MatmulProblem
from mp_kernels.ops.norm.mosaic_tpu import kernel as norm_kernels
from mp_kernels.ops.norm.problem import NormProblem
from mp_kernels.ops.unscale.mosaic_tpu import kernel as tree_kernels
from tests.support.kernel_cases import operand_types


class RaceError(AssertionError):
    pass


def module_of(problem):
    if isinstance(problem, MatmulProblem):
        return matmul_kernels
    return norm_kernels if isinstance(problem, NormProblem) else tree_kernels


def candidates(problem, chip):
    return module_of(problem).candidates(problem, CHIPS[chip])


def kernel(problem, tiles, interpret=False):
    return functools.partial(module_of(problem).run, problem, tiles, interpret=interpret)


def shapes(problem):
    return [jax.ShapeDtypeStruct(*kind) for kind in operand_types(problem)]


def simulated(build, *arrays):
    """Runs `build(interpret)` on two simulated cores, whose fresh memory and overhanging blocks hold NaN.

    A block out of bounds raises, and so does a race.
    """
    # From 0.12 the interpreter raises on a race by itself, but leaves the other core waiting.
    only_record = {"on_race": "warn"} if jax.__version_info__ >= (0, 12) else {}
    interpret = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, **only_record)
    try:
        results = jax.block_until_ready(jax.jit(build(interpret))(*arrays))
        # Races are reported only in this private record, which covers only the last kernel.
        if interpret_pallas_call.races.races_found:
            raise RaceError("The TPU interpreter found a race.")
        return results
    finally:
        pltpu.reset_tpu_interpret_mode_state()

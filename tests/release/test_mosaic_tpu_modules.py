"""The TPU kernels lower to the same Mosaic modules as in release 0.1.0, source locations aside.

libtpu compiled those modules, and the default CI run has no libtpu to compile changed ones. If you change a
TPU kernel on purpose, check it with `.ci/run tpu`, and then put its new digests in `files/tpu_modules.json`.
"""

import functools
import json
import pathlib

import jax
import pytest

import mp_core as mp
from tests.release.tpu_modules import PROGRAMS, TPUS, bf16, digests

RELEASED = json.loads((pathlib.Path(__file__).parent / "files/tpu_modules.json").read_text())

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.__version__ != "0.12.1", reason="the digests were recorded on JAX 0.12.1"),
]


@pytest.mark.parametrize("tpu", TPUS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_modules_are_the_released_ones(name, tpu):
    assert digests(tpu, *PROGRAMS[name]) == RELEASED[f"{tpu} {name}"].split(" ")


@pytest.mark.parametrize(("eps", "same"), [(1e-6, True), (1.1e-6, False)])
def test_one_changed_constant_changes_the_digest(eps, same):
    norm = functools.partial(mp.rms_norm, eps=eps, backend="mosaic_tpu")
    (digest,) = digests("v5e", norm, bf16(16384, 4096), bf16(4096))
    assert (digest in RELEASED["v5e norm"].split()) == same

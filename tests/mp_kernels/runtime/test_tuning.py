"""`autotune` and its cache. No test here depends on how long anything takes."""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import mp_core as mp
from mp_kernels.compat import HAS_PALLAS_TRITON
from mp_kernels.core.arrays import BF16, F32
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.family import FAMILY as PRODUCTS
from mp_kernels.ops.matmul.problem import MatmulProblem
from mp_kernels.ops.norm.family import FAMILY as NORMS
from mp_kernels.ops.norm.problem import NormForward
from mp_kernels.runtime.dispatch import Request
from mp_kernels.runtime.primitive import is_op
from mp_kernels.runtime.tuning import cache, search
from mp_kernels.runtime.tuning.cache import Winner
from tests.support.backends import GPU_BACKEND, HAS_MOSAIC_GPU, kernels_in, needs_triton
from tests.support.processes import loopback_address
from tests.support.tracing import lower_for

ROOT = pathlib.Path(__file__).parents[3]
H100 = CHIPS["h100"]
X = np.ones((256, 256), BF16)
PRODUCT = MatmulProblem(1, 256, 256, 256, BF16, BF16)
KEY = cache.key(H100, "matmul", PRODUCT)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MP_TUNING_CACHE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(cache, "_tables", {})
    yield tmp_path / "tuning.json"
    cache._revision.set_global(cache._revision.get_global() + 1)


def matmul_row(x=X, target="h100"):
    return mp.explain(mp.matmul, x, x.T, target=target).rows[0]


def start(script, *args, **environment):
    environment = (
        os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])} | environment
    )
    command = [sys.executable, "-c", script, *args]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_autotune_times_each_distinct_op_once_and_explain_then_says_so(file, capsys):
    def loss(x):
        return mp.rms_norm(mp.rms_norm(mp.matmul(x, x))).astype(F32).sum()

    def step(x):
        gradient = jax.grad(loss)(x)
        return mp.unscale_and_check([gradient], 2), mp.grad_stats(gradient)

    with jax.default_device(jax.devices("cpu")[0]):
        assert not any("tuned:" in row.reason for row in mp.explain(step, X).rows)
        jax.jit(step)(X)
        assert not file.exists()
        report = mp.autotune(step, X)
    assert {row.reason for row in report.rows} == {"tuned: XLA was the fastest"}
    content = json.loads(file.read_text())
    assert content["version"] == 1
    assert len(content["winners"]) == 7 == len(report.rows) - 2
    assert all(key.startswith(f"cpu | jax {jax.__version__} | ") for key in content["winners"])
    assert "[7/7]" in capsys.readouterr().err


def test_the_candidates_are_xla_and_every_tile_of_every_backend_that_takes_the_op():
    (eqn,) = jax.make_jaxpr(mp.matmul)(X, X).eqns
    requests = list(search._requests(eqn.params["op"], {"lhs": X, "rhs": X}, CHIPS["a100"]))
    expected = [
        Request(backend, required=True, tiles=tiles)
        for backend in ["triton"] * HAS_PALLAS_TRITON + ["mosaic_gpu"] * HAS_MOSAIC_GPU
        for tiles in PRODUCTS.kernels(backend).candidates(PRODUCT, CHIPS["a100"])
    ]
    assert len(expected) > 1
    assert requests == [Request("jnp"), *expected]


def test_integer_operands_are_not_all_zero_and_the_loss_scale_is_one():
    x = np.ones((16, 16), np.int8)
    (eqn,) = jax.make_jaxpr(mp.matmul)(x, x).eqns
    operands = search._random_operands(eqn.params["op"], {"lhs": x, "rhs": x}, seed=0)
    assert operands["lhs"].dtype == np.int8
    assert len(np.unique(operands["lhs"])) > 4
    (eqn,) = filter(is_op, jax.make_jaxpr(mp.all_finite)(X).eqns)
    avals = {"inv_scale": np.zeros((), F32), "leaf0": X}
    assert search._random_operands(eqn.params["op"], avals, seed=0)["inv_scale"] == 1


@pytest.mark.parametrize(
    "broken, seconds, expected",
    [(False, [9, 1], GPU_BACKEND), (False, [1, 0.99], "jnp"), (True, [9, 1], "jnp")],
)
def test_the_fastest_correct_candidate_wins(monkeypatch, capsys, broken, seconds, expected):
    module = NORMS.kernels(GPU_BACKEND)
    x = jax.ShapeDtypeStruct((3, 40 + broken), F32)
    tiles = module.candidates(NormForward(1, *x.shape, 1e-6, 0.0, F32, None, F32), H100)[0]
    if broken:
        run = module.run
        monkeypatch.setattr(
            module, "run", lambda *args, **options: [run(*args, **options)[0].at[0, 2, 9].set(0)]
        )
    monkeypatch.setattr(search, "_seconds", lambda run, clock=iter(seconds): next(clock))  # noqa: B008
    (eqn,) = jax.make_jaxpr(mp.rms_norm)(x).eqns
    winner = search._search(
        eqn.params["op"], {"x": x}, [Request("jnp"), Request(GPU_BACKEND, True, True, tiles)]
    )
    assert winner.backend == expected
    assert winner.tiles == (dataclasses.asdict(tiles) if expected == GPU_BACKEND else None)
    assert ("wrong result" in capsys.readouterr().err) == broken


def test_auto_follows_a_winner_on_its_chip_and_shape_only(monkeypatch):
    tiles = PRODUCTS.kernels(GPU_BACKEND).candidates(PRODUCT, H100)[-1]
    fn = jax.jit(mp.matmul)
    assert not kernels_in(lower_for(H100, fn, X, X))
    cache.store({KEY: Winner(GPU_BACKEND, dataclasses.asdict(tiles), 1e-5)})
    assert kernels_in(lower_for(H100, fn, X, X)) == {("matmul", GPU_BACKEND)}
    monkeypatch.setattr(cache, "_tables", {})  # as a new process would find it
    assert matmul_row().tiles == " ".join(f"{k}={v}" for k, v in dataclasses.asdict(tiles).items())
    assert matmul_row(target="a100").backend == matmul_row(X[:128]).backend == "jnp"
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert matmul_row().backend == "jnp"


@pytest.mark.parametrize(
    "winner, backend",
    [(Winner(GPU_BACKEND, {"warps": 3}, 1), GPU_BACKEND), (Winner("future", None, 1), "jnp")],
)
def test_a_winner_that_is_no_candidate_is_replaced_by_the_default(winner, backend):
    cache.store({KEY: winner})
    assert matmul_row().backend == backend
    assert "warps=3" not in matmul_row().tiles


@needs_triton
def test_a_cache_of_format_1_still_opens(monkeypatch):
    monkeypatch.setenv("MP_TUNING_CACHE", str(ROOT / "tests/fixtures/tuning-v1.json"))
    monkeypatch.setattr(jax, "__version__", "0.11.2")
    assert matmul_row().backend == "triton"
    tree = [np.ones((i + 1, 128), F32) for i in range(100)]
    rows = mp.explain(lambda: (mp.rms_norm(X), mp.grad_stats(tree)), target="h100").rows
    assert [row.reason for row in rows] == ["tuned: XLA was the fastest"] * 2


DAMAGED = [
    b'{"version": 1, "winn',
    b"",
    b"[]",
    b"\xff\xfe\x00",
    b'{"version": 1, "winners": {"a": {"x": 1}}}',
]


@pytest.mark.parametrize("content", [*DAMAGED, b'{"version": 2, "entries": []}'])
def test_a_damaged_or_newer_cache_gives_one_warning_and_is_not_lost(file, content):
    file.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert matmul_row().backend == matmul_row(X[:128]).backend == "jnp"
    assert [str(file) in str(warning.message) for warning in caught] == [True]
    winners = {KEY: Winner(GPU_BACKEND, None, 1)}
    if content in DAMAGED:
        cache.store(winners)
        assert cache.decode(file.read_bytes()) == winners
        assert [aside.read_bytes() for aside in file.parent.glob("*.damaged-*")] == [content]
    else:
        with pytest.warns(UserWarning, match="newer release"):
            cache.store(winners)
        assert file.read_bytes() == content
    assert matmul_row().backend == GPU_BACKEND


def test_a_write_that_fails_leaves_the_file_as_it_was(file, monkeypatch):
    cache.store({"old": Winner("jnp", None, 1)})
    before = file.read_bytes()

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.warns(UserWarning, match="no space left"):
        cache.store({"new": Winner("jnp", None, 1)})
    assert file.read_bytes() == before


WRITER = """
import sys
from mp_kernels.runtime.tuning import cache
print(flush=True)
input()
for i in range(40):
    cache.store({f"{sys.argv[1]} {i}": cache.Winner("jnp", None, 1.0)})
"""


@pytest.mark.slow
def test_writers_in_two_processes_lose_nothing(file):
    writers = [start(WRITER, name) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate(timeout=120)
    assert len(cache.decode(file.read_bytes())) == 80


HOST = """
import sys
import numpy as np
import mp_core as mp
from bench.train.devices import join
from mp_kernels.runtime.tuning import cache

join(sys.argv[1], 2, int(sys.argv[2]))
mp.autotune(mp.rms_norm, np.ones((4, 8), np.float32))
print("winners", cache._table())
"""


@pytest.mark.slow
def test_all_hosts_of_a_job_end_with_the_first_hosts_winners(tmp_path, monkeypatch):
    monkeypatch.delenv("MP_TUNING_CACHE")
    stray = tmp_path / "1/mp-kernels/tuning.json"
    stray.parent.mkdir(parents=True)
    stray.write_bytes(cache.encode({"on one host only": Winner(GPU_BACKEND, None, 1)}))
    address = loopback_address()
    hosts = [start(HOST, address, i, XDG_CACHE_HOME=str(tmp_path / i), JAX_PLATFORMS="cpu") for i in "01"]
    try:
        first, second = (host.communicate(timeout=200)[0].partition(b"winners")[2] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert b"rms_norm" in first
    assert first == second

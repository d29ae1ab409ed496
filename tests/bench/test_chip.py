"""`python -m bench chip`, rehearsed on a CPU with families that go wrong in every way."""

import dataclasses
import json
import sys
import time

import jax
import pytest

import mp_core as mp
from bench import backends, families
from bench.chip import cli, worker
from bench.chip.records import Options, Task, unfinished
from bench.ops.records import Journal

FAMILY = """
import functools, os, time
import mp_core as mp
from bench.workload import Workload, shaped

def workload(ours):
    return Workload((shaped("f32", 8, 128),), ours, dict(plain=mp.rms_norm), tolerance=1e-5)

def for_chip_checks(tiny):
    faults = dict(
        wrong=lambda x, **options: mp.rms_norm(x, **options).at[-1, -1].add(0.01),
        no_kernel=lambda x, **options: mp.rms_norm(x),
        half_kernel=lambda x, **options: (mp.rms_norm(x) + mp.rms_norm(x, **options)) / 2,
        crashes=lambda x, **options: os._exit(134),
        hangs=lambda x, **options: time.sleep(1000),
        right=mp.rms_norm,
    )
    return {name: functools.partial(workload, ours) for name, ours in faults.items()}
"""


@pytest.fixture
def rehearse(tmp_path):
    """Runs the named checks. Returns the exit status, and the results by case."""
    (tmp_path / "planted.py").write_text(FAMILY)

    def run(names, *arguments):
        keywords = [f"-kcheck {name}" for name in names]
        status = cli.main(
            ["--rehearse", f"--families={tmp_path}", f"--output={tmp_path}", *keywords, *arguments]
        )
        return status, {result.case: result for result in Journal(tmp_path / "chip.jsonl").results()}

    return run


def options_in(folder):
    options = Options(str(folder), True, [], 540, None, None, time.time())
    options.journal.path.write_text("")
    return options


@pytest.mark.slow
def test_a_wrong_result_or_a_crash_fails_the_run_and_the_rest_goes_on(rehearse, tmp_path, capsys):
    status, results = rehearse(["wrong", "crashes", "kernel", "right"])
    assert status == 1
    assert {name: result.status for name, result in results.items()} == {
        "wrong": "failed",
        "no_kernel": "skipped",
        "half_kernel": "skipped",
        "crashes": "failed",
        "right": "ok",
    }
    assert "wrong result" in results["wrong"].note and "exit status 134" in results["crashes"].note
    event, machine = json.loads((tmp_path / "chip.jsonl").read_text().splitlines()[0])
    assert event == "machine" and machine["chip"] and machine["versions"]["jax"] == jax.__version__
    report = (tmp_path / "chip.md").read_text()
    assert report in capsys.readouterr().out and "1 passed, 2 failed and 2 were skipped" in report


@pytest.mark.slow
def test_a_hang_fails_that_task_alone(rehearse):
    status, results = rehearse(["hangs", "right"], "--case-limit=15")
    assert (status, results["hangs"].status, results["right"].status) == (1, "failed", "ok")
    assert "stopped after 15 s" in results["hangs"].note


def test_the_time_limit_ends_a_running_worker_and_what_is_left_is_skipped(rehearse, monkeypatch, tmp_path):
    run_until = cli._run_until

    def worker_that_never_ends(deadline, _, environment):
        journal = Journal(tmp_path / "chip.jsonl")
        journal.write("machine", {"chip": "test", "versions": {}, "backends": []})
        journal.write("plan", [dataclasses.asdict(Task("check", "late", "triton", "planted"))])
        return run_until(deadline, [sys.executable, "-c", "import time; time.sleep(1000)"], environment)

    monkeypatch.setattr(cli, "_run_until", worker_that_never_ends)
    status, results = rehearse([], "--time-limit=1")
    assert (status, results["late"].status) == (1, "skipped") and "time limit" in results["late"].note


def test_after_a_hang_that_backends_family_waits_for_the_others(tmp_path):
    journal = options_in(tmp_path).journal
    plan = [
        Task("check", "hung", "triton", "a"),
        Task("check", "suspect", "triton", "a"),
        Task("op", "other backend", "mosaic_gpu", "a"),
        Task("op", "other family", "triton", "b"),
        Task("tune", "suspect", "auto", "a"),
        Task("tune", "other family", "auto", "b"),
    ]
    journal.write("plan", list(map(dataclasses.asdict, plan)))
    journal.write("hung", dataclasses.asdict(plan[0]))
    journal.add(plan[0].ended("failed", "hung"))
    assert unfinished(journal) == [plan[i] for i in (2, 3, 1, 5, 4)]


def test_a_machine_without_an_accelerator_is_told_to_rehearse(tmp_path):
    options = dataclasses.replace(options_in(tmp_path), rehearse=False)
    with jax.default_device(jax.devices("cpu")[0]):
        worker.main(options)
    assert "--rehearse" in options.journal.read("usage")[0] and not options.journal.read("plan")


def test_a_wrong_tuning_candidate_fails_its_task(tmp_path, monkeypatch):
    options = options_in(tmp_path)
    runs = dict(worker.Runner(options, []).plan())
    task = next(task for task in runs if task.kind == "tune")
    autotune = mp.autotune

    def with_a_wrong_candidate(*args):
        print("  triton warps=4: wrong result, left out", file=sys.stderr)
        return autotune(lambda: None)

    monkeypatch.setattr(mp, "autotune", with_a_wrong_candidate)
    with pytest.raises(worker.WrongResult, match="triton warps=4"):
        runs[task]()
    assert options.journal.read("tuning") == ["triton warps=4: wrong result, left out"]


@pytest.mark.slow
@pytest.mark.parametrize("listing", ["for_chip_checks", "for_chip_timings"])
def test_every_full_size_case_gets_its_kernels_on_an_h100(listing):
    """A rehearsal has other sizes, so it would not notice that a backend refuses one of these."""
    pairs = [
        (name, workload, backend)
        for name, entry in families.collect(listing, False).items()
        if not entry.missing and (workload := entry.build()).per_backend
        for backend in backends.native_backends("h100")
    ]
    assert pairs
    for name, workload, backend in pairs:
        rows = mp.explain(workload.on(backend), *workload.args, target="h100").rows
        assert backend in {row.backend for row in rows}, name
        if listing == "for_chip_checks":
            assert not [row for row in rows if "jnp" in row.backend + row.reason], name

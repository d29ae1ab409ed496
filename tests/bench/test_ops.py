"""`python -m bench ops`. Nothing here depends on how long anything takes."""

import dataclasses
import importlib.util
import json
import types

import jax
import jax.numpy as jnp
import pytest

import mp_core as mp
from bench.ops import catalogue, cli, data, report, timing, worker
from bench.ops.records import Journal, Options, Result
from mp_kernels.compat import HAS_PALLAS_TRITON

PLANTED = "tests.support.planted_cases"


def statuses(folder):
    rows = json.loads((folder / "ops.json").read_text())["rows"]
    return {f"{row['case']} {row['implementation']}": row["status"] for row in rows}


def journal_in(folder, **options):
    options = Options(str(folder), catalogue=PLANTED, rounds=2, **options)
    journal = Journal.of(options)
    journal.path.write_text("")
    return journal, options


@pytest.fixture
def bare_machine(monkeypatch):
    """A machine that has JAX and none of the optional packages."""
    find_spec = importlib.util.find_spec
    absent = ("pytest_benchmark", "matplotlib", "jmp", "tokamax", "torch")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name in absent else find_spec(name, *rest)
    )


@pytest.mark.slow
def test_a_wrong_result_or_a_crash_fails_that_measurement_alone(tmp_path, capsys):
    assert cli.main(["--catalogue", PLANTED, "--rounds", "3", "--output", str(tmp_path)]) == 1
    assert statuses(tmp_path) == {
        **dict.fromkeys(["ceiling-copy XLA", "first plain jnp", "first auto"], "ok"),
        **dict.fromkeys(["first wrong", "first nan", "first short", "first raises"], "failed"),
        "first refused": "skipped",
        "second crashes": "failed",
        **dict.fromkeys(["second plain jnp", "second auto"], "ok"),
    }
    document = json.loads((tmp_path / "ops.json").read_text())
    assert document["machine"]["versions"]["jax"] == jax.__version__
    assert document["machine"]["chip"]
    rows = {row["implementation"]: row for row in document["rows"]}
    assert "wrong result" in rows["wrong"]["note"] and not rows["wrong"]["seconds"]
    assert "exit status 134" in rows["crashes"]["note"]
    assert len(rows["auto"]["seconds"]) == len(rows["auto"]["baseline_seconds"]) == 3
    assert (tmp_path / "ops.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "ops.png").read_bytes().startswith(b"\x89PNG")
    (timed,) = json.loads((tmp_path / "pytest-benchmark.json").read_text())["benchmarks"]
    assert timed["stats"]["data"] == rows["auto"]["seconds"]


def test_missing_libraries_cost_a_note_and_not_the_run(tmp_path, bare_machine):
    journal, options = journal_in(tmp_path, keywords=("first auto",))
    worker.main(options)
    text = report.write(journal, options)
    assert statuses(tmp_path) == dict.fromkeys(["ceiling-copy XLA", "first plain jnp", "first auto"], "ok")
    for note in ("pytest-benchmark is not installed", "matplotlib is not installed"):
        assert note in text
    assert list(catalogue.notes("cpu", True)) == ["Not installed, so not timed: jmp, tokamax, torch."]


@pytest.mark.parametrize(
    ("arguments", "status", "note"),
    [
        (["-k", "first auto", "--quick", "--time-limit=1"], 1, "not begun within the time limit of 1 s"),
        (["-k", "first refused", "--quick"], 1, "backend"),
        (["-k", "first refused"], 0, "backend"),
    ],
)
def test_a_quick_run_that_skips_anything_fails(tmp_path, monkeypatch, bare_machine, arguments, status, note):
    monkeypatch.setattr(
        cli, "_measure_all", lambda options, _: worker.main(dataclasses.replace(options, started=0.0))
    )
    assert cli.main(["--catalogue", PLANTED, "--output", str(tmp_path), *arguments]) == status
    last = Journal(tmp_path / "ops-journal.jsonl").results()[-1]
    assert (last.case, last.status) == ("first", "skipped") and note in last.note


def test_keywords_that_select_nothing_list_the_cases(tmp_path):
    journal, options = journal_in(tmp_path, keywords=("third",))
    worker.main(options)
    assert "second" in journal.read("usage")[0]
    assert not journal.results()


def test_bad_arguments_are_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--rounds", "0"])
    assert "at least 1, got '0'" in capsys.readouterr().err
    (tmp_path / "file").touch()
    assert cli.main(["--output", str(tmp_path / "file")]) == 2
    assert "can't write to --output" in capsys.readouterr().err


def test_ratios_pair_neighbouring_samples_and_ceilings_take_the_tighter_limit():
    ceilings = report.Ceilings.of(
        [
            Result("copy", "XLA", "ok", kind="ceiling", bytes=100, seconds=(1,)),
            Result("gemm", "XLA", "ok", kind="ceiling", flops=1000, seconds=(1,)),
        ]
    )
    result = Result(
        "op", "auto", "ok", bytes=100, flops=2000, seconds=(1, 8, 4), baseline_seconds=(2, 16, 40)
    )
    row = report.Row.of(result, ceilings)
    assert (row.speedup, row.percent_of_ceiling) == (2, 50)
    assert report.Ceilings(100, None).percent(result) is None


def test_growth_of_compile_times_is_reported(tmp_path, bare_machine):
    journal, options = journal_in(tmp_path)
    journal.write("machine", {"chip": "test", "platform": "cpu", "versions": {"jax": "0"}})
    for layers, seconds in ((8, 2), (32, 9)):
        journal.add(
            Result(f"compile-model-{layers}-layers", "auto", "ok", kind="compile", seconds=(seconds,))
        )
    assert "model with auto: 4× the layers take 4.5× the time" in report.write(journal, options)


@pytest.mark.parametrize(
    ("busy_needed", "host_keeps_up", "seconds", "hidden", "least_calls"),
    [(200, True, 1e-4, True, 50), (16, False, 1e-4, True, 24), (10**6, True, 1e-3, False, 5)],
)
def test_the_timer_hides_dispatch_in_a_long_window_or_says_that_it_could_not(
    busy_needed, host_keeps_up, seconds, hidden, least_calls
):
    counts = []

    def attempt(calls, repeats):
        """A kernel of 100 µs, which takes 1 ms whenever the device has to wait for the host."""
        counts.append(len(calls))
        ahead = repeats >= busy_needed and (host_keeps_up or len(calls) <= 24)
        return len(calls) * (1e-4 if ahead else 1e-3), ahead

    timer = timing.QueuedTimer(attempt, [id] * 3)
    assert timer() == pytest.approx(seconds)
    assert timer.hid_dispatch == hidden and counts[-1] >= least_calls


@pytest.mark.parametrize("busy_for", [0, 1000])
@pytest.mark.parametrize("count", [4, 60])
def test_queued_timing_counts_every_call_once(monkeypatch, busy_for, count):
    """On a simulated device that takes a second for each call, whether or not the host gets ahead of it."""
    clock = types.SimpleNamespace(host=0.0, device=0.0)

    class Pending:
        def __init__(self, seconds):
            clock.host += 0.5
            self.end = clock.device = max(clock.device, clock.host) + seconds

        def is_ready(self):
            return clock.host >= self.end

        def block_until_ready(self):
            clock.host = max(clock.host, self.end)

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.host))
    monkeypatch.setattr(timing, "_busy_work", lambda _, repeats: Pending(repeats))
    seconds, ahead = timing.queued_in_jax([lambda: Pending(1)] * count, busy_for, elements=8)
    assert (seconds, ahead) == ((count, True) if busy_for else (count + 0.5, False))


def test_argument_sets_differ_and_outgrow_the_cache(monkeypatch):
    monkeypatch.setattr(data, "_cpu_cache_bytes", lambda: 10_000)
    case = types.SimpleNamespace(args=(jax.ShapeDtypeStruct((1000,), jnp.float32),), kind="op", adjust=None)
    sets = data.argument_sets(case, "cpu")
    assert len({float(x[0]) for (x,) in sets}) == len(sets) == 5


def test_cpu_times_no_kernel_backend_and_an_h100_times_its_own():
    with jax.default_device(jax.devices("cpu")[0]):
        assert catalogue.native_backends() == []
    present = {"triton": HAS_PALLAS_TRITON, "mosaic_gpu": jax.__version_info__ >= (0, 11, 2)}
    assert catalogue.native_backends("h100") == [name for name in present if present[name]]
    assert catalogue.native_backends("v5e") == ["mosaic_tpu"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "v5e"])
def test_accelerator_cases_trace_with_the_baselines_shapes(target, monkeypatch, bare_machine):
    """Without a chip, this is as far as those cases can be run."""
    backends = catalogue.native_backends(target)
    monkeypatch.setattr(catalogue, "native_backends", lambda: backends)
    cases = [case for case in catalogue.cases("gpu", quick=True) if case.kind == "op"]
    with_kernels = ("rms_norm", "add_rms_norm", "layer_norm", "linear", "unscale", "grad_stats", "train_step")
    with_kernels += tuple(f"matmul-{direction}-bf16" for direction in ("forward", "backward"))
    assert backends and cases
    for case in cases:
        expected = jax.tree.leaves(jax.eval_shape(case.baseline, *case.args))
        # Whole models, and ops without kernels of their own, run under `auto` only.
        for name in ("auto", *(backends if case.name.startswith(with_kernels) else ())):
            function = case.implementations[name]
            assert jax.tree.leaves(jax.eval_shape(function, *case.args)) == expected, case.name
            rows = mp.explain(function, *case.args, target=target).rows
            assert rows and not any("interpreted" in row.reason for row in rows)

"""The runner of `bench ops` and `bench chip`, in this process. Nothing depends on how long anything takes."""

import dataclasses
import json
import signal
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import mp_core as mp
from bench import backends, families
from bench.ops import catalogue, cli, compiler, data, files, report, supervisor, timing, worker
from bench.ops.case import Case
from bench.ops.measure import Prepared
from bench.ops.programs import Programs
from bench.ops.records import Ceilings, Options, Result, Task
from bench.workload import in_float64, shaped
from mp_kernels.compat import HAS_PALLAS_TRITON

PLANTED = "tests.support.planted_cases"

pytestmark = pytest.mark.usefixtures("bare_machine")


def options_in(folder, command="ops", **flags):
    flags = {"catalogue": PLANTED if command == "ops" else None, "rounds": 2} | flags
    options = Options(command, str(folder), **flags)
    options.journal.path.write_text("")
    return options


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command with its worker in this process. Returns the exit status and the JSON report."""
    monkeypatch.setattr(supervisor, "run", lambda options: (worker.main(options, Programs(tmp_path)), False))

    def run(command, *arguments):
        status = cli.main([f"--output={tmp_path}", "--rounds=2", *arguments], command)
        path = tmp_path / f"{command}.json"
        return status, path.exists() and json.loads(path.read_text())

    return run


def statuses(document):
    return {f"{row['case']} {row['implementation']}": row["status"] for row in document["rows"]}


def test_missing_libraries_cost_a_note_and_not_the_run(run):
    status, document = run("ops", f"--catalogue={PLANTED}", "-kfirst auto")
    assert status == 0
    assert statuses(document) == dict.fromkeys(["ceiling-copy XLA", "first plain jnp", "first auto"], "ok")
    assert [note.partition(",")[0] for note in document["notes"]] == [
        "matplotlib is not installed",
        "pytest_benchmark is not installed",
    ]


def test_a_missing_package_skips_its_cases_on_a_chip_and_the_run_passes(run):
    status, document = run("chip", "--rehearse", "-khf_gpt2")
    (row,) = (row for row in document["rows"] if row["kind"] != "ceiling")
    assert (status, row["status"]) == (0, "skipped") and "pip install '.[transformers]'" in row["note"]


def test_a_case_that_cannot_be_built_fails_alone(run, monkeypatch):
    def broken(*sizes):
        raise ImportError("planted")

    monkeypatch.setattr("bench.families.fp8.workload", broken)
    status, document = run("chip", "--rehearse", "-kfp8")
    assert (status, statuses(document)["ceiling-copy XLA"]) == (1, "ok")
    assert [row["note"] for row in document["rows"] if row["status"] == "failed"] == ["ImportError: planted"]


def test_two_cases_of_a_catalogue_cannot_share_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{PLANTED}.cases", lambda *_: [Case("twice", (), {})] * 2)
    with pytest.raises(ValueError, match=r"a name of its own.*'twice', 'twice'"):
        catalogue.Catalogue(options_in(tmp_path))


@pytest.mark.parametrize(("arguments", "status"), [(["--quick"], 1), ([], 0)])
def test_a_quick_run_in_which_a_backend_refuses_fails(run, arguments, status):
    returned, document = run("ops", f"--catalogue={PLANTED}", "-kfirst refused", *arguments)
    assert (returned, statuses(document)["first refused"]) == (status, "skipped")


def test_keywords_that_select_nothing_list_the_tasks(run, capsys):
    assert run("ops", f"--catalogue={PLANTED}", "-kthird")[0] == 2
    assert "time second auto" in capsys.readouterr().err


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="this machine has an accelerator")
def test_a_machine_without_an_accelerator_is_told_to_rehearse(run, capsys):
    assert run("chip")[0] == 2 and "--rehearse" in capsys.readouterr().err


def test_checks_come_first_then_whole_models_then_ops_and_tuning_last(tmp_path):
    tasks = catalogue.Catalogue(options_in(tmp_path, "chip", rehearse=True)).tasks()
    stages = [t.kind if t.kind != "op" else t.family for t in tasks if t.family != "hugging_face"]
    expected = [
        "check",
        "ceiling",
        "transformer",
        "whole_model",
        "norm",
        "matmul",
        "experts",
        "optimizer",
        "fp8",
        "tune",
    ]
    assert sorted(stages, key=expected.index) == stages and set(stages) == set(expected)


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
    journal.write("plan", plan)
    journal.write("hung", plan[0])
    journal.write("result", plan[0].ended("failed", "hung"))
    with journal.path.open("a") as file:
        file.write('["result", {"case": "a line that is still being writ')
    assert journal.unfinished() == [plan[i] for i in (2, 3, 1, 5, 4)]


def test_a_wrong_tuning_candidate_fails_its_task(tmp_path, monkeypatch):
    options, autotune = options_in(tmp_path), mp.autotune

    def with_a_wrong_candidate(*args):
        print("  triton warps=4: wrong result, left out", file=sys.stderr)
        return autotune(lambda: None)

    monkeypatch.setattr(mp, "autotune", with_a_wrong_candidate)
    result = worker.Worker(options, Programs(tmp_path)).outcome(Task("tune", "first", "auto"))
    assert result.status == "failed" and "triton warps=4" in result.note
    assert options.journal.read("tuning") == ["triton warps=4: wrong result, left out"]


# Compiling ahead


# The runner's processes have no such cache. A CPU program that came from it can't be serialized again.
@pytest.mark.usefixtures("no_persistent_cache")
def test_the_worker_compiles_only_what_the_compilers_could_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "default")  # which the compiler's `main` changes
    options, programs = options_in(tmp_path, keywords=["first auto", "first raises"]), Programs(tmp_path)
    worker.Worker(options, programs, compilers=[0]).plan()
    compiler.main(options, programs, number=0)
    compiled_here, compile_it = [], Programs._compile
    monkeypatch.setattr(
        Programs, "_compile", lambda *args: compiled_here.append(args[2]) or compile_it(*args)
    )
    worker.main(options, programs)
    assert compiled_here == ["raises"]
    notes = {result.implementation: (result.status, result.note) for result in options.journal.results()}
    assert notes == {
        "XLA": ("ok", ""),
        "raises": ("failed", "RuntimeError: planted"),
        "auto": ("ok", "ran jnp"),
    }


@pytest.mark.usefixtures("no_persistent_cache")
def test_a_reference_that_was_compiled_ahead_still_runs_in_float64(tmp_path):
    def lost_in_f32(x):
        return jax.lax.optimization_barrier(x + 2.0**30) - 2.0**30

    case = Case(
        "x", (shaped("f32", 8),), {"same": lambda x: x}, None, in_float64(lost_in_f32), tolerance=1e-5
    )
    programs = Programs(tmp_path)
    programs.compile_ahead(case, "(reference)")
    assert Prepared(case, programs, timing.one_call).measure("same", 0).status == "ok"


def test_compilers_are_suspended_for_every_sample_and_for_nothing_else(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(worker.os, "kill", lambda process, number: events.append((process, number)))
    runner = worker.Worker(options_in(tmp_path), Programs(tmp_path), compilers=[123])
    runner.timer = lambda call: events.append("sample") or timing.Sample(1.0)
    assert runner.outcome(Task("op", "first", "wrong")).status == "failed" and not events
    assert runner.outcome(Task("op", "first", "auto")).status == "ok"
    assert events == [(123, signal.SIGSTOP), *["sample"] * 5, (123, signal.SIGCONT)]


# Timing on a chip


@pytest.fixture
def launches(monkeypatch):
    """JAX's own CUPTI profiler, made to report this list's (name, milliseconds) as each call's kernels."""
    from jax.experimental.mosaic.gpu import profiler

    recorded = []
    extension = types.SimpleNamespace(_cupti_init=lambda: None, _cupti_get_timings=lambda _: list(recorded))
    monkeypatch.setattr(profiler, "mosaic_gpu_lib", types.SimpleNamespace(_mosaic_gpu_ext=extension))
    return recorded


def test_cupti_times_a_step_that_donates_its_state_and_the_report_has_its_ten_slowest_kernels(
    tmp_path, launches
):
    def step(state, x):
        return (state + x,)

    launches += [(f"fusion_{number}", number) for number in range(12)] + [("gemm", 17)] * 2
    case = Case("model", (shaped("f32", 8),) * 2, {"ours": step}, step, state_args=1, whole_model=True)
    result = Prepared(case, Programs(tmp_path), timing.cupti).measure("ours", 3)
    assert result.seconds == result.baseline_seconds == pytest.approx([0.1] * 3)
    assert [name for name, *_ in result.kernels] == ["gemm", *(f"fusion_{n}" for n in range(11, 2, -1))]
    assert "by the wall clock" in result.note
    options = options_in(tmp_path)
    machine = {"chip": "test", "platform": "gpu", "versions": {}, "backends": [], "timer": "cupti"}
    for event, value in {"machine": machine, "plan": [Task("op", "model", "ours")], "result": result}.items():
        options.journal.write(event, value)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in files.write(options).splitlines()]
    for variant in ("ours", "plain jnp"):
        assert [f"model, {variant}", "34 ms", "34%", "2", "gemm"] in lines


def test_a_call_in_which_cupti_sees_no_kernel_has_no_time(launches):
    with pytest.raises(RuntimeError, match="recorded no kernel"):
        timing.cupti(lambda: None)


def test_the_wall_clock_divides_by_the_calls_that_it_made(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)

    def call():
        clock.now += 0.001

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    assert timing.many_calls(call).seconds == pytest.approx(0.001) and clock.now > 0.02


@pytest.mark.parametrize(
    ("on_chip", "ours", "baseline", "note"),
    [
        (True, 0.6, 1, ""),
        (True, 0.4, 1, "auto ran at 2.5 times the ceiling"),
        (True, 1, 0.25, "plain jnp ran at 4.0 times the ceiling"),
        (False, 0.1, 1, ""),  # A CPU's caches are much faster than its memory.
    ],
)
def test_on_a_chip_twice_the_ceiling_fails_the_task(tmp_path, on_chip, ours, baseline, note):
    runner = worker.Worker(options_in(tmp_path), Programs(tmp_path))
    task, seconds = Task("op", "first", "auto"), iter([ours, baseline] * 3)
    ceiling = Result(
        "copy", "XLA", "ok", kind="ceiling", bytes=runner.catalogue.case(task).bytes, seconds=[1]
    )
    runner.journal.write("result", ceiling)
    runner.on_chip, runner.timer = on_chip, lambda call: timing.Sample(next(seconds))
    result = runner.outcome(task)
    assert result.status == ("failed" if note else "ok") and note in result.note


# Reports and arguments


def test_ratios_pair_neighbouring_samples_and_ceilings_take_the_tighter_limit():
    ceilings = Ceilings.of(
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
    assert Ceilings(100, None).percent(result, result.seconds) is None


def test_growth_of_compile_times_is_reported(tmp_path):
    options = options_in(tmp_path)
    times = {
        Task("compile", f"compile-model-{n}-layers", "auto"): seconds for n, seconds in ((8, 2), (32, 9))
    }
    options.journal.write("machine", {"chip": "test", "versions": {}, "backends": [], "timer": "one_call"})
    options.journal.write("plan", list(times))
    for task, seconds in times.items():
        options.journal.write("result", task.ended("ok", seconds=[seconds]))
    assert "model with auto: 4× the layers take 4.5× the time" in files.write(options)


def test_argument_sets_differ_and_outgrow_the_cache(monkeypatch):
    monkeypatch.setattr(data, "_cpu_cache_bytes", lambda: 10_000)
    sets = data.argument_sets(Case("x", (shaped("f32", 1000),), {}), "cpu")
    assert len({float(x[0]) for (x,) in sets}) == len(sets) == 5


@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [("llama_step-bf16-width128-2-layers", 4096), ("cross_entropy-both-bf16-4096x128x16384", 16384)],
)
def test_token_ids_come_from_the_whole_vocabulary(name, vocabulary):
    case = catalogue.as_case(name, families.collect("for_ops", "cpu", True)[name].build(), [])
    only_ids = dataclasses.replace(case, args=case.args[-1:], adjust=None, kind="check")
    ((ids,),) = data.argument_sets(only_ids, "cpu")
    assert ids.dtype == jnp.int32 and 0.95 * vocabulary < ids.max() < vocabulary


# The cases at full size


def test_cpu_times_no_kernel_backend_and_an_h100_times_its_own():
    with jax.default_device(jax.devices("cpu")[0]):
        assert backends.native_backends() == []
    present = {"triton": HAS_PALLAS_TRITON, "mosaic_gpu": jax.__version_info__ >= (0, 11, 2)}
    assert backends.native_backends("h100") == [name for name in present if present[name]]
    assert backends.native_backends("v5e") == ["mosaic_tpu"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "v5e"])
def test_accelerator_cases_trace_with_the_baselines_shapes(target):
    """Without a chip, this is as far as those cases can be run."""
    kernels = backends.native_backends(target)
    entries = families.collect("for_ops", "gpu", True)
    cases = [
        catalogue.as_case(name, entry.build(), kernels, interpret=True) for name, entry in entries.items()
    ]
    with_kernels = ("rms_norm", "add_rms_norm", "layer_norm", "linear", "unscale", "grad_stats", "train_step")
    with_kernels += tuple(f"matmul-{direction}-bf16" for direction in ("forward", "backward"))
    assert kernels and cases
    for case in [case for case in cases if case.kind == "op"]:
        expected = jax.tree.leaves(jax.eval_shape(case.baseline, *case.args))
        # Whole models, and ops without kernels of their own, run under `auto` only.
        for name in ("auto", *(kernels if case.name.startswith(with_kernels) else ())):
            assert name in case.implementations
            function = entries[case.name].build().on(name)
            assert jax.tree.leaves(jax.eval_shape(function, *case.args)) == expected, case.name
            rows = mp.explain(function, *case.args, target=target).rows
            assert rows and not any("interpreted" in row.reason for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("listing", ["for_chip_checks", "for_chip_timings"])
def test_every_full_size_case_gets_its_kernels_on_an_h100(listing):
    """A rehearsal has other sizes, so it would not notice that a backend refuses one of these."""
    pairs = [
        (name, workload, backend)
        for name, entry in families.collect(listing, False).items()
        if not entry.missing and (workload := entry.build())
        for backend in (backends.native_backends("h100") if workload.per_backend else workload.backends)
    ]
    assert pairs
    for name, workload, backend in pairs:
        rows = mp.explain(workload.on(backend), *workload.args, target="h100").rows
        assert backend in {row.backend for row in rows}, name
        if listing == "for_chip_checks":
            assert not [row for row in rows if "jnp" in row.backend + row.reason], name

"""The training job in this process."""

import contextlib
import dataclasses
import functools
import io
import re
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import mp_core as mp
import mp_core.optax as mpo
from bench import model
from bench.train import checkpoint, cli, data, devices, job, options, plot
from tests.support.training import TINY_JOB, assert_trees_close, bits

TEXT = data.load_text(None, 1)


@pytest.fixture
def quick_compiles():
    """Halves the time to compile, which is most of a tiny run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def train(capsys, *arguments):
    status = cli.main([*map(str, arguments)])
    return status, *capsys.readouterr()


def assert_ran_on(backend, output):
    explained = dict(re.findall(r"\d+ x (\w+) +(\w+)", output))
    for op in ("matmul", "linear", "rms_norm", "add_rms_norm"):
        assert explained[op] == explained[f"{op}_bwd"] == explained["grad_stats"] == backend


def final_losses(output):
    """Ours, the f32 run's, and the unigram entropy."""
    return [float(loss) for loss in re.findall(r"^  (\d+\.\d{4})  ", output, re.MULTILINE)]


def tiny_trainer(*arguments):
    return job.build_trainer(options.parser().parse_args([*TINY_JOB, *arguments]), None)[0]


@pytest.mark.usefixtures("quick_compiles")
def test_a_tiny_run_through_the_kernels_learns_and_reports(capsys, tmp_path):
    picture = tmp_path / "new" / "loss.png"
    status, output, progress = train(
        capsys, *TINY_JOB, "--steps=60", "--learning-rate=0.02", "--plot", picture
    )
    ours, reference, entropy = final_losses(output)
    assert status == 0
    assert ours < entropy
    assert ours == pytest.approx(reference, rel=0.02)
    assert ("kernels are interpreted here" in output) == (jax.default_backend() == "cpu")
    assert re.search(r"60/60 .*loss \d.*scale \d.*skipped \d", progress)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert_ran_on(job.choose_backend(None, jax.default_backend())[0], output)


@functools.cache
def full_run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(arguments) == 0
    return output.getvalue()


@pytest.mark.slow
@pytest.mark.xdist_group("full_runs")
@pytest.mark.parametrize(
    ("backend", "dtype"), [("jnp", "f16"), ("triton", "f16"), ("triton", "bf16"), ("mosaic_tpu", "bf16")]
)
def test_the_full_run_beats_unigrams_and_matches_f32(backend, dtype):
    # The f32 run is the same for all, so only one of them makes it.
    _, reference, entropy = final_losses(full_run("--backend=jnp", "--policy=c=f16"))
    shortcut = [] if backend == "jnp" else ["--no-reference"]
    output = full_run(f"--backend={backend}", f"--policy=c={dtype}", *shortcut)
    print(output)
    ours = final_losses(output)[0]
    assert ours < entropy
    assert ours == pytest.approx(reference, rel=0.02)
    assert_ran_on(backend, output)


# Powers of two change no f32 rounding. In f16 they move the subnormals, so there the scale is held.
@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    "arguments", ["--policy=f32 --loss-scale=dynamic", "--policy=c=f16 --loss-scale=1024"]
)
def test_planted_overflows_end_on_the_parameters_of_a_run_without_those_batches(arguments):
    trainer, bad_steps = tiny_trainer("--backend=jnp", *arguments.split()), (1, 4, 5)

    def run(state, steps):
        for step in steps:
            tokens = data.batch_at(TEXT, 0, step, batch=4, length=16)
            state, _ = trainer.step(state, *trainer.inputs(tokens, overflow=step in bad_steps))
        return state

    with trainer.active():
        first = trainer.init(0)
        planted = run(jax.tree.map(jax.numpy.copy, first), range(1, 9))
        clean = run(first, [step for step in range(1, 9) if step not in bad_steps])
    assert (mpo.stats(planted).skipped, mpo.stats(clean).skipped) == (3, 0)
    assert bits(planted["params"]) == bits(clean["params"])


@pytest.mark.usefixtures("quick_compiles")
def test_the_fused_and_the_plain_model_compute_the_same():
    config = model.Config(width=16, layers=2, heads=2, hidden=24)
    shapes = jax.eval_shape(lambda: model.init_params(jax.random.key(0), config))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)
    tokens = data.batch_at(TEXT, 0, 1, batch=2, length=8)
    differentiate = jax.jit(jax.value_and_grad(model.loss, argnums=2), static_argnums=(0, 1))
    with jax.default_matmul_precision("highest"):
        fused = differentiate(model.fused_ops("f32"), config, params, tokens)
        plain = differentiate(model.plain_ops("f32"), config, params, tokens)
    assert_trees_close(fused, plain, rtol=1e-4, atol=1e-6)


def test_a_block_does_not_see_the_future():
    config = model.Config(width=8, layers=1, heads=2, hidden=8)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: model.init_block(jax.random.key(0), config))
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)
    x = np.tile(rng.normal(size=(1, 6, 8)).astype(np.float32), (2, 1, 1))
    x[1, 3] += 1
    y = np.asarray(jax.jit(lambda x: sum(model.block(model.plain_ops("f32"), config, params, x, None)))(x))
    assert np.isclose(y[0], y[1], atol=1e-5).all(axis=-1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("platform", "named", "backend", "interpret", "policy"),
    [
        ("cpu", None, "triton", True, "c=f16"),
        ("gpu", None, "triton", False, "c=f16"),
        ("tpu", None, "mosaic_tpu", False, "c=bf16"),
        ("gpu", "mosaic_tpu", "mosaic_tpu", True, "c=bf16"),
        ("cpu", "auto", "auto", False, "c=f16"),
    ],
)
def test_the_defaults_follow_the_device(monkeypatch, platform, named, backend, interpret, policy):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    trainer = tiny_trainer(*([f"--backend={named}"] if named else []))
    assert job.choose_backend(named, platform) == (backend, interpret)
    assert trainer.policy == mp.get_policy(policy)
    assert isinstance(trainer.loss_scale, mp.DynamicLossScale if policy == "c=f16" else mp.NoOpLossScale)


@pytest.mark.parametrize(("host", "bound"), [("127.0.0.1", "127.0.0.1:9911"), ("node0.invalid", None)])
def test_only_a_loopback_coordinator_is_kept_off_the_network(host, bound):
    with mock.patch.object(jax.distributed, "initialize") as initialize:
        devices.join(f"{host}:9911", 2, 1)
    initialize.assert_called_once_with(
        f"{host}:9911", 2, 1, cluster_detection_method="deactivate", coordinator_bind_address=bound
    )


def test_distributed_without_a_cluster_names_the_way_out(capsys):
    no_cluster = ValueError("coordinator_address should be defined.")
    with mock.patch.object(jax.distributed, "initialize", side_effect=no_cluster):
        status, _, errors = train(capsys, "--distributed")
    assert (status, "Use --coordinator" in errors) == (2, True)


def test_entropy_and_batches():
    text = np.frombuffer(b"aabc", np.uint8)
    assert data.unigram_entropy(text) == pytest.approx(1.5 * np.log(2))
    assert {bytes(row.tolist()) for row in data.batch_at(text, 0, 1, batch=32, length=2)} == {b"aab", b"abc"}


def test_the_plot_marks_the_skipped_steps():
    history = checkpoint.History([5.0, 4.0, 3.0], [8.0, 4.0, 4.0], [False, True, False])
    loss_axes, scale_axes = plot.draw("run", history, None, 3.2).axes
    assert loss_axes.lines[0].get_ydata().tolist() == history.losses
    assert scale_axes.lines[1].get_xydata().tolist() == [[2, 4]]


@pytest.fixture
def saved(tmp_path):
    state = jax.device_put(
        {"half": np.arange(6).reshape(2, 3).astype(jax.numpy.bfloat16), "count": np.int32(3)}
    )
    store = checkpoint.Checkpoint(tmp_path, {"width": 8})
    store.save(state, checkpoint.History([np.inf], [2.0], [True]))
    return store, state


def test_a_checkpoint_keeps_every_bit(saved):
    store, state = saved
    restored, history = store.restore(jax.tree.map(jax.numpy.zeros_like, state))
    assert (bits(restored), history) == (bits(state), checkpoint.History([np.inf], [2.0], [True]))


def test_a_failed_save_leaves_the_last_checkpoint(saved, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError("No space left on device")

    store, state = saved
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(options.UsageError, match="No space left"):
        store.save(state, checkpoint.History())
    assert store.restore(state)[1].skips == [True]
    assert list(store.folder.iterdir()) == [store.path]


def test_a_checkpoint_of_another_run_is_refused(saved):
    store, state = saved
    with pytest.raises(options.UsageError, match="width was 8 and is now 16"):
        dataclasses.replace(store, settings={"width": 16}).restore(state)


@pytest.mark.parametrize("kept", [0, 100, -30])
def test_a_damaged_checkpoint_is_refused_and_kept(saved, kept):
    store, state = saved
    damaged = store.path.read_bytes()[:kept]
    store.path.write_bytes(damaged)
    with pytest.raises(options.UsageError, match="is damaged"):
        store.restore(state)
    assert store.path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--policy=c=int8", "Unknown dtype 'int8'"),
        ("--policy=", "is empty"),
        ("--text={folder}/none.txt", "can't read the text"),
        ("--text={folder}/short.txt", "the text has 5 bytes"),
        ("--width=30", "got width 30 and 2 heads"),
        ("--mesh=data=3", "--batch 4 must be a multiple of the mesh's data=3"),
        ("--mesh=model=4", "--heads 2 must be a multiple of the mesh's model=4"),
        ("--mesh=data=4096", "is for 4096 devices"),
        ("--plot={folder}/loss.txt", "--plot must be a file that ends in"),
        ("--checkpoint={folder}/short.txt", "--checkpoint: can't write in"),
        ("--processes=2", "all of --coordinator, --processes and --process-id"),
        ("--loss-scale=1e60", "--loss-scale must be between"),
        ("--backend=mosaic_tpu --policy=c=f16", "has no float16"),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_mistakes_end_with_one_clear_line(capsys, tmp_path, arguments, message):
    (tmp_path / "short.txt").write_text("short")
    status, _, errors = train(
        capsys, *TINY_JOB, *[part.format(folder=tmp_path) for part in arguments.split()]
    )
    assert status == 2
    assert message in errors


@pytest.mark.parametrize(
    "argument",
    ["--steps=0", "--seed=-1", "--learning-rate=nan", "--loss-scale=on", "--mesh=x=2", "--coordinator=9911"],
)
def test_malformed_options_are_refused(capsys, argument):
    with pytest.raises(SystemExit):
        cli.main([argument])
    option, value = argument.split("=", 1)
    assert re.search(f"argument {option}: .*'{value}'", capsys.readouterr().err)


@pytest.mark.parametrize(("package", "extra"), [("tqdm", "train"), ("matplotlib", "bench")])
def test_a_missing_package_names_its_extra(capsys, monkeypatch, tmp_path, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, errors = train(capsys, "--plot", tmp_path / "loss.png")
    assert (status, f"pip install '.[{extra}]'" in errors) == (2, True)

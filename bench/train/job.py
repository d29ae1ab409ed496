"""The job from start to end: set up, train, train again in f32, and report."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import hashlib
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import mp_core as mp
import mp_core.optax as mpo
from bench import model
from bench.train import data, devices
from bench.train.checkpoint import Checkpoint, History
from bench.train.options import UsageError
from bench.train.trainer import State, Trainer

_KERNEL_PLATFORMS = {"triton": "gpu", "mosaic_gpu": "gpu", "mosaic_tpu": "tpu"}
# One batch's loss is too noisy to judge a run by.
_FINAL_STEPS = 10


def run(args: argparse.Namespace) -> int:
    """The exit status: 1 if the run ends on a step that overflowed at the scale's floor, else 0."""
    text = data.load_text(args.text, args.length)
    _prepare_outputs(args)
    mesh = devices.start(args)
    trainer, backend = build_trainer(args, mesh)
    entropy = data.unigram_entropy(text)
    label = f"{trainer.policy} on {backend}"
    print(f"Text: {args.text or 'pydoc_data'}, {text.size:,} bytes, unigram entropy {entropy:.4f} nats")

    settings = _settings(args, trainer, text)
    checkpoint = Checkpoint(args.checkpoint, settings) if args.checkpoint else None
    with trainer.active():
        state, history = trainer.init(args.seed), History()
        if checkpoint:
            state, history = checkpoint.restore(state)
    if history.losses:
        print(f"Resuming from {args.checkpoint} after step {len(history.losses)}")
    if len(history.losses) > args.steps:
        raise UsageError(f"--steps is {args.steps}, but the checkpoint is at step {len(history.losses)}.")
    schedule = (args.steps, len(history.losses), args.no_reference, checkpoint and args.checkpoint_every)
    devices.require_agreement((settings, backend, args.mesh, schedule))

    with trainer.active(), _refusals_as_usage_errors():
        _describe(args, trainer, backend, state, text)
        state = _train(args, trainer, text, state, history, backend, checkpoint)
        stats, fingerprint = mpo.stats(state), _digest(jax.tree.leaves(devices.to_host(state)))
    # Frees the device's memory for the f32 run.
    del state
    reference = None if args.no_reference else _train_reference(args, trainer, text)

    _report(label, history, reference, entropy, stats)
    print(f"State fingerprint: {fingerprint}")
    if args.plot and jax.process_index() == 0:
        from bench.train import plot

        plot.draw(label, history, reference, entropy).savefig(args.plot)
        print(f"Plot: {args.plot}")
    return int(stats.stuck)


def choose_backend(named: str | None, platform: str) -> tuple[str, bool]:
    """The backend, and whether its kernels have to be interpreted on this platform."""
    backend = named or ("mosaic_tpu" if platform == "tpu" else "triton")
    return backend, _KERNEL_PLATFORMS.get(backend, platform) != platform


def build_trainer(args: argparse.Namespace, mesh: jax.sharding.Mesh | None) -> tuple[Trainer, str]:
    platform = jax.default_backend()
    backend, interpret = choose_backend(args.backend, platform)
    default_policy = "c=bf16" if platform == "tpu" or backend == "mosaic_tpu" else "c=f16"
    try:
        policy = mp.get_policy(default_policy if args.policy is None else args.policy)
        config = model.Config(args.width, args.layers, args.heads, args.hidden or 2 * args.width)
        loss_scale = _loss_scale(args.loss_scale, policy)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if mesh:
        splits = {"batch": "data", "heads": "model", "hidden": "model"}
        for name, size in {"batch": args.batch, "heads": config.heads, "hidden": config.hidden}.items():
            if size % (ways := mesh.shape[splits[name]]):
                raise UsageError(f"--{name} {size} must be a multiple of the mesh's {splits[name]}={ways}.")
    # A backend that the user names must run; the default one may leave an op to XLA.
    ops = model.fused_ops(policy, args.backend, interpret if args.backend else None)
    scope = functools.partial(mp.use_backend, backend, interpret=interpret)
    return Trainer(config, policy, ops, loss_scale, args.learning_rate, mesh, scope), backend


def _loss_scale(choice: str | float | None, policy: mp.Policy) -> mp.LossScale:
    has_f16 = jnp.float16 in dataclasses.astuple(policy)
    if choice == "dynamic" or (choice is None and has_f16):
        # As NumPy arrays: the processes of a job can't share an array that lives on one's device.
        return jax.device_get(mp.DynamicLossScale())
    if choice in ("none", None):
        return mp.NoOpLossScale()
    if not 2.0**-64 <= float(choice) <= 2.0**64:
        raise ValueError(f"--loss-scale must be between 2**-64 and 2**64, got {choice}.")
    return mp.StaticLossScale(choice)


def _settings(args: argparse.Namespace, trainer: Trainer, text: np.ndarray) -> dict[str, Any]:
    """What defines a run. The backend and the mesh are not among it: they change only the rounding."""
    scale = trainer.loss_scale
    return {
        **vars(trainer.config),
        **{name: getattr(args, name) for name in ("batch", "length", "learning_rate", "seed")},
        "policy": str(trainer.policy),
        "loss_scale": "dynamic" if isinstance(scale, mp.DynamicLossScale) else repr(scale),
        "text": _digest([text]),
    }


def _prepare_outputs(args: argparse.Namespace) -> None:
    """Finds out now, and not after training, whether the results can be written."""
    if args.plot:
        from bench.train import plot

        plot.check_format(args.plot)
    folders: dict[str, pathlib.Path] = {
        "--checkpoint": args.checkpoint,
        "--plot": args.plot and args.plot.parent,
    }
    for option, folder in folders.items():
        if folder:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise UsageError(f"{option}: can't write in {folder}: {error}.") from error


@contextlib.contextmanager
def _refusals_as_usage_errors() -> Iterator[None]:
    try:
        yield
    except mp.UnsupportedError as error:
        raise UsageError(str(error)) from error


def _describe(
    args: argparse.Namespace, trainer: Trainer, backend: str, state: State, text: np.ndarray
) -> None:
    device, mesh = jax.local_devices()[0], trainer.mesh
    weights = sum(leaf.size for leaf in jax.tree.leaves(state["params"]))
    layout = f", mesh {dict(mesh.shape)} over {jax.process_count()} process(es)" if mesh else ""
    print(f"Model: {weights:,} parameters, policy {trainer.policy}, {type(trainer.loss_scale).__name__}")
    print(f"Device: {device.device_kind}{layout}")
    if choose_backend(backend, device.platform)[1]:
        print(f"The {backend} kernels are interpreted here. That shows their results, and not their speed.")

    tokens = data.batch_at(text, args.seed, 1, args.batch, args.length)
    rows = mp.explain(trainer.step, state, *trainer.inputs(tokens)).rows
    print("What mp.explain says of one step:")
    for (op, chosen, reason), count in collections.Counter((r.op, r.backend, r.reason) for r in rows).items():
        print(f"  {count:>4} x {op:<24}{chosen:<12}{reason}", flush=True)


def _train(
    args: argparse.Namespace,
    trainer: Trainer,
    text: np.ndarray,
    state: State,
    history: History,
    title: str,
    checkpoint: Checkpoint | None = None,
) -> State:
    """Takes the steps that `history` lacks, and adds them to it."""
    done = len(history.losses)
    with tqdm(
        desc=title, total=args.steps, initial=done, unit="step", disable=jax.process_index() != 0
    ) as bar:
        for step in range(done + 1, args.steps + 1):
            tokens = data.batch_at(text, args.seed, step, args.batch, args.length)
            state, loss = trainer.step(state, *trainer.inputs(tokens, overflow=step in args.overflow_at))
            stats = mpo.stats(state)
            history.losses.append(float(loss))
            history.scales.append(stats.scale)
            history.skips.append(stats.consecutive_skips > 0)
            bar.set_postfix_str(
                f"loss {float(loss):.3f}, scale {stats.scale:g}, skipped {stats.skipped}", refresh=False
            )
            bar.update()
            if checkpoint and (step % args.checkpoint_every == 0 or step == args.steps):
                checkpoint.save(state, history)
    return state


def _train_reference(args: argparse.Namespace, trainer: Trainer, text: np.ndarray) -> History:
    """The same seed and batches in f32, with none of our ops in the model."""

    # By default, GPUs and TPUs multiply f32 operands at a lower precision.
    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        with mp.use_backend("jnp"), jax.default_matmul_precision("highest"):
            yield

    f32 = mp.get_policy("f32")
    reference = dataclasses.replace(
        trainer, policy=f32, ops=model.plain_ops(f32), loss_scale=mp.NoOpLossScale(), scope=scope
    )
    history = History()
    with reference.active():
        _train(args, reference, text, reference.init(args.seed), history, "f32")
    return history


def _report(
    label: str, history: History, reference: History | None, entropy: float, stats: mpo.Stats
) -> None:
    final = np.mean(history.losses[-_FINAL_STEPS:])
    print(f"Loss in nats a byte, the mean of the last {min(_FINAL_STEPS, len(history.losses))} steps:")
    print(f"  {final:.4f}  {label}")
    if reference is not None:
        exact = np.mean(reference.losses[-_FINAL_STEPS:])
        print(f"  {exact:.4f}  f32, plain jnp, same seed (difference {(final - exact) / exact:+.2%})")
    print(f"  {entropy:.4f}  unigram entropy of the text")
    print(f"Loss scale {stats.scale:g}; skipped {stats.skipped} of {len(history.losses)} steps")
    if stats.stuck:
        leaves = ", ".join(stats.nonfinite_paths[:5]) + (", ..." if stats.nonfinite_paths[5:] else "")
        print(f"Stuck: the last step overflowed at the lowest scale, in {leaves}. See docs/training.md.")


def _digest(arrays: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]

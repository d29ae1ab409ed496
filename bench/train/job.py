"""The whole job: set up, train, train again in f32, and report."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import hashlib
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import mp_core as mp
import mp_core.optax as mpo
from bench import backends, model
from bench.train import data, devices
from bench.train.checkpoint import Checkpoint, History, saved_settings
from bench.train.options import UsageError
from bench.train.trainer import State, Trainer
from mp_core.scope import Backend

# One batch's loss is too noisy to judge a run by.
_FINAL_STEPS = 10


def run(args: argparse.Namespace) -> int:
    """Returns the exit status: 1 if the final loss is not finite or the loss scale is stuck, else 0."""
    text = data.load_text(args.text, args.length)
    _prepare_outputs(args)
    mesh = devices.start(args)
    trainer, backend = build_trainer(args, mesh)
    entropy = data.unigram_entropy(text)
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
        _describe_setup(trainer, state)
        ran_on = _describe_backends(args, trainer, backend, state, text)
        state = _train(args, trainer, text, state, history, ran_on, checkpoint)
        stats, fingerprint = mpo.stats(state), _digest(jax.tree.leaves(devices.to_host(state)))
    # Frees the device's memory for the f32 run.
    del state
    reference = None if args.no_reference else _train_reference(args, trainer, text)

    label = f"{trainer.policy} on {ran_on}"
    _report(label, history, reference, entropy, stats)
    print(f"State fingerprint: {fingerprint}")
    if args.plot and jax.process_index() == 0:
        from bench.train import plot

        plot.draw(label, history, reference, entropy).savefig(args.plot)
        print(f"Plot: {args.plot}")
    if not all(np.isfinite(_final_loss(each)) for each in (history, reference) if each is not None):
        print("The run failed: its final loss is not finite. Try a lower --learning-rate.", file=sys.stderr)
        return 1
    return int(stats.stuck)


def choose_backend(named: str | None, target: str | None = None) -> tuple[str, bool]:
    """Returns the backend, and whether `target` (by default, this device) has to interpret its kernels."""
    if named is not None and named not in backends.KERNEL_BACKENDS:
        return named, False
    native = backends.native_backends(target)
    backend = named or (native[0] if native else backends.quickest_interpreted_backend())
    interpret = backend not in native
    if reason := backends.refusal(backend, interpret=interpret, target=target):
        raise UsageError(f"--backend {reason}. Leave out --backend to use one that this JAX has.")
    return backend, interpret


def _choose_policy(args: argparse.Namespace, backend: str, saved: dict[str, Any]) -> str:
    if args.policy is not None:
        return args.policy
    # The default depends on the JAX version and the device, and a run must survive a change of either.
    if "policy" in saved:
        return saved["policy"]
    return "c=bf16" if jax.default_backend() == "tpu" or backend == "mosaic_tpu" else "c=f16"


def _choose_storage(args: argparse.Namespace, policy: mp.Policy, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the trainer's `rounding` and `state_dtype`."""
    is_half = np.dtype(policy.param_dtype).itemsize < 4
    if args.rounding in ("stochastic", "kahan") and not (is_half or args.state_dtype == "bf16"):
        raise UsageError(
            f"--rounding {args.rounding} needs half-precision parameters, but the policy is {policy}. "
            "Add --policy bf16."
        )
    default = "stochastic" if is_half or args.state_dtype == "bf16" else "nearest"
    rounding = args.rounding or saved.get("rounding", default)
    if rounding != "nearest":
        return {"rounding": rounding, "state_dtype": args.state_dtype or saved.get("state_dtype") or "bf16"}
    if args.state_dtype == "bf16" or (args.state_dtype and is_half):
        raise UsageError(
            f"--state-dtype {args.state_dtype} needs stochastic or kahan rounding, but this run rounds to "
            "nearest. Leave it out."
        )
    return {"rounding": rounding, "state_dtype": None}


def build_trainer(args: argparse.Namespace, mesh: jax.sharding.Mesh | None) -> tuple[Trainer, str]:
    """Returns the trainer, and the backend that it asks for."""
    backend, interpret = choose_backend(args.backend)
    saved = saved_settings(args.checkpoint)
    try:
        policy = mp.get_policy(_choose_policy(args, backend, saved))
        config = model.Config(args.width, args.layers, args.heads, args.hidden or 2 * args.width)
        loss_scale = _loss_scale(args.loss_scale, policy)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if mesh:
        splits = {"batch": "data", "heads": "model", "hidden": "model"}
        for name, size in {"batch": args.batch, "heads": config.heads, "hidden": config.hidden}.items():
            if size % (ways := mesh.shape[splits[name]]):
                raise UsageError(f"--{name} {size} must be a multiple of the mesh's {splits[name]}={ways}.")
    # A backend that the user names must run every op. The default one may fall back to jnp.
    ops = model.fused_ops(policy, args.backend, interpret if args.backend else None)
    scope = functools.partial(mp.use_backend, cast(Backend, backend), interpret=interpret)
    storage = _choose_storage(args, policy, saved)
    return Trainer(config, policy, ops, loss_scale, args.learning_rate, mesh, scope, **storage), backend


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
    """What a resumed run must share with the saved one. The backend and mesh change only the rounding."""
    scale = trainer.loss_scale
    return {
        **vars(trainer.config),
        **{name: getattr(args, name) for name in ("batch", "length", "learning_rate", "seed")},
        "policy": str(trainer.policy),
        "rounding": trainer.rounding,
        "state_dtype": trainer.state_dtype,
        "loss_scale": "dynamic" if isinstance(scale, mp.DynamicLossScale) else repr(scale),
        "text": _digest([text]),
    }


def _prepare_outputs(args: argparse.Namespace) -> None:
    """Checks before training that the results can be written."""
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


def _describe_setup(trainer: Trainer, state: State) -> None:
    device, mesh = jax.local_devices()[0], trainer.mesh
    weights = sum(leaf.size for leaf in jax.tree.leaves(state["params"]))
    layout = f", mesh {dict(mesh.shape)} over {jax.process_count()} process(es)" if mesh else ""
    print(f"Model: {weights:,} parameters, policy {trainer.policy}, {type(trainer.loss_scale).__name__}")
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves((state["params"], state["optimizer"].inner_state)))
    print(
        f"Weights and optimizer state: {stored / weights:.1f} bytes a parameter, {trainer.rounding} rounding"
    )
    print(f"Device: {device.device_kind}{layout}")


def _describe_backends(
    args: argparse.Namespace, trainer: Trainer, requested: str, state: State, text: np.ndarray
) -> str:
    """Prints the backend that each op gets, and returns the names of those backends as a phrase."""
    tokens = data.batch_at(text, args.seed, 1, args.batch, args.length)
    rows = mp.explain(trainer.step, state, *trainer.inputs(tokens)).rows
    print("The ops in one step, from mp.explain:")
    for (op, chosen, reason), count in collections.Counter((r.op, r.backend, r.reason) for r in rows).items():
        print(f"  {count:>4} x {op:<28}{chosen:<12}{reason}")

    # Most backends have no kernel for these ops, so they say nothing about the chosen backend.
    left_out = ("dot_product_attention", "gated_mlp_activation", "cross_entropy")
    used = collections.Counter(row.backend for row in rows if not row.op.startswith(left_out))
    if requested in backends.KERNEL_BACKENDS:
        if used["jnp"]:
            print(f"{used['jnp']} of {used.total()} ops fell back to jnp, for the reasons given above.")
        if used[requested] and requested not in backends.native_backends():
            print(f"The {requested} kernels are interpreted here. That shows their results, not their speed.")
    sys.stdout.flush()
    if len(used) == 1:
        return next(iter(used))
    return " and ".join(f"{name} ({count} of {used.total()} ops)" for name, count in used.most_common())


def _train(
    args: argparse.Namespace,
    trainer: Trainer,
    text: np.ndarray,
    state: State,
    history: History,
    title: str,
    checkpoint: Checkpoint | None = None,
) -> State:
    """Runs the remaining steps, and appends them to `history`."""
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
    """Trains in f32 and plain jnp, with the same seed and batches."""

    # By default, GPUs and TPUs multiply f32 operands at a lower precision.
    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        with mp.use_backend("jnp"), jax.default_matmul_precision("highest"):
            yield

    f32 = mp.get_policy("f32")
    reference = Trainer(
        trainer.config, f32, model.plain_ops(f32), mp.NoOpLossScale(), args.learning_rate, trainer.mesh, scope
    )
    history = History()
    with reference.active():
        _train(args, reference, text, reference.init(args.seed), history, "f32")
    return history


def _final_loss(history: History) -> float:
    return float(np.mean(history.losses[-_FINAL_STEPS:]))


def _report(
    label: str, history: History, reference: History | None, entropy: float, stats: mpo.Stats
) -> None:
    final = _final_loss(history)
    print(f"Loss in nats per byte, the mean of the last {min(_FINAL_STEPS, len(history.losses))} steps:")
    print(f"  {final:.4f}  {label}")
    if reference is not None:
        exact = _final_loss(reference)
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

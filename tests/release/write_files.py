"""Wrote the files in `files/` with release 0.1.0 (commit 0d03caf). Never write them with later code.

It is a record of how they were made, and uses that release's private API. To run it, export that commit to
a folder RELEASE, and from this repository's root run:

    PYTHONPATH=RELEASE:RELEASE/kernels:. python -P -m tests.release.write_files PART

The part `objects` ran on JAX 0.10.2, the oldest supported, and the part `kernels` on JAX 0.12.1.
"""

import dataclasses
import json
import os
import pickle
import shutil
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import mp_core as mp
import mp_core.equinox
import mp_core.flax
from tests.release import models, tpu_modules
from tests.release.models import FILES


def dump(name, value):
    (FILES / f"{name}.pickle").write_bytes(pickle.dumps(value))


def objects():
    from bench.train import cli

    dump("policies", [mp.get_policy("p=f32,c=bf16,o=f16"), mp.Policy(np.float32, np.float16, np.float32)])
    dynamic = mp.DynamicLossScale(1024.0, period=2, factor=4, min_loss_scale=512.0).adjust(True)
    dump("loss_scales", [mp.NoOpLossScale(), mp.StaticLossScale(256), dynamic])

    # An update that overflows, and then the first of the next update's two calls.
    tx = models.optimizer()
    state = tx.init({"w": np.zeros(2, np.float32)})
    for value in (np.inf, 0, 1024):
        _, state = tx.update({"w": np.full(2, value, np.float32)}, state)
    dump("loss_scaled", state)

    rules = {linen.Dense: "c=f16", "second": "f32"}
    dump("linen", mp_core.flax.with_policy(models.LinenModel(), "c=bf16,o=f32", rules))
    layers = [nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)) for _ in models.WEIGHTS]
    for layer, w in zip(layers, models.WEIGHTS, strict=True):
        layer.kernel[...] = jnp.asarray(w)
    dump("nnx", mp_core.flax.with_policy(nnx.Sequential(*layers), "c=f16,o=f32", {"layers/1": "f32"}))
    dump("equinox", mp_core.equinox.with_policy(models.EquinoxModel(), "c=f16,o=f32", {"second": "f32"}))
    dump("haiku", models.haiku_model().init(jax.random.key(0), models.X))

    # The checkpoint after 3 steps, and the history that the release has after 6.
    with tempfile.TemporaryDirectory() as folder:
        cli.main([*models.TRAIN_OPTIONS, f"--checkpoint={folder}", "--steps=3"])
        shutil.copy(f"{folder}/checkpoint.npz", FILES)
        cli.main([*models.TRAIN_OPTIONS, f"--checkpoint={folder}", "--steps=6"])
        history = json.loads(np.load(f"{folder}/checkpoint.npz")["run"].tobytes())["history"]
    (FILES / "history.json").write_text(json.dumps(history) + "\n")


def kernels():
    digests = {
        f"{tpu} {name}": " ".join(tpu_modules.digests(tpu, *program))
        for tpu in tpu_modules.TPUS
        for name, program in tpu_modules.PROGRAMS.items()
    }
    (FILES / "tpu_modules.json").write_text(json.dumps(digests, indent=1) + "\n")
    tuning_cache()


def tuning_cache():
    """No chip was there to time, so each winner is a backend's last candidate, with a time of 1 s."""
    from mp_kernels.chips import CHIPS
    from mp_kernels.primitive import is_op
    from mp_kernels.tuning import cache, search

    from mp_core import inspection
    from mp_kernels import dispatch

    with tempfile.TemporaryDirectory() as folder:
        os.environ["MP_TUNING_CACHE"] = f"{folder}/tuning.json"
        for target, backend in models.WINNERS.items():
            chip = CHIPS[target]
            for eqn in filter(is_op, inspection._equations(models.every_op, models.EVERY_OP_ARGUMENTS)):
                job = inspection._placement(eqn, chip)
                tiles = [r for r in search._requests(job.op, job.avals, chip) if r.backend == backend][
                    -1
                ].tiles
                key = cache.key(chip, job.op.name, dispatch.whole_problem(job.op, job.avals))
                cache.store({key: cache.Winner(backend, tiles and dataclasses.asdict(tiles), 1.0)})
        shutil.copy(f"{folder}/tuning.json", FILES)
        tiles = {
            target: [
                row.tiles
                for row in mp.explain(models.every_op, *models.EVERY_OP_ARGUMENTS, target=target).rows
            ]
            for target in ("a100", "v5e")
        }
    (FILES / "tuned_tiles.json").write_text(json.dumps(tiles, indent=1) + "\n")


if __name__ == "__main__":
    print("Writing with", mp.__file__)
    {"objects": objects, "kernels": kernels}[sys.argv[1]]()

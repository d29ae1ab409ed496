"""Checkpoints. Each is one `.npz` file, replaced atomically so that killing the job can't corrupt it."""

import contextlib
import dataclasses
import json
import os
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bench.train import devices
from bench.train.options import UsageError
from bench.train.trainer import State

FILE_NAME = "checkpoint.npz"
_FORMAT = 1
# What these settings were in a checkpoint from before they could be chosen.
_EARLIER_SETTINGS = {"rounding": "nearest", "state_dtype": None}


@dataclasses.dataclass
class History:
    """Each list has one entry per completed step."""

    losses: list[float] = dataclasses.field(default_factory=list)
    scales: list[float] = dataclasses.field(default_factory=list)  # after the step
    skips: list[bool] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: pathlib.Path
    settings: dict[str, Any]  # what a run must share with the saved one in order to continue it

    @property
    def path(self) -> pathlib.Path:
        return self.folder / FILE_NAME

    def save(self, state: State, history: History) -> None:
        """All processes must call this together; the first one writes."""
        arrays = {_key(path): leaf for path, leaf in jax.tree.leaves_with_path(devices.to_host(state))}
        if jax.process_index() != 0:
            return
        run = {"format": _FORMAT, "settings": self.settings, "history": vars(history)}
        # The name includes the process id, in case a second job was started on this folder.
        partial = self.folder / f"{FILE_NAME}.{os.getpid()}.partial"
        try:
            with partial.open("wb") as file:
                np.savez(file, run=np.frombuffer(json.dumps(run).encode(), np.uint8), **arrays)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            raise UsageError(f"can't save {self.path}: {error}. An earlier checkpoint is intact.") from error
        finally:
            # This also removes the partial files of runs that were killed while saving.
            for leftover in self.folder.glob(f"{FILE_NAME}.*.partial"):
                leftover.unlink(missing_ok=True)

    def restore(self, fresh: State) -> tuple[State, History]:
        """Returns the saved state, sharded like `fresh`, or `fresh` itself if nothing has been saved."""
        if not self.path.exists():
            return fresh, History()
        with _opened(self.path) as (run, saved):
            self._check_same_run(run)

            # NumPy stores bf16 as raw pairs of bytes, hence the view.
            def read(path: Any, like: jax.Array) -> jax.Array:
                return devices.place(saved[_key(path)].view(like.dtype).reshape(like.shape), like.sharding)

            return jax.tree.map_with_path(read, fresh), History(**run["history"])

    def _check_same_run(self, run: dict[str, Any]) -> None:
        changes = [
            f"{name} was {run['settings'].get(name)} and is now {value}"
            for name, value in self.settings.items()
            if run["settings"].get(name) != value
        ]
        if changes:
            raise UsageError(
                f"{self.path} is from another run: {'; '.join(changes)}. "
                "Use that run's options, or choose another --checkpoint."
            )


def saved_settings(folder: pathlib.Path | None) -> dict[str, Any]:
    """The settings of the run that is saved in `folder`. They are empty if there is no checkpoint yet."""
    if folder is None or not (folder / FILE_NAME).exists():
        return {}
    with _opened(folder / FILE_NAME) as (run, _):
        return run["settings"]


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the run's description and its arrays. Any sign of damage becomes a `UsageError`."""
    try:
        with path.open("rb") as file, np.load(file) as saved:
            run = json.loads(saved["run"].tobytes())
            if run["format"] != _FORMAT:
                raise UsageError(f"{path} has format {run['format']}, and this version reads {_FORMAT}.")
            yield run | {"settings": _EARLIER_SETTINGS | run["settings"]}, saved
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is damaged or is not a checkpoint of this job ({error}). It was left unchanged. "
            "Move it away, or choose another --checkpoint."
        ) from error


def _key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")

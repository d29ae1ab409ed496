"""A run on disk: one `.npz` file, replaced atomically so that a kill at any moment leaves it whole."""

import dataclasses
import json
import os
import pathlib
import zipfile
from typing import Any

import jax
import numpy as np

from bench.train import devices
from bench.train.options import UsageError
from bench.train.trainer import State

FILE_NAME = "checkpoint.npz"
_FORMAT = 1


@dataclasses.dataclass
class History:
    """An entry for each step so far."""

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
        # A name of its own, in case a second job was started on this folder.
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
            # Those of runs that were killed while saving, too.
            for leftover in self.folder.glob(f"{FILE_NAME}.*.partial"):
                leftover.unlink(missing_ok=True)

    def restore(self, fresh: State) -> tuple[State, History]:
        """The saved state, sharded like `fresh`; or `fresh` itself if nothing has been saved."""
        if not self.path.exists():
            return fresh, History()
        try:
            with self.path.open("rb") as file, np.load(file) as saved:
                run = json.loads(saved["run"].tobytes())
                self._check_same_run(run)

                # NumPy stores bf16 as raw pairs of bytes, hence the view.
                def read(path: Any, like: jax.Array) -> jax.Array:
                    return devices.place(
                        saved[_key(path)].view(like.dtype).reshape(like.shape), like.sharding
                    )

                return jax.tree.map_with_path(read, fresh), History(**run["history"])
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"{self.path} is damaged or is no checkpoint of this job ({error}). It was left as it is; "
                "move it away, or choose another --checkpoint."
            ) from error

    def _check_same_run(self, run: dict[str, Any]) -> None:
        if run["format"] != _FORMAT:
            raise UsageError(f"{self.path} has format {run['format']}, and this version reads {_FORMAT}.")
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


def _key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")

"""Stores the fastest backend and tiles for each tuned op in a JSON file, which docs/tuning.md describes."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from mp_kernels.core.chips import Chip

FORMAT_VERSION = 1
ENVIRONMENT_VARIABLE = "MP_TUNING_CACHE"
_LONGEST_KEY = 400

# This is part of jit's cache key, so that a function is compiled again after new timings are stored.
_revision = jax.make_user_context(0)
# The entries that this process uses, by the path that they were read from. Each file is read only once, so
# that a running job keeps its choices when another process tunes.
_tables: dict[pathlib.Path | None, dict[str, "Winner"]] = {}


@dataclasses.dataclass(frozen=True)
class Winner:
    backend: str
    tiles: dict[str, Any] | None
    seconds: float


class _UnreadableError(Exception):
    def __init__(self, why: str, damaged: bool) -> None:
        super().__init__(why)
        self.damaged = damaged


def path() -> pathlib.Path | None:
    """The path of the cache file, or None if the user has turned the file off."""
    named = os.environ.get(ENVIRONMENT_VARIABLE)
    if named is not None:
        return pathlib.Path(named).expanduser() if named else None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(home) / "mp-kernels" / "tuning.json"


def key(chip: Chip, op_name: str, problem: Any) -> str:
    fields = ", ".join(
        f"{field.name}={_text(getattr(problem, field.name))}"
        for field in dataclasses.fields(problem)
        if field.name not in problem.not_in_tuning_key
    )
    if len(fields) > _LONGEST_KEY:
        fields = "sha256=" + hashlib.sha256(fields.encode()).hexdigest()
    return f"{chip.kind or chip.name} | jax {jax.__version__} | {op_name} | {fields}"


def lookup(chip: Chip, op_name: str, problem: Any) -> Winner | None:
    table = _table()
    return table.get(key(chip, op_name, problem)) if table else None


def store(winners: Mapping[str, Winner]) -> None:
    """Uses these winners from now on, and adds them to the file."""
    _table().update(winners)
    _revision.set_global(_revision.get_global() + 1)
    if (file := path()) is None:
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(file):
            _write(file, _existing_entries(file) | dict(winners))
    except (OSError, _UnreadableError) as error:
        warnings.warn(
            f"The tuning cache {file} was not updated ({error}); the winners hold for this process only. "
            f"Set {ENVIRONMENT_VARIABLE} to another file to keep them.",
            stacklevel=2,
        )


def _table() -> dict[str, Winner]:
    # All hosts of a job must make the same choices, or they compile different programs. A leftover file on
    # one host would break that, so a job with several processes reads only the file that the variable names.
    unnamed = ENVIRONMENT_VARIABLE not in os.environ
    file = None if unnamed and jax.distributed.is_initialized() and jax.process_count() > 1 else path()
    if file not in _tables:
        _tables[file] = {}
        try:
            _tables[file] = _read(file) if file else {}
        except _UnreadableError as error:
            warnings.warn(f"The tuning cache {file} is ignored: {error}. Using the heuristics.", stacklevel=2)
    return _tables[file]


def encode(winners: Mapping[str, Winner]) -> bytes:
    entries = {name: dataclasses.asdict(winners[name]) for name in sorted(winners)}
    return json.dumps({"version": FORMAT_VERSION, "winners": entries}, indent=1).encode()


def decode(data: bytes) -> dict[str, Winner]:
    content = json.loads(data)
    if content["version"] > FORMAT_VERSION:
        raise _UnreadableError(f"its format {content['version']} is from a newer release", damaged=False)
    return {name: _winner(**entry) for name, entry in content["winners"].items()}


def _read(file: pathlib.Path) -> dict[str, Winner]:
    try:
        return decode(file.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise _UnreadableError(str(error), damaged=False) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _UnreadableError(f"it is damaged ({error!r})", damaged=True) from error


def _winner(backend: Any, tiles: Any, seconds: Any) -> Winner:
    if not isinstance(backend, str) or not isinstance(tiles, dict | None):
        raise TypeError(f"backend {backend!r} with tiles {tiles!r}")
    return Winner(backend, tiles, float(seconds))


def _existing_entries(file: pathlib.Path) -> dict[str, Winner]:
    """The file's entries. A damaged file is renamed and kept, in case the user wants to repair it."""
    try:
        return _read(file)
    except _UnreadableError as error:
        if not error.damaged:
            raise
    handle, aside = tempfile.mkstemp(prefix=f"{file.name}.damaged-", dir=file.parent)
    os.close(handle)
    file.replace(aside)
    return {}


def _write(file: pathlib.Path, winners: Mapping[str, Winner]) -> None:
    draft = file.with_name(f"{file.name}.new")  # Only the holder of the lock writes this file.
    with draft.open("wb") as out:
        out.write(encode(winners))
        out.flush()
        os.fsync(out.fileno())
    draft.replace(file)


@contextlib.contextmanager
def _locked(file: pathlib.Path) -> Iterator[None]:
    """Locks the cache. The system releases the lock if the process is killed."""
    with file.with_name(f"{file.name}.lock").open("w") as lock:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _text(value: Any) -> str:
    return f"({' '.join(map(_text, value))})" if isinstance(value, tuple) else str(value)

"""The error for a framework that isn't installed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the import of the framework whose package and extra are both called `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != extra:
            raise
        raise ModuleNotFoundError(
            f"mp_core.{extra} needs {extra}, which is not installed. Run: pip install 'mp-kernels[{extra}]'",
            name=extra,
        ) from error

"""Reports a missing optional dependency together with the command that installs it."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str, feature: str = "") -> Iterator[None]:
    """Wraps the import of an optional package. `extra` is the name of both the package and its pip extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != extra:
            raise
        raise ModuleNotFoundError(
            f"{feature or f'mp_core.{extra}'} needs {extra}, which is not installed. "
            f"Run: pip install 'mp-kernels[{extra}]'",
            name=extra,
        ) from error

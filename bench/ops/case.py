"""One thing to time, and the ways of computing it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class TorchFunction:
    """Takes and returns tensors where the case has arrays. It runs eagerly."""

    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    # Trees of `ShapeDtypeStruct`s. Floats are drawn from a standard normal, and integers from 0..255.
    args: tuple[Any, ...]
    implementations: Mapping[str, Callable[..., Any] | TorchFunction]
    baseline: Callable[..., Any] | None = None  # plain jnp, timed in turn with each implementation
    # Called on the arguments as they are. None: the baseline's results are the right ones.
    reference: Callable[..., Any] | None = None
    tolerance: float = 0.0  # of ‖result − reference‖ / ‖reference‖, for each result
    bytes: int = 0  # the least that must be read and written
    flops: int = 0
    # A "compile" case times tracing and compiling, not running. A "ceiling" gives the device's best rate.
    kind: Literal["op", "compile", "ceiling"] = "op"
    donates: bool = False  # its result takes over the buffer of its one argument, and is the next call's
    adjust: Callable[..., tuple[Any, ...]] | None = None  # turns the random draws into sensible arguments

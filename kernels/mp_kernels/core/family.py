"""A family is a group of ops that share kernels. It says where those are and when to use them."""

import abc
import dataclasses
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, cast

import jax
import numpy as np

from mp_kernels.core.chips import Chip
from mp_kernels.core.errors import Refusal


class Problem(abc.ABC):
    """What a kernel is asked to do: one device's share of an op, with its axes merged into a few.

    Subclasses are frozen dataclasses. Their fields make up the key of the tuning cache, so renaming a field
    or adding one to the key discards the timings that users have stored.
    """

    # Fields that have no effect on which kernel is fastest.
    not_in_tuning_key: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def array_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the largest arrays that the kernel reads or writes."""

    @abc.abstractmethod
    def array_dtypes(self) -> list[np.dtype]:
        """The dtypes of all the arrays that the kernel reads or writes."""


class Kernels(Protocol):
    """The module that holds one family's kernels for one backend.

    The runtime has already checked the chip, the JAX version, the dtypes, and that no array is empty or too
    large. A module that pads its operands also defines `padding(problem, tiles)`, which returns a description
    of the padding for `explain`, or None.
    """

    def refusal(self, problem: Any, chip: Chip) -> str | None:
        """Why the kernel cannot take the problem, completing "backend 'x' ...", or None if it can."""

    def candidates(self, problem: Any, chip: Chip) -> Sequence[Any]:
        """Tile configurations that compile on the chip: the default first, then others worth timing.

        Each is a frozen dataclass of ints and bools, so that the tuning cache can store it.
        """

    def run(self, problem: Any, tiles: Any, *arrays: jax.Array, interpret: Any) -> Sequence[jax.Array]:
        """Launches the kernel. `interpret` is a bool, or in tests the parameters of an interpreter."""


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """A simpler problem with the same results, for operands that meet a condition at run time.

    Attributes:
        backend: The backend that gets the simpler problem, if it takes it.
        condition: The condition in words, for `explain`.
        convert: Given the arrays of a launch, returns whether they meet the condition, and the arrays of the
            simpler problem.
    """

    backend: str
    problem: Problem
    condition: str
    convert: Callable[..., tuple[jax.Array, Sequence[jax.Array]]]


@dataclasses.dataclass(frozen=True)
class Family:
    """The kernels of a group of ops.

    Attributes:
        modules: For each backend that has kernels, the name of their module.
        defaults: Given an op's name, its problem and the chip, returns the backends that `auto` tries when
            it has no timing, best first. List a kernel only where it reduces memory traffic or launches.
        auto_refusal: Given a backend and a problem that it can take, returns why `auto` must not choose it,
            or None. Users can still ask for that backend.
        shortcut: Given a problem, returns a `Shortcut` that `auto` puts in front of its kernel, or None.
        dtype_refusal: Given a problem and the dtypes that a backend has, returns any further restriction.
        tuning_operands: Given the operands' types by name and a random generator, returns values for the
            operands whose range matters, such as indices. `autotune` fills the others with random numbers.
        tunes_only_tiles: True if `autotune` must keep the default backend, and may only choose its tiles.
        cuts_large_arrays: True if the kernels take arrays of 2³¹ elements or more, or refuse them themselves.
    """

    modules: Mapping[str, str]
    defaults: Callable[[str, Any, Chip], Sequence[str]] = lambda op_name, problem, chip: ()
    auto_refusal: Callable[[str, Any], str | None] = lambda backend, problem: None
    shortcut: Callable[[Any], Shortcut | None] = lambda problem: None
    dtype_refusal: Callable[[Any, Sequence[np.dtype]], Refusal | None] = lambda problem, dtypes: None
    tuning_operands: Callable[[Mapping[str, Any], np.random.Generator], Mapping[str, np.ndarray]] = (
        lambda avals, generator: {}
    )
    tunes_only_tiles: bool = False
    cuts_large_arrays: bool = False

    def kernels(self, backend: str) -> Kernels:
        """Imports the module on first use, so that a backend that JAX lacks does not affect the others."""
        return cast(Kernels, importlib.import_module(self.modules[backend]))

"""How a benchmark family describes a computation, and helpers for doing so. See docs/benchmarks.md."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

import mp_core as mp
from mp_core.scope import Backend

Function = Callable[..., Any]

PLAIN = "plain jnp"
DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
# The bounds of docs/numerics.md.
TOLERANCES = {"bf16": 3e-3, "f16": 4e-4, "f32": 1e-5}


@dataclasses.dataclass(frozen=True)
class Rival:
    """A rival that needs more description than a JAX function of the workload's arguments."""

    function: Function
    needs: str | None = None  # a package without which this rival is left out
    torch: bool = False  # it takes and returns PyTorch tensors, so `bench compile` leaves it out
    args: tuple[Any, ...] | None = None  # arguments of its own, so only `bench compile` uses it
    # These two are for PyTorch. A factory is called once with the arguments, and returns the function.
    is_factory: bool = False
    summary: Function | None = None  # turns the compared results into the part that must agree

    @property
    def is_available(self) -> bool:
        return self.needs is None or installed(self.needs)


@dataclasses.dataclass(frozen=True)
class Workload:
    """One computation at one size: our version of it, its rivals, and how to judge a result."""

    # Pytrees of `ShapeDtypeStruct`s. Floats are drawn from a standard normal, and integers from `vocabulary`.
    args: tuple[Any, ...]
    # Called as `ours(*args, backend=..., interpret=...)`, like the ops of `mp_core`.
    ours: Function
    # By name. The first is the baseline, which speeds are relative to.
    rivals: Mapping[str, Function | Rival]
    title: str = ""  # in the table of `bench compile`; the default is the workload's name
    # Gives the right results, and is not jitted. None means that the baseline's results are right.
    reference: Function | None = None
    tolerance: float = 0.0  # for ‖result − reference‖ / ‖reference‖, of each result
    rival_tolerance: float | None = None  # the default is `tolerance`
    compared: Function | None = None  # picks the results to check; the default is all of them
    bytes: int = 0  # the least that any implementation must read and write
    flops: int = 0
    adjust: Function | None = None  # turns the random arguments into realistic ones
    # This many leading arguments are donated, and as many leading results are their new values.
    donated: int = 0
    per_backend: bool = True  # False runs `ours` with `auto` only
    # With `per_backend=False`, the backends that are run beside `auto` on a device that has them.
    backends: Sequence[str] = ()
    # Whose registers and spills `bench compile` reports: "all" kernels, "pallas" kernels, or "none".
    # "none" suits whole models, because it also stops the TPU compiler once the HLO is final.
    inspect: Literal["all", "pallas", "none"] = "none"
    times_compilation: bool = False  # `bench ops` times tracing and compiling instead of running
    is_eager: bool = False  # `bench ops` calls it without `jit`
    autotune: bool = False  # `bench chip` tunes its ops
    vocabulary: int = 256  # integers are drawn from 0 up to this, exclusive
    whole_model: bool = False  # it is timed before single ops, and its slowest kernels are reported
    # The sizes of a mesh's Auto axes, and a `PartitionSpec` for each leaf of `args`. For `bench compile`.
    mesh: Mapping[str, int] | None = None
    specs: Any = None

    def described_rivals(self) -> dict[str, Rival]:
        return {name: r if isinstance(r, Rival) else Rival(r) for name, r in self.rivals.items()}

    def available_rivals(self) -> dict[str, Rival]:
        return {name: rival for name, rival in self.described_rivals().items() if rival.is_available}

    def on(self, backend: str, interpret: bool = False) -> Function:
        return functools.partial(self.ours, backend=backend, interpret=interpret)


# Workloads by name. Each is built only when it is used, because building one may trace a whole model.
Workloads = dict[str, Callable[[], Workload]]


def installed(package: str) -> bool:
    """`package` may be dotted, to ask for a module that only some versions have."""
    return all(importlib.util.find_spec(name) for name in (package.partition(".")[0], package))


def shaped(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, DTYPES[dtype])


def size_in_bytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


def under_use_backend(function: Function) -> Function:
    """Makes an `ours` from a function that has no `backend=` argument."""

    def ours(*args: Any, backend: Backend, interpret: bool) -> Any:
        with mp.use_backend(backend, interpret=interpret):
            return function(*args)

    return ours


@dataclasses.dataclass(frozen=True)
class Reference:
    """Runs `function` on copies of its arguments in `dtype`, without TF32. It can be compiled ahead.

    The results are rounded to f32 at the end, so that they can be used without `jax_enable_x64`.
    """

    function: Function
    dtype: Any

    def lower(self, *args: Any) -> jax.stages.Lowered:
        def cast(tree: Any, to: Any) -> Any:
            return jax.tree.map(lambda x: x.astype(to) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)

        widened = jax.jit(lambda *args: cast(self.function(*cast(args, self.dtype)), jnp.float32))
        with jax.enable_x64(self.dtype == jnp.float64), jax.default_matmul_precision("highest"):
            return widened.lower(*args)

    def __call__(self, *args: Any) -> Any:
        if self.dtype == jnp.float64 and jax.default_backend() == "tpu":  # which has no float64 arithmetic
            args = jax.device_put(args, jax.devices("cpu")[0])
        return jax.device_get(self.lower(*args).compile()(*args))


in_float32 = functools.partial(Reference, dtype=jnp.float32)
in_float64 = functools.partial(Reference, dtype=jnp.float64)


def differentiated(direction: str, function: Function) -> Function:
    """`function` itself for "forward", its gradients for "backward", and result and gradients for "both".

    The last two take the cotangent as an extra first argument.
    """

    def with_gradients(cotangent: Any, *args: jax.Array, **options: Any) -> Any:
        result, pullback = jax.vjp(functools.partial(function, **options), *args)
        return pullback(cotangent) if direction == "backward" else (result, pullback(cotangent))

    return function if direction == "forward" else with_gradients


def op_workload(
    direction: str,
    args: Sequence[Any],
    *,
    ours: Function,
    plain: Function,
    exact: Function,
    tolerance: float,
    others: Mapping[str, Rival] | None = None,
    **fields: Any,
) -> Workload:
    """The workload of one differentiable op in one direction. Every function given is the forward pass.

    `plain` is the baseline, `exact` is the op's formula for float64 arguments, and `others` are more rivals.
    """
    rivals: dict[str, Function | Rival] = {PLAIN: differentiated(direction, plain)}
    for name, rival in (others or {}).items():
        if not rival.torch or direction == "forward":
            rivals[name] = dataclasses.replace(rival, function=differentiated(direction, rival.function))
        elif direction == "both":  # eager PyTorch can't run a backward pass without its forward pass
            rivals[name] = dataclasses.replace(rival, function=functools.partial(_torch_both, rival.function))
    return Workload(
        tuple(args) if direction == "forward" else (jax.eval_shape(plain, *args), *args),
        differentiated(direction, ours),
        rivals,
        reference=in_float64(differentiated(direction, exact)),
        tolerance=tolerance,
        # Rivals round their intermediate values too.
        rival_tolerance=3 * tolerance,
        inspect="all",
        **fields,
    )


def _torch_both(function: Function, cotangent: Any, *args: Any) -> Any:
    import torch

    inputs = [arg.detach().requires_grad_() for arg in args]
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, cotangent)

"""The three loss scales, and `select_tree`."""

import dataclasses
import sys
import warnings
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = ["DynamicLossScale", "LossScale", "NoOpLossScale", "StaticLossScale", "select_tree"]

T = TypeVar("T")

# Gradients that are all zero never overflow, so without a ceiling the scale would grow until its reciprocal
# flushed every later gradient to zero.
GROWTH_CEILING = 2.0**64
# Between these, a scale and its reciprocal are both normal f32 numbers.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126


class _FlagError(ValueError, AssertionError):
    """Also an AssertionError, because that is what code written for jmp catches."""


@dataclasses.dataclass(frozen=True)
class NoOpLossScale:
    """Does nothing: for bf16 and f32, which have the range to go without scaling."""

    @property
    def loss_scale(self) -> int:
        return 1

    def scale(self, tree: T) -> T:
        return tree

    def unscale(self, tree: T) -> T:
        return tree

    def adjust(self, grads_finite: ArrayLike) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class StaticLossScale:
    """Scales by a constant. As a pytree it has no leaves, unless it was built from a traced value."""

    loss_scale: Any

    def __post_init__(self) -> None:
        _check_real_scalar("StaticLossScale", "loss_scale", self.loss_scale)
        object.__setattr__(self, "loss_scale", _as_setting(self.loss_scale))

    def scale(self, tree: T) -> T:
        """Multiplies every leaf by the scale. Half-precision leaves come back as f32."""
        return _multiply(tree, self.loss_scale, invert=False)

    def unscale(self, tree: T) -> T:
        """Multiplies every leaf by the scale's reciprocal. Half-precision leaves come back as f32."""
        return _multiply(tree, self.loss_scale, invert=True)

    def adjust(self, grads_finite: ArrayLike) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """Looks for the largest scale at which gradients stay finite.

    The scale grows by `factor` after `period` finite steps in a row, up to 2**64, and shrinks by `factor` on
    every other step, down to `min_loss_scale`.

    Its leaves are `loss_scale` (always f32) and `counter` (int32). The other fields are settings: they are
    part of the pytree's structure, so they pass through `jit` and `scan`, and a checkpoint library takes them
    from the tree that it restores into. Only a `min_loss_scale` that is traced becomes a third leaf.
    """

    loss_scale: Any = 2.0**15
    counter: Any = 0
    period: int = 2000
    factor: float = 2
    min_loss_scale: Any = 1.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_real_scalar("DynamicLossScale", field.name, getattr(self, field.name))
        for name in ("loss_scale", "min_loss_scale"):
            dtype = _dtype_of(getattr(self, name))
            if not jnp.issubdtype(dtype, jnp.floating):
                warnings.warn(f"Expected floating type for {name}, got {dtype}; using float32.", stacklevel=3)
        for name in ("period", "factor"):
            if isinstance(getattr(self, name), jax.core.Tracer):
                raise TypeError(f"DynamicLossScale: {name} is a traced value. Pass a Python number.")
        check_usable_scale("DynamicLossScale", self.loss_scale)
        _check_range("min_loss_scale", self.min_loss_scale, 0, LARGEST_SCALE, "between 0 and 2**126")
        _check_range("factor", self.factor, 1, LARGEST_SCALE, "finite and at least 1")
        _check_range("period", self.period, 1, 2**31 - 1, "a whole number from 1 to 2**31 - 1", whole=True)
        _check_range("counter", self.counter, 0, 2**31 - 1, "a whole number from 0 to 2**31 - 1", whole=True)
        vars(self).update(
            loss_scale=_as_f32(self.loss_scale),
            counter=jnp.asarray(self.counter, jnp.int32),
            period=int(self.period),
            factor=self.factor if type(self.factor) is int else float(self.factor),
            min_loss_scale=_as_setting(self.min_loss_scale),
        )

    def scale(self, tree: T) -> T:
        """Multiplies every leaf by the scale. Half-precision leaves come back as f32."""
        return _multiply(tree, self.loss_scale, invert=False)

    def unscale(self, tree: T) -> T:
        """Multiplies every leaf by the scale's reciprocal. Half-precision leaves come back as f32."""
        return _multiply(tree, self.loss_scale, invert=True)

    def adjust(self, grads_finite: ArrayLike) -> Self:
        """The scale for the next step, given whether this step's gradients were finite."""
        finite = _as_flag("DynamicLossScale.adjust", "grads_finite", grads_finite)
        scale, counter = _as_f32(self.loss_scale), jnp.asarray(self.counter, jnp.int32)
        factor = np.float32(self.factor)
        # The outer bounds keep a scale that starts beyond a limit from jumping the wrong way to reach it.
        grown = jnp.maximum(scale, jnp.minimum(scale * factor, GROWTH_CEILING))
        shrunk = jnp.minimum(scale, jnp.maximum(scale / factor, _floor(self)))
        due = counter >= self.period - 1
        return with_fields(
            self,
            loss_scale=jnp.where(finite, jnp.where(due, grown, scale), shrunk),
            counter=jnp.where(finite & ~due, counter + 1, 0),
        )


LossScale = NoOpLossScale | StaticLossScale | DynamicLossScale


def select_tree(pred: ArrayLike, a: T, b: T) -> T:
    """`a` if the boolean scalar `pred` is true, else `b`. The trees must match in shapes and dtypes."""
    flag = _as_flag("select_tree", "pred", pred)
    return jax.tree.map(lambda on_true, on_false: jax.lax.select(flag, on_true, on_false), a, b)


def is_loss_scale(value: object) -> bool:
    """Whether `value` is one of our loss scales or one of jmp's."""
    if isinstance(value, LossScale):
        return True
    # Nobody can hold one of jmp's without having imported it.
    theirs = getattr(sys.modules.get("jmp"), "LossScale", None)
    return theirs is not None and isinstance(value, theirs)


def as_loss_scale(caller: str, value: Any) -> LossScale:
    """`value` as one of our loss scales; it may be one of jmp's."""
    if isinstance(value, LossScale):
        return value
    for ours in (NoOpLossScale, StaticLossScale, DynamicLossScale):
        if is_loss_scale(value) and type(value).__name__ == ours.__name__:
            return ours(**vars(value))
    raise TypeError(
        f"{caller}: loss_scale must be a DynamicLossScale, StaticLossScale or NoOpLossScale, got {value!r}. "
        "Use mp.DynamicLossScale() for float16 and mp.NoOpLossScale() for bfloat16."
    )


def cannot_shrink(scale: LossScale) -> jax.Array:
    """Whether an overflow would leave `scale` where it is."""
    return _as_f32(scale.adjust(False).loss_scale) >= _as_f32(scale.loss_scale)


def check_usable_scale(caller: str, value: Any) -> None:
    """Refuses a concrete scale that can't be divided out again in f32."""
    if not isinstance(value, jax.core.Tracer) and not SMALLEST_SCALE <= float(value) <= LARGEST_SCALE:
        raise ValueError(
            f"{caller}: loss_scale must be positive and finite (from 2**-126 to 2**126), got {value}. "
            "2.0**15 suits float16; mind that float16 itself ends at 65504."
        )


def with_fields(scale: T, **fields: Any) -> T:
    """`dataclasses.replace` without validation, for values that may be batched or stand in for arrays."""
    return _unchecked(type(scale), vars(scale) | fields)


def leaf_names(scale: LossScale) -> tuple[str, ...]:
    """The fields of `scale` that are pytree children, and so go into a checkpoint."""
    if isinstance(scale, DynamicLossScale):
        traced_floor = type(scale.min_loss_scale) is not float
        return ("loss_scale", "counter", "min_loss_scale") if traced_floor else ("loss_scale", "counter")
    if isinstance(scale, StaticLossScale) and type(scale.loss_scale) is not float:
        return ("loss_scale",)
    return ()


def _unchecked(cls: type[T], fields: dict[str, Any]) -> T:
    scale = object.__new__(cls)
    vars(scale).update(fields)
    return scale


def _register(cls: type) -> None:
    def flatten_with_keys(scale: LossScale) -> tuple[list[tuple[Any, Any]], Any]:
        names = leaf_names(scale)
        settings = tuple(sorted(item for item in vars(scale).items() if item[0] not in names))
        return [(jax.tree_util.GetAttrKey(name), getattr(scale, name)) for name in names], (names, settings)

    # JAX and its libraries put None, shapes and shardings where the leaves go, so nothing is validated here.
    def unflatten(structure: Any, leaves: Any) -> Any:
        names, settings = structure
        return _unchecked(cls, dict(zip(names, leaves, strict=True)) | dict(settings))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten)


_register(NoOpLossScale)
_register(StaticLossScale)
_register(DynamicLossScale)


def _floor(scale: DynamicLossScale) -> jax.Array:
    # A scale that reached zero could never grow again.
    return jnp.maximum(_as_f32(scale.min_loss_scale), SMALLEST_SCALE)


def _as_f32(value: Any) -> jax.Array:
    # A Python int may be too large for any integer dtype.
    return jnp.asarray(float(value) if isinstance(value, int) else value, jnp.float32)


def _as_setting(value: Any) -> Any:
    """A Python float, which can be hashed as part of a pytree's structure; a tracer has to stay an array."""
    return _as_f32(value) if isinstance(value, jax.core.Tracer) else float(value)


def _dtype_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.dtype(type(value))


def _multiply(tree: T, scale: Any, *, invert: bool) -> T:
    def multiply(leaf: Any) -> Any:
        if _dtype_of(leaf) == jax.dtypes.float0 or jnp.issubdtype(_dtype_of(leaf), jax.dtypes.prng_key):
            return leaf
        leaf = jnp.asarray(leaf)
        # Narrowing the product back to f16 would turn the very values that scaling protects into inf or 0.
        wide = jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.dtype.itemsize >= 4
        dtype = leaf.dtype if wide else np.dtype(np.float32)
        factor = jnp.asarray(scale, jnp.finfo(dtype).dtype)
        return leaf.astype(dtype) * (1 / factor if invert else factor).astype(dtype)

    return jax.tree.map(multiply, tree)


def _as_flag(caller: str, name: str, value: ArrayLike) -> jax.Array:
    flag = jnp.asarray(value)
    if flag.ndim != 0 or flag.dtype != jnp.bool_:
        raise _FlagError(
            f"{caller}: expected boolean scalar for {name}, got {flag.dtype}{list(flag.shape)}. "
            "mp.all_finite(grads) gives one."
        )
    return flag


def _check_real_scalar(caller: str, name: str, value: Any) -> None:
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not numeric or not any(jnp.issubdtype(_dtype_of(value), kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{caller}: {name} must be a real number or a scalar array, got {value!r}.")
    if np.ndim(value) != 0:
        raise ValueError(f"{caller}: {name} must be a scalar, got shape {np.shape(value)}.")


def _check_range(name: str, value: Any, low: float, high: float, rule: str, *, whole: bool = False) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    if not low <= float(value) <= high or (whole and not float(value).is_integer()):
        raise ValueError(f"DynamicLossScale: {name} must be {rule}, got {value}.")

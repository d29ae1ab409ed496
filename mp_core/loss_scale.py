"""Loss scales, which keep small float16 gradients from underflowing, and `select_tree`."""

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

# All-zero gradients never overflow. Without a limit, the scale would then grow until multiplying by its
# reciprocal flushed every later gradient to zero.
MAX_GROWN_SCALE = 2.0**64
# Between these, a scale and its reciprocal are both normal f32 numbers.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = 2.0**126


class _FlagError(ValueError, AssertionError):
    """A flag is not a boolean scalar. Code written for jmp catches this as an AssertionError."""


@dataclasses.dataclass(frozen=True)
class NoOpLossScale:
    """A loss scale that does nothing. Use it with bfloat16 and float32, whose range needs no scaling.

    Example:
        >>> import mp_core as mp
        >>> mp.NoOpLossScale().loss_scale
        1
    """

    @property
    def loss_scale(self) -> int:
        """The scale factor, which is always 1."""
        return 1

    def scale(self, tree: T) -> T:
        """Does nothing.

        Args:
            tree: A loss, or any pytree.

        Returns:
            `tree` itself.

        Example:
            >>> import mp_core as mp
            >>> mp.NoOpLossScale().scale(0.5)
            0.5
        """
        return tree

    def unscale(self, tree: T) -> T:
        """Does nothing.

        Args:
            tree: A pytree of gradients.

        Returns:
            `tree` itself.

        Example:
            >>> import mp_core as mp
            >>> mp.NoOpLossScale().unscale({"w": 0.5})
            {'w': 0.5}
        """
        return tree

    def adjust(self, grads_finite: ArrayLike) -> Self:
        """Returns the scale for the next step, which is the same one.

        Args:
            grads_finite: Ignored.

        Returns:
            This loss scale.

        Example:
            >>> import mp_core as mp
            >>> mp.NoOpLossScale().adjust(False)
            NoOpLossScale()
        """
        return self


@dataclasses.dataclass(frozen=True)
class StaticLossScale:
    """A loss scale with a constant factor.

    As a pytree it has no leaves, unless it was built from a traced value.

    Args:
        loss_scale: The factor, a real scalar. A power of two adds no rounding error.

    Raises:
        TypeError: If `loss_scale` is not a real number.
        ValueError: If it is not a scalar.

    Example:
        >>> import mp_core as mp
        >>> mp.StaticLossScale(1024)
        StaticLossScale(loss_scale=1024.0)
    """

    loss_scale: Any

    def __post_init__(self) -> None:
        _check_real_scalar("StaticLossScale", "loss_scale", self.loss_scale)
        object.__setattr__(self, "loss_scale", _as_static_field(self.loss_scale))

    def scale(self, tree: T) -> T:
        """Multiplies every leaf by the scale.

        Args:
            tree: A loss, or any pytree of arrays.

        Returns:
            The scaled pytree. Half-precision leaves are returned as float32, so that they cannot overflow.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.StaticLossScale(1024).scale(jnp.float16(100))
            Array(102400., dtype=float32)
        """
        return _multiply(tree, self.loss_scale, invert=False)

    def unscale(self, tree: T) -> T:
        """Multiplies every leaf by the reciprocal of the scale.

        Args:
            tree: A pytree of scaled gradients.

        Returns:
            The unscaled pytree. Half-precision leaves are returned as float32, so that they cannot underflow.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.StaticLossScale(1024).unscale({"w": jnp.float16(512)})
            {'w': Array(0.5, dtype=float32)}
        """
        return _multiply(tree, self.loss_scale, invert=True)

    def adjust(self, grads_finite: ArrayLike) -> Self:
        """Returns the scale for the next step, which is the same one.

        Args:
            grads_finite: Ignored.

        Returns:
            This loss scale.

        Example:
            >>> import mp_core as mp
            >>> mp.StaticLossScale(1024).adjust(False)
            StaticLossScale(loss_scale=1024.0)
        """
        return self


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that searches for the largest factor at which gradients stay finite.

    The scale is multiplied by `factor` after `period` consecutive steps with finite gradients, up to 2**64.
    It is divided by `factor` after every step whose gradients are not finite, down to `min_loss_scale`.

    As a pytree, its leaves are `loss_scale` (always float32) and `counter` (int32). The other fields are
    static: they are part of the tree structure, so they survive `jit` and `scan`, and a checkpoint library
    takes them from the tree that it restores into. A traced `min_loss_scale` becomes a third leaf.

    Args:
        loss_scale: The current scale, from 2**-126 to 2**126.
        counter: The number of finite steps since the scale last changed.
        period: The number of consecutive finite steps after which the scale grows.
        factor: The factor by which the scale grows and shrinks. It must be at least 1.
        min_loss_scale: The scale does not shrink below this.

    Raises:
        TypeError: If an argument is not a real number, or if `period` or `factor` is a traced value.
        ValueError: If an argument is not a scalar or is out of range.

    Example:
        >>> import jax
        >>> import mp_core as mp
        >>> scale = mp.DynamicLossScale()
        >>> grads = scale.unscale(jax.grad(lambda w: scale.scale(w * w))(3.0))
        >>> scale = scale.adjust(mp.all_finite(grads))
        >>> float(grads), float(scale.loss_scale), int(scale.counter)
        (6.0, 32768.0, 1)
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
            min_loss_scale=_as_static_field(self.min_loss_scale),
        )

    def scale(self, tree: T) -> T:
        """Multiplies every leaf by the current scale.

        Args:
            tree: A loss, or any pytree of arrays.

        Returns:
            The scaled pytree. Half-precision leaves are returned as float32, so that they cannot overflow.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.DynamicLossScale(1024.0).scale(jnp.float16(100))
            Array(102400., dtype=float32)
        """
        return _multiply(tree, self.loss_scale, invert=False)

    def unscale(self, tree: T) -> T:
        """Multiplies every leaf by the reciprocal of the current scale.

        Args:
            tree: A pytree of scaled gradients.

        Returns:
            The unscaled pytree. Half-precision leaves are returned as float32, so that they cannot underflow.

        Example:
            >>> import jax.numpy as jnp
            >>> import mp_core as mp
            >>> mp.DynamicLossScale(1024.0).unscale({"w": jnp.float16(512)})
            {'w': Array(0.5, dtype=float32)}
        """
        return _multiply(tree, self.loss_scale, invert=True)

    def adjust(self, grads_finite: ArrayLike) -> Self:
        """Returns the scale for the next step.

        Args:
            grads_finite: A boolean scalar that says whether this step's gradients were all finite.

        Returns:
            A new `DynamicLossScale`. This one is not modified.

        Raises:
            ValueError: If `grads_finite` is not a boolean scalar.

        Example:
            >>> import mp_core as mp
            >>> scale = mp.DynamicLossScale(1024.0, period=1)
            >>> float(scale.adjust(True).loss_scale), float(scale.adjust(False).loss_scale)
            (2048.0, 512.0)
        """
        finite = _as_flag("DynamicLossScale.adjust", "grads_finite", grads_finite)
        scale, counter = _as_f32(self.loss_scale), jnp.asarray(self.counter, jnp.int32)
        factor = np.float32(self.factor)
        # If the scale starts outside its limits, growing must not lower it and shrinking must not raise it.
        grown = jnp.maximum(scale, jnp.minimum(scale * factor, MAX_GROWN_SCALE))
        shrunk = jnp.minimum(scale, jnp.maximum(scale / factor, _min_scale(self)))
        period_ended = counter >= self.period - 1
        return with_fields(
            self,
            loss_scale=jnp.where(finite, jnp.where(period_ended, grown, scale), shrunk),
            counter=jnp.where(finite & ~period_ended, counter + 1, 0),
        )


LossScale = NoOpLossScale | StaticLossScale | DynamicLossScale
"""Any of the three loss scales. It works in type annotations and with `isinstance`."""


def select_tree(pred: ArrayLike, a: T, b: T) -> T:
    """Selects one of two pytrees with a boolean that may be traced.

    Use it to keep the old parameters and state when a step's gradients are not finite.

    Args:
        pred: A boolean scalar.
        a: The pytree to return if `pred` is true.
        b: The pytree to return otherwise. It must have the structure, shapes and dtypes of `a`.

    Returns:
        A pytree with the values of `a` or of `b`.

    Raises:
        ValueError: If `pred` is not a boolean scalar, or if the tree structures differ.
        TypeError: If two corresponding leaves differ in shape or dtype.

    Example:
        >>> import jax.numpy as jnp
        >>> import mp_core as mp
        >>> old, new = {"w": jnp.ones(2)}, {"w": jnp.array([0.5, jnp.nan])}
        >>> mp.select_tree(mp.all_finite(new), new, old)
        {'w': Array([1., 1.], dtype=float32)}
    """
    flag = _as_flag("select_tree", "pred", pred)
    return jax.tree.map(lambda on_true, on_false: jax.lax.select(flag, on_true, on_false), a, b)


def is_loss_scale(value: object) -> bool:
    """Returns whether `value` is a loss scale of this library or of jmp."""
    if isinstance(value, LossScale):
        return True
    # jmp is not a dependency. If `value` is a jmp loss scale, the caller has already imported jmp.
    jmp_loss_scale = getattr(sys.modules.get("jmp"), "LossScale", None)
    return jmp_loss_scale is not None and isinstance(value, jmp_loss_scale)


def as_loss_scale(caller: str, value: Any) -> LossScale:
    """Converts a jmp loss scale to the class of the same name here. `caller` is named in the error."""
    if isinstance(value, LossScale):
        return value
    for cls in (NoOpLossScale, StaticLossScale, DynamicLossScale):
        if is_loss_scale(value) and type(value).__name__ == cls.__name__:
            return cls(**vars(value))
    raise TypeError(
        f"{caller}: loss_scale must be a DynamicLossScale, StaticLossScale or NoOpLossScale, got {value!r}. "
        "Use mp.DynamicLossScale() for float16 and mp.NoOpLossScale() for bfloat16."
    )


def cannot_shrink(scale: LossScale) -> jax.Array:
    """Returns whether `scale` would stay the same after a step that overflows."""
    return _as_f32(scale.adjust(False).loss_scale) >= _as_f32(scale.loss_scale)


def check_usable_scale(caller: str, value: Any) -> None:
    """Raises ValueError if a concrete scale or its reciprocal is not a positive, normal f32 number."""
    if not isinstance(value, jax.core.Tracer) and not SMALLEST_SCALE <= float(value) <= LARGEST_SCALE:
        raise ValueError(
            f"{caller}: loss_scale must be positive and finite (from 2**-126 to 2**126), got {value}. "
            "2.0**15 is a good start for float16. A scale stored as float16 overflows above 65504."
        )


def with_fields(scale: T, **fields: Any) -> T:
    """Like `dataclasses.replace`, but without validation, so values may be batched or be placeholders."""
    return _unchecked(type(scale), vars(scale) | fields)


def leaf_names(scale: LossScale) -> tuple[str, ...]:
    """Returns the fields of `scale` that are pytree leaves, and are therefore saved in a checkpoint."""
    if isinstance(scale, DynamicLossScale):
        traced_minimum = type(scale.min_loss_scale) is not float
        return ("loss_scale", "counter", "min_loss_scale") if traced_minimum else ("loss_scale", "counter")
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


def _min_scale(scale: DynamicLossScale) -> jax.Array:
    # A scale that reached zero could never grow again.
    return jnp.maximum(_as_f32(scale.min_loss_scale), SMALLEST_SCALE)


def _as_f32(value: Any) -> jax.Array:
    # A Python int may be too large for any integer dtype.
    return jnp.asarray(float(value) if isinstance(value, int) else value, jnp.float32)


def _as_static_field(value: Any) -> Any:
    """Converts to a Python float, which is hashable and can be a static field. A tracer stays an array."""
    return _as_f32(value) if isinstance(value, jax.core.Tracer) else float(value)


def _dtype_of(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.dtype(type(value))


def _multiply(tree: T, scale: Any, *, invert: bool) -> T:
    def multiply(leaf: Any) -> Any:
        if _dtype_of(leaf) == jax.dtypes.float0 or jnp.issubdtype(_dtype_of(leaf), jax.dtypes.prng_key):
            return leaf
        leaf = jnp.asarray(leaf)
        # The result stays in f32. In f16, scaled values would overflow and unscaled ones would underflow.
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

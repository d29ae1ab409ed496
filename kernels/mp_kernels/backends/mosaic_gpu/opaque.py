"""Wraps a function so that JAX traces it as a single equation with no effects."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def call(
    function: Callable[..., Sequence[Any]], results: Sequence[Any], *arrays: jax.Array, lower: Any = None
) -> Sequence[jax.Array]:
    """Returns `function(*arrays)`, whose results must have the shapes and dtypes of `results`.

    If `lower` is given, it is the MLIR lowering rule. By default, `function` is traced and lowered.
    """
    types = tuple((result.shape, result.dtype) for result in results)
    return _opaque_p.bind(*arrays, function=function, lower=lower or mlir.lower_fun(function), types=types)


def _result_types(first: Any, *others: Any, types: Any, **_: Any) -> list[Any]:
    return [first.update(shape=shape, dtype=dtype, weak_type=False, sharding=None) for shape, dtype in types]


_opaque_p = Primitive("mosaic_gpu_opaque")
_opaque_p.multiple_results = True
_opaque_p.def_abstract_eval(_result_types)
_opaque_p.def_impl(lambda *arrays, function, **_: [jax.device_put(result) for result in function(*arrays)])
mlir.register_lowering(_opaque_p, lambda ctx, *operands, lower, **_: lower(ctx, *operands))

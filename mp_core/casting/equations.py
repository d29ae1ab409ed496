"""Runs single equations, whose operands may be stored in other dtypes than they were traced with."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal

from mp_core.casting import exemptions, remarks, table
from mp_core.casting.table import dtype_of, shape_of, size_of
from mp_core.ops.experts import grouped_product
from mp_core.ops.products import dot_general
from mp_core.policy import Fp8Refused, Policy
from mp_kernels.ops.ragged_dot.shapes import for_ragged_dot_general

F32 = np.dtype(np.float32)
_MODES = lax.GatherScatterMode
_BROADCASTING = table.names("broadcast_in_dim tile add sub mul div max min")


def actual_dtype(value: Any) -> Any:
    return getattr(jax.typeof(value), "dtype", None)


def convert(value: Any, dtype: Any) -> Any:
    if not table.is_floating(dtype) or actual_dtype(value) == dtype:
        return value
    return lax.convert_element_type(value, dtype)


def as_stored(value: Any) -> Any:
    """Makes the forward pass read a half-precision result with the bits that the backward pass will read.

    XLA may otherwise skip a rounding that is followed by a cast to f32, and the two passes could then make
    different choices in a `max` or a `where`. The op changes no value, and costs no launch on a GPU.
    """
    if not table.is_half(actual_dtype(value)):
        return value
    # Given f16's own five exponent bits, XLA's constant folding flushes subnormals to zero in older JAX.
    return lax.reduce_precision(value, jnp.finfo(F32).nexp, jnp.finfo(actual_dtype(value)).nmant)


def restore(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
    """Converts `values` to the dtypes that `atoms` were traced with."""
    return [convert(value, dtype_of(atom)) for value, atom in zip(values, atoms, strict=True)]


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params({**eqn.params, **changed}))
    return list(results) if eqn.primitive.multiple_results else [results]


def bind_shard_map(eqn: JaxprEqn, operands: Sequence[Any], body: Callable[..., Sequence[Any]]) -> Any:
    """Runs a `shard_map` with another body. Only `shard_map` itself can set up the axes to trace it under."""
    return jax.shard_map(
        lambda *shards: tuple(body(shards)),
        mesh=eqn.params["mesh"],
        in_specs=tuple(eqn.params["in_specs"]),
        out_specs=tuple(eqn.params["out_specs"]),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(*operands)


def run_as_traced(eqn: JaxprEqn, operands: Sequence[Any], default_precision: str | None) -> list[Any]:
    operands, params = (
        restore(operands, eqn.invars),
        exemptions.with_default_precision(eqn, default_precision),
    )
    if labels := _grouped_labels(eqn, operands):
        (lhs, rhs, sizes), dtype = operands, dtype_of(eqn.outvars[0])
        sharding = params.get("out_sharding")
        return [grouped_product(lhs, rhs, sizes, labels, params["precision"], dtype, sharding, None)]
    return bind(eqn, operands, **params)


def _grouped_labels(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """The labels of an equation that `grouped_product` can compute, or None."""
    if eqn.primitive.name != "ragged_dot_general" or eqn.params["group_offset"] is not None:
        return None
    (lhs, rhs, sizes), numbers = operands, eqn.params["ragged_dot_dimension_numbers"]
    return for_ragged_dot_general(lhs, rhs, sizes, numbers) if table.is_product(eqn) else None


def run_our_op(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs one of mp_core's ops, which read their first operand in the dtype in which it is stored."""
    return list(map(as_stored, bind(eqn, [operands[0], *restore(operands[1:], eqn.invars[1:])])))


def run_update(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Writes into an array in the dtype in which it is stored, so that a cache is updated in place."""
    dtype = actual_dtype(operands[0])
    return bind(eqn, [convert(x, dtype) if table.is_floating(actual_dtype(x)) else x for x in operands])


def sums_in_half_precision(eqn: JaxprEqn) -> bool:
    """Whether an equation, or its transpose, adds up many values that were traced in half precision."""
    name = eqn.primitive.name
    if not any(table.is_half(dtype_of(var)) for var in eqn.outvars):
        return False
    if name in _BROADCASTING:
        arrays = [atom for atom in eqn.invars if not isinstance(atom, Literal)]
        return any(size_of(atom) != size_of(eqn.outvars[0]) for atom in arrays)
    return name in table.SUMS or name == "gather"


def run_in_f32(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    wide = [convert(x, F32) if table.is_half(actual_dtype(x)) else x for x in restore(operands, eqn.invars)]
    if eqn.primitive.name != "scatter-add":
        return restore(bind(eqn, wide), eqn.outvars)
    # A scatter holds its addition as a jaxpr, which was traced for one dtype.
    addition = jax.make_jaxpr(lax.add)(*[jax.ShapeDtypeStruct((), F32)] * 2).jaxpr
    return restore(bind(eqn, wide, update_jaxpr=addition), eqn.outvars)


def picks_one_per_row(eqn: JaxprEqn) -> bool:
    """Whether an equation gathers one element of each row, as a cross-entropy does with its labels."""
    if eqn.primitive.name != "gather" or not table.is_floating(dtype_of(eqn.invars[0])):
        return False
    numbers, (rows, indices) = eqn.params["dimension_numbers"], eqn.invars
    if len(numbers.start_index_map) != 1 or any(size != 1 for size in eqn.params["slice_sizes"]):
        return False
    if any(rows.aval.sharding.spec):  # type: ignore[attr-defined]
        return False  # Under explicit sharding, the gather's own rule gives its derivative the right type.
    batch_axes = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    return (
        all(list(axes) == sorted(axes) for axes in batch_axes)
        and size_of(indices) == math.prod(shape_of(rows)[axis] for axis in batch_axes[0])
        and size_of(indices) * shape_of(rows)[numbers.start_index_map[0]] == size_of(rows)
    )


def run_pick(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs such a gather, with a derivative that is a masked sum.

    The gather's own transpose is a scatter, which XLA does not fuse, so it would put the whole gradient of
    the logits in memory in f32. The transpose of a masked sum fuses with the rounding that follows it.
    """
    (axis,), mode = eqn.params["dimension_numbers"].start_index_map, eqn.params["mode"]

    def tangent_of(tangent: jax.Array, result: jax.Array, rows: jax.Array, indices: jax.Array) -> jax.Array:
        given = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
        nearest = given if mode == _MODES.FILL_OR_DROP else jnp.clip(given, 0, rows.shape[axis] - 1)
        positions = lax.broadcasted_iota(given.dtype, rows.shape, axis)
        is_picked = positions == nearest.reshape(*rows.shape[:axis], 1, *rows.shape[axis + 1 :])
        picked = jnp.where(is_picked, tangent, 0).sum(axis, keepdims=True)
        if mode == _MODES.PROMISE_IN_BOUNDS:
            # JAX clamps an index that is out of range in forward mode, and drops it in reverse mode. The same
            # gather on the picked elements alone has both effects.
            return bind(eqn, [picked, given - nearest], indices_are_sorted=False)[0]
        return picked.reshape(result.shape)

    pick = jax.custom_jvp(lambda rows, indices: bind(eqn, [rows, indices])[0])
    pick.defjvps(tangent_of, None)
    return [pick(*restore(operands, eqn.invars))]


def run_product(
    eqn: JaxprEqn, operands: Sequence[Any], policy: Policy, default_precision: str | None
) -> jax.Array:
    """Multiplies in the policy's compute dtype, and returns its output dtype."""
    compute, stored = np.dtype(policy.compute_dtype), np.dtype(policy.output_dtype)
    precision = exemptions.with_default_precision(eqn, default_precision)["precision"]
    if table.is_half(compute) or precision in exemptions.HALF_ALGORITHMS:
        precision = None
    lhs, rhs, *group_sizes = operands
    if eqn.primitive.name == "dot_general":
        numbers, sharding = eqn.params["dimension_numbers"], eqn.params["out_sharding"]
        return dot_general(lhs, rhs, numbers, precision, stored, out_sharding=sharding, policy=policy)
    if labels := _grouped_labels(eqn, operands):
        sharding = eqn.params.get("out_sharding")
        return grouped_product(lhs, rhs, group_sizes[0], labels, precision, stored, sharding, policy)

    if isinstance(policy, Fp8Refused):
        remarks.add(eqn, eqn.primitive.name, f"runs in bf16, because {policy.reason}")

    def product(dtype: np.dtype, *args: Any) -> jax.Array:
        return bind(eqn, args, precision=precision, preferred_element_type=dtype)[0]

    args = convert(lhs, compute), convert(rhs, compute), *group_sizes
    wide = table.widest([compute, stored])
    return convert(product(compute, *args) if wide == compute else _widening(product, wide)(*args), stored)


def _widening(product: Callable[..., jax.Array], dtype: np.dtype) -> Callable[..., jax.Array]:
    """Makes a product with a wide result whose derivative products still run in the operands' dtype.

    JAX would hand the wide cotangent to the backward products, which a convolution refuses.
    """
    function = jax.custom_jvp(functools.partial(product, dtype))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        terms = [
            convert(product(tangent.dtype, *primals[:i], tangent, *primals[i + 1 :]), dtype)
            for i, tangent in enumerate(tangents[:2])
            if not isinstance(tangent, SymbolicZero)
        ]
        return function(*primals), functools.reduce(lax.add, terms)

    function.defjvp(rule, symbolic_zeros=True)
    return function

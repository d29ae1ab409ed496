"""Traces a function without running it, and finds where each of its ops would run."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

import mp_kernels
from mp_core.casting import exemptions
from mp_core.casting.exemptions import Exemption
from mp_kernels.core import sharding
from mp_kernels.core.chips import Chip
from mp_kernels.core.op import Composite, XlaTarget
from mp_kernels.runtime import partition
from mp_kernels.runtime.primitive import by_name, inheriting, is_op

# The source line of an equation should be the user's, and not one inside this library.
for _package in (os.path.dirname(__file__), mp_kernels.__file__):
    source_info_util.register_exclusion(os.path.dirname(_package) + os.sep)


def equations(
    fn: Callable[..., Any], args: Sequence[Any], chip: Chip
) -> Iterator[tuple[JaxprEqn, Exemption | None]]:
    """Every equation of `fn(*args)`, including nested ones and the parts of composite ops.

    Each comes with the reason why `autocast` left it in f32, if it did.
    """
    return _walk(trace(fn, args).jaxpr, chip, None)


def trace(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The closed jaxpr from the arrays in `args` to those in the result. Other arguments are static."""
    leaves, structure = jax.tree.flatten(args)
    traced = [isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for leaf in leaves]

    def on_arrays(*arrays: Any) -> list[jax.Array]:
        remaining = iter(arrays)
        filled = [
            next(remaining) if is_traced else leaf for leaf, is_traced in zip(leaves, traced, strict=True)
        ]
        results = jax.tree.leaves(fn(*jax.tree.unflatten(structure, filled)))
        return [result for result in results if isinstance(result, jax.Array)]

    arrays = [leaf for leaf, is_traced in zip(leaves, traced, strict=True) if is_traced]
    return jax.make_jaxpr(on_arrays)(*arrays)


def _walk(jaxpr: Any, chip: Chip, outer: Exemption | None) -> Iterator[tuple[JaxprEqn, Exemption | None]]:
    for eqn in jaxpr.eqns:
        exemption = exemptions.recorded_in(eqn) or outer
        if is_op(eqn) and isinstance(eqn.params["op"], Composite):
            for part, _ in _walk(_expanded(eqn, chip), chip, None):
                yield part.replace(source_info=eqn.source_info), exemption
        else:
            yield eqn, exemption or exemptions.of_unrecorded(eqn)
            for inner in jaxprs_in_params(eqn.params):
                yield from _walk(inner, chip, exemption)


def _expanded(eqn: JaxprEqn, chip: Chip) -> Any:
    """The jaxpr that a composite op runs on one device, or under Auto axes on all of them."""
    placed = placement(eqn, chip)
    call, target = inheriting(eqn.params["request"]), XlaTarget(chip)
    shards = {name: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for name, aval in placed.avals.items()}
    with eqn.ctx.manager:
        mesh = sharding.mesh_of(operand_types(eqn).values())
    with jax.sharding.use_abstract_mesh(
        mesh if placed.site.auto_devices else jax.sharding.AbstractMesh((), ())
    ):
        return jax.make_jaxpr(lambda args: eqn.params["op"].expand(call, args, target))(shards).jaxpr


def operand_types(eqn: JaxprEqn) -> dict[str, Any]:
    """The types of the operands of one of our ops, by name."""
    return by_name(eqn.params["op"], [v.aval for v in eqn.invars])


def placement(eqn: JaxprEqn, chip: Chip) -> partition.Placement:
    """How one of our ops is spread over devices, as far as its operands' types say."""
    avals = operand_types(eqn)
    with eqn.ctx.manager:
        mesh = sharding.mesh_of(avals.values())
    return partition.place(eqn.params["op"], avals, chip, mesh, 1 if mesh.empty else mesh.size, {})


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen

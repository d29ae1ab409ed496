"""Traces a function without running it, and finds where each of its ops would run."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.sharding import AbstractMesh, NamedSharding

import mp_kernels
from mp_core.casting import exemptions
from mp_core.casting.exemptions import Exemption
from mp_core.inspection import shardings
from mp_core.inspection.shardings import Stated
from mp_kernels.core import sharding
from mp_kernels.core.chips import Chip
from mp_kernels.core.op import XlaTarget
from mp_kernels.runtime import lowering, partition
from mp_kernels.runtime.primitive import by_name, inheriting, is_op

# The source line of an equation should be the user's, and not one inside this library.
for _package in (os.path.dirname(__file__), mp_kernels.__file__):
    source_info_util.register_exclusion(os.path.dirname(_package) + os.sep)


@dataclasses.dataclass(frozen=True)
class Equation:
    """An equation, with what the program around it says.

    Attributes:
        exemption: The reason why `autocast` left it in f32, if it did.
        devices: The number of devices of the whole program.
        stated: For each operand, the sharding that an argument or a constraint gives it, or None.
    """

    eqn: JaxprEqn
    exemption: Exemption | None
    devices: int
    stated: Sequence[NamedSharding | None]

    @property
    def mesh(self) -> AbstractMesh:
        with self.eqn.ctx.manager:
            return sharding.mesh_of(v.aval for v in self.eqn.invars)

    @property
    def stated_by_name(self) -> dict[str, NamedSharding]:
        return {name: each for name, each in by_name(self.eqn.params["op"], self.stated).items() if each}

    def placement(self, chip: Chip) -> partition.Placement:
        """How one of our ops is spread over devices, as far as that is known before XLA partitions it."""
        op, request, mesh = self.eqn.params["op"], self.eqn.params["request"], self.mesh
        follows = lowering.follows_stated_shardings(op, request, chip.platform == "tpu")
        devices = None if mesh.manual_axes else self.devices
        stated = self.stated_by_name if follows else {}
        return partition.place(op, operand_types(self.eqn), chip, mesh, devices, stated)


def equations(fn: Callable[..., Any], args: Sequence[Any], chip: Chip) -> Iterator[Equation]:
    """Every equation of `fn(*args)`, including nested ones and the parts of composite ops."""
    closed, arrays = trace(fn, args), [leaf for leaf in jax.tree.leaves(args) if _is_array(leaf)]
    stated = shardings.of_arguments(closed.jaxpr.invars, [getattr(x, "sharding", None) for x in arrays])
    return _walk(closed.jaxpr, chip, None, shardings.device_count(closed, arrays), stated, is_outermost=True)


def trace(fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The closed jaxpr from the arrays in `args` to those in the result. Other arguments are static."""
    leaves, structure = jax.tree.flatten(args)

    def on_arrays(*arrays: Any) -> list[jax.Array]:
        remaining = iter(arrays)
        filled = [next(remaining) if _is_array(leaf) else leaf for leaf in leaves]
        results = jax.tree.leaves(fn(*jax.tree.unflatten(structure, filled)))
        return [result for result in results if isinstance(result, jax.Array)]

    return jax.make_jaxpr(on_arrays)(*filter(_is_array, leaves))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _walk(
    jaxpr: Any, chip: Chip, outer: Exemption | None, devices: int, stated: Stated, is_outermost: bool = False
) -> Iterator[Equation]:
    stated = dict(stated)
    for eqn in jaxpr.eqns:
        exemption = exemptions.recorded_in(eqn) or outer
        own = Equation(
            eqn, exemption or exemptions.of_unrecorded(eqn), devices, shardings.of_operands(eqn, stated)
        )
        stated |= shardings.of_results(eqn, stated)
        if is_op(eqn) and eqn.params["op"].is_composite:
            for part in _parts(own, chip):
                yield dataclasses.replace(
                    part, eqn=part.eqn.replace(source_info=eqn.source_info), exemption=exemption
                )
            continue
        yield own
        for inner in jaxprs_in_params(eqn.params):
            known = shardings.inside(eqn, inner, stated, is_outermost and len(jaxpr.eqns) == 1)
            yield from _walk(inner, chip, exemption, devices, known)


def _parts(composite: Equation, chip: Chip) -> Iterator[Equation]:
    """The equations that a composite op runs on one device, or where XLA splits it, on all of them."""
    params, placed = composite.eqn.params, composite.placement(chip)
    call, target = inheriting(params["request"]), XlaTarget(chip)
    shards = {name: jax.ShapeDtypeStruct(aval.shape, aval.dtype) for name, aval in placed.avals.items()}
    with jax.sharding.use_abstract_mesh(placed.mesh if placed.site.auto_devices else AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(lambda args: params["op"].expand(call, args, target))(shards).jaxpr
    return _walk(jaxpr, chip, None, placed.site.auto_devices or 1, {})


def operand_types(eqn: JaxprEqn) -> dict[str, Any]:
    """The types of the operands of one of our ops, by name."""
    return by_name(eqn.params["op"], [v.aval for v in eqn.invars])


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen

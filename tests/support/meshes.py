"""Runs a function on a mesh of four CPU devices, and counts what the devices exchange."""

import collections
import math
import re

import jax
from jax.sharding import AxisType, NamedSharding

from tests.support.backends import kernels_in

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def make_mesh(*kinds):
    return jax.make_mesh((2, 2), ("data", "model"), (kinds * 2)[:2], devices=jax.devices("cpu")[:4])


def traffic(hlo):
    """The elements that each kind of collective returns."""
    counts = collections.Counter()
    for types, kind in COLLECTIVE.findall(hlo):
        shapes = re.findall(r"\w+\[([\d,]*)\]", types)
        counts[kind] += sum(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)
    return counts


def run(mesh, fn, args, specs, out_specs=None):
    """The results, the traffic, and the kernels in the partitioned program."""

    def shardings(specs):
        return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    with jax.set_mesh(mesh):
        args = jax.device_put(args, shardings(specs))
        pinned = {} if out_specs is None else {"out_shardings": shardings(out_specs)}
        compiled = jax.jit(fn, **pinned).lower(*args).compile()
        return compiled(*args), traffic(compiled.as_text()), kernels_in(compiled.as_text())


def sharded_as(array, mesh, spec):
    return array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)

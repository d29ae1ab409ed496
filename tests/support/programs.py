"""Reading dtypes off a traced program."""

import jax
from jax.extend.core import jaxprs_in_params

from mp_kernels.matmul.op import Dot
from mp_kernels.primitive import is_op


def equations(fn, *args):
    """Every equation of `fn`, nested ones included."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def product_dtypes(fn, *args):
    """For each dot and convolution, ours or JAX's, the dtype it multiplies in; "a*b" if they differ."""
    found = []
    for eqn in equations(fn, *args):
        if is_op(eqn) and isinstance(eqn.params["op"], Dot):
            found.append(eqn.params["op"].compute.name)
        elif eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            found.append("*".join(sorted({atom.aval.dtype.name for atom in eqn.invars})))
    return found


def our_ops(fn, *args):
    """For each of our ops, its name and its operands' dtypes."""
    return [
        (eqn.params["op"].name, *(atom.aval.dtype.name for atom in eqn.invars))
        for eqn in equations(fn, *args)
        if is_op(eqn)
    ]


def operand_dtypes(primitive, fn, *args):
    """For each equation of that primitive, the dtype of its last operand."""
    return [eqn.invars[-1].aval.dtype.name for eqn in equations(fn, *args) if eqn.primitive.name == primitive]

"""Lists the equations of a traced program, and their dtypes."""

import jax
from jax.extend.core import jaxprs_in_params

from mp_kernels.ops.attention.op import Attention, AttentionGradient
from mp_kernels.ops.matmul.op import Dot
from mp_kernels.ops.ragged_dot.op import RaggedDot
from mp_kernels.runtime.primitive import is_op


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
        if is_op(eqn) and isinstance(eqn.params["op"], Dot | RaggedDot):
            found.append(eqn.params["op"].compute.name)
        elif is_op(eqn) and isinstance(eqn.params["op"], Attention | AttentionGradient):
            found += [eqn.invars[0].aval.dtype.name] * (2 if isinstance(eqn.params["op"], Attention) else 5)
        elif eqn.primitive.name in ("dot_general", "ragged_dot_general", "conv_general_dilated"):
            found.append("*".join(sorted({atom.aval.dtype.name for atom in eqn.invars[:2]})))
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

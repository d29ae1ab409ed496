"""Lowers a function for a GPU with CPU-only JAX, and runs its Triton kernels in the checking executor."""

import dataclasses

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.triton import dialect

from mp_kernels.core.chips import CHIPS
from tests.simulators import triton_executor


def lower(function, *args, chip=CHIPS["h100"]):
    with jax.sharding.use_abstract_mesh(chip.abstract_mesh()):
        return jax.jit(function, keep_unused=True).trace(*args).lower(lowering_platforms=("cuda",))


def kernels(function, *args):
    """The Triton kernels in `function`, as an H100 would get them."""
    found = []

    def collect(op):
        if "call_target_name" in op.attributes and "triton" in op.attributes["call_target_name"].value:
            found.append(_parse(op))
        return ir.WalkResult.ADVANCE

    module = lower(function, *args).compiler_ir()
    module.operation.walk(collect)
    return found


def _parse(call):
    config = ir.DictAttr(call.attributes["mhlo.backend_config"])
    context = mlir.make_ir_context()
    dialect.register_dialect(context)
    module = ir.Module.parse(config["ir"].value_bytes, context)
    (function,) = module.body.operations
    return triton_executor.Kernel(
        name=config["name"].value,
        body=triton_executor.translate(function.regions[0].blocks[0]),
        grid=tuple(config[f"grid_{axis}"].value for axis in "xyz"),
        results=[triton_executor.shape_and_dtype(result.type) for result in call.results],
        aliases={},
    )


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: triton_executor.Kernel
    elements_read: list[int]  # of each operand


def simulate(function, *args):
    """The results of `function`, and its launches. Everything except Pallas calls runs on the CPU."""
    launches = []

    def run_kernel(equation, operands):
        (kernel,) = kernels(lambda *refs: _bind(equation, refs), *operands)
        aliases = {result: operand for operand, result in equation.params["input_output_aliases"]}
        results, elements_read = triton_executor.execute(
            dataclasses.replace(kernel, aliases=aliases), operands
        )
        launches.append(Launch(kernel, elements_read))
        return results

    def evaluate(closed, operands):
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))

        def read(atom):
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            if equation.primitive.name == "pallas_call":
                outputs = run_kernel(equation, inputs)
            elif equation.primitive.name == "jit":
                outputs = evaluate(equation.params["jaxpr"], inputs)
            elif equation.primitive.name == "reshape":  # XLA would compile one of these for each leaf
                outputs = [np.reshape(inputs[0], equation.params["new_sizes"])]
            else:
                outputs = jax.tree.leaves(_bind(equation, inputs))
            values.update(zip(equation.outvars, outputs, strict=True))
        return [np.asarray(read(atom)) for atom in jaxpr.outvars]

    return evaluate(jax.make_jaxpr(function)(*args), args), launches


def _bind(equation, operands):
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))

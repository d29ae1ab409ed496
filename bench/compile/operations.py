"""Counts the operations of the matrix products in an optimized GPU module. Pallas kernels are not counted."""

import math
import re

from bench.compile.hlo import Computation, Instruction, Module

# Fused attention has two products in its forward pass, and five in its backward pass, which recomputes the
# scores.
_ATTENTION_PRODUCTS = {False: 2, True: 5}


def matmul_operations(module: Module, computation: Computation, instruction: Instruction) -> int:
    """A multiply-add counts as two operations. Attention counts in full, even under a causal mask."""
    if instruction.opcode == "fusion":
        fused = module.computations[instruction.callees("calls")[0]]
        return sum(matmul_operations(module, fused, inner) for inner in fused.instructions.values())
    target = instruction.find(r'custom_call_target="([^"]*)"')
    if instruction.opcode != "dot" and "cublas" not in target and "fmha" not in target:
        return 0
    first, second = (computation.instructions[name].arrays[0].shape for name in instruction.operands[:2])
    if "fmha" in target:
        # The query is [batch, queries, heads, head_dim], and the key is [batch, keys, key_heads, head_dim].
        return 2 * _ATTENTION_PRODUCTS["Backward" in target] * math.prod(first) * second[1]
    contracted = instruction.find(r'(?:lhs_contracting_dims=\{|"lhs_contracting_dimensions":\[)([^}\]]*)')
    length = math.prod(first[int(axis)] for axis in re.findall(r"\d+", contracted))
    return 2 * math.prod(instruction.arrays[0].shape) * length

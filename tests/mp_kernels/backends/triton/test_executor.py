"""One broken kernel for each of the Triton executor's checks. Pallas's interpreter reports none of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from tests.simulators import triton_executor, triton_ir
from tests.simulators.triton_executor import KernelFault

SIZE, BLOCK = 100, 64
X = np.arange(SIZE, dtype=np.float32)


def call(kernel, *, programs=2, aliases=None):
    def with_offsets(x_ref, y_ref):
        offsets = pl.program_id(0) * BLOCK + jnp.arange(BLOCK)
        kernel(x_ref, y_ref, offsets, offsets < SIZE)

    return pl.pallas_call(
        with_offsets,
        jax.ShapeDtypeStruct(X.shape, X.dtype),
        grid=(programs,),
        input_output_aliases=aliases or {},
        compiler_params=plt.CompilerParams(),
    )


def doubles(x_ref, y_ref, offsets, mask):
    plt.store(y_ref.at[offsets], 2 * plt.load(x_ref.at[offsets], mask=mask), mask=mask)


def loads_without_a_mask(x_ref, y_ref, offsets, mask):
    plt.store(y_ref.at[offsets], x_ref[offsets], mask=mask)


def stores_without_a_mask(x_ref, y_ref, offsets, mask):
    y_ref[offsets] = plt.load(x_ref.at[offsets], mask=mask)


def overlaps_its_neighbour(x_ref, y_ref, offsets, mask):
    doubles(x_ref, y_ref, offsets - pl.program_id(0), mask)


def stores_all_lanes_to_one_place(x_ref, y_ref, offsets, mask):
    doubles(x_ref, y_ref, offsets * 0, mask)


def reverses(x_ref, y_ref, offsets, mask):
    plt.store(y_ref.at[offsets], plt.load(x_ref.at[SIZE - 1 - offsets], mask=mask), mask=mask)


def accumulates_into_its_result(x_ref, y_ref, offsets, mask):
    doubles(y_ref, y_ref, offsets, mask)


def overwrites_its_operand(x_ref, y_ref, offsets, mask):
    doubles(x_ref, x_ref, offsets, mask)


def sums_masked_lanes(x_ref, y_ref, offsets, mask):
    values = plt.load(x_ref.at[offsets], mask=mask)
    plt.store(y_ref.at[offsets], values + jnp.sum(values), mask=mask)


@pytest.mark.parametrize("aliases", [None, {0: 0}])
def test_correct_kernel_passes(aliases):
    (y,), (launch,) = triton_ir.simulate(call(doubles, aliases=aliases), X)
    np.testing.assert_array_equal(y, 2 * X)
    assert launch.elements_read == [SIZE]


@pytest.mark.parametrize(
    ("kernel", "options", "fault"),
    [
        (loads_without_a_mask, {}, "out of bounds: program 1 has a load at 64..127"),
        (stores_without_a_mask, {}, "out of bounds: program 1 has a store at 64..127"),
        (overlaps_its_neighbour, {}, "race: program 1 writes what another program writes"),
        (stores_all_lanes_to_one_place, {}, "race: two lanes"),
        (reverses, {"aliases": {0: 0}}, "race: program 1 reads what another program writes"),
        (doubles, {"programs": 1}, "unwritten: 36 elements"),
        (accumulates_into_its_result, {}, "undefined"),
        (overwrites_its_operand, {}, "read-only"),
    ],
)
def test_fault_is_found(kernel, options, fault):
    with pytest.raises(KernelFault, match=fault):
        triton_ir.simulate(call(kernel, **options), X)


def test_store_over_another_programs_operand_is_found():
    def reads_ahead(x_ref, y_ref, offsets, mask):
        plt.store(y_ref.at[offsets], jnp.full(BLOCK, x_ref[SIZE - 1]), mask=mask)

    with pytest.raises(KernelFault, match="race: program 1 writes what another program reads"):
        triton_ir.simulate(call(reads_ahead, aliases={0: 0}), X)


def test_masked_lanes_without_a_fill_value_poison_a_sum():
    (y,), _ = triton_ir.simulate(call(sums_masked_lanes), X)
    assert np.isnan(y).tolist() == [False] * BLOCK + [True] * (SIZE - BLOCK)


def test_offsets_wrap_at_int32():
    programs = 2**31 // BLOCK + 1
    (kernel,) = triton_ir.kernels(call(doubles, programs=programs), X)
    buffers = [triton_executor.HollowBuffer(name, SIZE, X.dtype) for name in "xy"]
    triton_executor.run_program(kernel, programs - 2, buffers)
    with pytest.raises(KernelFault, match="load at -2147483648"):
        triton_executor.run_program(kernel, programs - 1, buffers)

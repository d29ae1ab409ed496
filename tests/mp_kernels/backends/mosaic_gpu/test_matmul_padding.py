"""The Mosaic GPU matmul pads ragged shapes, says so in `explain`, and splits what padding makes too large."""

import dataclasses
import functools
import math

import jax
import pytest

import mp_core as mp
from mp_kernels.core.arrays import BF16, F32
from mp_kernels.core.chips import CHIPS
from mp_kernels.ops.matmul.mosaic_gpu import tiles as tiling
from tests.support import hopper
from tests.support import kernel_cases as cases
from tests.support.backends import needs_mosaic_gpu

pytestmark = needs_mosaic_gpu


def reason(m, k, n, batch=()):
    matmul = functools.partial(mp.matmul, backend="mosaic_gpu", interpret=True)
    a, b = (jax.ShapeDtypeStruct((*batch, *shape), BF16) for shape in ((m, k), (k, n)))
    (row,) = mp.explain(matmul, a, b).rows
    return row.reason


def test_explain_shows_padding_only_where_there_is_some():
    assert "operands are padded from 33 × 65 × 129 to 40 × 128 × 192" in reason(33, 65, 129)
    assert "padded" not in reason(40, 128, 192)


def test_a_vector_is_not_padded_to_a_matrix():
    assert "from 1000 × 1000 × 1 to 1024 × 1024 × 1 " in reason(1000, 1000, 1)


def test_explain_shows_that_padding_beyond_int32_splits_the_product():
    assert "split" not in reason(2, 2, 2, batch=(2**19 - 1,))
    assert "split along batch" in reason(2, 2, 2, batch=(2**19,))


@pytest.mark.parametrize("chip", ["a100", "h100"])
@pytest.mark.parametrize(
    "sizes",
    [(2**29 - 1, 2, 2, 2), (1, 46340, 46340, 46340), (1, 2, 2, 2**30 - 1), (1, 2**31 - 1, 1, 1)],
    ids=str,
)
def test_the_largest_products_are_split_into_parts_that_fit(chip, sizes):
    batch, m, n, k = sizes
    problem = cases.matmul(m, n, k, batch=batch)
    tiles = hopper.candidates(problem, CHIPS[chip])[0]
    while split := tiling.axis_to_split(problem, tiles):
        problem = dataclasses.replace(problem, **dict([split]))
    assert max(map(math.prod, tiling.padded(problem, tiles).array_shapes())) < 2**31


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "batch", "m", "n", "k"),
    [("batch", 5, 3, 4, 5), ("m", 1, 131, 4, 5), ("n", 1, 3, 131, 5), ("k", 1, 3, 4, 131)],
)
def test_a_split_product_is_right(monkeypatch, axis, batch, m, n, k):
    monkeypatch.setattr(tiling, "_INT32_LIMIT", 4096)
    problem = cases.matmul(
        m, n, k, batch=batch, transpose_b=True, bias_dtype=F32, activation="gelu", with_slope=True
    )
    tiles = tiling.MosaicGpuMmaTiles(32, 32, 32, stages=2, band=1, tma=True)
    assert tiling.axis_to_split(problem, tiles)[0] == axis
    arrays = cases.operands(problem)
    cases.assert_right(problem, arrays, jax.jit(hopper.kernel(problem, tiles, interpret=True))(*arrays))

"""Ops that are defined here, outside the package, get everything that the runtime offers."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding

import mp_core as mp
from mp_core.scope import resolve_backend
from mp_kernels.core.arrays import F32, result
from mp_kernels.core.family import Family, Problem
from mp_kernels.core.labels import Labels, Reduction
from mp_kernels.core.op import Dtypes, KernelOp, Op
from mp_kernels.runtime.primitive import call
from tests.support.accuracy import normal
from tests.support.backends import GPU_BACKEND, needs_triton

# This module is its own kernel module: it defines `refusal`, `candidates` and `run`.


@dataclasses.dataclass(frozen=True)
class RowsProblem(Problem):
    rows: int
    width: int

    def array_shapes(self):
        return [(self.rows, self.width)]

    def array_dtypes(self):
        return [F32]


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int


launched = []


def refusal(problem, chip):
    return None


def candidates(problem, chip):
    return [Tiles(problem.rows)]


def run(problem, tiles, x, *, interpret):
    def kernel(x_ref, peak_ref):
        peak_ref[...] = jnp.abs(x_ref[...]).max(-1)

    launched.append(x.shape)
    return [pl.pallas_call(kernel, result((problem.rows,), F32), interpret=interpret)(x)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowPeak(KernelOp):
    """The largest magnitude in each row."""

    leading_axes: int
    reduction: Reduction | None

    family: ClassVar = Family({"triton": __name__, "mosaic_gpu": __name__})

    def labels(self):
        rows = tuple(f"r{axis}" for axis in range(self.leading_axes))
        return Labels({"x": (*rows, "d")}, {"peak": rows}, {"peak": self.reduction} if self.reduction else {})

    def reference(self, args):
        return {"peak": jnp.abs(args["x"]).max(-1)}

    def batched(self, mapped, mesh_axes):
        return dataclasses.replace(self, leading_axes=self.leading_axes + 1), mapped

    def problem(self, avals):
        return RowsProblem(avals["x"].size // avals["x"].shape[-1], avals["x"].shape[-1])

    def in_kernel(self, launch, args):
        x = args["x"]
        return {"peak": launch(x.reshape(-1, x.shape[-1]))[0].reshape(x.shape[:-1])}


def row_peak(x, *, backend=GPU_BACKEND, reduction=Reduction.MAX):
    op = RowPeak(name="row_peak", out_dtypes=Dtypes(peak=F32), leading_axes=x.ndim - 1, reduction=reduction)
    return call(op, resolve_backend(op.name, backend, True), {"x": x})["peak"]


X = normal(0, (4, 8), F32)
PEAKS = np.abs(X).max(-1)
GRADIENT = np.sign(X) * (np.abs(X) == PEAKS[:, None])


@pytest.fixture(autouse=True)
def _fresh_launches():
    launched.clear()
    jax.clear_caches()


def peaks_and_gradient(fn):
    return jax.jit(lambda x: (fn(x), jax.grad(lambda x: fn(x).sum())(x)))


def check(fn, x):
    peaks, gradient = peaks_and_gradient(fn)(x)
    np.testing.assert_array_equal(peaks, PEAKS)
    np.testing.assert_array_equal(gradient, GRADIENT)


def sharded(kind, spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    return mesh, jax.device_put(X, NamedSharding(mesh, spec))


def test_under_vmap_and_grad_it_is_one_launch():
    check(jax.vmap(row_peak), jax.device_put(X, jax.devices("cpu")[0]))
    assert set(launched) == {(4, 8)}


@pytest.mark.usefixtures("no_persistent_cache")  # Under Auto axes, the kernel is traced while XLA compiles.
@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=needs_triton)])
@pytest.mark.parametrize("reduction, shard", [(Reduction.MAX, (2, 4)), (None, (1, 8))])
def test_an_axis_is_split_only_if_its_reduction_is_declared(kind, reduction, shard):
    mesh, x = sharded(kind, P("data", "model"))
    with jax.set_mesh(mesh):
        check(functools.partial(row_peak, reduction=reduction), x)
    assert set(launched) == {shard}


def test_inside_shard_map():
    mesh, x = sharded(AxisType.Explicit, P("data"))
    with jax.set_mesh(mesh):
        check(jax.shard_map(row_peak, in_specs=P("data"), out_specs=P("data")), x)
    assert set(launched) == {(2, 8)}


def test_it_shows_in_explain():
    (row,) = mp.explain(row_peak, X, target="h100").rows
    assert (row.op, row.backend, row.tiles, row.results) == ("row_peak", GPU_BACKEND, "rows=4", "float32[4]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Square(Op):
    def labels(self):
        return Labels({"x": ("i",)}, {"y": ("i",)})

    def reference(self, args):
        return {"y": args["x"] ** 2}


def test_a_backend_without_a_kernel_for_the_op_is_an_error_only_as_an_argument():
    def square(x, backend=None):
        op = Square(name="square", out_dtypes=Dtypes(y=F32))
        return call(op, resolve_backend(op.name, backend, None), {"x": x})["y"]

    with pytest.raises(mp.UnsupportedError, match="square: backend 'triton' has no kernel"):
        square(X[0], "triton")
    with pytest.raises(mp.UnsupportedError, match="row_peak: backend 'mosaic_tpu' has no kernel"):
        row_peak(X, backend="mosaic_tpu")
    with mp.use_backend("triton"):
        np.testing.assert_array_equal(jax.grad(lambda x: jax.vmap(square)(x).sum())(X), 2 * X)

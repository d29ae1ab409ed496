"""`ragged_dot` on every backend that has it, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mp_core as mp
from mp_kernels.core.chips import CHIPS, Chip
from mp_kernels.core.op import XlaTarget
from mp_kernels.ops.ragged_dot import groups
from mp_kernels.runtime.primitive import by_name, is_op
from tests.support import experts, oracles
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import BF16, F16, F32, HAS_MOSAIC_GPU, over
from tests.support.experts import assert_matches
from tests.support.programs import equations
from tests.support.tracing import lower_for, saved_bytes

BACKENDS = ("jnp", "mosaic_gpu")
INT32 = np.iinfo(np.int32)
# Sizes for 37 rows.
SIZES = {
    "uneven, with an empty group and rows left over": [3, 0, 19, 1, 9],
    "all rows in the last group": [0, 0, 0, 0, 37],
    "no rows in any group": [0, 0, 0, 0, 0],
    "negative": [5, -3, 20, INT32.min, 4],
    "beyond the rows": [30, 30, 30, 0, 30],
    "a sum that wraps around": [2, INT32.max, INT32.max, 2, 7],
}


def both(product=mp.ragged_dot, **options):
    def value_and_gradients(x, w, sizes, g):
        y, pullback = jax.vjp(lambda x, w: product(x, w, sizes, **options), x, w)
        return y, *pullback(g)

    return value_and_gradients


def operands(rows=37, k=10, n=6, count=5, dtype=BF16):
    return normal(0, (rows, k), dtype), normal(1, (count, k, n), dtype), normal(2, (rows, n), dtype)


def check(run, x, w, sizes, g):
    with np.errstate(invalid="ignore"):
        expected = experts.with_gradients(x, w, sizes, g)
    for actual, wanted in zip(run(x, w, sizes, g), expected, strict=True):
        assert actual.dtype == x.dtype
        assert_matches(actual, wanted)


def check_hard_sizes_and_values(run, x, w, g, cases=SIZES):
    for name in cases:
        check(run, x, w, np.int32(SIZES[name]), g)
    # These are in the fourth group, which has one row, in the empty group, and in no group.
    x, w, g = x.copy(), w.copy(), g.copy()
    x[22], g[22], w[3], w[1], x[32:], g[32:] = np.nan, np.inf, np.inf, np.nan, np.inf, np.nan
    check(run, x, w, np.int32(next(iter(SIZES.values()))), g)


@over(*BACKENDS, dtypes=(BF16, F16), slow=("float16", "mosaic_gpu"))
def test_one_program_takes_any_sizes_and_keeps_nan_in_its_group(backend, dtype):
    x, w, g = operands(dtype=dtype)
    run = backend.lower("ragged_dot", both(**backend.options), x, w, np.zeros(5, np.int32), g).compile()
    check_hard_sizes_and_values(run, x, w, g)


def in_the_form_for(chip):
    """`both`, with every op replaced by the jnp code that it has for that chip."""

    def run(*args):
        closed = jax.make_jaxpr(both())(*args)
        values = dict(zip(closed.jaxpr.invars, args, strict=True))
        for eqn in closed.jaxpr.eqns:
            inputs = [values[var] for var in eqn.invars]
            if is_op(eqn):
                op = eqn.params["op"]
                values[eqn.outvars[0]] = op.in_xla(by_name(op, inputs), XlaTarget(CHIPS[chip]))["y"]
            else:
                values[eqn.outvars[0]] = eqn.primitive.bind(*inputs, **eqn.params)
        return [values[var] for var in closed.jaxpr.outvars]

    return jax.jit(run)


def test_the_form_for_a_gpu_without_kernels():
    check_hard_sizes_and_values(in_the_form_for("h100"), *operands(dtype=F32))


def test_a_tpu_gets_xlas_own_product():
    x, w, g = operands(dtype=F32)
    assert lower_for(CHIPS["v5e"], both(), x, w, np.zeros(5, np.int32), g).count('"chlo.ragged_dot"') == 3
    # On a CPU, XLA's product lets a NaN in one matrix reach every row, so only the sizes are tested here.
    run = in_the_form_for("v5e")
    for sizes in SIZES.values():
        check(run, x, w, np.int32(sizes), g)


@pytest.mark.slow
@over(*BACKENDS)
@oracles.seeded(4)
@given(rows=st.integers(1, 400), k=st.integers(1, 150), n=st.integers(1, 150), data=st.data())
def test_random_shapes_and_sizes(backend, rows, k, n, data):
    sizes = np.int32(data.draw(st.lists(st.integers(-2, 9) | st.integers(0, rows), min_size=1, max_size=12)))
    x, w, g = operands(rows, k, n, len(sizes))
    check(functools.partial(backend.run, "ragged_dot", both(**backend.options)), x, w, sizes, g)


@over(*BACKENDS, slow=("mosaic_gpu",))
def test_a_weight_gradient_beyond_f16_reaches_the_f32_weight(backend):
    x, w = np.full((4, 8), 256, F16), np.zeros((2, 8, 8), F32)
    y, dx, dw = backend.run("ragged_dot", both(policy="c=f16", **backend.options), x, w, np.int32([2, 2]), x)
    assert (y.dtype, dx.dtype) == (F16, F16)
    np.testing.assert_array_equal(dw, np.full(w.shape, 131072, F32), strict=True)


@over(*BACKENDS, slow=("mosaic_gpu",))
def test_a_weight_gradient_of_many_tiles_is_rounded_once(backend):
    x, w, g = operands(1024, 16, 16, 16)
    run = functools.partial(backend.run, "ragged_dot", both(**backend.options))
    check(run, x, w, np.int32([1024] + [0] * 15), g)


@pytest.mark.parametrize(
    ("sizes", "rows", "expected"),
    [
        (np.int8([100, 100, -100, 100]), 250, [100, 200, 200, 250]),
        (np.uint32([3, 2**32 - 1, 1]), 10, [3, 10, 10]),
        (np.int32([1, *[INT32.max] * 5]), 2**30, [1, *[2**30] * 5]),
        (np.int32([INT32.max - 1, INT32.max, 5, 0]), INT32.max, [INT32.max - 1, *[INT32.max] * 3]),
    ],
)
def test_sizes_never_wrap_around(sizes, rows, expected):
    assert jax.jit(groups.ends_of, static_argnums=1)(sizes, rows).tolist() == expected


@pytest.mark.parametrize("shape", [(0, 3, 4, 2), (5, 0, 4, 2), (5, 3, 4, 0)], ids=str)
def test_empty_operands_give_zeros(shape):
    x, w, g = operands(*shape)
    for actual, like in zip(jax.jit(both())(x, w, np.ones(shape[3], np.int32), g), (g, x, w), strict=True):
        np.testing.assert_array_equal(f64(actual), np.zeros(like.shape), strict=True)


@pytest.mark.parametrize(
    ("dtypes", "options", "expected"),
    [
        ((BF16, F32), {}, F32),
        ((F32, F32), {"policy": "c=bf16"}, BF16),
        ((F32, F32), {"policy": "c=f16,o=f32"}, F32),
        ((BF16, BF16), {"preferred_element_type": F32}, F32),
        ((jnp.int8, jnp.int8), {"policy": "c=bf16", "preferred_element_type": jnp.int32}, jnp.int32),
    ],
)
def test_the_dtypes_are_those_of_matmul(dtypes, options, expected):
    x, w = np.full((3, 4), 100, dtypes[0]), np.full((2, 4, 2), 2, dtypes[1])
    y = mp.ragged_dot(x, w, np.int32([1, 1]), **options)
    assert y.dtype == expected == jax.eval_shape(functools.partial(mp.matmul, **options), x, w[0]).dtype
    assert y[:, 0].tolist() == [800, 800, 0]


@pytest.mark.slow
def test_64_bit_operands_and_sizes():
    with jax.enable_x64():
        x, w, g = operands(dtype=np.float64)
        for run in jax.jit(both()), in_the_form_for("h100"):
            check(run, x, w, np.int64([3, -(2**40), 2**32 + 1, 1, 1]), g)


@pytest.mark.slow
def test_export_with_a_symbolic_number_of_rows():
    (rows,) = jax.export.symbolic_shape("rows")
    x, g = (jax.ShapeDtypeStruct((rows, width), BF16) for width in (10, 6))
    export = jax.export.export(jax.jit(both()), platforms=("cpu", "cuda"))
    exported = export(x, operands()[1], np.zeros(5, np.int32), g)
    for count in (37, 300):
        x, w, g = operands(count)
        check(exported.call, x, w, np.int32([3, 0, 200, -1, 9]), g)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["37", "rows"])
def test_export_with_a_symbolic_number_of_groups(rows):
    rows, count = jax.export.symbolic_shape(f"{rows}, count")
    kinds = ((rows, 10), BF16), ((count, 10, 6), BF16), ((count,), np.int32), ((rows, 6), BF16)
    exported = jax.export.export(jax.jit(both()))(*(jax.ShapeDtypeStruct(*kind) for kind in kinds))
    check_hard_sizes_and_values(exported.call, *operands())


@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "message"),
    [
        ((4, 3), (2, 3, 5), np.float32([2, 2]), r"group_sizes must have an integer dtype.*float32\[2\]"),
        ((4, 3), (2, 3, 5), np.array([True, True]), "group_sizes must have an integer dtype"),
        ((4, 3), (2, 3, 5), [2, 2], "group_sizes must be an array, not list"),
        ((4, 3), (2, 3, 5), np.int32([1, 1, 2]), r"group_sizes must have shape \(2,\).*int32\[3\]"),
        ((4, 3), (2, 3, 5), np.int32([[2, 2]]), r"group_sizes must have shape \(2,\).*int32\[1, 2\]"),
        ((4, 3), (2, 5, 3), np.int32([2, 2]), "as long as the middle axis of rhs"),
        ((1, 4, 3), (2, 3, 5), np.int32([2, 2]), r"lhs must be \[rows, k\].*jax.vmap"),
    ],
)
def test_errors_name_the_cause(lhs, rhs, sizes, message):
    with pytest.raises(TypeError, match=f"ragged_dot: .*{message}"):
        mp.ragged_dot(np.ones(lhs, F32), np.ones(rhs, F32), sizes)


def test_which_backend_runs():
    x, w, g = operands()
    sizes = np.zeros(5, np.int32)

    def backends(target, **options):
        return {row.backend for row in mp.explain(both(**options), x, w, sizes, g, target=target).rows}

    for target in ("a100", "h100", "b200"):
        assert backends(target) == {"mosaic_gpu" if HAS_MOSAIC_GPU else "jnp"}
    assert backends("v5e") == backends("h100", policy="c=f32,o=bf16") == {"jnp"}
    with pytest.raises(mp.UnsupportedError, match="ragged_dot: backend 'mosaic_tpu' has no kernel"):
        mp.ragged_dot(x, w, sizes, backend="mosaic_tpu", interpret=True)


@pytest.mark.parametrize("chip", ["cpu", "h100"])
def test_the_operations_do_not_grow_with_the_number_of_groups(chip):
    rows, k = 4096, 16
    for count in (4, 256):
        args = np.zeros((rows, k), F32), np.zeros((count, k, k), F32), np.zeros(count, np.int32)
        (eqn,) = equations(mp.ragged_dot, *args)
        op, target = eqn.params["op"], XlaTarget(CHIPS.get(chip, Chip("cpu", "cpu")))
        inside = equations(functools.partial(op.in_xla, target=target), by_name(op, args))
        (dot,) = (each for each in inside if each.primitive.name == "dot_general")
        *tiles, height, depth = dot.invars[0].aval.shape
        # A CPU multiplies one tile in each turn of a loop.
        (turns,) = tiles or [groups.most_tiles(rows, count, height)]
        assert depth == k and turns * height <= 2 * rows


MAPPED = [(0, None, 0), (None, 0, None), (0, 0, 0), (1, None, None), (None, None, 0), (None, 3, 1)]


@over(*BACKENDS, slow=("mosaic_gpu",))
@pytest.mark.parametrize(
    "axes", [MAPPED[0], *(pytest.param(axes, marks=pytest.mark.slow) for axes in MAPPED[1:])], ids=str
)
def test_the_gradient_of_vmap(backend, axes):
    every = normal(0, (2, 9, 4), BF16), normal(1, (2, 3, 4, 5), BF16), np.int32([[2, 0, 5], [4, 4, 4]])
    every = [array if axis is not None else array[[0, 0]] for array, axis in zip(every, axes, strict=True)]
    args = [a[0] if axis is None else np.moveaxis(a, 0, axis) for a, axis in zip(every, axes, strict=True)]
    g, mapped = (
        normal(2, (2, 9, 5), BF16),
        jax.vmap(functools.partial(mp.ragged_dot, **backend.options), axes),
    )
    results = backend.run("ragged_dot", both(mapped), *args, g)
    expected = map(np.stack, zip(*map(experts.with_gradients, *every, g), strict=True))
    for actual, wanted, axis in zip(results, expected, (0, *axes[:2]), strict=True):
        assert_matches(actual, wanted.sum(0) if axis is None else np.moveaxis(wanted, 0, axis))


@pytest.mark.slow
@over(*BACKENDS)
def test_gradients_for_each_example_under_two_vmaps(backend):
    x, g, w = normal(0, (2, 3, 9, 4), BF16), normal(1, (2, 3, 9, 5), BF16), normal(2, (2, 3, 4, 5), BF16)
    sizes = np.int32([[2, 0, 5], [4, 4, 4], [0, 1, 0]])
    mapped = jax.vmap(jax.vmap(both(**backend.options), (0, None, 0, 0)), (0, 0, None, 0))
    results = backend.run("ragged_dot", mapped, x, w, sizes, g)
    for i, j in np.ndindex(2, 3):
        expected = experts.with_gradients(x[i, j], w[i], sizes[j], g[i, j])
        for actual, wanted in zip(results, expected, strict=True):
            assert_matches(np.asarray(actual)[i, j], wanted)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    x, w, g = operands(dtype=F32)

    def group_by_group(x, w, sizes):
        parts = [x[own] @ matrix for own, matrix in zip(experts.slices(sizes, len(x)), w, strict=True)]
        return jnp.pad(jnp.concatenate(parts), ((0, len(x) - sizes.sum()), (0, 0)))

    def derivatives(product):
        def loss(x, w):
            return (jnp.sin(product(x, w, np.int32([3, 0, 19, 1, 9]))) * g).sum()

        def squared_gradient(x, w):
            return sum(jnp.square(each).sum() for each in jax.grad(loss, (0, 1))(x, w))

        tangents = x[::-1], w[::-1]
        return jax.jvp(jax.grad(loss, (0, 1)), (x, w), tangents), jax.grad(squared_gradient, (0, 1))(x, w)

    ours, theirs = (jax.jit(functools.partial(derivatives, f))() for f in (mp.ragged_dot, group_by_group))
    jax.tree.map(assert_accurate, ours, theirs)


def test_the_backward_pass_keeps_half_precision_factors_and_checkpoint_sees_a_dot():
    x, w, _ = operands(dtype=F32)
    sizes = np.zeros(5, np.int32)
    product = functools.partial(mp.ragged_dot, group_sizes=sizes, policy="c=bf16")
    assert saved_bytes(product, x, w) <= (x.nbytes + w.nbytes) // 2 + sizes.nbytes

    def products(policy):
        loss = jax.checkpoint(lambda x: jnp.sin(product(x, w)).sum(), policy=policy)
        return sum(map(is_op, equations(jax.grad(loss), x)))

    assert (products(None), products(jax.checkpoint_policies.dots_with_no_batch_dims_saveable)) == (3, 2)

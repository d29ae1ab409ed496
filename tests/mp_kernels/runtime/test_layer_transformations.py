"""LayerNorm, the gated MLP, attention and the loss under every transformation, each beside plain jnp."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import mp_core as mp
from tests.support.accuracy import assert_accurate, normal
from tests.support.slow import slow_except
from tests.support.tracing import with_gradients

P = jax.P
# The length is above the size of one block of queries.
LONG = 258


def plain_layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-6) * scale + bias


def plain_mlp(x, w_gate, w_up, w_down, scale):
    h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale
    return (jax.nn.silu(h @ w_gate) * (h @ w_up)) @ w_down


def plain_losses(x, w, bias, weights, labels):
    return -(jax.nn.log_softmax(x @ w + bias) * jax.nn.one_hot(labels, w.shape[1])).sum(-1) * weights**2


def our_loss(reduction, x, w, bias, weights, labels):
    return mp.linear_cross_entropy(
        x, w, labels, bias=bias, weights=weights**2, reduction=reduction, chunk_size=5
    )


ROWS, COLUMNS = ((4, 3, 8), P("data")), ((8, 6), P(None, "model"))
LOSS_OPERANDS = [ROWS, COLUMNS, ((6,), P("model")), ((4, 3), P("data")), ((4, 3), P("data"))]
# Ours, plain jnp, and each operand's shape and sharding. The loss's last operand is the labels.
OPS = {
    "layer_norm": (mp.layer_norm, plain_layer_norm, [ROWS, ((8,), P()), ((8,), P())]),
    "gated_mlp": (
        lambda *args: mp.gated_mlp(*args[:4], norm_scale=args[4]),
        plain_mlp,
        [ROWS, COLUMNS, COLUMNS, ((6, 8), P("model")), ((8,), P())],
    ),
    "attention": (
        functools.partial(mp.dot_product_attention, is_causal=True),
        functools.partial(jax.nn.dot_product_attention, is_causal=True),
        [((2, 5, heads, 4), P("data", None, "model")) for heads in (4, 2, 2)]
        + [((1, 4, 5, 5), P(None, "model"))],
    ),
    "mean loss": (
        functools.partial(our_loss, "mean"),
        lambda *args: plain_losses(*args).sum() / (args[3] ** 2).sum(),
        LOSS_OPERANDS,
    ),
    "token losses": (functools.partial(our_loss, "none"), plain_losses, LOSS_OPERANDS),
}
each_op = pytest.mark.parametrize("name", OPS)


def operands(name, extra=()):
    arrays = [normal(seed, (*extra, *shape), np.float32, 0.7) for seed, (shape, _) in enumerate(OPS[name][2])]
    return [*arrays[:-1], (np.abs(arrays[-1]) * 9).astype(np.int32) % 6] if "loss" in name else arrays


def assert_same(actual, expected):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for a, e in (pair for pair in pairs if pair[0].dtype != jax.dtypes.float0):
        assert_accurate(a, e)


def compare(name, transform, args):
    """Checks the transformed op's value, and the gradients of all its arguments."""
    ours, plain, _ = OPS[name]
    cotangent = normal(9, jax.eval_shape(transform(plain), *args).shape, np.float32)
    assert_same(*(jax.jit(with_gradients(transform(fn)))(cotangent, *args) for fn in (ours, plain)))


@each_op
@pytest.mark.parametrize("mapped", slow_except([0, 1, -1], 1))
def test_vmap_over_one_argument(name, mapped):
    args, in_axes = operands(name), [None] * len(OPS[name][2])
    args[mapped], in_axes[mapped] = np.moveaxis(operands(name, (3,))[mapped], 0, 1), 1
    compare(name, lambda fn: jax.vmap(fn, tuple(in_axes)), args)


@pytest.mark.slow
@each_op
def test_per_example_gradients(name):
    args = [operands(name, (3,))[0], *operands(name)[1:]]

    def per_example(fn):
        gradient = jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), range(len(args)), allow_int=True)
        return jax.jit(jax.vmap(gradient, (0, *[None] * (len(args) - 1))))(*args)

    assert_same(*map(per_example, OPS[name][:2]))


@pytest.mark.slow
@each_op
def test_scan_over_checkpointed_calls(name):
    compare(
        name,
        lambda fn: lambda *args: jax.lax.map(lambda xs: jax.checkpoint(fn)(*xs), args),
        operands(name, (2,)),
    )


def directional(fn, args, outer, inner):
    """A second derivative along one direction in all the floating operands."""

    def along(step):
        moved = [x + step * jnp.cos(3 * x) if x.dtype == np.float32 else x for x in args]
        return jnp.sin(fn(*moved)).sum()

    return outer(inner(along))(0.0)


def forward(fn):
    return lambda x: jax.jvp(fn, (x,), (1.0,))[1]


@pytest.mark.slow
@each_op
@pytest.mark.parametrize(
    ("outer", "inner"),
    [(forward, jax.grad), (jax.grad, forward), (jax.grad, jax.grad), (forward, forward)],
)
def test_second_derivatives(name, outer, inner):
    ours, plain = (
        jax.jit(functools.partial(directional, fn, outer=outer, inner=inner))(operands(name))
        for fn in OPS[name][:2]
    )
    np.testing.assert_allclose(ours, plain, rtol=1e-4)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_operands_are_not_gathered(name, kind):
    (ours, plain, layout), args = OPS[name], operands(name)

    def step(fn):
        return jax.jit(
            jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), range(len(args)), allow_int=True)
        )

    expected = step(plain)(*args)
    with jax.set_mesh(mesh_of(kind)):
        sharded = [jax.device_put(x, spec) for x, (_, spec) in zip(args, layout, strict=True)]
        program = step(ours).lower(*sharded).compile()
        assert_same(program(*sharded), expected)
        assert mp.explain(step(ours), *sharded).rows
    assert not re.findall(r"all-gather|all-to-all", program.as_text())


@each_op
@pytest.mark.slow
def test_forward_mode_and_second_derivatives_under_explicit_axes(name):
    (ours, plain, layout), args = OPS[name], operands(name)

    def both(fn, args):
        return [
            directional(fn, args, outer, inner) for outer, inner in [(forward, forward), (jax.grad, jax.grad)]
        ]

    expected = jax.jit(functools.partial(both, plain))(args)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        sharded = [jax.device_put(x, spec) for x, (_, spec) in zip(args, layout, strict=True)]
        np.testing.assert_allclose(jax.jit(functools.partial(both, ours))(sharded), expected, rtol=1e-4)


@pytest.mark.slow
@each_op
def test_inside_shard_map(name):
    args = [operands(name, (4,))[0], *operands(name)[1:]]

    def mapped(fn):
        specs = (P(("data", "model")), *[P()] * (len(args) - 1))
        per_device = lambda x, *rest: fn(x[0], *rest)[None]  # noqa: E731
        return jax.shard_map(per_device, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=specs[0])

    compare(name, mapped, args)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("mean loss", [P("data"), P("data", "model"), P(), P(), P()]),
        ("token losses", [P(None, None, "model"), P("model"), P(), P("data"), P()]),
        ("attention", [P(None, None, ("data", "model")), P(), P(), P()]),
        ("gated_mlp", [P("data"), P("data"), P("data"), P(None, "data"), P("data")]),
    ],
)
def test_less_usual_shardings(name, specs, kind):
    (ours, plain, _), args = OPS[name], operands(name)
    step = lambda fn: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2, 3)))  # noqa: E731
    expected = step(plain)(*args)
    with jax.set_mesh(mesh_of(kind)):
        assert_same(step(ours)(*map(jax.device_put, args, specs)), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_attention_on_a_long_sequence_that_is_split_between_devices(kind):
    args = [normal(seed, (2, LONG, 2, 4), np.float32) for seed in range(4)]
    ours, plain, _ = OPS["attention"]
    expected = jax.jit(with_gradients(plain))(*args)
    with jax.set_mesh(mesh_of(kind)):
        assert_same(jax.jit(with_gradients(ours))(*jax.device_put(args, P("data", "model"))), expected)


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion(name, x64):
    (ours, plain, _), args = OPS[name], operands(name)
    expected = jax.jit(plain)(*args)
    with contextlib.ExitStack() as stack:
        for setting in (
            jax.enable_x64(x64),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            stack.enter_context(setting)
        with mp.use_policy("c=f16,o=f32"):
            y, gradients = jax.jit(with_gradients(ours))(expected, *args)
    assert_accurate(y, expected, bound=2e-3)
    assert gradients[1].dtype == np.float32


@each_op
def test_export_with_a_symbolic_batch(name):
    (ours, plain, layout), args = OPS[name], operands(name)
    (batch,) = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]) if spec and spec[0] == "data" else x.shape, x.dtype)
        for x, (_, spec) in zip(args, layout, strict=True)
    ]
    gradient = lambda fn: jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), 1))  # noqa: E731
    exported = jax.export.export(gradient(ours), platforms=("cpu", "cuda", "tpu"))(*types)
    assert_accurate(exported.call(*args), gradient(plain)(*args))

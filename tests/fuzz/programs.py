"""Random programs under `autocast`, against an interpreter that only rounds products' operands and results.

A program is a list of steps. Each step computes an array from the previous one, `a`, and an earlier one, `b`.
All have the same shape and stay near 1, so that any step can follow any other, in f16 too.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import mp_core as mp
from tests.fuzz import comparison

# Both axes are sometimes shorter and sometimes longer than a reduction that the backward pass keeps.
SHAPES = [(1, 16), (4, 8), (4, 32), (16, 16), (17, 6)]


@dataclasses.dataclass
class Inputs:
    """What a step may use besides `a` and `b`. `rounded` is applied around each product."""

    w: jax.Array
    kernel: jax.Array
    gain: jax.Array
    bias: jax.Array
    mask: jax.Array  # [rows, rows], with a row that is all False
    indices: jax.Array  # [rows], of which some are out of range
    rounded: Callable

    def dot(self, a, b, spec="ij,jk->ik"):
        return self.rounded(jnp.einsum(spec, self.rounded(a), self.rounded(b)))

    def conv(self, a, **options):
        image, kernel = self.rounded(a[None, None]), self.rounded(self.kernel)
        return self.rounded(lax.conv_general_dilated(image, kernel, (1, 1), "SAME", **options))[0]


def attention(a, b, p, masked=lambda s: s, softmax=jax.nn.softmax):
    scores = p.dot(a, b, "qd,kd->qk") / a.shape[1] ** 0.5
    return p.dot(softmax(masked(scores)), b)


def rms(a, axis=-1):
    return a * lax.rsqrt((a * a).mean(axis, keepdims=True) + 0.01)


def own_softmax(a):
    exponentials = jnp.exp(a - a.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def row_max(a):
    return a.max(-1, keepdims=True)


def is_zero_after_the_maximum(a):
    # If `a` ended in a multiplication, XLA could fuse it with the subtraction, and miss the zero in f32 too.
    a = a / (2 + jnp.abs(a))
    return a - lax.stop_gradient(row_max(a)) >= 0


def causal(a):
    return jnp.tri(len(a), dtype=bool)


def above_picked(a, p):
    picked = (a * jax.nn.one_hot(p.indices, a.shape[1])).sum(-1, keepdims=True)
    return jnp.where(a >= picked, a, 0)


PRODUCTS = {
    "dot": lambda a, b, p: p.dot(a, p.w),
    "dense": lambda a, b, p: p.dot(a, p.w) + p.bias,
    "scaled dot": lambda a, b, p: p.dot(a, p.w, "ij,kj->ik") * 0.7,
    "dot with a learned scale": lambda a, b, p: p.dot(a, p.w) / (1 + p.gain[0] ** 2),
    "weight first": lambda a, b, p: p.dot(p.w, a, "kj,ij->ki").T,
    "residual": lambda a, b, p: b + p.dot(a, p.w),
    "gated": lambda a, b, p: jax.nn.silu(p.dot(a, p.w)) * jnp.tanh(p.dot(b, p.w.T)),
    "convolution": lambda a, b, p: p.conv(a)[0],
    "dilated convolution": lambda a, b, p: p.conv(a, rhs_dilation=(1, 2)).mean(0) + p.bias,
    "maxout": lambda a, b, p: p.conv(a).max(0),
    "attention": attention,
    "causal attention": lambda a, b, p: attention(a, b, p, lambda s: jnp.where(causal(a), s, -jnp.inf)),
    "masked attention": lambda a, b, p: attention(a, b, p, lambda s: jnp.where(p.mask, s, -1e9)),
    "additive mask": lambda a, b, p: attention(a, b, p, lambda s: s + jnp.where(p.mask, 0, -1e30)),
    "two masks": lambda a, b, p: attention(
        a, b, p, lambda s: jnp.where(causal(a), s + jnp.where(p.mask, 0, -1e9), -1e9)
    ),
    "attention with a learned bias": lambda a, b, p: attention(a, b, p, lambda s: s + b[:, 0]),
    "capped attention with dropout": lambda a, b, p: attention(
        a, b, p, lambda s: 3 * jnp.tanh(s / 3), lambda s: jnp.where(p.mask, jax.nn.softmax(s) / 0.8, 0)
    ),
    "attention with a sink": lambda a, b, p: attention(
        a, b, p, softmax=lambda s: jax.nn.softmax(jnp.hstack([s, jnp.full((len(s), 1), a[0, 0])]))[:, :-1]
    ),
}
OTHERS = {
    "add": lambda a, b, p: (a + b) * 0.7,
    "subtract": lambda a, b, p: a - 0.9 * b,
    "multiply": lambda a, b, p: a * jnp.tanh(b),
    "divide": lambda a, b, p: a / (1 + b * b),
    "affine": lambda a, b, p: a * p.gain + p.bias,
    "offset": lambda a, b, p: (a + 300) - 300,
    "relu": lambda a, b, p: jax.nn.relu(a),
    "gelu": lambda a, b, p: jax.nn.gelu(a),
    "softplus": lambda a, b, p: jax.nn.softplus(a),
    "abs": lambda a, b, p: jnp.abs(a) - 0.8,
    "clip": lambda a, b, p: jnp.clip(a, -0.7, 0.9),
    "maximum": lambda a, b, p: jnp.maximum(a, b),
    "saturate": lambda a, b, p: jnp.log(1.01 - jnp.tanh(a) ** 2),
    "sine": lambda a, b, p: jnp.sin(3 * a),
    "stop_gradient": lambda a, b, p: a + lax.stop_gradient(jnp.tanh(b) - a),
    "row maximum": lambda a, b, p: row_max(a) * p.gain,
    "column minimum": lambda a, b, p: a.min(0) + 0.5 * b,
    "global maximum": lambda a, b, p: a / (1 + jnp.abs(a).max()),
    "max pool": lambda a, b, p: lax.reduce_window(a, -jnp.inf, lax.max, (1, 3), (1, 1), "SAME"),
    "running maximum": lambda a, b, p: lax.cummax(a, 1),
    "mean": lambda a, b, p: a - b.mean(0) / 2,
    "cumsum": lambda a, b, p: a.cumsum(1) / 4,
    "softmax": lambda a, b, p: 4 * jax.nn.softmax(a),
    "own softmax": lambda a, b, p: 4 * own_softmax(a),
    "log_softmax": lambda a, b, p: jax.nn.log_softmax(a) + 3,
    "compare": lambda a, b, p: jnp.where(a > b, a, 0.5 * b),
    "equal to the maximum": lambda a, b, p: jnp.where(a == row_max(a), 3 * a, 0.1 * b),
    "zero after the maximum": lambda a, b, p: is_zero_after_the_maximum(a) * a + 0.1 * b,
    "above the mean": lambda a, b, p: jnp.where(a > a.mean(-1, keepdims=True), a, 0),
    "above the label": lambda a, b, p: above_picked(a, p),
    "argmax": lambda a, b, p: b * 0.1 + jnp.take_along_axis(a, a.argmax(-1, keepdims=True), 1),
    "top_k": lambda a, b, p: jnp.where(a >= lax.top_k(a, 3)[0][:, -1:], a, 0),
    "sort": lambda a, b, p: jnp.sort(a),
    "argsort": lambda a, b, p: jnp.take_along_axis(a, jnp.argsort(b), 1),
    "gather": lambda a, b, p: a[p.indices],
    "pick": lambda a, b, p: b - jnp.take_along_axis(a, p.indices[:, None], 1, mode="fill", fill_value=0),
    "mapped pick": lambda a, b, p: b - jax.vmap(lambda row, i: row[i[None]])(a, p.indices),
    "scatter": lambda a, b, p: b.at[p.indices].add(a) / 2,
    "move": lambda a, b, p: jnp.concatenate([a[:, 3:], b[::-1, :3]], 1),
    "dynamic slice": lambda a, b, p: lax.dynamic_update_slice(b, a[:, :2], (0, p.indices[0])),
    "rms_norm": lambda a, b, p: rms(a) * p.gain,
    "sum and rms_norm": lambda a, b, p: (lambda h: rms(h) * jnp.tanh(h))(a + b),
    "sum and rms_norm with a gain": lambda a, b, p: (lambda h: rms(h) * p.gain + h / 2)(a + b),
    "layer_norm": lambda a, b, p: jax.nn.standardize(a, epsilon=0.01) * p.gain + p.bias,
    "norm of the columns": lambda a, b, p: rms(a, 0),
}
STEPS = PRODUCTS | OTHERS


def with_custom_jvp(body, a, b, p):
    def function(a, b, *weights):
        return body(a, b, dataclasses.replace(p, **dict(zip(WEIGHTS, weights, strict=True))))

    def rule(primals, tangents):
        y, tangent = jax.jvp(function, primals, tangents)
        return y, 0.5 * tangent

    custom = jax.custom_jvp(function)
    custom.defjvp(rule)
    return custom(a, b, *(getattr(p, name) for name in WEIGHTS))


def with_custom_vjp(body, a, b, p):
    """The backward rule compares a residual with its saved maximum."""

    def forward(h):
        return jnp.tanh(h), (h, row_max(h))

    custom = jax.custom_vjp(jnp.tanh)
    custom.defvjp(forward, lambda saved, g: (jnp.where(saved[0] == saved[1], 2 * g, 0.2 * g),))
    return custom(body(a, b, p))


def with_closure(body, a, b, p):
    """The backward rule closes over an activation."""
    gate, custom = lax.stop_gradient(jax.nn.sigmoid(a)), jax.custom_vjp(lambda h: h)
    custom.defvjp(lambda h: (h, None), lambda _, g: (g * gate,))
    return custom(body(a, b, p))


WEIGHTS = ("w", "kernel", "gain", "bias")
SAVE_DOTS = jax.checkpoint_policies.dots_saveable
# Each runs a shorter program, `body`.
NESTED = {
    "jit": lambda body, a, b, p: jax.jit(lambda a, b: body(a, b, p))(a, b),
    "checkpoint": lambda body, a, b, p: jax.checkpoint(lambda a, b: body(a, b, p))(a, b),
    "checkpoint that saves dots": lambda body, a, b, p: jax.checkpoint(
        lambda a, b: body(a, b, p), policy=SAVE_DOTS
    )(a, b),
    "scan": lambda body, a, b, p: lax.scan(lambda h, _: (body(h, b, p), None), a, length=2)[0],
    "scan over inputs": lambda body, a, b, p: lax.map(lambda h: body(h, b, p), jnp.stack([a, b])).mean(0),
    "cond": lambda body, a, b, p: lax.cond(p.indices[0] > 0, lambda: body(a, b, p), lambda: body(b, a, p)),
    "vmap": lambda body, a, b, p: jax.vmap(lambda h: body(h, b, p))(jnp.stack([a, b])).mean(0),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "custom_vjp with a closure": with_closure,
}
# JAX itself can't call these rules once the loop or the call around them has been traced.
ONLY_OUTERMOST = ("custom_jvp", "custom_vjp with a closure")


def random_steps(rng, count, depth=0):
    """Each step is its name, the position of `b`, and its body if it has one."""
    steps = []
    for i in range(count):
        kind = PRODUCTS if i == depth == 0 else rng.choice([PRODUCTS, OTHERS, NESTED], p=[0.25, 0.6, 0.15])
        names = [name for name in (OTHERS if depth > 1 else kind) if not (depth and name in ONLY_OUTERMOST)]
        name = str(rng.choice(names))
        body = random_steps(rng, rng.integers(1, 3), depth + 1) if name in NESTED else None
        steps.append((name, int(rng.integers(i + 2)), body))
    return steps


def interpret(steps, a, b, p):
    values = [b, a]
    for name, other, body in steps:
        step = (
            STEPS[name]
            if body is None
            else functools.partial(NESTED[name], functools.partial(interpret, body))
        )
        values.append(step(values[-1], values[other], p))
    return values[-1]


def rounding(dtype, noise=None):
    """Rounds to `dtype`, and so rounds the cotangent too. With `noise`, it may round the other way."""

    def rounded(x):
        if noise is not None:
            x = x * (1 + float(jnp.finfo(dtype).eps) * noise.uniform(-0.5, 0.5, x.shape).astype(np.float32))
        return x.astype(dtype).astype(np.float32)

    return rounded


def check(seed):
    """Checks the values and the gradients of this seed's program. Every fourth runs without `jit`."""
    rng = np.random.default_rng(seed)
    steps, (rows, width) = random_steps(rng, rng.integers(2, 7)), SHAPES[rng.integers(len(SHAPES))]
    dtype, fuse, jitted = [jnp.bfloat16, jnp.float16][rng.random() < 0.3], rng.random() < 0.8, seed % 4 != 3

    def normal(*shape, scale=1.0):
        return (rng.normal(size=shape) * scale).astype(np.float32)

    weights = normal(width, width, scale=width**-0.5), normal(2, 1, 3, 3, scale=0.33), *normal(2, width)
    mask = (rng.random((rows, rows)) < 0.7) & (np.arange(rows) != rng.integers(rows + 1))[:, None]
    args = *normal(2, rows, width), *weights, mask, rng.integers(-2, max(rows, width) + 3, rows, np.int32)
    args, cotangent = jax.device_put(args), jnp.asarray(normal(rows, width))

    def program(rounded):
        return lambda a, b, *rest: interpret(steps, a, b, Inputs(*rest, rounded))

    def reference(rounded):
        # One op at a time, XLA has no chance to skip a rounding.
        with jax.disable_jit():
            return comparison.with_gradients(program(rounded), cotangent)(*args)

    def equally_right_runs():
        yield reference(lambda x: x)
        yield from (reference(rounding(dtype, rng)) for _ in range(40))

    fast = mp.autocast(program(lambda x: x), mp.Policy(jnp.float32, dtype, dtype), fuse=bool(fuse))
    run = comparison.with_gradients(fast, cotangent)
    actual, expected = (jax.jit(run) if jitted else run)(*args), reference(rounding(dtype))
    assert all(np.isfinite(x).all() for x in expected), f"The reference of {steps} is not finite."
    description = f"{steps} on {rows} × {width} in {np.dtype(dtype)}, {fuse=}, {jitted=}"
    comparison.assert_close(
        actual, expected, 2 * float(jnp.finfo(dtype).eps), equally_right_runs(), description
    )

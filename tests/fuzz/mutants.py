"""Changes one op of a norm, of attention or of a loss, and compares `fuse=True` with `fuse=False`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

import mp_core as mp
from tests.fuzz import comparison
from tests.support import losses, spellings
from tests.support.fusion import fused_ops

# Each is applied to an equation's result, or to one of its operands.
CHANGES = {
    "nothing": lambda x: x,
    "double": lambda x: 2 * x,
    "times -0.3": lambda x: x * -0.3,
    "times 0": lambda x: x * 0.0,
    "divide by 0": lambda x: x / 0.0,
    "times NaN": lambda x: x * np.nan,
    "a large factor and its inverse": lambda x: x * 1e-8 * 1e8,
    "plus 1": lambda x: x + 1,
    "plus 0": lambda x: x + 0.0,
    "from 0": lambda x: 0.0 - x,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "abs": jnp.abs,
    "at least 0": lambda x: jnp.maximum(x, 0.0),
    "tanh": jnp.tanh,
    "stop_gradient": lax.stop_gradient,
    "straight-through clip": lambda x: x + lax.stop_gradient(jnp.clip(x, -1, 1) - x),
    "plus its tanh": lambda x: x + jnp.tanh(x),
    "times its tanh": lambda x: x * jnp.tanh(x),
    "through bf16": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "through integers": lambda x: x.astype(np.int32).astype(x.dtype),
    "first element": lambda x: jnp.broadcast_to(x.ravel()[0], x.shape),
    "reverse": lambda x: jnp.flip(x),
    "swap the last axes": lambda x: x.swapaxes(-1, -2).reshape(x.shape) if x.ndim > 1 else -x,
    "transpose": lambda x: x.T.reshape(x.shape),
    "times a ramp": lambda x: x * jnp.linspace(1, 2, x.shape[-1]) if x.ndim else 3 * x,
    "times a ramp along the first axis": lambda x: (x.T * jnp.linspace(1, 2, len(x))).T if x.ndim else 3 * x,
    "plus a ramp": lambda x: x + jnp.linspace(1, 2, x.shape[-1]) if x.ndim else 3 + x,
    "mask by its sign": lambda x: jnp.where(x > 0, x, -1e9),
    "mask a pattern": lambda x: jnp.where(np.arange(x.size).reshape(x.shape) % 3 > 0, x, -1e9),
    "add a mask": lambda x: x + np.where(np.arange(x.size).reshape(x.shape) % 8 > 3, 0, np.float32(-1e9)),
}
BINARY = [lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min]
UNARY = [lax.sqrt, lax.rsqrt, lax.exp, lax.exp2, lax.square, lax.neg]
REDUCTIONS = [lax.reduce_sum, lax.reduce_max, lax.reduce_min]


def other_op(eqn, operands, choice):
    """Another op of the same kind on the same operands, or None."""
    name = eqn.primitive.name
    if name in [op.__name__ for op in BINARY]:
        return BINARY[choice % len(BINARY)](*operands[:: 1 if choice % 7 else -1])
    if name in [op.__name__ for op in UNARY]:
        return UNARY[choice % len(UNARY)](*operands)
    if name in [op.__name__ for op in REDUCTIONS]:
        axes = eqn.params["axes"] if choice % 2 else [choice % operands[0].ndim]
        result = REDUCTIONS[choice % len(REDUCTIONS)](operands[0], axes)
        return jnp.resize(result, eqn.outvars[0].aval.shape)
    return lax.select_n(*operands[:1], *operands[:0:-1]) if name == "select_n" else None


def is_f32(atom):
    return atom.aval.dtype == np.float32


def mutated(fn, args, rng):
    """Returns `fn` with one equation changed, and a description."""
    with jax.disable_jit():
        closed = jax.make_jaxpr(fn)(*args)
    eqns = closed.jaxpr.eqns
    target = eqns[rng.choice([i for i, eqn in enumerate(eqns) if is_f32(eqn.outvars[0])])]
    kind = str(rng.choice(["result", "operand", "op", "also return"], p=[0.4, 0.35, 0.2, 0.05]))
    name, choice = str(rng.choice(list(CHANGES))), int(rng.integers(1000))

    def change(x):
        return CHANGES[name](jnp.asarray(x, np.float32))

    def mutant(*args):
        values = dict(
            zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args], strict=True)
        )
        also = []
        for eqn in eqns:
            operands = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
            positions = [i for i, atom in enumerate(eqn.invars) if is_f32(atom)]
            if eqn is target and kind == "operand" and positions:
                position = positions[choice % len(positions)]
                operands[position] = change(operands[position])
            results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            results = list(results) if eqn.primitive.multiple_results else [results]
            if eqn is target and kind == "op" and (other := other_op(eqn, operands, choice)) is not None:
                results[0] = other
            elif eqn is target and kind in ("result", "op"):
                results[0] = change(results[0])
            elif eqn is target and kind == "also return":
                also.append(results[0])
            values.update(zip(eqn.outvars, results, strict=True))
        return [*(values[var] for var in closed.jaxpr.outvars), *also]

    return mutant, f"{kind} of equation {eqns.index(target)} ({target.primitive.name}): {name}, {choice}"


def with_given_mask(change):
    """Attention whose mask is an argument, so that no pattern can read it."""
    return lambda q, k, v, mask: spellings.attention(q, k, v, scores=lambda s: change(s, mask))


def sum_and_norm(x, g, b):
    total = x + jnp.sin(x) * b
    return spellings.rms(total, g), total


def one_row(fn):
    return lambda x, g, b: fn(x[0, :1], g, b)


def with_head(loss):
    def fn(x, w, bias, weights):
        return losses.model(loss)({"x": x, "w": w, "bias": bias, "weights": weights})[0]

    return fn


_NORMS = spellings.RMS_NORMS | {f"layer norm, {name}": fn for name, fn in spellings.LAYER_NORMS.items()}
_NORMS |= {"a sum": sum_and_norm, "a sum of one row": one_row(sum_and_norm)}
_NORMS |= {"a layer norm of one row": one_row(spellings.LAYER_NORMS["jnp.var"])}
PATTERNS = [
    *((name, fn, spellings.NORM_ARGS) for name, fn in _NORMS.items()),
    *((name, fn, spellings.QKV) for name, fn in spellings.ATTENTIONS.items() if "checkpoint" not in name),
    *(
        (f"given mask {i}", with_given_mask(change), (*spellings.QKV, spellings.MASK))
        for i, change in enumerate(spellings.MASKINGS)
    ),
    *(
        (name, with_head(loss), list(losses.PARAMS.values()))
        for name, loss in (losses.WEIGHTED_SUMS | losses.OTHERS).items()
    ),
]


def check(seed):
    """Returns whether anything in this seed's mutant was fused. If not, there is nothing to compare."""
    rng = np.random.default_rng(seed)
    pattern, fn, args = PATTERNS[rng.integers(len(PATTERNS))]
    mutant, description = mutated(fn, args, rng)
    dtype, size = [jnp.float16, jnp.bfloat16][rng.random() < 0.3], np.float32(rng.choice([1, 1, 2, 1 / 16]))
    fast, plain = (
        mp.autocast(mutant, mp.Policy(jnp.float32, dtype, dtype), fuse=fuse) for fuse in (True, False)
    )
    args = [x * size if x.dtype == np.float32 else x for x in args]
    if not fused_ops(fast, *args):
        return False
    cotangents = [rng.normal(size=y.shape).astype(y.dtype) for y in jax.eval_shape(mutant, *args)]
    run_fast, run_plain, run_f32 = (
        jax.jit(comparison.with_gradients(f, cotangents)) for f in (fast, plain, mutant)
    )

    def nearby(x):
        noise = float(jnp.finfo(dtype).eps) * rng.uniform(-0.5, 0.5, x.shape).astype(np.float32)
        return x * (1 + noise) if x.dtype == np.float32 else x

    def equally_right_runs():
        yield from (run_plain(*map(nearby, args)) for _ in range(20))
        yield run_f32(*args)

    actual, expected = run_fast(*args), run_plain(*args)
    description = f"{pattern}, {description}, in {np.dtype(dtype)} at size {size}"
    # A NaN that the traced code gives must not turn into a number, unless it comes from rounding.
    # That includes the mutation that rounds to bf16, in which f32's lowest value becomes -inf.
    in_f32 = functools.cache(lambda: run_f32(*args))
    for i in range(0 if "through bf16" in description else len(cotangents)):
        hidden = np.isfinite(actual[i]) & ~np.isfinite(expected[i])
        assert not hidden.any() or np.isfinite(in_f32()[i])[hidden].all(), f"{description} hides a NaN."
    comparison.assert_close(
        actual, expected, 2 * float(jnp.finfo(dtype).eps), equally_right_runs(), description
    )
    return True

"""`half_precision` trains half-precision parameters as f32 would, alone and inside `loss_scaled`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

import mp_core as mp
import mp_core.optax as mpo
from tests.support.training import assert_trees_close, bits, poisoned, random_tree, stepper

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
ROUNDINGS = ["stochastic", "kahan"]
PARAMS = random_tree(0, dtype=BF16)
GRADS = [random_tree(seed, dtype=BF16) for seed in range(1, 7)]


def train(tx, params, grads_of, steps):
    def step(carry, _):
        return stepper(tx)(*carry, grads_of(carry[0])), None

    return jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), length=steps)[0])(params)


def wide(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), tree)


def test_plain_adam_stalls():
    params, _ = train(optax.adam(1e-4), jnp.ones(8, BF16), jnp.ones_like, 3000)
    assert params.tolist() == [1] * 8


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("dtype", "scaled"), [(BF16, False), (F16, True)])
def test_updates_below_half_an_ulp_add_up(rounding, dtype, scaled):
    tx = mpo.half_precision(optax.adam(1e-4), rounding=rounding, state_dtype=BF16)
    if scaled:
        tx = mpo.loss_scaled(optax.chain(optax.clip(2.0), tx), mp.StaticLossScale(8))
    params, _ = train(tx, jnp.ones(1024, dtype), jnp.ones_like, 3000)
    assert params.dtype == dtype
    assert wide(params).mean() == pytest.approx(0.7, abs=0.005)


@pytest.mark.parametrize(("dtype", "start", "rate"), [(BF16, 1, 1e-6), (F16, 2**-7, 1e-8)])
def test_kahan_keeps_updates_below_half_an_ulp_of_the_compensation(dtype, start, rate):
    tx = mpo.half_precision(optax.sgd(rate), rounding="kahan")
    params, state = train(tx, jnp.full(1024, start, dtype), jnp.ones_like, 3000)
    moved = start - wide(params) - wide(state.compensation)
    assert moved.mean() == pytest.approx(3000 * rate, rel=0.01)


def test_a_bf16_second_moment_decays():
    # Rounded to nearest, it never would: 0.999 × nu is within half an ulp of nu.
    tx = mpo.half_precision(optax.ema(0.999, debias=False), state_dtype=BF16)
    params = jnp.zeros(1024, BF16)
    state = tx.init(params)
    state = state._replace(inner_state=state.inner_state._replace(ema=jnp.ones_like(params)))
    state = jax.lax.fori_loop(0, 1000, lambda _, state: tx.update(params, state, params)[1], state)
    assert wide(state.inner_state.ema).mean() == pytest.approx(0.999**1000, rel=0.01)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_apply_updates_lands_on_a_neighbour_of_the_f32_result(dtype):
    rng = np.random.default_rng(0)
    params = (rng.normal(size=4096) * 10.0 ** rng.uniform(-8, 3, 4096)).astype(dtype)
    updates = (rng.normal(size=4096) * 10.0 ** rng.uniform(-8, 3, 4096)).astype(np.float32)
    updates[:1024] = -wide(params[:1024]) * rng.uniform(0.99, 1.01, 1024)
    tx = mpo.half_precision(optax.identity())
    new = np.asarray(stepper(tx)(params, tx.init(params), updates)[0])
    exact = wide(params) + updates
    nearest = exact.astype(dtype)
    other = np.nextafter(nearest, np.where(exact > wide(nearest), np.inf, -np.inf).astype(dtype))
    assert np.all((new == nearest) | (new == other))
    assert 0.1 < np.mean(new == other) < 0.3


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_other_leaves_pass_through(rounding):
    params = {"f32": np.float32([1.1]), "z": np.complex64([1j]), "mask": np.array([-np.inf, 2], BF16)}
    grads = {"f32": np.float32([1e-5]), "z": np.complex64([1 + 1j]), "mask": np.zeros(2, BF16)}
    tx = mpo.half_precision(optax.sgd(0.3), rounding=rounding)
    new, _ = train(tx, params, lambda _: grads, 2)
    assert bits(new) == bits(train(optax.sgd(0.3), params, lambda _: grads, 2)[0])


def test_each_leaf_step_and_seed_has_its_own_random_bits():
    params, updates = [jnp.ones(256, BF16)] * 2, [jnp.full(256, 2.0**-8)] * 2
    update, results = jax.jit(mpo.half_precision(optax.identity()).update), []
    for seed in (0, 1):
        state = mpo.half_precision(optax.identity(), seed=seed).init(params)
        for _ in range(2):
            rounded, state = update(updates, state, params)
            results += rounded
    assert np.abs(np.corrcoef(results) - np.eye(8)).max() < 0.25


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(("rounding", "expected"), [("stochastic", 6), ("kahan", 8)])
def test_bytes_per_parameter(rounding, expected, dtype):
    inner = mpo.half_precision(optax.adamw(1e-3), rounding=rounding, state_dtype=BF16)
    tx, params = mpo.loss_scaled(inner, mp.NoOpLossScale()), {"w": jnp.ones((100, 100), dtype)}
    state = jax.eval_shape(tx.init, params)
    assert jax.eval_shape(tx.update, params, state, params)[1] == state
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((params, state)))
    assert size / 100**2 == pytest.approx(expected, abs=0.01)


def test_only_moments_are_narrowed():
    inner = optax.inject_hyperparams(optax.adam)(learning_rate=1e-3)
    state = mpo.half_precision(inner, state_dtype=BF16).init({"b1": jnp.ones((), BF16), "w": jnp.ones(2)})
    assert {leaf.dtype.name for leaf in state.inner_state.hyperparams.values()} == {"float32"}
    assert {leaf.dtype.name for leaf in state.inner_state.inner_state[0].nu.values()} == {"bfloat16"}


def test_an_optimizer_beside_it_keeps_f32_state_for_f16_parameters():
    parts = {"a": mpo.half_precision(optax.adam(0.1), rounding="kahan"), "b": optax.adam(0.1)}
    tx = mpo.loss_scaled(optax.multi_transform(parts, {"a": "a", "b": "b"}), mp.NoOpLossScale())
    _, state = train(tx, dict.fromkeys("ab", jnp.ones(2, F16)), lambda params: params, 1)
    states = state.inner_state.inner_states
    assert states["a"].inner_state.compensation["a"].dtype == F16
    assert states["b"].inner_state[0].nu["b"].dtype == F32


OPTIMIZERS = {
    "adafactor": lambda: optax.adafactor(0.01, min_dim_size_to_factor=2),
    "muon": lambda: optax.contrib.muon(0.01),
    "lion": lambda: optax.lion(0.01),
    "lamb": lambda: optax.lamb(0.01),
    "mu_dtype": lambda: optax.adamw(0.01, mu_dtype=BF16, mask=lambda p: jax.tree.map(np.ndim, p)),
    "schedule_free": lambda: optax.contrib.schedule_free_adamw(0.01),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(0.01), 2),
    "lookahead": lambda: optax.lookahead(optax.adam(0.01), 3, 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_follows_its_f32_run(name, rounding):
    params, grads = {"w": PARAMS["layers"][0]["w"]}, {"w": GRADS[0]["layers"][0]["w"]}
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    tx = mpo.half_precision(OPTIMIZERS[name](), rounding=rounding, state_dtype=BF16)
    new, state = train(tx, params, lambda _: grads, 30)
    expected, _ = train(OPTIMIZERS[name](), wide(params), lambda _: wide(grads), 30)
    error, distance = (optax.tree.norm(optax.tree.sub(expected, wide(other))) for other in (new, params))
    assert error < 0.25 * distance
    assert name == "adafactor" or BF16 in [leaf.dtype for leaf in jax.tree.leaves(state.inner_state)]


@pytest.mark.slow
def test_a_line_search_gets_its_extra_arguments_in_f32():
    def loss(w):
        return jnp.sum((w.astype(F32) - 3) ** 2)

    tx, w = mpo.half_precision(optax.lbfgs()), jnp.ones(4, BF16)

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss)(w)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(w, updates), state

    assert step(*step(w, tx.init(w)))[0].tolist() == [3] * 4


@functools.cache
def accumulating(rounding, axis_name=None):
    inner = mpo.half_precision(optax.adamw(0.01), rounding=rounding, state_dtype=BF16, seed=3)
    tx = mpo.loss_scaled(inner, mp.NoOpLossScale(), accumulate=2, axis_name=axis_name)
    return tx, stepper(tx)


def run(step, carry, all_grads):
    for grads in all_grads:
        carry = step(*carry, grads)
    return carry


def test_a_skipped_window_changes_nothing():
    tx, step = accumulating("kahan")
    params, state = run(step, (PARAMS, tx.init(PARAMS)), GRADS[:2])
    after_params, after = run(step, (params, state), [poisoned(GRADS[2]), GRADS[3]])
    assert bits(params) != bits(PARAMS)
    assert bits((after_params, after.inner_state)) == bits((params, state.inner_state))


@pytest.mark.parametrize("rounding", [pytest.param("stochastic", marks=pytest.mark.slow), "kahan"])
def test_a_resumed_run_continues_bit_for_bit(rounding, tmp_path):
    tx, step = accumulating(rounding)
    start = jax.tree.map(jnp.asarray, PARAMS), tx.init(PARAMS)
    middle = run(step, start, GRADS[:3])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", middle)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "run", jax.tree.map(ocp.utils.to_shape_dtype_struct, start)
        )
    for resumed in (restored, pickle.loads(pickle.dumps(middle))):
        assert bits(run(step, resumed, GRADS[3:])) == bits(run(step, start, GRADS))


SPECS = {"layers": [{"w": jax.P("data", "model")}], "bias": jax.P("model"), "gain": jax.P()}


def sharded_start(tx):
    state = tx.init(PARAMS)
    specs = optax.tree_map_params(
        tx, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: jax.P()
    )
    return jax.device_put((PARAMS, state), (SPECS, specs)), (SPECS, specs)


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_bit(axis_type, rounding):
    tx, step = accumulating(rounding)
    expected = run(step, (PARAMS, tx.init(PARAMS)), GRADS)
    with jax.set_mesh(make_mesh(axis_type)):
        start, _ = sharded_start(tx)
        compiled = step.lower(*start, start[0]).compile()
        params, state = run(compiled, start, [jax.device_put(grads, SPECS) for grads in GRADS])
    assert bits((params, state.inner_state)) == bits((expected[0], expected[1].inner_state))
    assert state.inner_state.inner_state[0].mu["bias"].sharding.spec == SPECS["bias"]
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("rounding", ["stochastic", pytest.param("kahan", marks=pytest.mark.slow)])
def test_replicas_stay_identical_in_shard_map(rounding):
    tx, step = accumulating(rounding, ("data", "model"))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        start, specs = sharded_start(tx)
        step = jax.jit(jax.shard_map(step, in_specs=(*specs, SPECS), out_specs=specs))
        end = run(step, start, [jax.device_put(grads, SPECS) for grads in GRADS])
    for leaf in jax.tree.leaves(end):
        copies = {(str(shard.index), np.asarray(shard.data).tobytes()) for shard in leaf.addressable_shards}
        assert len(copies) == len({index for index, _ in copies})
    assert bits(end[0]) != bits(PARAMS)
    assert_trees_close(wide(end[0]), wide(PARAMS), rtol=0, atol=0.07)


SGD, KAHAN = (mpo.half_precision(optax.sgd(0.1), rounding=rounding) for rounding in ROUNDINGS)
SCALED = mpo.loss_scaled(optax.sgd(0.1), mp.NoOpLossScale())


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: mpo.half_precision(optax.adam), TypeError, "inner must be an optimizer"),
        (lambda: mpo.half_precision(SGD, rounding="nearest"), ValueError, "'kahan', got 'nearest'"),
        (lambda: mpo.half_precision(SGD, state_dtype=jnp.int8), ValueError, "state_dtype must.*got int8"),
        (lambda: mpo.half_precision(SGD, state_dtype="tiny"), TypeError, "state_dtype must.*got 'tiny'"),
        (lambda: mpo.half_precision(SGD, seed=0.5), TypeError, "seed must be a Python integer"),
        (lambda: mpo.half_precision(SGD, seed=-1), ValueError, "seed must be from 0"),
        (lambda: mpo.half_precision(SCALED).init(PARAMS), ValueError, "the other way round"),
        (lambda: SGD.update(PARAMS, SGD.init(PARAMS)), ValueError, "update needs params"),
        (lambda: SGD.update(PARAMS, (), PARAMS), TypeError, "state from this optimizer's init"),
        (lambda: SGD.update(PARAMS, KAHAN.init(PARAMS), PARAMS), ValueError, "Use the same rounding"),
        (lambda: KAHAN.update(PARAMS, KAHAN.init(PARAMS), wide(PARAMS)), ValueError, r"params\['bias'\]"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()

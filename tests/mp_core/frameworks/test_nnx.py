"""`with_policy` on Flax NNX."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mp_core as mp
from mp_core.flax import with_policy
from tests.support.accuracy import assert_accurate, normal
from tests.support.frameworks import KEY
from tests.support.programs import equations, product_dtypes

X = normal(0, (4, 8), np.float32)


def linear(**options):
    return nnx.Linear(8, 8, rngs=nnx.Rngs(KEY), **options)


class Probe(nnx.Module):
    """Records the dtypes of its input and its parameter, and the current policy."""

    def __init__(self, child=None):
        self.gains = nnx.List([nnx.Param(jnp.full(8, 1 / 3))])
        self.child = child

    def __call__(self, x, seen):
        seen.append((x.dtype, self.gains[0].dtype, mp.current_policy()))
        x = self.helper(x.astype(jnp.float32), seen)
        if self.child is not None:
            seen.append(self.child(x, seen).dtype)
        return x

    def helper(self, x, seen):
        assert x.dtype == jnp.float32  # A module's calls to itself are not cast.
        return x


def test_dtypes_in_the_root_a_child_and_a_module_with_a_rule():
    model, seen = Probe(Probe(Probe())), []
    wrapped = with_policy(model, "p=bf16,c=bf16,o=f32", {model.child.child: "p=f16,c=f32,o=f16"})
    assert wrapped(X, seen).dtype == jnp.float32
    assert seen == [
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16,o=f32")),
        (jnp.float32, jnp.float32, mp.get_policy("p=bf16,c=bf16")),
        (jnp.float32, jnp.float32, mp.get_policy("p=f16,c=f32,o=f16")),
        jnp.float16,
        jnp.float32,
    ]
    stored = [m.gains[0].dtype for m in (wrapped, wrapped.child, wrapped.child.child)]
    assert stored == [jnp.bfloat16, jnp.bfloat16, jnp.float16]


def test_the_model_passed_in_is_unchanged():
    model = nnx.Sequential(linear(), nnx.BatchNorm(8, rngs=nnx.Rngs(KEY)))
    graphdef, state = nnx.split(nnx.clone(model))
    wrapped = with_policy(model, "bf16")
    nnx.jit(lambda m: m(X))(wrapped)
    assert isinstance(wrapped, nnx.Sequential)
    assert nnx.graphdef(model) == graphdef
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), nnx.state(model), state)


def test_an_instance_beats_a_path_and_a_list_can_be_named():
    model = nnx.Sequential(linear(), linear(), linear())
    rules = {model.layers[2]: "f32", "layers/2": "c=f16", "layers/1": "c=f16", "layers": "c=bf16"}
    assert product_dtypes(with_policy(model, "f32", rules).__call__, X) == ["bfloat16", "float16", "float32"]


def test_a_shared_layer_stays_shared_and_matches_either_path():
    layer = linear()
    for path in ("layers/0", "layers/1"):
        wrapped = with_policy(nnx.Sequential(layer, layer), "c=f16", {path: "f32"})
        assert wrapped.layers[0] is wrapped.layers[1]
        assert product_dtypes(wrapped.__call__, X) == ["float32"] * 2


def test_wrapping_again_replaces_and_a_wrapped_part_keeps_its_policy():
    inner = with_policy(nnx.Sequential(linear(), linear()), "c=f16", {"layers/1": "f32"})
    assert product_dtypes(with_policy(inner, "c=bf16").__call__, X) == ["bfloat16"] * 2
    outer = with_policy(nnx.Sequential(linear(), inner), "c=bf16")
    assert product_dtypes(outer.__call__, X) == ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("policy", ["c=f16", "bf16"])
def test_batch_norm_statistics_in_training_and_evaluation(policy):
    x, plain = 5000 + 100 * X, nnx.BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(KEY))
    wrapped, call = with_policy(plain, policy), nnx.jit(lambda model, x: model(x))
    for mode in (nnx.Module.train, nnx.Module.eval):
        mode(plain), mode(wrapped)
        y = call(wrapped, x)
        assert y.dtype.itemsize == 2
        assert_accurate(y, call(plain, x))
        np.testing.assert_allclose(wrapped.var[...], plain.var[...], rtol=1e-6, strict=True)


class HandWrittenRMSNorm(nnx.Module):
    def __call__(self, x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.RMSNorm(8, rngs=nnx.Rngs(KEY)),
        lambda: nnx.RMSNorm(8, use_scale=False, dtype=jnp.float16, rngs=nnx.Rngs(KEY)),
        lambda: nnx.RMSNorm(8, reduction_axes=(0, 1), rngs=nnx.Rngs(KEY)),
        HandWrittenRMSNorm,
    ],
)
def test_a_norm_neither_casts_its_input_down_nor_squares_in_f16(make):
    norm = jax.jit(with_policy(make(), "c=f16").__call__)
    for x in (np.full((4, 8), 9e4, np.float32), np.full((4, 8), 300, np.float16)):
        np.testing.assert_array_equal(norm(x), np.ones((4, 8), np.float16), strict=True)


def test_dropout_uses_the_same_random_mask_as_the_plain_model():
    plain = nnx.Dropout(0.5, rngs=nnx.Rngs(KEY))
    wrapped, call = with_policy(plain, "c=f16"), nnx.jit(lambda model: model(X) == 0)
    masks = [call(wrapped) for _ in range(2)]
    np.testing.assert_array_equal(masks, [call(plain) for _ in range(2)])
    assert not np.array_equal(*masks)


class Stack(nnx.Module):
    def __init__(self):
        self.gains = nnx.data({"gain": nnx.Param(jnp.full(8, 1 / 3))})
        self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))

    def __call__(self, x):
        x = nnx.remat(lambda self, x: x * self.gains["gain"][None])(self, x).astype(jnp.float32)
        return nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)(x, self.layers)


def test_scanned_and_rematerialised_layers():
    plain = Stack()
    wrapped, gradient = (
        with_policy(plain, "c=f16"),
        nnx.grad(lambda model: model(X).astype(jnp.float32).sum()),
    )
    assert set(product_dtypes(gradient, wrapped)) == {"float16"}
    expected, actual = nnx.jit(gradient)(plain), nnx.jit(gradient)(wrapped)
    jax.tree.map(lambda a, b: assert_accurate(a, b, bound=3e-3), actual, expected)
    nnx.jit(lambda model: model(X))(wrapped)
    np.testing.assert_array_equal(wrapped.gains["gain"][...], plain.gains["gain"][...], strict=True)


@pytest.mark.parametrize("cell", [nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell])
def test_a_cell_in_a_loop_keeps_the_dtype_of_its_carry(cell):
    def run():
        rnn = with_policy(nnx.RNN(cell(8, 4, rngs=nnx.Rngs(KEY)), rngs=nnx.Rngs(KEY)), "c=f16")
        carry = rnn.cell.initialize_carry(X.shape, nnx.Rngs(KEY))
        return rnn(X[None]), jax.lax.scan(lambda carry, x: rnn.cell(carry, x), carry, X[None])

    outputs, (carry, _) = jax.eval_shape(run)
    assert outputs.dtype == jnp.float16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(carry)} == {"float32"}
    assert set(product_dtypes(run)) == {"float16"}


def test_other_layers_multiply_in_the_compute_dtype():
    def run():
        rngs = nnx.Rngs(KEY)
        conv = with_policy(nnx.Conv(8, 8, 3, dtype=jnp.float32, rngs=rngs), "c=f16")
        einsum = with_policy(nnx.Einsum("ab,bc->ac", (8, 8), (8,), rngs=rngs), "c=f16")
        embed = with_policy(nnx.Embed(5, 8, rngs=rngs), "c=f16")
        return conv(X), einsum(X), embed.attend(X), with_policy(linear(), "c=f16")(X > 0)

    assert product_dtypes(run) == ["float16"] * 4


def test_a_subclass_of_linear_and_a_custom_dot_general():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    plain = Doubled(8, 8, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(KEY))
    wrapped = with_policy(plain, "c=f16")
    assert product_dtypes(wrapped.__call__, X) == ["float16"]
    assert_accurate(wrapped(X), plain(X), bound=2e-3)
    assert not with_policy(linear(dot_general=lambda x, w, *_, **__: 0 * x), "c=f16")(X).any()


def test_decoding_with_a_cache():
    def run():
        attention = with_policy(nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(KEY)), "c=f16")
        attention.init_cache((4, 3, 8))
        return attention(X[:, None]), attention.cache_index[...], attention.cached_key[...]

    y, index, keys = jax.jit(run)()
    assert (y.dtype, index, keys.dtype) == (jnp.float16, 1, jnp.float16)
    assert keys[:, 0].all() and not keys[:, 1:].any()
    updates = [x for x in equations(run) if x.primitive.name == "dynamic_update_slice"]
    assert [x.outvars[0].aval.dtype for x in updates] == [jnp.float16] * 2


def test_a_method_that_reads_its_results_in_python_works_outside_jit():
    class Generator(nnx.Module):
        def __init__(self):
            self.layer, self.calls = linear(), nnx.Variable(jnp.zeros(()))

        def generate(self, x):
            self.calls[...] += 1
            return [int((y := self.layer(x)).argmax()), y.dtype]

    model = with_policy(plain := Generator(), "c=f16")
    assert model.generate(X) == [plain.generate(X)[0], jnp.float16]
    assert model.calls[...] == 1


@pytest.mark.parametrize(
    ("name", "control"),
    [
        ("while", lambda layer, x: jax.lax.while_loop(lambda x: x.max() < 0, layer, x)),
        ("cond", lambda layer, x: jax.lax.cond(x.max() > 0, layer, jnp.sin, x)),
    ],
)
def test_half_precision_weights_are_not_widened_for_control_flow(name, control):
    class Model(nnx.Module):
        def __init__(self):
            self.layer = linear()

        def __call__(self, x):
            return control(lambda x: self.layer(x), x)

    model = with_policy(plain := Model(), "bf16")
    (eqn,) = (x for x in equations(model.__call__, X) if x.primitive.name == name)
    assert [x.aval.dtype for x in eqn.invars if x.aval.shape == (8, 8)] == [jnp.bfloat16]
    assert_accurate(model(X), plain(X), bound=1e-2)


def test_changes_that_a_method_makes_to_its_module_are_kept():
    class Recorder(nnx.Module, pytree=False):
        def __init__(self):
            self.weight = nnx.Param(jnp.full(2, 1 / 3))

        def record(self, x):
            self.seen = nnx.Variable(x)
            self.weight[...] = self.weight[...].at[0].set(5)
            return self

    model = with_policy(Recorder(), "c=f16")
    assert model.record(X) is model
    assert nnx.state(model)["seen"].dtype == jnp.float32
    np.testing.assert_array_equal(model.weight[...], np.float32([5, 1 / 3]), strict=True)


def test_training_steps_are_traced_once_and_the_model_pickles():
    model, traces = with_policy(nnx.Sequential(linear(), nnx.RMSNorm(8, rngs=nnx.Rngs(KEY))), "c=f16"), []
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        loss, grads = nnx.value_and_grad(lambda model: model(X).astype(jnp.float32).mean())(model)
        optimizer.update(model, grads)
        return loss

    first = step(model, optimizer)
    assert step(pickle.loads(pickle.dumps(model)), optimizer) < first
    assert len(traces) == 1


def test_an_abstract_model_gets_the_param_dtype():
    assert with_policy(nnx.eval_shape(linear), "bf16").kernel.dtype == jnp.bfloat16


def test_autocast_says_how_to_pass_a_module_that_fn_closes_over():
    count = nnx.BatchStat(np.zeros(2, np.float32))
    with pytest.raises(Exception, match="Pass the module as an argument"):
        mp.autocast(lambda x: count.set_value(x), "c=f16")(np.ones(2, np.float32))


class Scale(nnx.Module):
    def __init__(self):
        self.factor = nnx.Param(np.full(8, 1.001, np.float32))


class Pair(nnx.Module):
    def __init__(self, first, second):
        self.first, self.second = first, second


@pytest.mark.parametrize("path", ["first", "second"])
def test_a_rule_for_any_path_of_a_shared_module_holds(path):
    layer = Scale()
    assert (
        with_policy(Pair(layer, layer), "f16", {Scale: "bf16", path: "f32"}).first.factor.dtype == jnp.float32
    )
    block = Pair(layer, None)
    assert with_policy(Pair(block, block), "f16", {path: "f32"}).first.first.factor.dtype == jnp.float32


@pytest.mark.parametrize("path", ["first", "second"])
def test_a_tied_parameter_is_stored_in_the_wider_dtype_unrounded(path):
    plain = Pair(Scale(), Scale())
    plain.second.factor = plain.first.factor
    model = with_policy(plain, "bf16", {path: "f32"})
    assert model.first.factor is model.second.factor
    np.testing.assert_array_equal(model.first.factor[...], plain.first.factor[...], strict=True)


@pytest.mark.parametrize("uses_with_policy", [False, True])
def test_the_audits_rules_fit_an_nnx_model(uses_with_policy):
    model = nnx.Sequential(
        linear(kernel_init=nnx.initializers.constant(1e4)), nnx.RMSNorm(8, rngs=nnx.Rngs(KEY))
    )

    def audited(rules):
        if uses_with_policy:
            return mp.audit(lambda model, x: model(x), with_policy(model, "c=f16", rules), np.abs(X) + 1)
        return mp.audit(mp.autocast(lambda model, x: model(x), "c=f16", rules), model, np.abs(X) + 1)

    report = audited(None)
    assert report.rules == {"layers/0": "f32"} and audited(report.rules).ok
    assert max(map(len, str(report).splitlines())) <= 120

"""The policies "c=fp8" and "c=fp8_emulated"."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import mp_core as mp
import mp_core.flax
from bench.compile.targets import target_mesh
from bench.families import fp8 as family
from mp_kernels.core.chips import CHIPS
from tests.support import oracles
from tests.support.accuracy import assert_accurate, f64, normal
from tests.support.backends import BF16, F32
from tests.support.slow import slow_except
from tests.support.toolchain import MIB, Case, compiled, on, shaped
from tests.support.tracing import lower_for, with_gradients

EMULATED = "c=fp8_emulated,o=f32"
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
X, W, DY = (
    normal(seed, shape, BF16).astype(F32) for seed, shape in enumerate([(32, 48), (48, 64), (32, 64)])
)
matmul = functools.partial(mp.matmul, policy=EMULATED)
both = jax.jit(with_gradients(matmul))


def rounded(x, dtype):
    """Rounds `x` after scaling it by the largest power of two that keeps it within the dtype's range."""
    scale = 2.0 ** np.floor(np.log2(float(jnp.finfo(dtype).max) / np.abs(f64(x)).max()))
    return f64((f64(x) * scale).astype(dtype)) / scale


def oracle(dy, x, w):
    dy, x, w = rounded(dy, E5M2), rounded(x, E4M3), rounded(w, E4M3)
    return x @ w, oracles.matmul_gradients(x, w, dy)


def assert_same(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_accurate(a, e)


def error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


def reasons(fn, *args, target=None):
    return [row.reason.partition(";")[0] for row in mp.explain(fn, *args, target=target).rows]


def test_the_policy():
    policy = mp.get_policy("c=fp8")
    assert policy == mp.Policy(F32, BF16, BF16, "fp8") != mp.get_policy("c=bf16")
    assert (str(policy), mp.get_policy(str(policy))) == ("p=full,c=fp8,o=bf16", policy)
    assert pickle.loads(pickle.dumps(policy)) == policy.with_output_dtype(BF16)
    assert "matmul='fp8'" in repr(policy) and "matmul" not in repr(mp.get_policy("c=bf16"))
    for text in ("fp8", "p=fp8", "c=fp8,o=fp8"):
        with pytest.raises(ValueError, match="write 'c=fp8'"):
            mp.get_policy(text)


@pytest.mark.parametrize(
    "call",
    [
        lambda policy: mp.matmul(X, W, policy=policy),
        lambda policy: mp.gated_mlp(X, W, W, W.T, policy=policy),
        lambda policy: mp.linear_cross_entropy(X, W, np.zeros(32, int), policy=policy),
        lambda policy: mp.autocast(jnp.convolve, policy)(X[0], W[0]),
    ],
)
def test_a_raw_8_bit_compute_dtype_is_refused(call):
    with pytest.raises(ValueError, match="'c=fp8'"):
        call(mp.Policy(F32, E4M3, F32))


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_values_and_gradients_at_any_scale(size):
    x, dy = (f64((a * size).astype(BF16)).astype(F32) for a in (X, DY / size / size**0.5))
    y, gradients = both(dy, x, W)
    assert_same((y, gradients), oracle(dy, x, W))
    assert 0.02 < error(y, f64(x) @ W) < 0.045
    assert max(map(error, gradients, oracles.matmul_gradients(x, W, dy))) < 0.07


def native_on_this_device(x, w):
    """The code for a chip that has fp8. A CPU can run it if the GEMM's algorithm is left to XLA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mp_kernels.core.chips.identify", lambda *_: CHIPS["h100"])
        patch.setattr("mp_kernels.ops.matmul.fp8.ALGORITHM", None)
        return jax.jit(lambda x, w: mp.matmul(x, w, policy="c=fp8,o=f32"))(x, w)


@pytest.mark.parametrize("product", [matmul, native_on_this_device], ids=["emulated", "native"])
def test_zeros_extreme_values_and_infinities(product):
    np.testing.assert_array_equal(product(0 * X, W), 0)
    assert_accurate(product(X * 2.0**100, W * 2.0**-100), oracle(DY, X, W)[0])
    for bad in (np.inf, np.nan):
        assert not mp.all_finite(product(np.where(np.eye(32, 48), bad, X).astype(F32), W))


@pytest.mark.parametrize("product", [matmul, native_on_this_device], ids=["emulated", "native"])
def test_a_batched_product_of_unaligned_sizes(product):
    x, w = (normal(seed, shape, BF16).astype(F32) for seed, shape in enumerate([(3, 25, 50), (3, 50, 27)]))
    assert_accurate(product(x, w), rounded(x, E4M3) @ rounded(w, E4M3))


def test_under_vmap_each_index_has_its_own_scale():
    sizes = np.float32([2.0**-30, 2.0**30])[:, None, None]
    y = jax.jit(jax.vmap(matmul, (0, None)))(X * sizes, W)
    assert_accurate(y / sizes, np.stack([oracle(DY, X, W)[0]] * 2))


def test_under_scan_and_checkpoint():
    def scanned(x, w):
        return jax.lax.map(jax.checkpoint(lambda x: matmul(x, w)), x[None])[0]

    assert_same(jax.jit(with_gradients(scanned))(DY, X, W), oracle(DY, X, W))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_a_sharded_operand_is_scaled_as_a_whole(kind):
    x = X * np.float32([2.0**16] * 16 + [1] * 16)[:, None]  # With one scale, the small rows lose bits.
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu")[:4])):
        args = map(jax.device_put, (DY, x, W), (jax.P("data"), jax.P("data", "model"), jax.P("model")))
        y, gradients = both(*args)
    expected = oracle(DY, x, W)
    assert_same((np.asarray(y)[16:], gradients), (expected[0][16:], expected[1]))


def test_linear_and_the_gated_mlp():
    y = mp.linear(X, W, DY[0], activation="relu", policy=EMULATED)
    assert_accurate(y, np.maximum(oracle(DY, X, W)[0] + DY[0], 0))
    layer = with_gradients(functools.partial(mp.gated_mlp, policy=EMULATED))
    assert reasons(layer, X, X, W, W, W.T).count("runs in emulated fp8") == 9


@pytest.mark.parametrize(
    ("target", "x", "w", "reason"),
    [
        ("h100", X, W, "runs in fp8"),
        ("a100", X, W, "8.9 or later, not a100"),
        ("v7x", X, W, "not v7x"),
        ("h100", X[:31], W, "runs in fp8"),
        ("h100", np.stack([X, X]), np.stack([W, W]), "runs in fp8"),
        ("h100", X[:1], W, "is a vector"),
        ("h100", X[:, :1], W[:1], "is a vector"),
        ("h100", X[:, :0], W[:0], "zero"),
    ],
)
def test_explain_and_the_lowering_agree_on_whether_a_product_uses_fp8(target, x, w, reason):
    def product(x, w):
        return mp.matmul(x, w, policy="c=fp8")

    assert reason in reasons(product, x, w, target=target)[0]
    assert ("f8E4M3FN" in lower_for(CHIPS[target], product, x, w)) == (reason == "runs in fp8")


def test_no_kernel_takes_an_fp8_product():
    with pytest.raises(mp.UnsupportedError, match="no fp8 kernel"):
        matmul(X, W, backend="mosaic_tpu", interpret=True)


def model(params, x):
    def block(x, w):
        return x + jax.nn.relu(x @ w), None

    x = jax.lax.conv(x[None], params["conv"], (1,), "SAME")[0]
    x = jax.lax.scan(block, x, params["blocks"])[0] @ params["narrow"] @ params["wide"]
    x *= jax.nn.softmax(x @ params["router"])
    return jax.jit(jnp.matmul)(x, params["head"]).sum()


SHAPES = {"conv": (32, 32, 3), "blocks": (2, 512, 512), "narrow": (512, 64), "wide": (64, 512)}
PARAMS = {
    name: shaped(shape, F32)
    for name, shape in (SHAPES | dict.fromkeys(("router", "head"), (512, 512))).items()
}


def test_what_autocast_leaves_in_bf16():
    def summary(*args):
        found = reasons(mp.autocast(model, *args), PARAMS, shaped((32, 512), F32), target="b200")
        return [reason.split()[-1] for reason in found]

    assert summary("c=fp8") == ["fp8", "gain", "gain", "head", "head", "GEMM"]
    assert summary("c=fp8", {"blocks": "c=bf16", "head": "c=fp8"})[::4] == ["b200", "fp8"]
    assert summary("c=bf16", {"wide": "c=fp8"})[2] == "fp8"


def test_autocast_treats_batched_products_like_others():
    def experts(params, x):
        return jax.nn.relu(x @ params["up"]) @ params["narrow"] @ params["wide"] @ params["head"]

    def summary(tokens, *args):
        shapes = {"up": (512, 512), "narrow": (512, 384), "wide": (384, 512), "head": (512, 512)}
        params = {name: shaped((16, *shape), F32) for name, shape in shapes.items()}
        found = reasons(mp.autocast(experts, *args), params, shaped((16, tokens, 512), F32), target="h100")
        return [reason.split()[-1] for reason in found]

    assert summary(64, "c=fp8") == ["fp8", "gain", "gain", "head"]
    assert summary(600, "c=fp8") == ["fp8", "fp8", "gain", "head"]
    assert summary(64, "c=fp8", {"wide": "c=fp8", "head": "c=fp8"}) == ["fp8", "gain", "fp8", "fp8"]


@pytest.mark.parametrize("rules", [None, {"block": "c=fp8"}], ids=["policy", "rule"])
def test_attention_stays_in_bf16_when_it_is_not_fused(rules):
    @jax.named_scope("block")
    def block(x):
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", x, x))
        return jnp.einsum("bhts,bshd->bthd", weights, x).reshape(2, 1024, 512) @ jnp.ones((512, 512))

    found = reasons(
        mp.autocast(block, "c=fp8", rules, fuse=False), shaped((2, 1024, 8, 64), F32), target="h100"
    )
    assert ["attention" in reason for reason in found] == [True, True, False]


def test_with_policy():
    layers = mp_core.flax.with_policy(
        nn.Sequential([nn.Dense(16), nn.Dense(16)]), "c=bf16", {"layers_0": EMULATED}
    )
    found = reasons(layers.apply, jax.eval_shape(layers.init, jax.random.key(0), X), X)
    assert ["fp8" in reason for reason in found] == [True, False]


@pytest.mark.parametrize("policy", ["c=fp8", "c=fp8_emulated"])
def test_the_audit_finds_an_outlier_that_leaves_no_range(policy):
    def audited(x, rule):
        return mp.audit(mp.autocast(lambda params, x: x @ params["w"], "c=bf16", {"w": rule}), {"w": W}, x)

    assert audited(X, policy).ok
    x = np.where(np.eye(32, 48), 1e8, X).astype(F32)
    report = audited(x, policy)
    assert [(f.kind, f.path, f.dtype) for f in report.findings] == [("underflow", "w", E4M3)]
    assert "zeros" in str(report) and audited(x, report.rules["w"]).ok


def layer_case(variant):
    workload = family.workload(8192, 4096, 4096)
    return Case(
        workload.on("auto") if variant == "fp8" else workload.rivals["plain bf16"],
        workload.args,
        inspect="none",
    )


@on("a100", "h100", "b200")
def test_a_layer_compiles_to_three_fp8_gemms_where_the_chip_has_them(target):
    ours, plain = (compiled(target, layer_case, variant) for variant in ("fp8", "bf16"))
    assert sum(step.target.endswith("$f8") for step in ours.steps) == (0 if target == "a100" else 3)
    assert ours.bytes_moved <= plain.bytes_moved + (0 if target == "a100" else 520 * MIB)


def checked_case(name):
    workload = family.for_chip_checks(tiny=False)[name]()
    return Case(workload.on("auto"), workload.args, inspect="none")


@on("h100")
@pytest.mark.parametrize("name", slow_except(family.for_chip_checks(tiny=False), "matmul-both-fp8-batched"))
def test_batched_and_unaligned_products_compile_to_fp8_gemms(target, name):
    assert sum(step.target.endswith("$f8") for step in compiled(target, checked_case, name).steps) == 3


def split_rows_case(rows):
    mesh = target_mesh("h100", {"data": 4})
    x = jax.ShapeDtypeStruct((rows, 512), BF16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    product = with_gradients(functools.partial(mp.matmul, policy="c=fp8"))
    return Case(product, (x, x, shaped((512, 512), BF16)), mesh=mesh, inspect="none")


@on("h100")
@pytest.mark.slow
@pytest.mark.parametrize(("rows", "has_gemm"), [(4, False), (8, True)])
def test_a_product_compiles_even_if_each_device_gets_one_row(target, rows, has_gemm):
    steps = compiled(target, split_rows_case, rows).steps
    assert any(step.target.endswith("$f8") for step in steps) == has_gemm


def shared_operand_case():
    def three_products(x, *weights):
        return [mp.matmul(x, w, policy="c=fp8") for w in weights]

    return Case(
        three_products, [shaped((8192, 1024), BF16), *[shaped((1024, 1024), BF16)] * 3], inspect="none"
    )


@on("h100")
def test_an_operand_of_several_products_is_quantized_once(target):
    steps = compiled(target, shared_operand_case).steps
    sources = [step.source.rpartition("/")[2] for step in steps if step.read >= 16 * MIB]
    assert sources.count("reduce_max") == sources.count("convert_element_type") == 1

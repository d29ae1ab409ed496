"""`audit` blames the op that causes a problem, and only that op."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import mp_core as mp
import mp_core.flax
from tests.support.accuracy import normal
from tests.support.backends import BF16, F16, F32, needs_nnx

X = normal(0, (4, 8), F32)
W = normal(1, (8, 8), F32, 0.3)


def blamed_line(function):
    """The `source` prefix of the line of `function` that ends with "# blame"."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + i for i, line in enumerate(lines) if line.endswith("# blame\n"))
    return f"test_audit.py:{number} "


def only_finding(kind, function, report):
    (finding,) = report.findings
    assert not report.ok and finding.kind == kind and finding.source.startswith(blamed_line(function))
    return finding


def test_a_norm_that_squares_in_f16():
    def norm(x):
        squares = x * x  # blame
        mean = squares.mean(-1, keepdims=True)
        return x * lax.rsqrt(mean + 1e-3)

    report = mp.audit(norm, np.full((2, 8), 300, F16))
    finding = only_finding("overflow", norm, report)
    assert (finding.largest, report.rules) == (90000, {}) and "f32" in finding.fix


def running_sum(xs):
    def add(total, x):
        scaled = x * 2
        return total + scaled, None  # blame

    return lax.scan(add, jnp.zeros((), xs.dtype), xs)[0]


def test_a_bf16_running_sum_that_stalls():
    finding = only_finding("error", running_sum, mp.audit(running_sum, np.full(400, 0.5, BF16)))
    assert finding.iteration == (284,)  # 285 is the first count that is more than 10% above 256.
    assert mp.audit(running_sum, np.full(250, 0.5, BF16)).ok


def test_a_sum_that_is_only_stored_in_bf16_stalls_too():
    def loop(x):
        def add(state):
            total = state[1].astype(F32) + x
            return state[0] + 1, total.astype(BF16)  # blame

        return lax.while_loop(lambda state: state[0] < 300, add, (0, jnp.zeros((), BF16)))[1]

    only_finding("error", loop, mp.audit(loop, np.ones((), F32)))


def two_layers(params, x, factor=1.0):
    hidden = jnp.tanh(x @ params["up"]["kernel"])
    y = hidden @ params["down"]["kernel"]  # blame
    return y.mean() * factor


def layers(up=W, down=W):
    return {"up": {"kernel": up}, "down": {"kernel": down}}


def test_a_gradient_that_underflows_without_loss_scaling():
    def audited(factor):
        return mp.audit(jax.grad(mp.autocast(two_layers, "c=f16")), layers(), X, factor)

    report = audited(1e-7)
    (finding,) = report.findings
    assert (finding.kind, finding.is_backward, finding.path) == ("underflow", True, "down")
    assert "loss_scaled" in finding.fix and report.rules == {}
    low, high = report.loss_scales
    assert audited(1e-7 * low).ok and audited(1e-7 * high).ok
    assert {finding.kind for finding in audited(1e-7 * high * 2).findings} == {"overflow"}


def test_an_underflow_in_a_hand_cast_backward_pass():
    def loss(w, x):
        y = x @ w
        wide = y.astype(F32)  # blame
        return wide.mean() * 1e-7

    only_finding("underflow", loss, mp.audit(jax.grad(loss), W.astype(F16), X.astype(F16)))


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit, jax.value_and_grad], ids=["plain", "jit", "grad"])
def test_the_rules_remove_an_overflow(around):
    args = layers(down=W * 1e5), X
    report = mp.audit(around(mp.autocast(two_layers, "c=f16")), *args)
    assert {(f.kind, f.path) for f in report.findings} == {("overflow", "down")} and report.rules == {
        "down": "f32"
    }
    assert report.findings[0].source.startswith(blamed_line(two_layers))
    assert mp.audit(around(mp.autocast(two_layers, "c=f16", report.rules)), *args).ok


def test_a_product_that_inherits_an_overflow_gets_a_rule_but_no_finding():
    def fn(params, x):
        return jax.nn.relu(x @ params["up"]) @ params["down"] @ params["head"]

    args = {"up": W * 1e4, "down": W * 1e-2, "head": W}, X * 30
    report = mp.audit(mp.autocast(fn, "c=f16"), *args)
    assert [f.path for f in report.findings] == ["up"] and list(report.rules) == ["up", "down"]
    assert mp.audit(mp.autocast(fn, "c=f16", report.rules), *args).ok


def test_an_operand_that_overflows_belongs_to_the_product_that_reads_it():
    def fn(params, x):
        return jnp.exp(jnp.abs(x @ params["up"]) + 12) @ params["down"]

    args = {"up": W, "down": W * 1e-2}, X
    report = mp.audit(mp.autocast(fn, "c=f16"), *args)
    assert [f.path for f in report.findings] == ["down"] and report.rules == {"down": "f32"}


def test_inside_scan_and_cond_with_a_named_scope():
    def fn(x, factors):
        def step(_, factor):
            with jax.named_scope("scaled"):
                return None, lax.cond(factor > 1, lambda: x * factor, lambda: x)  # blame

        return lax.scan(step, None, factors)[1]

    finding = only_finding(
        "overflow", fn, mp.audit(fn, np.full(2, 300, F16), np.array([1, 2, 300, 400], F16))
    )
    assert (finding.path, finding.iteration, finding.largest) == ("scaled", (2,), 120000)


def test_under_with_policy():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(nn.LayerNorm()(nn.Dense(8)(x)))

    model = mp_core.flax.with_policy(Model(), "c=f16")
    params = jax.tree.map(
        lambda x: jnp.full(x.shape, 100.0), jax.eval_shape(model.init, jax.random.key(0), X)
    )
    report = mp.audit(model.apply, params, X * 100 + 100)
    finding = report.findings[0]
    assert mp.audit(
        mp_core.flax.with_policy(Model(), "c=f16,o=f32", report.rules).apply, params, X * 100 + 100
    ).ok
    assert finding.source.startswith("test_audit.py")
    assert finding.kind == "overflow" and f'{{"{finding.path}": "f32"}}' in finding.fix


@pytest.mark.parametrize("fill", [-np.inf, -1e9, np.finfo(F32).min, np.finfo(F16).min])
def test_a_mask_is_no_finding(fill):
    def fn(scores, mask):
        return jax.nn.softmax(scores + jnp.where(mask, 0, np.float32(fill)).astype(F16))

    assert mp.audit(fn, (X * 3 - 40).astype(F16), np.tri(4, 8, dtype=bool)).ok


def test_a_fully_masked_row_that_only_f16_turns_into_nan():
    def fn(scores, mask):
        return jax.nn.softmax(scores + mask.astype(F16))  # blame

    only_finding("overflow", fn, mp.audit(fn, X.astype(F16), np.full((4, 8), -1e9, F32)))


def test_a_nan_that_f32_has_too_is_mentioned():
    report = mp.audit(lambda x: jnp.log(x), X.astype(F16))
    assert report.ok and "holds a NaN" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["c=bf16", "c=f16"])
def test_a_healthy_transformer_block_has_no_finding(policy):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(16, 8)(tokens)
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            return jax.nn.log_softmax(nn.Dense(16)(nn.gelu(nn.RMSNorm()(x))))[..., 0].mean()

    tokens = np.arange(12).reshape(2, 6)
    report = mp.audit(
        jax.grad(mp.autocast(Block().apply, policy)), jax.jit(Block().init)(jax.random.key(0), tokens), tokens
    )
    assert report.ok and "Dense_0" in {layer.path for layer in report.layers}


def test_the_report_as_text_as_html_and_as_a_plot():
    report = mp.audit(mp.autocast(two_layers, "c=f16"), layers(down=W * 1e5), x=X)
    for text in (str(report), report._repr_html_()):
        assert all(
            part in text
            for part in ("float16 overflow", "down", "test_audit.py", "limit 65504", "least headroom")
        )
    assert report._repr_html_().count("<table>") == 2
    (axes,) = report.plot().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["up", "down"]
    assert [lines.get_label() for lines in axes.collections] == ["bf16", "f16", "fp8 (e4m3)"]


def test_what_cannot_be_audited_gets_a_clear_message():
    with pytest.raises(TypeError, match=r"argument \[0\]\['w'\] is an abstract ShapeDtypeStruct"):
        mp.audit(lambda p: p, {"w": jax.ShapeDtypeStruct((), F16)})
    with pytest.raises(ValueError, match="no half-precision op"):
        mp.audit(jnp.sin, X)
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1])
    mapped = jax.shard_map(jnp.square, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    assert "inside of the shard_map" in str(mp.audit(mapped, X.astype(F16)))


def test_it_changes_no_reference_and_prints_nothing(capsys):
    ref = jax.new_ref(jnp.zeros((), F16))

    def fn(x):
        ref[...] += x
        jax.debug.print("{}", x)
        return ref[...] * x

    assert mp.audit(fn, np.array(300, F16)).findings[0].largest == 90000
    assert ref[...] == 0 and capsys.readouterr().out == ""


@needs_nnx
def test_it_changes_no_nnx_state():
    from flax import nnx

    model = nnx.BatchNorm(8, dtype=F16, rngs=nnx.Rngs(0))
    assert mp.audit(lambda model, x: model(x), model, X + 5).ok
    np.testing.assert_array_equal(model.mean[...], 0)


def test_a_long_run_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("mp_core.inspection.audit.interpreter._SECONDS_BETWEEN_REPORTS", 0)
    mp.audit(running_sum, np.ones(5, BF16))
    assert capsys.readouterr().err.splitlines()[-1] == "audit: 10 of about 10 ops"


def test_a_masked_weight_gets_the_rule_that_autocast_matches():
    def total(params, x):
        return (x @ (params["pruned"]["kernel"] * params["pruned"]["mask"])).sum()

    args = (
        {"pruned": {"kernel": np.ones((8, 8), F32), "mask": np.ones((8, 8), F32)}},
        np.full((2, 8), 2e4, F32),
    )
    rules = mp.audit(mp.autocast(total, "c=f16"), *args).rules
    assert rules == {"pruned": "f32"} and mp.audit(mp.autocast(total, "c=f16", rules), *args).ok

"""Each private part of JAX that `mp_kernels.compat` uses, and what users get if it disappears."""

import functools
import inspect
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.extend.core import Primitive
from jax.interpreters import mlir

import mp_core as mp
from mp_kernels import compat
from mp_kernels.core.chips import CHIPS
from tests.support.backends import BF16, F16, F32
from tests.support.tracing import lower_for

S = jax.ShapeDtypeStruct
X = S((8,), F32)
CPUS = jax.devices("cpu")
_FORWARD, _BACKWARD = "_dot_product_attention_fwd_impl", "_dot_product_attention_bwd_impl"


def probe(read):
    """Returns an identity function, and a list that gets `read(ctx, operand)` whenever it is lowered."""
    seen, primitive = [], Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)

    def lower(ctx, x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            seen.append(read(ctx, x))
        return [x]

    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive.bind, seen


def split_over(devices):
    mesh = jax.sharding.Mesh(devices, ("data",))
    return S(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P("data")))


def test_the_devices_of_a_program():
    fn, seen = probe(lambda ctx, _: (compat.lowering_devices(ctx), compat.device_count(ctx)))
    jax.jit(fn).lower(split_over(CPUS[1:3]))
    assert seen == [(CPUS, 2)]


def test_the_names_of_the_partitioner():
    assert compat.HAS_PARTITIONER and compat.uses_shardy()


def test_a_stated_sharding_is_recognized():
    fn, seen = probe(lambda _, value: compat.stated_sharding(value))
    x = split_over(CPUS[:2])

    def constrained(x, *spec):
        return jax.lax.with_sharding_constraint(x + 1, split.update(spec=jax.P(*spec)))

    split = x.sharding
    program = [lambda x: x, lambda x: x.astype(BF16), lambda x: constrained(x, None)]
    program += [lambda x: x + 1, lambda x: constrained(x, jax.P.UNCONSTRAINED)]
    jax.jit(lambda x: [fn(part(x)) for part in program]).lower(x)
    assert seen == [({"data": 2}, (("data",),))] * 2 + [({"data": 2}, ((),)), None, None]


def test_the_devices_inside_shard_map():
    fn, seen = probe(lambda ctx, _: (compat.lowering_devices(ctx), compat.device_count(ctx)))
    x = split_over(CPUS[:2])
    jax.jit(jax.shard_map(fn, mesh=x.sharding.mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))).lower(x)
    assert seen == [(CPUS, None)]


def test_the_platforms_of_a_program():
    fn, seen = probe(lambda ctx, _: (tuple(compat.lowering_platforms(ctx)), hasattr(ctx, "platforms")))
    jax.jit(fn).trace(X).lower(lowering_platforms=("cuda",))
    jax.jit(fn).trace(X).lower(lowering_platforms=("cpu", "tpu"))
    assert seen == [(("cuda",), True), (("cpu", "tpu"), True)]


def test_exporting_is_recognized():
    fn, seen = probe(lambda ctx, _: compat.is_exporting(ctx))
    jax.jit(fn).lower(X)
    jax.export.export(jax.jit(fn))(X)
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("read", "result"),
    [
        (compat.lowering_platforms, ()),
        (compat.lowering_devices, []),
        (compat.device_count, None),
        (compat.is_exporting, False),
    ],
)
def test_a_lost_field_of_the_lowering_context_is_reported(read, result):
    with pytest.warns(UserWarning, match="is unavailable, because JAX"):
        assert read(types.SimpleNamespace(module_context=object())) == result


@pytest.mark.parametrize("x", [X, split_over(CPUS[:2])], ids=["one device", "two devices"])
def test_a_donated_argument_is_recognized(x):
    fn, seen = probe(lambda _, value: compat.is_donated(value))
    jax.jit(lambda a, b: (fn(a), fn(b), fn(a + 1)), donate_argnums=0).lower(x, x)
    assert seen == [True, False, False]


def test_a_cast_from_half_precision_is_recognized():
    fn, seen = probe(
        lambda _, value: (found := compat.before_widening(value)) and (str(found[0].type), found[1])
    )
    jax.jit(lambda *xs: [fn(x.astype(F32)) for x in xs]).lower(
        *(S((8,), t) for t in (BF16, F16, np.int8, F32))
    )
    assert seen == [("tensor<8xbf16>", BF16), ("tensor<8xf16>", F16), None, None]


def test_the_signatures_of_the_calls_to_cudnn():
    operands = "query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v"
    options = "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"
    if compat.JAX_VERSION >= (0, 12):
        options = f"score_mod_args {options} score_mod"
    found = [" ".join(inspect.signature(getattr(cudnn, name)).parameters) for name in (_FORWARD, _BACKWARD)]
    assert found == [
        f"{operands} {options} is_training",
        f"{operands} activation fwd_output grad_output {options}",
    ]
    assert compat.HAS_CUDNN_ATTENTION


def test_each_operand_and_result_of_cudnn_is_in_its_place():
    """Operands of one shape can be told apart only by following them into XLA's custom call."""
    query, key, lengths = S((2, 6, 4, 8), BF16), S((2, 10, 2, 8), BF16), S((2,), np.int32)
    args = {"query": query, "key": key, "value": key, "bias": S((1, 1, 6, 10), BF16)}
    args |= {"query_lengths": lengths, "key_lengths": lengths}
    saved = {"logsumexp": S((2, 4, 6), F32), "y": query, "dy": query}

    def attend(query, key, value, bias, query_lengths, key_lengths, *saved):
        lengths = query_lengths, key_lengths
        return compat.cudnn_attention(
            query, key, value, scale=0.25, bias=bias, lengths=lengths, saved=saved or None
        )

    def operands_of_custom_call(args):
        text = lower_for(CHIPS["h100"], attend, *args.values())
        (call,) = re.findall(r"custom_call @\"?__cudnn.*", text)
        assert "\\22fmha_scale\\22: 0.25" in call and "\\22PADDING\\22" in call
        return " ".join(list(args)[int(index)] for index in re.findall(r"%arg(\d+)", call))

    assert operands_of_custom_call(args) == "query key value bias query_lengths key_lengths"
    assert (
        operands_of_custom_call(args | saved)
        == "query key value logsumexp dy bias y query_lengths key_lengths"
    )
    for given, wanted in ((args, [query, saved["logsumexp"]]), (args | saved, [query, key, key])):
        results = jax.eval_shape(attend, *given.values())
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in wanted]


def test_the_version_of_cudnn(monkeypatch):
    assert compat.cudnn_version() is None or (9, 0, 0) <= compat.cudnn_version() < (20, 0, 0)
    monkeypatch.setattr(cudnn, "cuda_versions", types.SimpleNamespace(cudnn_get_version=lambda: 91001))
    assert compat.cudnn_version() == (9, 10, 1)
    monkeypatch.setattr(cudnn, "cuda_versions", None)
    assert compat.cudnn_version() is None


@pytest.mark.parametrize("name", [_FORWARD, _BACKWARD, "MaskType", "AttentionLayout", "check_cudnn_version"])
def test_a_lost_name_of_cudnn_is_noticed(name, monkeypatch):
    monkeypatch.delattr(cudnn, name)
    assert not compat._has_cudnn_attention(cudnn)


@pytest.mark.parametrize("name", [_FORWARD, _BACKWARD])
def test_a_new_parameter_of_cudnn_is_noticed(name, monkeypatch):
    known = inspect.signature(getattr(cudnn, name))
    changed = functools.partial(getattr(cudnn, name))
    new = inspect.Parameter("sinks", inspect.Parameter.KEYWORD_ONLY)
    changed.__signature__ = known.replace(parameters=[*known.parameters.values(), new])
    monkeypatch.setattr(cudnn, name, changed)
    assert not compat._has_cudnn_attention(cudnn)


def test_without_the_names_of_cudnn_attention_says_so(monkeypatch):
    monkeypatch.setattr(compat, "HAS_CUDNN_ATTENTION", compat._has_cudnn_attention(None))
    args = [jnp.ones((1, 4, 1, 8), BF16)] * 3
    with pytest.warns(UserWarning, match="cuDNN's attention is unavailable"):
        assert "__cudnn" not in lower_for(CHIPS["h100"], lambda *args: mp.dot_product_attention(*args), *args)
        with pytest.raises(mp.UnsupportedError, match="'cudnn' is unavailable in JAX"):
            lower_for(CHIPS["h100"], functools.partial(mp.dot_product_attention, backend="cudnn"), *args)

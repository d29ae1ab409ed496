import dataclasses
import pickle
import re

import jax
import jax.numpy as jnp
import jmp
import numpy as np
import pytest

import mp_core as mp
from mp_core.policy import as_policy

F16, BF16, F32 = jnp.float16, jnp.bfloat16, jnp.float32


@pytest.mark.parametrize(
    ("text", "dtypes"),
    [
        ("c=bf16", (F32, BF16, BF16)),
        (" P=FP32, c=bf16, ", (F32, BF16, BF16)),
        ("param=f32,compute=bfloat16", (F32, BF16, BF16)),
        ("mixed_bfloat16", (F32, BF16, BF16)),
        ("Mixed_Float16", (F32, F16, F16)),
        ("output = full , params = fp16", (F16, F16, F32)),
        ("o=f16", (F32, F32, F16)),
        (" bf16, ", (BF16, BF16, BF16)),
    ],
)
def test_grammar(text, dtypes):
    assert dataclasses.astuple(mp.get_policy(text)) == (*dtypes, None)


@pytest.mark.parametrize("text", ["half", "full", "f64", "c=half,o=full", "p=f16,c=bf16", "params=bf16"])
def test_what_jmp_parses_means_and_prints_the_same(text):
    assert str(mp.get_policy(text)) == str(jmp.get_policy(text))
    assert mp.get_policy(str(mp.get_policy(text))) == mp.get_policy(text) == as_policy(jmp.get_policy(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("c=f16,c=bf16", "twice, again in 'c=bf16'"),
        ("c=f16,compute=f16", "twice, again in 'compute=f16'"),
        ("", "'' is empty"),
        (" , ", "is empty"),
        ("c=int8", "Unknown dtype 'int8'"),
        ("c=", "Unknown dtype '' in 'c='"),
        ("c=f16=f32", "Unknown dtype 'f16=f32'"),
        ("x=f16", "Unknown key 'x'"),
        ("p=f32,f16", "No key in 'f16'"),
        ("f16,f32", "No key in 'f16'"),
    ],
)
def test_a_bad_policy_names_the_part_at_fault(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        mp.get_policy(text)


@pytest.mark.parametrize("spelling", [jnp.dtype("float16"), np.float16, "float16"], ids=repr)
def test_the_spelling_of_a_dtype_does_not_matter(spelling):
    policy, usual = mp.Policy(spelling, spelling, spelling), mp.Policy(F16, F16, F16)
    assert policy == usual == pickle.loads(pickle.dumps(policy))
    assert (hash(policy), str(policy), repr(policy)) == (hash(usual), str(usual), repr(usual))


@pytest.mark.parametrize(
    ("dtype", "error"), [(jnp.int8, ValueError), (dict, ValueError), (None, TypeError), (16, TypeError)]
)
def test_a_policy_takes_only_floating_dtypes(dtype, error):
    with pytest.raises(error, match="compute_dtype must be"):
        mp.Policy(F32, dtype, F32)


@pytest.mark.parametrize("value", [None, F16, ("f32", "f16", "f16")], ids=repr)
def test_what_is_no_policy_is_refused(value):
    with pytest.raises(TypeError, match="policy must be a Policy, a string"):
        as_policy(value)


def test_casts_leave_alone_what_is_not_a_real_floating_array():
    others = [np.arange(2), np.array(True), np.complex64([1j]), jax.random.key(0), 1.5, "text"]
    cast = mp.get_policy("c=f16").cast_to_compute(others)
    assert all(after is before for after, before in zip(cast, others, strict=True))


@pytest.mark.parametrize("library", [mp, jmp], ids=["ours", "jmp's"])
def test_casts_leave_a_loss_scale_in_f32(library):
    state = {"w": np.ones(2, np.float32), "scale": library.DynamicLossScale(jnp.float32(2**20))}
    for cast in (mp.get_policy("c=f16").cast_to_compute, mp.cast_to_half):
        after = cast(state)
        assert after["w"].dtype.itemsize == 2
        assert (after["scale"].loss_scale.dtype, after["scale"].loss_scale) == (F32, 2**20)


def test_a_compiled_function_follows_the_scope():
    square = jax.jit(lambda x: mp.matmul(x, x))
    x = np.ones((2, 2), np.float32)
    assert square(x).dtype == F32
    with mp.use_policy("c=bf16"):
        assert square(x).dtype == BF16
    assert square(x).dtype == F32

"""jmp's own tests, read from its installed wheel and run with `mp_core` in its place."""

import importlib.util
import types
from unittest import mock

import mp_core as mp
from mp_core import policy


def load_with_mp_core(module_name):
    public = {name: getattr(mp, name) for name in mp.__all__}
    # The one private name that the tests read.
    stand_in = types.SimpleNamespace(**public, dtype_to_names=policy.dtype_to_names)
    spec = importlib.util.find_spec(f"jmp._src.{module_name}_test")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(importlib.import_module("jmp._src"), module_name, stand_in):
        spec.loader.exec_module(module)
    return module


policy_tests = load_with_mp_core("policy")
loss_scale_tests = load_with_mp_core("loss_scale")
TestPolicy = policy_tests.PolicyTest
TestLossScale = loss_scale_tests.LossScaleTest


def test_the_suite_sees_our_classes_and_not_jmps():
    assert policy_tests.jmp.Policy is mp.Policy
    assert loss_scale_tests.jmp.DynamicLossScale is mp.DynamicLossScale

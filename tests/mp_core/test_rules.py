"""The rule matcher that all four adapters share."""

import importlib
import sys

import pytest

from mp_core import get_policy
from mp_core.rules import Matcher, parse_rules


class Module:
    pass


class Dense(Module):
    pass


class LoRADense(Dense):
    pass


def winner(rules, path, module=None):
    matcher = Matcher(parse_rules(rules, Module, instances=True))
    setting = matcher.match([tuple(filter(None, path.split("/")))], module or Dense())
    return setting and setting.policy


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("blocks/0/down", "blocks/0/down", True),
        ("down", "blocks/0/down", False),
        ("blocks", "blocks/0/down", False),
        ("blocks/1", "blocks/10", False),
        ("blocks/*/down", "blocks/7/down", True),
        ("blocks/*/down", "blocks/7/mlp/down", False),
        ("blocks/*/down", "blocks/down", False),
        ("blocks/**/down", "blocks/7/mlp/down", True),
        ("blocks/**/down", "blocks/down", True),
        ("**/down", "down", True),
        ("**/down", "down/up", False),
        ("Block_*/down", "Block_3/down", True),
        ("Block_*", "Block_3/down", False),
        ("*", "", False),
    ],
)
def test_paths(pattern, path, matches):
    assert winner({pattern: "f16"}, path) == (get_policy("f16") if matches else None)


def test_instance_beats_path_beats_class_in_any_order():
    layer = LoRADense()
    rules = [(layer, "f16"), ("head", "bf16"), (Dense, "f32")]
    for start in range(3):
        for order in (rules[start:], rules[start:][::-1]):
            assert winner(dict(order), "head", layer) == get_policy(rules[start][1])


def test_of_two_equal_rules_the_later_wins():
    assert winner({"head": "f16", "*": "bf16"}, "head") == get_policy("bf16")
    assert winner({LoRADense: "f16", Dense: "bf16"}, "head", LoRADense()) == get_policy("bf16")


def local_class():
    class Layer(Module):
        pass

    return Layer


@pytest.mark.parametrize("factory", [local_class, lambda: type("Layer", (Module,), {})])
def test_classes_of_one_name_from_a_factory_are_told_apart(factory):
    first, second, third = factory(), factory(), factory()
    rules = {first: "f16", second: "bf16"}
    assert [winner(rules, "x", cls()) for cls in (first, second, third)] == [
        get_policy("f16"),
        get_policy("bf16"),
        None,
    ]


def test_a_rule_survives_its_class_being_reloaded(tmp_path, monkeypatch):
    (tmp_path / "reloaded_layers.py").write_text("class Layer: pass\nclass Wide(Layer): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    layers = importlib.import_module("reloaded_layers")
    old = layers.Layer
    importlib.reload(layers)
    try:
        assert layers.Layer is not old
        assert winner({old: "f16"}, "x", layers.Wide()) == get_policy("f16")
        assert winner({layers.Layer: "f16"}, "x", old()) == get_policy("f16")
        assert winner({old: "f16", layers.Layer: "bf16"}, "x", old()) == get_policy("f16")
    finally:
        del sys.modules["reloaded_layers"]


def test_every_unused_rule_is_reported_with_near_misses():
    rules = {"blocks/0/dwon": "f32", LoRADense: "f32", Dense(): "f32", "head": "f32", Dense: "f32"}
    matcher = Matcher(parse_rules(rules, Module, instances=True))
    for path in (("head",), ("blocks", "0", "up"), ("blocks", "0", "down")):
        matcher.match([path], Dense())
    with pytest.raises(ValueError, match="with_policy") as error:
        matcher.check_all_used()
    by_path, by_class, by_instance = str(error.value).splitlines()
    assert "'blocks/0/dwon' matches no module. Nearest paths: 'blocks/0/down'" in by_path
    assert "LoRADense matches no module" in by_class
    assert ".Dense'" in by_class
    assert "not part of this model" in by_instance


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ([("head", "f32")], TypeError, "rules must be a dict"),
        ({3: "f32"}, TypeError, "key must be a module class or a path.*got 3"),
        ({Dense(): "f32"}, TypeError, "only Flax NNX takes instance rules"),
        ({"head": "int8"}, ValueError, "int8"),
        ({"head": None}, TypeError, "policy must be.*got None"),
    ],
)
def test_mistakes(rules, error, message):
    with pytest.raises(error, match=message):
        parse_rules(rules, Module)

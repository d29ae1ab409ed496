"""Class, instance and path rules: which policy each module of a model gets. Shared by the adapters."""

import dataclasses
import difflib
import enum
import fnmatch
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mp_core.policy import Policy, as_policy
from mp_core.scope import current_policy

Path = tuple[str, ...]


def policy_or_ambient(policy: Policy | None, caller: str) -> Policy:
    policy = current_policy() if policy is None else policy
    if policy is None:
        raise ValueError(
            f"{caller}: policy is None and there is no ambient policy. Pass one, such as 'c=bf16', or "
            "make the call inside mp.use_policy(...) or after mp.set_global_policy(...)."
        )
    return policy


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the rules say of one module."""

    policy: Policy | None  # None: the ambient policy, at each call
    named: bool = True  # the root, or the subject of a rule; any other module returns the compute dtype

    def inherited(self) -> "Setting":
        return Setting(self.policy, named=False)

    def resolve(self) -> Policy:
        policy = policy_or_ambient(self.policy, "with_policy")
        return policy if self.named else policy.with_output_dtype(policy.compute_dtype)


class Rank(enum.IntEnum):
    CLASS = 0
    PATH = 1
    INSTANCE = 2


@dataclasses.dataclass(frozen=True)
class Rule:
    rank: Rank
    key: Any
    policy: Policy


def parse_rules(rules: Mapping[Any, Any] | None, base: type, *, instances: bool = False) -> tuple[Rule, ...]:
    """`base` is the framework's module class, and `instances` whether its modules have a lasting identity."""
    if rules is None:
        return ()
    if not isinstance(rules, Mapping):
        raise TypeError(f"with_policy: rules must be a dict from class or path to policy, got {rules!r}.")
    return tuple(Rule(_rank(key, base, instances), key, as_policy(policy)) for key, policy in rules.items())


def _rank(key: Any, base: type, instances: bool) -> Rank:
    if isinstance(key, str):
        return Rank.PATH
    if isinstance(key, type):
        return Rank.CLASS
    if not isinstance(key, base):
        raise TypeError(
            f"with_policy: a rule's key must be a module class or a path such as 'blocks/*', got {key!r}."
        )
    if not instances:
        raise TypeError(
            f"with_policy: a rule's key is an instance of {type(key).__name__}, but only Flax NNX takes "
            "instance rules. Name the layer by its path, such as 'blocks/0/down'."
        )
    return Rank.INSTANCE


class Matcher:
    """Answers for one model's modules, and remembers enough to complain about unused rules."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._used: set[int] = set()
        self._paths: set[str] = set()
        self._classes: set[type] = set()

    def match(self, paths: Sequence[Path], module: Any = None) -> Setting | None:
        """The winning rule for a module that goes by any of `paths`; `module` is None for a container."""
        self._paths.update("/".join(path) for path in paths)
        if module is not None:
            self._classes.add(type(module))
        found = [i for i, rule in enumerate(self._rules) if self._applies(rule, paths, module)]
        self._used.update(found)
        if not found:
            return None
        return Setting(self._rules[max(found, key=lambda i: (self._rules[i].rank, i))].policy)

    def check_all_used(self) -> None:
        unused = [self._complaint(rule) for i, rule in enumerate(self._rules) if i not in self._used]
        if unused:
            raise ValueError("with_policy: " + "\n".join(unused))

    def _applies(self, rule: Rule, paths: Sequence[Path], module: Any) -> bool:
        if rule.rank is Rank.PATH:
            pattern = tuple(segment for segment in rule.key.split("/") if segment)
            return any(_path_matches(pattern, path) for path in paths)
        if module is None:
            return False
        if rule.rank is Rank.INSTANCE:
            return rule.key is module
        if isinstance(module, rule.key):
            return True
        # A class with a rule of its own is not a reloaded copy of another rule's class.
        ruled = [other.key for other in self._rules if other.rank is Rank.CLASS]
        return any(cls not in ruled and _is_reloaded(cls, rule.key) for cls in type(module).__mro__)

    def _complaint(self, rule: Rule) -> str:
        if rule.rank is Rank.PATH:
            near = _nearest(rule.key, self._paths - {""})
            return (
                f"the rule {rule.key!r} matches no module. Nearest paths: {near}. A path is matched whole, "
                "from the root; '*' stands for one segment and '**' for any number."
            )
        cls = rule.key if rule.rank is Rank.CLASS else type(rule.key)
        names = {_full_name(seen): seen.__name__ for seen in self._classes}
        near = _nearest(cls.__name__, names)
        if rule.rank is Rank.CLASS:
            return f"the rule for class {_full_name(cls)} matches no module. Nearest classes: {near}."
        return (
            f"the rule for an instance of {cls.__name__} matches no module: that object is not part of "
            f"this model. Take it from the model that you pass in, or use a path. Nearest classes: {near}."
        )


def _path_matches(pattern: Path, path: Path) -> bool:
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_path_matches(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    return bool(path) and _segment_matches(pattern[0], path[0]) and _path_matches(pattern[1:], path[1:])


def _segment_matches(pattern: str, segment: str) -> bool:
    return pattern == segment or ("*" in pattern and fnmatch.fnmatchcase(segment, pattern))


def _is_reloaded(cls: type, other: type) -> bool:
    """Whether both stand for one importable name. The name of a factory's classes can't be imported."""
    if _full_name(cls) != _full_name(other):
        return False
    parts = cls.__qualname__.split(".")
    found = functools.reduce(
        lambda owner, name: getattr(owner, name, None), parts, sys.modules.get(cls.__module__)
    )
    return isinstance(found, type)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _nearest(wanted: str, candidates: Mapping[str, str] | set[str]) -> str:
    """The five closest candidates. A mapping gives, for each name to show, the text to compare."""

    def distance(name: str) -> tuple[bool, float, str]:
        text = candidates[name] if isinstance(candidates, Mapping) else name
        # The commonest slip is the right name at the wrong depth.
        other_ending = text.rsplit("/", 1)[-1] != wanted.rsplit("/", 1)[-1]
        return other_ending, -difflib.SequenceMatcher(None, wanted, text).ratio(), name

    return ", ".join(repr(name) for name in sorted(candidates, key=distance)[:5]) or "none"

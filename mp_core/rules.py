"""Matches class, path and instance rules to a model's modules, to decide each module's policy.

`Setting`, `Rule` and `Rank` appear in pickled models, so their names and fields must not change.
"""

import dataclasses
import difflib
import enum
import fnmatch
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mp_core.policy import Policy, PolicyLike, as_policy
from mp_core.scope import current_policy

Path = tuple[str, ...]


def policy_or_ambient(policy: Policy | None, caller: str) -> Policy:
    """Returns `policy`, or the ambient policy if it is None. Raises ValueError if there is neither."""
    policy = current_policy() if policy is None else policy
    if policy is None:
        raise ValueError(
            f"{caller}: policy is None and there is no ambient policy. Pass one, such as 'c=bf16', or "
            "make the call inside mp.use_policy(...) or after mp.set_global_policy(...)."
        )
    return policy


@dataclasses.dataclass(frozen=True)
class Setting:
    """The policy that the rules assign to one module.

    Attributes:
        policy: The policy, or None to use the ambient policy at each call.
        named: True for the root module and for a module that a rule matches. Only those modules return the
            policy's output dtype. A module that inherits its policy returns what its code gives.
    """

    policy: Policy | None
    named: bool = True

    def inherited(self) -> "Setting":
        """Returns the setting for a child module that has no rule of its own."""
        return Setting(self.policy, named=False)

    def param_dtype(self) -> Any:
        """Returns the parameter dtype, or None if the policy is the ambient one and none is set yet."""
        policy = self.policy or current_policy()
        return None if policy is None else policy.param_dtype

    def resolve(self) -> Policy:
        """Returns the policy under which the module runs now."""
        policy = policy_or_ambient(self.policy, "with_policy")
        return policy if self.named else policy.with_output_dtype(policy.compute_dtype)


class Rank(enum.IntEnum):
    """The kind of a rule. When several rules match a module, the highest rank wins."""

    CLASS = 0
    PATH = 1
    INSTANCE = 2


@dataclasses.dataclass(frozen=True)
class Rule:
    """One entry of a `rules` dict. `key` is a class, a path pattern or a module instance."""

    rank: Rank
    key: Any
    policy: Policy


def parse_rules(
    rules: Mapping[Any, PolicyLike] | None, base: type, *, instances: bool = False
) -> tuple[Rule, ...]:
    """Validates the `rules` argument of `with_policy`.

    Args:
        rules: The user's dict, or None.
        base: The framework's module base class.
        instances: Whether a module instance may be a key. That requires modules to keep their identity.
    """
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
    """Finds the rule for each module of one model, and records what it saw to report unused rules."""

    def __init__(
        self, rules: Sequence[Rule], aliases: Callable[[Path], Sequence[Path]] = lambda path: [path]
    ) -> None:
        """`aliases` returns the ways in which a rule may write a path, or none if it names no module."""
        self._rules, self._aliases = rules, aliases
        self._found: dict[Path, Setting | None] = {}
        self._used: set[int] = set()
        self._paths: set[str] = set()
        self._classes: set[type] = set()

    def match(self, paths: Sequence[Path], module: Any = None) -> Setting | None:
        """Returns the setting from the best matching rule, or None. Among equal ranks the last rule wins.

        Args:
            paths: Every path by which the module can be named.
            module: The module, or None for a container such as a list, which only path rules can match.
        """
        self._paths.update("/".join(path) for path in paths)
        if module is not None:
            self._classes.add(type(module))
        found = [i for i, rule in enumerate(self._rules) if self._applies(rule, paths, module)]
        self._used.update(found)
        if not found:
            return None
        return Setting(self._rules[max(found, key=lambda i: (self._rules[i].rank, i))].policy)

    def at(self, path: Path, module: Any = None) -> Setting | None:
        """Matches the module at `path`, and remembers the result for later calls that give only the path."""
        # Remembering the module would keep its tracers alive after their trace.
        if module is not None or path not in self._found:
            self._found[path] = self.match(self._aliases(path), module)
        return self._found[path]

    def above(self, path: Path, depth: int = 0) -> Setting | None:
        """The setting that `path` inherits from its nearest matched ancestor that is longer than `depth`."""
        matches = [self.at(path[:length]) for length in range(len(path) - 1, depth, -1)]
        return next((match.inherited() for match in matches if match is not None), None)

    def warn_of_unused(self, matched: set[int], stored: Iterable[Path], ran_whole_model: bool) -> None:
        """Warns of rules that match nothing, for a model whose weights were loaded and not made by `init`.

        Args:
            matched: The indices of the rules that earlier calls matched. This call's are added to it.
            stored: The paths of the modules that have variables, whether or not they ran.
            ran_whole_model: If False, a class rule may be meant for a part that didn't run.
        """
        for path in stored if len(matched) < len(self._rules) else ():
            for length in range(len(path) + 1):
                self.at(path[:length])
        matched |= self._used
        for index, rule in enumerate(self._rules):
            if index not in matched and (ran_whole_model or rule.rank is Rank.PATH):
                warnings.warn(f"with_policy: {self._unused_rule_message(rule)}", stacklevel=3)

    def check_all_used(self) -> None:
        """Raises a ValueError that lists near misses if any rule has matched nothing so far."""
        unused = [
            self._unused_rule_message(rule) for i, rule in enumerate(self._rules) if i not in self._used
        ]
        if unused:
            raise ValueError("with_policy: " + "\n".join(unused))

    def _applies(self, rule: Rule, paths: Sequence[Path], module: Any) -> bool:
        if rule.rank is Rank.PATH:
            pattern = tuple(segment for segment in rule.key.split("/") if segment)
            return any(path_matches(pattern, path) for path in paths)
        if module is None:
            return False
        if rule.rank is Rank.INSTANCE:
            return rule.key is module
        if isinstance(module, rule.key):
            return True
        # A class that has its own rule is never treated as a reloaded copy of another rule's class.
        rule_classes = [other.key for other in self._rules if other.rank is Rank.CLASS]
        return any(cls not in rule_classes and _is_reloaded(cls, rule.key) for cls in type(module).__mro__)

    def _unused_rule_message(self, rule: Rule) -> str:
        if rule.rank is Rank.PATH:
            near = nearest(rule.key, self._paths - {""})
            return (
                f"the rule {rule.key!r} matches no module. Nearest paths: {near}. A pattern must match the "
                "whole path from the root. '*' matches one segment, and '**' matches any number."
            )
        cls = rule.key if rule.rank is Rank.CLASS else type(rule.key)
        names = {_full_name(seen): seen.__name__ for seen in self._classes}
        near = nearest(cls.__name__, names)
        if rule.rank is Rank.CLASS:
            return f"the rule for class {_full_name(cls)} matches no module. Nearest classes: {near}."
        return (
            f"the rule for an instance of {cls.__name__} matches no module: that object is not part of "
            f"this model. Take it from the model that you pass in, or use a path. Nearest classes: {near}."
        )


def path_matches(pattern: Path, path: Path) -> bool:
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(path_matches(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    return bool(path) and _segment_matches(pattern[0], path[0]) and path_matches(pattern[1:], path[1:])


def _segment_matches(pattern: str, segment: str) -> bool:
    return pattern == segment or ("*" in pattern and fnmatch.fnmatchcase(segment, pattern))


def _is_reloaded(cls: type, other: type) -> bool:
    """Returns whether two classes have the same importable name, as they do after their module is reloaded.

    Distinct classes made by one factory function also share a name, but that name cannot be imported.
    """
    if _full_name(cls) != _full_name(other):
        return False
    parts = cls.__qualname__.split(".")
    found = functools.reduce(
        lambda owner, name: getattr(owner, name, None), parts, sys.modules.get(cls.__module__)
    )
    return isinstance(found, type)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def nearest(wanted: str, candidates: Mapping[str, str] | set[str]) -> str:
    """Formats the five closest candidates. A mapping goes from the name to show to the text to compare."""

    def distance(name: str) -> tuple[bool, float, str]:
        text = candidates[name] if isinstance(candidates, Mapping) else name
        # The most common mistake is the right name at the wrong depth.
        other_ending = text.rsplit("/", 1)[-1] != wanted.rsplit("/", 1)[-1]
        return other_ending, -difflib.SequenceMatcher(None, wanted, text).ratio(), name

    return ", ".join(repr(name) for name in sorted(candidates, key=distance)[:5]) or "none"

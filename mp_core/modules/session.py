"""Tracks policies during one call of a linen or Haiku model, whose modules are created as it runs."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from mp_core.policy import Policy
from mp_core.rules import Matcher, Path, Rank, Rule, Setting, policy_or_ambient


@dataclasses.dataclass(frozen=True)
class Plan:
    """The validated arguments of `with_policy`. Pickles name this class, so it must not move."""

    policy: Policy | None
    rules: tuple[Rule, ...]


_innermost: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("session", default=None)


def innermost_session() -> Any:
    """Returns the active session, or None. If wrapped models are nested, this is the innermost one's."""
    return _innermost.get()


class Session:
    """The modules seen so far in one call of a wrapped model, and the stack of those that are running."""

    def __init__(
        self, plan: Plan, path_aliases: Callable[[Path], Sequence[Path]] = lambda path: [path]
    ) -> None:
        """`path_aliases` returns the ways in which a rule may write a path, or none if it names no module."""
        self.plan = plan
        self.matcher = Matcher(plan.rules)
        self.root = Setting(policy_or_ambient(plan.policy, "with_policy"))
        self._path_aliases = path_aliases
        self._modules: dict[Path, Any] = {}
        self._callers: list[tuple[Hashable, Setting]] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _innermost.set(self)
        try:
            yield
        finally:
            _innermost.reset(token)

    def register(self, path: Path, module: Any) -> None:
        """Records the module at `path`, so that class rules can match it."""
        self._modules[path] = module
        self._match(path)

    def setting(self, path: Path | None) -> Setting:
        """Returns the setting from the rule that matches `path` or its nearest ancestor.

        Without such a rule, the module inherits from the module that called it. That covers containers such
        as `Sequential`, which are not part of their layers' paths.
        """
        if path is not None:
            matches = [self._match(path[:length]) for length in range(len(path), 0, -1)]
            for steps_up, match in enumerate(matches):
                if match is not None:
                    return match.inherited() if steps_up else match
        root = self._match(()) or self.root
        if path == ():
            return root
        return (self._callers[-1][1] if self._callers else root).inherited()

    def running(self, key: Hashable) -> Setting | None:
        """Returns the setting of the module with this key if it is the innermost one running, else None."""
        return self._callers[-1][1] if self._callers and self._callers[-1][0] == key else None

    @contextlib.contextmanager
    def calling(self, key: Hashable, setting: Setting) -> Iterator[None]:
        self._callers.append((key, setting))
        try:
            yield
        finally:
            self._callers.pop()

    def warn_of_unused_rules(self, matched: set[int], stored: Iterable[Path], ran_whole_model: bool) -> None:
        """Warns of rules that match nothing, for a model whose weights were loaded and not made by `init`.

        Args:
            matched: The indices of the rules that earlier calls matched. This call's are added to it.
            stored: The paths of the modules that have variables, whether or not they ran.
            ran_whole_model: If False, a class rule may be meant for a part that didn't run.
        """
        for path in stored:
            for length in range(len(path) + 1):
                self._match(path[:length])
        matched |= self.matcher.used
        for index, rule in enumerate(self.plan.rules):
            if index not in matched and (ran_whole_model or rule.rank is Rank.PATH):
                warnings.warn(f"with_policy: {self.matcher.unused_rule_message(rule)}", stacklevel=3)

    def _match(self, path: Path) -> Setting | None:
        return self.matcher.match(self._path_aliases(path), self._modules.get(path))

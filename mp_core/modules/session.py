"""Tracks policies during one call of a linen or Haiku model, whose modules are created as it runs."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from mp_core.modules import calls
from mp_core.policy import Policy
from mp_core.rules import Matcher, Path, Rule, Setting


@dataclasses.dataclass(frozen=True)
class Plan:
    """The validated arguments of `with_policy`. Pickles name this class, so it must not move."""

    policy: Policy | None
    rules: tuple[Rule, ...]


innermost: contextvars.ContextVar[Any] = contextvars.ContextVar("session", default=None)


class Session:
    """One call of a wrapped model. If wrapped models are nested, only the `innermost` session acts."""

    def __init__(self, plan: Plan, matcher: Matcher) -> None:
        self.plan, self.matcher, self._outer = plan, matcher, calls.caller.get()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = innermost.set(self)
        try:
            yield
        finally:
            innermost.reset(token)

    def setting(self, path: Path | None) -> Setting:
        """Returns the setting from the rule that matches `path` or its nearest ancestor.

        Without such a rule, the module inherits from the module that called it. That covers containers such
        as `Sequential`, which are not part of their layers' paths.
        """
        root = self.matcher.at(()) or Setting(self.plan.policy)
        if path == ():
            return root
        inherited = self.matcher.above(path or ()) or (self.running() or root).inherited()
        return (path and self.matcher.at(path)) or inherited

    def running(self, key: Any = None) -> Setting | None:
        """Returns the setting of this model's innermost running module, if it has `key` or that is None."""
        caller = calls.caller.get()
        return caller.setting if caller and caller is not self._outer and key in (None, caller.key) else None

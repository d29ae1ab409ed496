"""One run of a model whose modules only show up as it runs: linen and Haiku."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from mp_core.policy import Policy
from mp_core.rules import Matcher, Path, Rule, Setting, policy_or_ambient


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of one `with_policy`."""

    policy: Policy | None
    rules: tuple[Rule, ...]


_innermost: contextvars.ContextVar["Session | None"] = contextvars.ContextVar("session", default=None)


def innermost_session() -> Any:
    """Where one wrapped model holds another, the inner one's session decides."""
    return _innermost.get()


class Session:
    def __init__(self, plan: Plan, spellings: Callable[[Path], Sequence[Path]] = lambda path: [path]) -> None:
        """`spellings` gives the ways that a rule may write a path; none if the path is no module's."""
        self.plan = plan
        self.matcher = Matcher(plan.rules)
        self.root = Setting(policy_or_ambient(plan.policy, "with_policy"))
        self._spellings = spellings
        self._modules: dict[Path, Any] = {}
        self._callers: list[tuple[Hashable, Setting]] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _innermost.set(self)
        try:
            yield
        finally:
            _innermost.reset(token)

    def meet(self, path: Path, module: Any) -> None:
        self._modules[path] = module
        self._match(path)

    def setting(self, path: Path | None) -> Setting:
        """The nearest rule on the path, else the caller's: a `Sequential` is not on its layers' paths."""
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
        """The setting of the module with this key, if it is the one whose method is running."""
        return self._callers[-1][1] if self._callers and self._callers[-1][0] == key else None

    @contextlib.contextmanager
    def calling(self, key: Hashable, setting: Setting) -> Iterator[None]:
        self._callers.append((key, setting))
        try:
            yield
        finally:
            self._callers.pop()

    def _match(self, path: Path) -> Setting | None:
        return self.matcher.match(self._spellings(path), self._modules.get(path))

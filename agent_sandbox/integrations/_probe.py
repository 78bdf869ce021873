"""Checks that an installed framework still has the private names that an integration uses."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from types import CodeType

from agent_sandbox._warnings import warn_once


class Probe:
    """The private names behind one feature. They are checked once, when first needed."""

    def __init__(
        self, distribution: str, consequence: str, checks: Mapping[str, Callable[[], object]]
    ) -> None:
        """Each check returns something false, or raises, if the name that it has is changed."""
        self._distribution = distribution
        self._consequence = consequence
        self._checks = checks

    def passes(self) -> bool:
        """Whether every name is as expected. If not, a warning is logged once."""
        return not self._changed_names

    def warn(self, names: Iterable[str]) -> None:
        warn_once(
            f"The installed {self._distribution} has changed private names that agent-microvm "
            f"uses ({', '.join(names)}), so {self._consequence}. Upgrade agent-microvm, or "
            f"install an earlier {self._distribution}."
        )

    @cached_property
    def _changed_names(self) -> list[str]:
        changed = [name for name, check in self._checks.items() if not _holds(check)]
        if changed:
            self.warn(changed)
        return changed


def _holds(check: Callable[[], object]) -> bool:
    try:
        return bool(check())
    except (ImportError, AttributeError, LookupError, TypeError):
        return False


def string_literals(code: CodeType) -> set[str]:
    """The strings in a function's code, for names that a framework spells only as literals."""
    found = set()
    pending = list(code.co_consts)
    while pending:
        constant = pending.pop()
        if isinstance(constant, str):
            found.add(constant)
        elif isinstance(constant, tuple):
            pending += constant
        elif isinstance(constant, CodeType):
            pending += constant.co_consts
    return found

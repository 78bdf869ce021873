"""One tool, in the same form whether it is a plain function or a framework's."""

import keyword
import re
import unicodedata
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Arguments = dict[str, Any]
Tools = Mapping[str, "HostTool"]
"""By the name that the code calls each one."""


@dataclass(frozen=True)
class Parameter:
    """`type` and `default` are Python's source for them, or empty."""

    name: str
    type: str = ""
    is_required: bool = True
    default: str = ""
    description: str = ""
    is_variadic: bool = False
    """It takes the remaining positional arguments, as a list."""


@dataclass
class Invocation:
    """One call of a tool.

    Attributes:
        arguments: What `HostTool.check` returned.
        answers: A person's answers to the tool's own questions so far. After each new one, the
            tool is called again from its start.
        kept: What an adapter must have again at that point.
    """

    arguments: Arguments
    answers: list[object] = field(default_factory=list)
    kept: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HostTool:
    """Its functions run in the caller's context, and never on the core.

    Attributes:
        name: The application's name for it, which the policy and the gate go by.
        returns: The type of its result as the code gets it, or empty.
        check: Takes the arguments by name, and returns them as the tool is to get them. It raises
            `ToolError` for wrong ones.
        call: Its blocking form. It has this, or `acall`, or both.
        needs_approval: Whether the tool itself wants a person to approve a call.
        takes_other_keywords: Whether names that are not among `parameters` reach `check`.
    """

    name: str
    description: str
    parameters: tuple[Parameter, ...]
    returns: str
    check: Callable[[Arguments], Arguments]
    call: Callable[[Invocation], object] | None = None
    acall: Callable[[Invocation], Awaitable[object]] | None = None
    needs_approval: Callable[[Invocation], Awaitable[bool]] | None = None
    takes_other_keywords: bool = False


class NeedsAnswer(Exception):
    """Raised by an adapter, for a tool that has stopped to ask a person its own question."""

    def __init__(self, question: object) -> None:
        self.question = question


class EndsTheCall(Exception):
    """Raised by an adapter, for an exception that its framework must get, and the code must not."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def python_name(name: str) -> str:
    """An identifier for a name such as `search-docs` or `from`."""
    normalized = unicodedata.normalize("NFKC", name)
    identifier = normalized if normalized.isidentifier() else re.sub(r"\W", "_", name, flags=re.A)
    if not identifier.isidentifier():
        identifier = f"_{identifier}"
    return f"{identifier}_" if keyword.iskeyword(identifier) else identifier

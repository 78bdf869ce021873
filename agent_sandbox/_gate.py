"""The check that an application may put before each operation that a model can cause."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

READ = "read"
"""The kind of a request that changes nothing. It is audited, and no gate is asked."""


@dataclass(frozen=True)
class GateRequest:
    """An operation that is about to happen.

    Attributes:
        kind: "code", "exec", "spawn", "write", "remove" or "tool".
        code: The code, or the command as bash would read it.
        language: The language of `code`.
        path: The file's absolute path in the guest, or the folder that a command runs in.
        stdin: What a command will read.
        env: The environment variables that a command is given besides the sandbox's.
        scope: The scopes' keys and the agents' names, from the outermost to the caller.
        tool: The name of the host tool that the code calls.
        arguments: The arguments that it was given, by name, and checked.
    """

    kind: str
    code: str | None = None
    language: str | None = None
    path: str | None = None
    stdin: str | bytes | None = None
    env: Mapping[str, str] | None = None
    scope: tuple[str, ...] = ()
    tool: str | None = None
    arguments: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Allow:
    """A gate's decision to let the operation happen."""


@dataclass(frozen=True)
class Deny:
    """A gate's decision to refuse the operation.

    Attributes:
        reason: What the model is told.
    """

    reason: str = ""


@dataclass(frozen=True)
class Ask:
    """A gate's decision to pause for a person's approval. With nobody to ask, it is a denial.

    Attributes:
        reason: What the person is told.
    """

    reason: str = ""


class Approved(Allow):
    """A person's yes to an `Ask`."""


class Rejected(Deny):
    """A person's no to an `Ask`."""


Decision = Allow | Deny | Ask
Gate = Callable[[GateRequest], Decision | Awaitable[Decision]]

"""Run the code that AI agents write in Firecracker microVMs on your own host."""

import importlib as _importlib
import typing as _typing

from agent_sandbox._client.listings import FileEntry
from agent_sandbox._errors import (
    BackendUnavailableError,
    ConflictError,
    DeniedError,
    FileError,
    ImageError,
    InvalidArgumentError,
    SandboxClosedError,
    SandboxError,
    SandboxLostError,
    SandboxTimeoutError,
    ToolError,
)
from agent_sandbox._gate import Allow, Ask, Deny, GateRequest
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy, Secret
from agent_sandbox._result import Display, ErrorInfo, OutputChunk, OutputFile, Result, ToolCall
from agent_sandbox._sandbox.process import Process
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._store.store import Store

if _typing.TYPE_CHECKING:
    from agent_sandbox._agents.current import acurrent_sandbox, current_sandbox
    from agent_sandbox._agents.scope import Scope, scope
    from agent_sandbox._pool.pool import Pool, PoolStats, default_pool
    from agent_sandbox._rendering.counting import count_tokens
    from agent_sandbox._rendering.cutting import truncate
    from agent_sandbox._sandbox.changes import Changes, FileChange

__all__ = [
    "Allow",
    "Ask",
    "BackendUnavailableError",
    "Changes",
    "ConflictError",
    "DeniedError",
    "Deny",
    "Display",
    "ErrorInfo",
    "FileChange",
    "FileEntry",
    "FileError",
    "GateRequest",
    "Image",
    "ImageError",
    "InvalidArgumentError",
    "OutputChunk",
    "OutputFile",
    "Policy",
    "Pool",
    "PoolStats",
    "Process",
    "Result",
    "Sandbox",
    "SandboxClosedError",
    "SandboxError",
    "SandboxLostError",
    "SandboxTimeoutError",
    "Scope",
    "Secret",
    "Store",
    "ToolCall",
    "ToolError",
    "acurrent_sandbox",
    "count_tokens",
    "current_sandbox",
    "default_pool",
    "scope",
    "truncate",
]

# A program that only uses `Sandbox` does not pay for importing these.
_IMPORTED_AT_FIRST_USE = {
    "Changes": "agent_sandbox._sandbox.changes",
    "FileChange": "agent_sandbox._sandbox.changes",
    "Pool": "agent_sandbox._pool.pool",
    "PoolStats": "agent_sandbox._pool.pool",
    "Scope": "agent_sandbox._agents.scope",
    "acurrent_sandbox": "agent_sandbox._agents.current",
    "current_sandbox": "agent_sandbox._agents.current",
    "count_tokens": "agent_sandbox._rendering.counting",
    "default_pool": "agent_sandbox._pool.pool",
    "scope": "agent_sandbox._agents.scope",
    "truncate": "agent_sandbox._rendering.cutting",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# This is hidden from type checkers, so that they still report a misspelt name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_AT_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(_importlib.import_module(_IMPORTED_AT_FIRST_USE[name]), name)
        globals()[name] = value
        return value

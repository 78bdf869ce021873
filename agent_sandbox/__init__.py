"""Run the code that AI agents write in Firecracker microVMs on your own host."""

from agent_sandbox._agents.scope import Scope, scope
from agent_sandbox._client.listings import FileEntry
from agent_sandbox._errors import (
    BackendUnavailableError,
    DeniedError,
    FileError,
    ImageError,
    InvalidArgumentError,
    SandboxClosedError,
    SandboxError,
    SandboxLostError,
    SandboxTimeoutError,
)
from agent_sandbox._gate import Allow, Ask, Deny, GateRequest
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy, Secret
from agent_sandbox._pool.pool import Pool, PoolStats, default_pool
from agent_sandbox._rendering.counting import count_tokens
from agent_sandbox._rendering.cutting import truncate
from agent_sandbox._result import Display, ErrorInfo, OutputChunk, OutputFile, Result
from agent_sandbox._sandbox.process import Process
from agent_sandbox._sandbox.sandbox import Sandbox

__all__ = [
    "Allow",
    "Ask",
    "BackendUnavailableError",
    "DeniedError",
    "Deny",
    "Display",
    "ErrorInfo",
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
    "count_tokens",
    "default_pool",
    "scope",
    "truncate",
]

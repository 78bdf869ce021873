"""Run the code that AI agents write in Firecracker microVMs on your own host."""

from agent_sandbox._errors import (
    BackendUnavailableError,
    CapacityError,
    DeniedError,
    FileError,
    ImageError,
    InvalidArgumentError,
    SandboxClosedError,
    SandboxError,
    SandboxLostError,
)
from agent_sandbox._gate import Allow, Ask, Deny, GateRequest
from agent_sandbox._policy import Policy
from agent_sandbox._result import Display, ErrorInfo, OutputChunk, OutputFile, Result

__all__ = [
    "Allow",
    "Ask",
    "BackendUnavailableError",
    "CapacityError",
    "DeniedError",
    "Deny",
    "Display",
    "ErrorInfo",
    "FileError",
    "GateRequest",
    "ImageError",
    "InvalidArgumentError",
    "OutputChunk",
    "OutputFile",
    "Policy",
    "Result",
    "SandboxClosedError",
    "SandboxError",
    "SandboxLostError",
]

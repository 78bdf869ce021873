"""What a save says of itself. It may come from anyone, unless this user's key signed it."""

from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict

from agent_sandbox._backends.base import SnapshotBackend
from agent_sandbox._cache.cache import digest
from agent_sandbox._images import runtime
from agent_sandbox._images.image import Image
from agent_sandbox._images.manifest import to_manifest
from agent_sandbox._policy import Policy

FORMAT = "agent-microvm save"
VERSION = 1
# What a policy restricts. What it grants is never saved.
LIMITS = (
    "timeout",
    "cpus",
    "memory_mb",
    "disk_mb",
    "max_processes",
    "max_output_bytes",
    "max_outputs_mb",
    "max_lifetime",
    "min_isolation",
    "bandwidth_kbps",
    "allow_programs",
    "visible_inputs",
)


class Memory(BaseModel):
    backend: str
    conditions: dict[str, str]
    """What must be the same wherever the memory image is restored."""
    added_input_bytes: int
    has_root: bool = False


class Manifest(BaseModel):
    """Within a version, fields may be added; none changes its meaning."""

    model_config = ConfigDict(hide_input_in_errors=True)

    format: str = FORMAT
    version: int = VERSION
    sandbox: str
    limits: dict[str, Any]
    image: dict[str, Any]
    env: dict[str, str]
    memory: Memory
    parts: dict[str, str] = {}
    """Each other member's name, and its SHA-256."""


def conditions_of(backend: SnapshotBackend) -> dict[str, str]:
    """What must be the same wherever its memory images are restored. Blocks."""
    return {"the guest program": _guest_program(), **backend.snapshot_conditions()}


def limits_of(policy: Policy) -> dict[str, Any]:
    return policy.model_dump(mode="json", include=set(LIMITS))


def image_hash(image: Image) -> str:
    return digest(to_manifest(image))


@cache
def _guest_program() -> str:
    return digest(runtime.fingerprint(runtime.program_files("", "")))

"""Remembers whether a backend has booted on this host, since a failed boot can take minutes."""

import os
import time
from pathlib import Path

from agent_sandbox._backends.base import Backend, Resources
from agent_sandbox._cache import cache

COMMON_VARIABLES = ("AGENT_SANDBOX_HOME", "AGENT_SANDBOX_DOWNLOADS")
_SECTION = "verdicts"
_FAILURE_SECONDS = 3600


def has_booted(backend: Backend) -> bool:
    return _path(backend, "booted").exists()


def recent_failure(backend: Backend, resources: Resources) -> str | None:
    """Why a guest of that size failed to boot lately, on a backend that has never booted."""
    path = _failure_path(backend, resources)
    if not path.exists() or has_booted(backend):
        return None
    if time.time() - path.stat().st_mtime >= _FAILURE_SECONDS:
        return None
    return path.read_text()


def record_boot(backend: Backend) -> None:
    if not has_booted(backend):
        with cache.writing_cache():
            _path(backend, "booted").touch()


def record_failure(backend: Backend, resources: Resources, summary: str) -> None:
    with cache.writing_cache():
        _failure_path(backend, resources).write_text(summary)


def forget_failures() -> None:
    for path in cache.section(_SECTION).glob("*.failed"):
        path.unlink(missing_ok=True)


def _failure_path(backend: Backend, resources: Resources) -> Path:
    return _path(backend, f"{resources.cpus}x{resources.memory_mb}.failed")


def _path(backend: Backend, outcome: str) -> Path:
    """A record holds until the host reboots or the backend's settings change."""
    host_boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    settings = [os.environ.get(name) for name in (*COMMON_VARIABLES, *backend.variables)]
    key = cache.digest(backend.name, settings, host_boot)
    return cache.section(_SECTION) / f"{key}.{outcome}"

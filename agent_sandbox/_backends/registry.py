"""The backends, by name. Each is imported at its first use, so a host pays only for its own."""

from dataclasses import dataclass
from pkgutil import resolve_name

from agent_sandbox._backends.base import Backend


@dataclass(frozen=True)
class _Entry:
    location: str
    is_automatic: bool


_entries: dict[str, _Entry] = {}


def register(name: str, location: str, *, automatic: bool = False) -> None:
    """Add the backend at `module:attribute`. `auto` tries the automatic ones in this order."""
    _entries[name] = _Entry(location, automatic)


def backend_named(name: str) -> Backend:
    backend: Backend = resolve_name(_entries[name].location)
    return backend


def backend_names() -> tuple[str, ...]:
    return tuple(_entries)


def automatic_backend_names() -> tuple[str, ...]:
    return tuple(name for name, entry in _entries.items() if entry.is_automatic)


register("firecracker", "agent_sandbox._backends.firecracker.backend:BACKEND", automatic=True)
register("gvisor", "agent_sandbox._backends.gvisor.backend:BACKEND", automatic=True)
register("bubblewrap", "agent_sandbox._backends.bubblewrap.backend:BACKEND")
register("container", "agent_sandbox._backends.container.backend:BACKEND")
register("ray", "agent_sandbox._ray.backend:BACKEND")

"""The backends, by name. Each is imported at its first use, so a host pays only for its own."""

import sys
from importlib import import_module
from typing import NamedTuple

from agent_sandbox._backends.base import Backend


class _Entry(NamedTuple):
    module: str
    is_automatic: bool
    is_automatic_off_linux: bool


_entries: dict[str, _Entry] = {}


def register(
    name: str, module: str, *, automatic: bool = False, automatic_off_linux: bool = False
) -> None:
    """Add the `BACKEND` of that module. `auto` tries the automatic ones in this order."""
    _entries[name] = _Entry(module, automatic, automatic_off_linux)


def backend_named(name: str) -> Backend:
    backend: Backend = import_module(_entries[name].module).BACKEND
    return backend


def backend_names() -> tuple[str, ...]:
    return tuple(_entries)


def automatic_backend_names() -> tuple[str, ...]:
    if sys.platform == "linux":
        return tuple(name for name, entry in _entries.items() if entry.is_automatic)
    return tuple(name for name, entry in _entries.items() if entry.is_automatic_off_linux)


register("firecracker", "agent_sandbox._backends.firecracker.backend", automatic=True)
register("gvisor", "agent_sandbox._backends.gvisor.backend", automatic=True)
register("bubblewrap", "agent_sandbox._backends.bubblewrap.backend")
# Off Linux the engine runs in a virtual machine, which stands between the code and the host.
register("container", "agent_sandbox._backends.container.backend", automatic_off_linux=True)
register("ray", "agent_sandbox._ray.backend")
register("kubernetes", "agent_sandbox._backends.kubernetes.backend")

"""Each backend starts an isolated guest and hands over one byte stream."""

from importlib import import_module

from agent_sandbox._backends.base import Backend

# Imported on demand, so that a host pays only for the backend that it uses.
_MODULES = {
    "firecracker": "agent_sandbox._backends.firecracker.backend",
    "gvisor": "agent_sandbox._backends.gvisor.backend",
    "bubblewrap": "agent_sandbox._backends.bubblewrap.backend",
    "container": "agent_sandbox._backends.container.backend",
    # A node starts its guests as any application would, so this one lies above `_sandbox`.
    "ray": "agent_sandbox._ray.backend",
}
NAMES = tuple(_MODULES)
# What `auto` may choose, the strongest first.
AUTOMATIC = ("firecracker", "gvisor")


def backend_named(name: str) -> Backend:
    backend: Backend = import_module(_MODULES[name]).BACKEND
    return backend

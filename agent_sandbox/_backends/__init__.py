"""Each backend starts an isolated guest and hands over one byte stream."""

from agent_sandbox._backends.registry import automatic_backend_names, backend_named, backend_names

__all__ = ["AUTOMATIC", "NAMES", "backend_named"]

NAMES = backend_names()
AUTOMATIC = automatic_backend_names()

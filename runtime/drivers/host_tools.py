"""The application's tools, as plain functions. `help(name)` describes each one."""

# Any other name here, even an imported module's, would hide a tool of that name.
from host_tools_client import (  # type: ignore[import-not-found]  # noqa: F401
    ToolError,
    __dir__,
    __getattr__,
    _load,
)

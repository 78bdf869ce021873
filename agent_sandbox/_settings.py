"""Settings from environment variables. They are read at each use, so a change takes effect."""

import math
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from agent_sandbox._errors import InvalidArgumentError


def home() -> Path:
    """Return the cache's folder, which may not exist yet."""
    configured = os.environ.get("AGENT_SANDBOX_HOME")
    folder = Path(configured).expanduser() if configured else user_cache_path("agent-microvm")
    return folder.absolute()


def downloads_allowed() -> bool:
    return os.environ.get("AGENT_SANDBOX_DOWNLOADS", "").lower() not in ("0", "false", "no", "off")


def seconds(variable: str, default: float) -> float:
    value = os.environ.get(variable) or default
    with suppress(ValueError):
        number = float(value)
        if 0 < number < math.inf:
            return number
    raise InvalidArgumentError(f"{variable} is {value!r}. Set it to a number of seconds.")

"""Settings from environment variables. They are read at each use, so a change takes effect."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def home() -> Path:
    """Return the cache's folder, which may not exist yet."""
    configured = os.environ.get("AGENT_SANDBOX_HOME")
    folder = Path(configured).expanduser() if configured else user_cache_path("agent-microvm")
    return folder.absolute()


def downloads_allowed() -> bool:
    return os.environ.get("AGENT_SANDBOX_DOWNLOADS", "").lower() not in ("0", "false", "no", "off")

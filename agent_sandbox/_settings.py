"""What the environment configures. Read at each use, so that a change takes effect."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def home() -> Path:
    configured = os.environ.get("AGENT_SANDBOX_HOME")
    folder = Path(configured).expanduser() if configured else user_cache_path("agent-microvm")
    return folder.absolute()


def downloads_allowed() -> bool:
    return os.environ.get("AGENT_SANDBOX_DOWNLOADS", "").lower() not in ("0", "false", "no", "off")

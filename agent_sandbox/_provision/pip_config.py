"""What the host's pip is configured to use, read without pip, which may not be installed."""

import configparser
import os
import sys
from contextlib import suppress
from pathlib import Path


def pip_settings() -> dict[str, str]:
    """Option names as pip's files spell them. Later sources win, in pip's own order."""
    system = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    chosen = os.environ.get("PIP_CONFIG_FILE")
    files = [*(Path(folder, "pip/pip.conf") for folder in system), Path("/etc/pip.conf")]
    if not chosen:
        files += [Path.home() / ".pip/pip.conf", Path(user, "pip/pip.conf")]
    files += [Path(sys.prefix, "pip.conf"), *([Path(chosen)] if chosen else [])]

    parser = configparser.RawConfigParser(strict=False)
    for file in files if chosen != os.devnull else ():
        with suppress(configparser.Error, UnicodeError):
            parser.read(file)
    options = [
        item for name in ("global", "install") if name in parser for item in parser.items(name)
    ]
    options += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in options}

"""The host's npm settings: its registries, and how to reach them. Reading them blocks."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._provision.tools import ToolFailed, run_tool

_PREFIX = "npm_config_"
_SETTING = re.compile(r"""\s*([^\s#;=][^=]*?)\s*=\s*(?:"(.*?)"|'(.*?)'|([^#;]*?))\s*(?:[#;].*)?""")


def npm_settings() -> dict[str, str]:
    """Those of the user's .npmrc, and over them the variables. `registry` is always there."""
    variables = {
        _setting_name(name[len(_PREFIX) :]): value
        for name, value in os.environ.items()
        if name.lower().startswith(_PREFIX) and value
    }
    settings = _read(Path(variables.get("userconfig", "~/.npmrc")).expanduser()) | variables
    settings["registry"] = settings.get("registry") or _default_registry()
    return settings


def _setting_name(variable: str) -> str:
    """One that starts with a registry's address is taken as it is."""
    return variable if variable.startswith("//") else variable.lower().replace("_", "-")


def _read(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError):
        raise Unreachable("the host's .npmrc cannot be read as UTF-8") from None
    matches = filter(None, map(_SETTING.fullmatch, lines))
    return {
        match[1]: os.path.expandvars(match[2] or match[3] or match[4] or "") for match in matches
    }


def _default_registry() -> str:
    if npm := shutil.which("npm"):
        with suppress(ToolFailed):
            # In a project's folder npm would read its .npmrc, which a guest may have written.
            answer = run_tool(npm, "config", "get", "registry", cwd=Path("/"), timeout=60)
            return answer.decode().strip()
    raise Unreachable("the host has no npm to name a registry. Set NPM_CONFIG_REGISTRY on the host")

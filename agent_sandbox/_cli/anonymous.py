"""Removes from a text what would identify this host's user, or let a reader act as them."""

import getpass
import os
import platform
import re
from contextlib import suppress

from agent_sandbox import _settings
from agent_sandbox._policy.secrets import looks_like_credential

_MIN_SECRET_CHARS = 6
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_HOME_FOLDER = re.compile(r"(/home/|/Users/|\\Users\\)[^/\\\s]+")
# These name nobody, and are also words of our own messages.
_COMMON_NAMES = {"", "root", "user", "agent", "sandbox", "guest", "host", "localhost"}


def anonymous(text: str) -> str:
    for name, value in sorted(os.environ.items(), key=lambda item: -len(item[1])):
        if len(value) >= _MIN_SECRET_CHARS and looks_like_credential(name, value, {}):
            text = text.replace(value, "<secret>")
    text = _LOGIN_IN_URL.sub("<login>@", text)
    for folder, label in ((str(_settings.home()), "<cache>"), (os.path.expanduser("~"), "~")):
        if len(folder) > 1:
            text = re.sub(rf"{re.escape(folder)}(?![\w-])", label, text)
    text = _HOME_FOLDER.sub(r"\1<user>", text)
    for name, label in _names().items():
        if name not in _COMMON_NAMES:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label, text)
    return text


def _names() -> dict[str, str]:
    names = {platform.node(): "<host>", os.environ.get("SUDO_USER", ""): "<user>"}
    with suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    return names

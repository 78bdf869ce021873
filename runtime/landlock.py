"""A second fence, for a guest on the host's kernel: it holds even if a mount is wrongly made."""

import ctypes
import os
import struct

from .layout import PRIVATE, WRITABLE

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_ABSTRACT_SOCKETS_AND_SIGNALS = 3

_libc = ctypes.CDLL(None, use_errno=True)


def restrict() -> None:
    """Let this process and its descendants write only to the writable folders and to devices."""
    version = _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = (1 << 14) - 1 | (_TRUNCATE if version >= 3 else 0)
    scope = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= 6 else 0
    attributes = struct.pack("QQQ", rights, 0, scope)
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, allowed in {
        "/": _EXECUTE | _READ_FILE | _READ_FOLDER,
        "/dev": _WRITE_FILE | _TRUNCATE,
        **dict.fromkeys((*WRITABLE, os.path.dirname(PRIVATE)), ~_MAKE_DEVICES),
    }.items():
        folder = os.open(path, os.O_PATH)
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed & rights, folder), 0)
        os.close(folder)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if (result := int(_libc.syscall(*wide))) < 0:
        raise OSError(code := ctypes.get_errno(), f"Landlock: {os.strerror(code)}")
    return result

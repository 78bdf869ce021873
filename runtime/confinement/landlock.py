"""A second barrier for a guest on the host's kernel. It holds even if a mount is wrongly made."""

import ctypes
import os
import struct

from ..layout import PRIVATE, WRITABLE

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_EXECUTE = 1
_WRITE_FILE = 2
_READ_FILE = 4
_READ_FOLDER = 8
_TRUNCATE = 1 << 14
_RIGHTS_BEFORE_TRUNCATE = _TRUNCATE - 1
_MAKE_DEVICES = 1 << 6 | 1 << 11
_ABSTRACT_SOCKETS_AND_SIGNALS = 3

_libc = ctypes.CDLL(None, use_errno=True)


def restrict() -> None:
    """Let this process and its descendants write only to the writable folders and to devices."""
    version = _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = _RIGHTS_BEFORE_TRUNCATE
    if version >= 3:
        rights |= _TRUNCATE
    scope = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= 6 else 0
    attributes = struct.pack("QQQ", rights, 0, scope)
    ruleset = _syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    rules = {"/": _EXECUTE | _READ_FILE | _READ_FOLDER, "/dev": _WRITE_FILE | _TRUNCATE}
    for path in (*WRITABLE, os.path.dirname(PRIVATE)):
        rules[path] = ~_MAKE_DEVICES
    for path, allowed in rules.items():
        folder = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed & rights, folder)
        _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(folder)
    _syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _syscall(*arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = int(_libc.syscall(*wide))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Landlock: {os.strerror(number)}")
    return result

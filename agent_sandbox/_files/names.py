"""Chooses the name that a guest's file gets in a host folder."""

import os
import re
import secrets
import sys
from collections.abc import Callable

_MAX_NAME_BYTES = 255
_MAX_EXTENSION_LENGTH = 32
_MAX_COUNTED_SUFFIX = 2**32
# There, these name another folder, a drive or a hidden stream, and a last dot or space is dropped.
_SPECIAL_TO_WINDOWS = re.compile(r'[\\:*?"<>|\0-\x1f\ud800-\udfff]|[. ]\Z')
_WINDOWS_DEVICE = re.compile(r"\A(CON(IN\$|OUT\$)?|PRN|AUX|NUL|(COM|LPT)[\d¹²³]) *(\.|\Z)", re.I)


def available_name(wanted: str, is_taken: Callable[[str], bool]) -> str:
    """`wanted`, or else the name after the last of `wanted-1`, `wanted-2` and so on.

    The search doubles and then bisects, so 100,000 taken names cost some 35 checks.
    """
    if sys.platform == "win32":
        wanted = _SPECIAL_TO_WINDOWS.sub("_", wanted)
        wanted = _WINDOWS_DEVICE.sub(r"_\g<0>", wanted)
    if not is_taken(wanted):
        return wanted
    taken = 0
    free = 1
    while is_taken(_numbered(wanted, free)):
        taken = free
        free *= 2
        if free > _MAX_COUNTED_SUFFIX:
            # Only a guest that takes the powers of two on purpose gets this far.
            return _numbered(wanted, secrets.randbits(64))
    while free - taken > 1:
        middle = (taken + free) // 2
        if is_taken(_numbered(wanted, middle)):
            taken = middle
        else:
            free = middle
    return _numbered(wanted, free)


def _numbered(name: str, number: int) -> str:
    stem, extension = os.path.splitext(name)
    suffix = f"-{number}{extension[:_MAX_EXTENSION_LENGTH]}"
    while len(os.fsencode(stem + suffix)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix

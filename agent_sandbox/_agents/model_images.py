"""Chooses the displays that a model may be shown.

A provider refuses a whole request over one bad image, and the image stays in the conversation's
history. So a guest's word for what it sent is not enough.
"""

import base64
import struct
import zlib
from collections.abc import Callable, Iterable

from agent_sandbox._policy import MIB
from agent_sandbox._result import Display

MAX_IMAGES = 4
MAX_BYTES = 2 * MIB
MAX_PIXELS_A_SIDE = 8000

_Size = tuple[int, int] | None


def showable(displays: Iterable[Display]) -> list[Display]:
    chosen: list[Display] = []
    for display in displays:
        if len(chosen) < MAX_IMAGES and len(display.data) <= MAX_BYTES and _is_sound(display):
            chosen.append(display)
    return chosen


def encoded(display: Display) -> str:
    return base64.b64encode(display.data).decode()


def _is_sound(display: Display) -> bool:
    measure = _MEASURES.get(display.mime)
    try:
        size = measure(display.data) if measure else None
    except struct.error:
        return False
    return size is not None and all(0 < side <= MAX_PIXELS_A_SIDE for side in size)


def _png_size(data: bytes) -> _Size:
    if not data.startswith(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"):
        return None
    at, kinds = 8, set()
    while b"IEND" not in kinds:
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if struct.unpack_from(">I", data, end)[0] != zlib.crc32(data[at + 4 : end]):
            return None
        kinds.add(kind)
        at = end + 4
    return struct.unpack_from(">II", data, 16) if b"IDAT" in kinds else None


def _jpeg_size(data: bytes) -> _Size:
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    at = 2
    while True:
        marker, length = struct.unpack_from(">HH", data, at)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2):  # the start of a frame
            return struct.unpack_from(">HH", data, at + 5)
        if marker < 0xFFC0 or length < 2:
            return None
        at += 2 + length


_MEASURES: dict[str, Callable[[bytes], _Size]] = {"image/png": _png_size, "image/jpeg": _jpeg_size}

"""Chooses the displays that a model may be shown.

A provider refuses a whole request over one bad image, and the image stays in the conversation's
history. So each image's structure is checked, whatever type the guest says it has.
"""

import base64
import struct
import zlib
from collections.abc import Callable, Iterable

from agent_sandbox._policy import MIB
from agent_sandbox._result import Display

MAX_IMAGES = 4
MAX_IMAGE_BYTES = 2 * MIB
MAX_SIDE_PIXELS = 8000

_Size = tuple[int, int] | None


def showable(displays: Iterable[Display]) -> list[Display]:
    chosen: list[Display] = []
    for display in displays:
        if len(chosen) < MAX_IMAGES and len(display.data) <= MAX_IMAGE_BYTES and _is_valid(display):
            chosen.append(display)
    return chosen


def to_base64(display: Display) -> str:
    return base64.b64encode(display.data).decode()


def _is_valid(display: Display) -> bool:
    read_size = _SIZE_READERS.get(display.mime)
    try:
        size = read_size(display.data) if read_size else None
    except struct.error:
        return False
    return size is not None and all(0 < side <= MAX_SIDE_PIXELS for side in size)


def _png_size(data: bytes) -> _Size:
    if not data.startswith(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"):
        return None
    offset = 8
    kinds = set()
    while b"IEND" not in kinds:
        length, kind = struct.unpack_from(">I4s", data, offset)
        end = offset + 8 + length
        if struct.unpack_from(">I", data, end)[0] != zlib.crc32(data[offset + 4 : end]):
            return None
        kinds.add(kind)
        offset = end + 4
    return struct.unpack_from(">II", data, 16) if b"IDAT" in kinds else None


def _jpeg_size(data: bytes) -> _Size:
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    offset = 2
    while True:
        marker, length = struct.unpack_from(">HH", data, offset)
        if marker in (0xFFC0, 0xFFC1, 0xFFC2):  # These markers start a frame.
            return struct.unpack_from(">HH", data, offset + 5)
        if marker < 0xFFC0 or length < 2:
            return None
        offset += 2 + length


_SIZE_READERS: dict[str, Callable[[bytes], _Size]] = {
    "image/png": _png_size,
    "image/jpeg": _jpeg_size,
}

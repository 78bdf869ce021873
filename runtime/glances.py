"""A look at a folder in two system calls. `os.listdir` makes six, and gVisor's are dear."""

import ctypes
import os

_BUFFER_BYTES = 64 * 1024
_DOT_AND_DOT_DOT = 48
# An entry is an inode number, which /proc does not keep, and then at least this much else.
_ENTRY_AFTER_INODE = 16
_libc = ctypes.CDLL(None)
_buffer = ctypes.create_string_buffer(_BUFFER_BYTES)


class Glance:
    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY)
        self._last: tuple[int, bytes] | None = None

    def is_empty(self) -> bool:
        return self._list() == _DOT_AND_DOT_DOT

    def ends_differently(self) -> bool:
        """Whether its length or last name changed, which in /proc any new process does."""
        if not _DOT_AND_DOT_DOT <= (size := self._list()) < _BUFFER_BYTES // 2:
            return True
        last, self._last = (
            self._last,
            (size, bytes(memoryview(_buffer)[size - _ENTRY_AFTER_INODE : size])),
        )
        return self._last != last

    def _list(self) -> int:
        os.lseek(self._fd, 0, os.SEEK_SET)
        return int(_libc.getdents64(self._fd, _buffer, ctypes.c_size_t(_BUFFER_BYTES)))

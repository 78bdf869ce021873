"""Checks that follow every call, and so take a system call or two: `os.listdir` makes six."""

import ctypes
import os

_BUFFER_BYTES = 64 * 1024
_FIRST_PROCESS_ENTRY = 256  # in /proc, past its fixed files
_EMPTY_TMPFS_FOLDER = 40  # its size grows by 20 with each entry, in gVisor as in Linux
# An entry is an inode number, which /proc does not keep, and then at least this much else.
_ENTRY_AFTER_INODE = 16
_libc = ctypes.CDLL(None)
_buffer = ctypes.create_string_buffer(_BUFFER_BYTES)


class FolderGlance:
    """For a folder of a tmpfs."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY)

    def is_empty(self) -> bool:
        return os.fstat(self._fd).st_size == _EMPTY_TMPFS_FOLDER


class ProcessGlance:
    def __init__(self) -> None:
        self._load = os.open("/proc/loadavg", os.O_RDONLY)
        self._proc = os.open("/proc", os.O_RDONLY)
        self._has_last_pid = self._last_pid() != b"0"  # Linux has, and gVisor has not
        self._seen: object = None

    def any_new(self) -> bool:
        """Whether a process may have started, and still run, since this was last asked."""
        seen, self._seen = (
            self._seen,
            self._last_pid() if self._has_last_pid else self._last_entry(),
        )
        return self._seen is None or self._seen != seen

    def _last_pid(self) -> bytes:
        return os.pread(self._load, 128, 0).split()[-1]

    def _last_entry(self) -> tuple[int, bytes] | None:
        if not _ENTRY_AFTER_INODE <= (size := _list_processes(self._proc)) < _BUFFER_BYTES // 2:
            return None
        return size, bytes(memoryview(_buffer)[size - _ENTRY_AFTER_INODE : size])


def _list_processes(proc: int) -> int:
    os.lseek(proc, _FIRST_PROCESS_ENTRY, os.SEEK_SET)
    return int(_libc.getdents64(proc, _buffer, ctypes.c_size_t(_BUFFER_BYTES)))

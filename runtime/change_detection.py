"""Checks that run after every call, and so make one or two system calls. `os.listdir` makes six."""

import ctypes
import os

_BUFFER_BYTES = 64 * 1024
# In /proc, the entries of processes start at this offset, after the fixed files.
_FIRST_PROCESS_OFFSET = 256
# The size of a folder in a tmpfs grows by 20 with each entry, in gVisor as in Linux.
_EMPTY_TMPFS_FOLDER_SIZE = 40
# An entry starts with an inode number, which /proc does not keep stable. At least this follows.
_ENTRY_BYTES_AFTER_INODE = 16
_libc = ctypes.CDLL(None)
_buffer = ctypes.create_string_buffer(_BUFFER_BYTES)


class EmptyFolderDetector:
    """The folder must be empty at first."""

    def __init__(self, folder: str) -> None:
        self._fd = os.open(folder, os.O_RDONLY)
        self._is_on_tmpfs = os.fstat(self._fd).st_size == _EMPTY_TMPFS_FOLDER_SIZE

    def is_empty(self) -> bool:
        if self._is_on_tmpfs:
            return os.fstat(self._fd).st_size == _EMPTY_TMPFS_FOLDER_SIZE
        return not os.listdir(self._fd)


class NewProcessDetector:
    def __init__(self) -> None:
        self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)
        self._proc = os.open("/proc", os.O_RDONLY)
        self._has_last_pid = self._last_pid() != b"0"  # Linux reports it, and gVisor does not.
        self._fingerprint: object = None

    def any_new(self) -> bool:
        """Whether a process may have started, and still run, since this was last asked."""
        previous = self._fingerprint
        self._fingerprint = self._last_pid() if self._has_last_pid else self._last_entry()
        return self._fingerprint is None or self._fingerprint != previous

    def warm_up(self) -> None:
        """Run the code that `any_new` needs, without changing its next answer."""
        self._last_entry()

    def _last_pid(self) -> bytes:
        return os.pread(self._loadavg, 128, 0).split()[-1]

    def _last_entry(self) -> tuple[int, bytes] | None:
        """The size and the end of the list of processes, or None if it cannot be read at once."""
        os.lseek(self._proc, _FIRST_PROCESS_OFFSET, os.SEEK_SET)
        size = int(_libc.getdents64(self._proc, _buffer, ctypes.c_size_t(_BUFFER_BYTES)))
        if not _ENTRY_BYTES_AFTER_INODE <= size < _BUFFER_BYTES // 2:
            return None
        return size, bytes(memoryview(_buffer)[size - _ENTRY_BYTES_AFTER_INODE : size])

"""Files with holes. All of this blocks."""

import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from agent_sandbox._backends.spans import PAGE

_TRIAL_PAGES = 2048
_TRIAL_WRITES = {1: b"x", 3: b"\0", 600: b"x", 1500: b"x"}


def written_parts(fd: int, limit: int) -> Iterator[tuple[int, int]]:
    """The start and size of each. A VMM that was broken into may have made the file longer."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        if start >= limit:
            return
        end = min(os.lseek(fd, start, os.SEEK_HOLE), limit)
        yield start, end - start


def has_exact_holes(folder: Path) -> bool:
    """Whether this file system tells just which pages of a file were written.

    One with larger blocks reports too many, and one that compresses makes a hole of written zeros.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(_TRIAL_PAGES * PAGE)
        for page, byte in _TRIAL_WRITES.items():
            os.pwrite(file.fileno(), byte * PAGE, page * PAGE)
        os.fsync(file.fileno())
        found = list(written_parts(file.fileno(), _TRIAL_PAGES * PAGE))
    return found == [(page * PAGE, PAGE) for page in _TRIAL_WRITES]


def copy(source: int, start: int, target: int, position: int, size: int) -> None:
    """The kernel copies, and shares the blocks where the file system can."""
    while size:
        done = os.copy_file_range(source, target, size, start, position)
        if not done:
            raise OSError(errno.EIO, "a file of the guest's snapshot is cut short")
        start += done
        position += done
        size -= done

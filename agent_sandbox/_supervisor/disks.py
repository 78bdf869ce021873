"""Keeps each guest's disk within its size, and all of them from filling the host's."""

import os

_MIB = 1024 * 1024
# A guest can write a few hundred MiB between two checks, and several may do so at once.
_MAX_RESERVE_BYTES = 2048 * _MIB
_RESERVE_SHARE = 0.1
# This allows for the host's own records of a file, and lets a guest finish a small write.
_SLACK_BYTES = 16 * _MIB


class DiskLimit:
    def __init__(self, path: str, disk_mb: int) -> None:
        self._fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        self._max_bytes = disk_mb * _MIB + disk_mb * _MIB // 16 + _SLACK_BYTES
        self._used_with_room = self._used_bytes()
        """What it took when it last grew while the host had room."""

    def violation(self) -> str | None:
        """Why the guest must end, if it must. One that is not growing never does."""
        used = self._used_bytes()
        if used > self._max_bytes:
            return "it wrote more than its disk_mb"
        if used <= self._used_with_room or self._host_has_room():
            self._used_with_room = used
        elif used > self._used_with_room + _SLACK_BYTES:
            return "it kept writing while the host's disk was nearly full"
        return None

    def close(self) -> None:
        os.close(self._fd)

    def _used_bytes(self) -> int:
        return os.fstat(self._fd).st_blocks * 512

    def _host_has_room(self) -> bool:
        host = os.fstatvfs(self._fd)
        reserve = min(_MAX_RESERVE_BYTES, host.f_blocks * host.f_frsize * _RESERVE_SHARE)
        return host.f_bavail * host.f_frsize > reserve

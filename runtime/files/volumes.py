"""Mounts the host's volumes at /inputs, and tells which of the earlier ones are still in use.

A volume holds all the inputs, and never changes. It is a drive under Firecracker, and under gVisor
a folder within the one that the host has bound. A file that is open keeps its volume.
"""

import asyncio
import errno
import os
from collections.abc import Iterator
from contextlib import suppress

from agent_sandbox._protocol.messages import Volume

from .. import system
from ..layout import INPUTS, PRIVATE, PRIVILEGED
from ..processes import code_pids

_HIDDEN = f"{PRIVATE}/volumes"
_HOST_FOLDER = f"{_HIDDEN}/host"


class Volumes:
    def __init__(self, *, are_drives: bool) -> None:
        self.forbids_programs = False
        self._are_drives = are_drives
        self._current: int | None = None
        self._earlier: set[int] = set()
        """The slots of the volumes that something held when they were unmounted."""
        self._mount_count = 0
        if PRIVILEGED and not are_drives:
            _hide_host_folder()

    async def mount(self, volume: Volume) -> None:
        """Replace all that is at /inputs."""
        flags = system.READ_ONLY | system.NO_SUID | system.NO_DEVICES
        if self.forbids_programs:
            flags |= system.NO_EXEC
        # It is mounted aside first, so that a failure leaves /inputs as it was.
        aside = f"{_HIDDEN}/next"
        os.makedirs(_HIDDEN, 0o700, exist_ok=True)
        os.makedirs(aside, exist_ok=True)
        if self._are_drives:
            # The kernel learns of a swapped drive by an interrupt, which may still be on its way.
            while _size(_drive(volume.slot)) != volume.size:
                await asyncio.sleep(0.002)
            system.mount(_drive(volume.slot), aside, "ext4", flags)
        else:
            system.mount(_folder(volume.slot), aside, flags=system.BIND)
        self._unmount_all()
        self.cover_with(aside)
        system.mount("", INPUTS, flags=system.REMOUNT | system.BIND | flags)
        system.unmount(aside)
        self._current = volume.slot

    def cover_with(self, folder: str) -> None:
        system.mount(folder, INPUTS, flags=system.BIND | system.RECURSIVE)
        self._mount_count += 1

    def slots_in_use(self) -> list[int]:
        is_held = _drive_is_held if self._are_drives else _folder_is_held
        self._earlier = set(filter(is_held, self._earlier))
        return [*self._earlier] if self._current is None else [*self._earlier, self._current]

    def _unmount_all(self) -> None:
        for _ in range(self._mount_count):
            try:
                system.unmount(INPUTS)
            except OSError:
                system.unmount(INPUTS, system.DETACH)
                if self._current is not None:
                    self._earlier.add(self._current)
        self._mount_count = 0


def _hide_host_folder() -> None:
    os.mkdir(_HIDDEN, 0o700)
    os.mkdir(_HOST_FOLDER)
    os.mkdir(f"{_HIDDEN}/empty")
    system.mount(INPUTS, _HOST_FOLDER, flags=system.BIND)
    system.mount(f"{_HIDDEN}/empty", INPUTS, flags=system.BIND)
    system.mount("", INPUTS, flags=system.REMOUNT | system.BIND | system.READ_ONLY)


def _drive(slot: int) -> str:
    return f"/dev/vd{chr(ord('b') + slot)}"


def _folder(slot: int) -> str:
    return f"{_HOST_FOLDER}/{slot}"


def _size(device: str) -> int:
    with open(device, "rb", buffering=0) as drive:
        return drive.seek(0, os.SEEK_END)


def _drive_is_held(slot: int) -> bool:
    """Linux refuses an exclusive open for as long as a file system lives on the drive."""
    try:
        os.close(os.open(_drive(slot), os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True
    return False


def _folder_is_held(slot: int) -> bool:
    """Volumes share the files that did not change, so this may err on the side of keeping one."""
    device = os.stat(_HOST_FOLDER).st_dev
    held = {inode for pid in code_pids() for on, inode in _files_held_by(pid) if on == device}
    if not held:
        return False
    for parent, _, names in os.walk(_folder(slot)):
        if any(os.stat(f"{parent}/{name}").st_ino in held for name in (".", *names)):
            return True
    return False


def _files_held_by(pid: int) -> Iterator[tuple[int, int]]:
    """The device and inode of its working folder, and of each file that it has open or mapped."""
    with suppress(OSError):
        for link in ("cwd", *(f"fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))):
            with suppress(OSError):
                status = os.stat(f"/proc/{pid}/{link}")
                yield status.st_dev, status.st_ino
        with open(f"/proc/{pid}/maps", "rb") as maps:
            for line in maps:
                device, inode = line.split()[3:5]
                major, minor = device.split(b":")
                yield os.makedev(int(major, 16), int(minor, 16)), int(inode)

"""Puts the writable folders on the guest's one disk, so that one size bounds them all."""

import os

from . import system
from .layout import HAS_ROOT, INPUTS, PRIVATE, USER_ID, WORKSPACE, WRITABLE

_DISK = f"{PRIVATE}/disk"
_NEW_ROOT = "/run/root"
# It follows the root drive and the four for inputs.
_DRIVE = "/dev/vdf"
# Zeroing the inode tables would take the host's disk for nothing.
_EXT4_OPTIONS = "noinit_itable,nobarrier"


def mount(*, is_drive: bool) -> None:
    os.mkdir(_DISK)
    if is_drive:
        system.mount(_DRIVE, _DISK, "ext4", system.NO_SUID | system.NO_DEVICES, _EXT4_OPTIONS)
    else:
        # gVisor can mount it only on a folder that every image has.
        system.mount(WORKSPACE, _DISK, flags=system.BIND)
    os.chmod(_DISK, 0o700)
    if HAS_ROOT:
        _make_root_writable()
    for folder in WRITABLE:
        part = f"{_DISK}/{os.path.basename(folder)}"
        os.mkdir(part)
        os.chown(part, USER_ID, USER_ID)
        system.mount(part, folder, flags=system.BIND)
    if HAS_ROOT:
        # apt and other services work there as users of their own.
        os.chmod("/tmp", 0o1777)
        os.chmod("/dev/shm", 0o1777)


def _make_root_writable() -> None:
    """Go on in an overlay of the image, whose changes go to the disk."""
    for folder in (f"{_DISK}/changes", f"{_DISK}/work", _NEW_ROOT):
        os.mkdir(folder)
    layers = f"lowerdir=/,upperdir={_DISK}/changes,workdir={_DISK}/work"
    system.mount("overlay", _NEW_ROOT, "overlay", options=layers)
    for folder in ("/dev", "/proc", "/sys", INPUTS):
        if os.path.ismount(folder):
            system.mount(folder, _NEW_ROOT + folder, flags=system.BIND | system.RECURSIVE)
    system.mount("/run", f"{_NEW_ROOT}/run", flags=system.BIND)
    system.mount(_DISK, _NEW_ROOT + _DISK, flags=system.BIND)
    os.chroot(_NEW_ROOT)
    os.chdir("/")

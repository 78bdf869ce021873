"""`allow_programs`: hides the other programs, and keeps files that were written from running."""

import json
import mmap
import os
from collections.abc import Collection

from .. import system
from ..layout import INPUTS, PRIVATE, WRITABLE

# Written when the image is built: walking the whole tree here would take seconds.
_PROGRAM_LIST = "/etc/sandbox-programs.json"
_STAGING = f"{PRIVATE}/programs"


def restrict(allowed: Collection[str], interpreters: Collection[str]) -> dict[str, str]:
    """Returns another path for each of the interpreters, by which it can still be started."""
    with open(_PROGRAM_LIST) as file:
        listed = json.load(file)
    commands = [f"{folder}/{name}" for folder in listed["folders"] for name in os.listdir(folder)]
    named = [path for path in commands + listed["others"] if os.path.basename(path) in allowed]
    named += filter(os.path.isabs, allowed)
    # One file is one program, whatever its names: it could be started under any of them.
    kept = {os.path.realpath(path) for path in named}

    os.mkdir(_STAGING, 0o711)
    hidden = {
        path: _bind_into(path, _new_folder()) for path in interpreters if os.path.exists(path)
    }
    replacements = {folder: _new_folder() for folder in listed["folders"]}
    for path in commands:
        real = os.path.realpath(path)
        if real in kept and os.path.isfile(real):
            replacement = replacements[os.path.dirname(path)]
            if real == path:
                _bind_into(path, replacement)
            else:
                os.symlink(real, f"{replacement}/{os.path.basename(path)}")
    empty_file = f"{_STAGING}/empty"
    open(empty_file, "x").close()
    for path in listed["others"]:
        if path not in kept and not _is_helper(path, allowed):
            system.mount(empty_file, path, flags=system.BIND)
    for folder in sorted(replacements, reverse=True):  # A subfolder comes before its parent.
        system.mount(replacements[folder], folder, flags=system.BIND | system.RECURSIVE)
    for folder in (*WRITABLE, "/run"):
        _remount_noexec(folder)
    if os.path.ismount(INPUTS):
        _remount_noexec(INPUTS, read_only=True)
    return hidden


def noexec_files_can_be_mapped() -> bool:
    """gVisor before 2025 lets a file on a noexec mount be mapped as code (its #11358)."""
    with open(f"{_STAGING}/probe", "w+b", buffering=0) as probe:
        probe.write(b"\0")
        try:
            mmap.mmap(probe.fileno(), 1, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()
        except PermissionError:
            return False
    return True


def _remount_noexec(folder: str, *, read_only: bool = False) -> None:
    flags = system.NO_EXEC | system.NO_SUID | system.NO_DEVICES
    if read_only:
        flags |= system.READ_ONLY
    system.mount("", folder, flags=system.REMOUNT | system.BIND | flags)


def _is_helper(path: str, allowed: Collection[str]) -> bool:
    """Whether it serves an allowed program, as /usr/lib/git-core/git-remote-https serves git."""
    owners = {part.removesuffix("-core") for part in path.split("/")[3:4]}
    is_private = path.startswith(("/usr/lib/", "/usr/libexec/")) and "-packages/" not in path
    return is_private and not owners.isdisjoint(map(os.path.basename, allowed))


def _new_folder() -> str:
    folder = f"{_STAGING}/{os.urandom(8).hex()}"
    os.mkdir(folder)
    return folder


def _bind_into(program: str, folder: str) -> str:
    mount_point = f"{folder}/{os.path.basename(program)}"
    open(mount_point, "x").close()
    system.mount(program, mount_point, flags=system.BIND)
    return mount_point

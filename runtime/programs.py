"""`allow_programs`: takes the other programs away, and lets nothing that was written be run."""

import json
import mmap
import os
from collections.abc import Collection

from . import system
from .layout import INPUTS, PRIVATE, WRITABLE

# Written when the image is built: walking the whole tree here would take seconds.
_LIST = "/etc/sandbox-programs.json"
_STAGE = f"{PRIVATE}/programs"


def restrict(allowed: Collection[str], interpreters: Collection[str]) -> dict[str, str]:
    """Returns another path for each of the interpreters, by which it can still be started."""
    with open(_LIST) as file:
        listed = json.load(file)
    commands = [f"{folder}/{name}" for folder in listed["folders"] for name in os.listdir(folder)]
    named = [path for path in (*commands, *listed["others"]) if os.path.basename(path) in allowed]
    # One file is one program, whatever its names: it could be started under any of them.
    kept = {os.path.realpath(path) for path in (*named, *filter(os.path.isabs, allowed))}

    os.mkdir(_STAGE, 0o711)
    own = {path: _staged(path, _new_folder()) for path in interpreters if os.path.exists(path)}
    stages = {folder: _new_folder() for folder in listed["folders"]}
    for path in commands:
        if (real := os.path.realpath(path)) in kept and os.path.isfile(real):
            stage = stages[os.path.dirname(path)]
            if real == path:
                _staged(path, stage)
            else:
                os.symlink(real, f"{stage}/{os.path.basename(path)}")
    open(nothing := f"{_STAGE}/nothing", "x").close()
    for path in listed["others"]:
        if path not in kept and not _is_helper(path, allowed):
            system.mount(nothing, path, flags=system.BIND)
    for folder in sorted(stages, reverse=True):  # one that lies in another comes first
        system.mount(stages[folder], folder, flags=system.BIND | system.RECURSIVE)
    for folder in (*WRITABLE, "/run"):
        _forbid_running(folder)
    if os.path.ismount(INPUTS):
        _forbid_running(INPUTS, read_only=True)
    return own


def can_still_be_mapped() -> bool:
    """gVisor before 2025 lets a file on a noexec mount be mapped as code (its #11358)."""
    with open(f"{_STAGE}/probe", "w+b", buffering=0) as probe:
        probe.write(b"\0")
        try:
            mmap.mmap(probe.fileno(), 1, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()
        except PermissionError:
            return False
    return True


def _forbid_running(folder: str, *, read_only: bool = False) -> None:
    flags = system.NO_EXEC | system.NO_SUID | system.NO_DEVICES | system.READ_ONLY * read_only
    system.mount("", folder, flags=system.REMOUNT | system.BIND | flags)


def _is_helper(path: str, allowed: Collection[str]) -> bool:
    """As /usr/lib/git-core/git-remote-https is for git, and /usr/lib/gcc/.../cc1 for gcc."""
    owners = {part.removesuffix("-core") for part in path.split("/")[3:4]}
    is_private = path.startswith(("/usr/lib/", "/usr/libexec/")) and "-packages/" not in path
    return is_private and not owners.isdisjoint(map(os.path.basename, allowed))


def _new_folder() -> str:
    os.mkdir(folder := f"{_STAGE}/{os.urandom(8).hex()}")
    return folder


def _staged(program: str, folder: str) -> str:
    open(place := f"{folder}/{os.path.basename(program)}", "x").close()
    system.mount(program, place, flags=system.BIND)
    return place

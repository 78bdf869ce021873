"""Lists an image's programs, so that a guest can hide those that its policy does not allow."""

import json
import os
import re
import stat
from pathlib import Path

_COMMAND_FOLDERS = ("bin", "sbin")
_IN_A_PACKAGE = re.compile(r"-packages/|^/\.sandbox/packages/")
_NOT_A_PROGRAM = re.compile(r".*\.(so(\.[\w.]+)?|pyc?|node)")
_RUNNABLE_ELF = re.compile(rb"\x7fELF.{12}[\x02\x03]\0", re.DOTALL)


def list_programs(root: Path) -> bytes:
    """Return, as JSON, the folders of commands under `root` and the ELF programs outside them.

    Scripts outside those folders are not listed, since any interpreter could read them anyway.
    """
    folders = []
    others = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        place = os.path.join("/", os.path.relpath(folder, root)).removesuffix("/.")
        # A package's own `bin` may be a module, which must not be hidden.
        if os.path.basename(place) in _COMMAND_FOLDERS and not _IN_A_PACKAGE.search(place):
            folders.append(place)
        else:
            others += [f"{place}/{name}" for name in sorted(files) if _is_program(folder, name)]
    return json.dumps({"folders": folders, "others": others}).encode()


def _is_program(folder: str, name: str) -> bool:
    path = os.path.join(folder, name)
    if _NOT_A_PROGRAM.fullmatch(name) or not stat.S_ISREG(os.lstat(path).st_mode):
        return False
    with open(path, "rb") as file:
        return bool(_RUNNABLE_ELF.match(file.read(18)))

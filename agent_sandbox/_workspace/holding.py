"""Picks the changes that are not applied, since they could act on the host unasked. Blocks."""

import os
import stat
from collections.abc import Collection
from itertools import dropwhile
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._workspace.folder import can_be_written, folded, folders_of
from agent_sandbox._workspace.reading import Change
from agent_sandbox._workspace.selection import Selection

_OF_GIT = ".gitmodules .gitconfig .githooks .husky .pre-commit-config.yaml lefthook.yml .hg"
_OF_EDITORS = ".vscode .idea .zed .devcontainer .devcontainer.json .exrc .nvim.lua .dir-locals.el"
_OF_AGENTS = ".mcp.json .claude .cursor .codex .gemini"
_OF_SHELLS = ".profile .bashrc .bash_profile .bash_login .zshrc .zshenv .zprofile .zlogin"
_OF_OTHERS = ".envrc .mise.toml mise.toml config.fish .vimrc .gdbinit .lldbinit .rprofile"
_SELF_RUNNING = frozenset(f"{_OF_GIT} {_OF_EDITORS} {_OF_AGENTS} {_OF_SHELLS} {_OF_OTHERS}".split())


def held_back(
    top: Path, private: Collection[Path], changes: list[Change], source: BinaryIO
) -> list[str]:
    selection = Selection(top, private)
    # This also finds the repositories that the changes lie in.
    left_out = {
        change.path
        for change in changes
        if not can_be_written(change.path)
        or (selection.leaves_out(change.path) and change.old is None)
    }
    programs = [path for each in selection.repositories for path in each.programs()]
    programs += [path for path in top.iterdir() if folded(path.name) in _SELF_RUNNING]
    # Any of those may be a link to another place in the folder.
    real_paths = [Path(os.path.realpath(path)) for path in (*programs, *private)]
    guarded = {folded(str(path.relative_to(top))) for path in real_paths if top in path.parents}

    def is_held(change: Change) -> bool:
        path = folded(change.path)
        if change.path in left_out or not _SELF_RUNNING.isdisjoint(path.split("/")):
            return True
        if not guarded.isdisjoint({path, *folders_of(path)}):
            return True
        return change.new is not None and _misleads(change, change.new.mode, source)

    return [change.path for change in changes if is_held(change)]


def _misleads(change: Change, mode: int, source: BinaryIO) -> bool:
    """Whether it is the HEAD of a repository, or a link out of the folder or into `.git`."""
    if change.path.rpartition("/")[2] == "HEAD":
        return True
    if not stat.S_ISLNK(mode):
        return False
    target = os.fsdecode(b"".join(change.content(source)))
    names = [name for name in target.split("/") if name not in ("", ".")]
    # After any other name, which may be a link too, there is no telling where `..` leads.
    downwards = list(dropwhile("..".__eq__, names))
    climbs_out = len(names) - len(downwards) > change.path.count("/")
    return target.startswith("/") or climbs_out or not all(map(can_be_written, downwards))

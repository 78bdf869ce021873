"""Copies the host's usual command-line tools into an image."""

import os
from pathlib import Path

from agent_sandbox._cache.cache import logger
from agent_sandbox._images.runtime import runtime_folder
from agent_sandbox._images.scripts import missing_interpreter, program_behind
from agent_sandbox._images.tree import Tree
from agent_sandbox._provision.tools import system_tool

_DATA_FOLDERS = ("/usr/share/zoneinfo", "/usr/lib/locale/C.utf8", "/usr/share/git-core/templates")
_GIT_HELPERS = ("/usr/lib/git-core", "/usr/libexec/git-core")


def find_tools() -> dict[str, Path]:
    """Map the name of each usual tool that this host has to the file that is to be copied."""
    tools = {}
    for name in (runtime_folder() / "recipes/tools.txt").read_text().split():
        path = system_tool(name)
        # Some systems let only root read a program, which others can still run.
        if path is not None and os.access(path, os.R_OK):
            tools[name] = program_behind(path)
    return tools


def add_tools(tree: Tree, tools: dict[str, Path]) -> None:
    # A multi-call program is copied once. Its other names are hard links, because Rust's
    # coreutils refuses to run if its file has another name than the tool.
    copies: dict[tuple[int, int], Path] = {}
    for name, source in tools.items():
        interpreter = missing_interpreter(source, tools)
        if interpreter:
            logger.warning(
                "Images lack `%s`, which on this host is a script for %s.", name, interpreter
            )
            continue
        place = f"/usr/bin/{name}"
        status = source.stat()
        identity = (status.st_dev, status.st_ino)
        if identity in copies:
            tree.place(place).hardlink_to(copies[identity])
        else:
            tree.copy(source, place)
            copies[identity] = tree.resolve(place)
    for helper in git_helpers():
        if helper.is_symlink():
            tree.link(helper, helper.resolve().name)
        else:
            tree.copy(helper)
    if "git" in tools:
        for command in ("git-upload-pack", "git-receive-pack", "git-upload-archive"):
            tree.link(f"/usr/bin/{command}", "git")
    for folder in map(Path, _DATA_FOLDERS):
        tree.copy_folder(folder, skip=("right", "posix", "localtime", "*.sample"))


def git_helpers() -> list[Path]:
    """List Git's shell scripts and HTTP transport. Most other commands are built into `git`."""
    helpers = [path for folder in _GIT_HELPERS for path in Path(folder).glob("git*")]
    return [p for p in helpers if p.name.startswith("git-remote-http") or _is_shell_script(p)]


def _is_shell_script(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16).startswith((b"#!/bin/sh", b"#!/usr/bin/sh", b"# "))

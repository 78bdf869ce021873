"""Picks the changes that are not applied, since they could act on the host unasked. Blocks."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import BinaryIO

from agent_sandbox._protocol.ignoring import rules_in
from agent_sandbox._workspace.folder import can_be_written, folded, folders_of
from agent_sandbox._workspace.reading import Change
from agent_sandbox._workspace.selection import Selection

_SELF_RUNNING = re.compile(
    # Git, and the managers of its hooks.
    r"\.(gitmodules|gitconfig|githooks|husky|hg|pre-commit-config\.ya?ml)|\.?lefthook\b.*"
    # Editors and coding agents.
    r"|\.(vscode|idea|zed|devcontainer(\.json)?|exrc|vimrc|nvim\.lua|dir-locals\.el)"
    r"|\.(mcp\.json|claude|cursor|codex|gemini)"
    # Shells, and what they read on entering a folder.
    r"|\.(profile|bashrc|bash_\w+|zshrc|zshenv|zprofile|zlogin|envrc|mise)|config\.fish"
    r"|\.?mise(\..*)?\.toml"
    # Interpreters and debuggers.
    r"|(site|user)customize(\..*)?|\.(rprofile|gdbinit|lldbinit)"
)
_MAX_LINK_DEPTH = 8


def held_back(
    top: Path, private: Collection[Path], changes: list[Change], source: BinaryIO
) -> list[str]:
    selection = Selection(top, private)
    # This also finds the repositories that the changes lie in.
    held = {change.path for change in changes if _is_out_of_bounds(change, selection)}
    guarded = _guarded_paths(top, private, selection)
    above_guarded = {folder for path in guarded for folder in folders_of(path)}
    for change in changes:
        path = folded(change.path)
        if not guarded.isdisjoint({path, *folders_of(path)}):
            held.add(change.path)
        if change.new is not None and stat.S_ISLNK(change.new.mode):
            target = os.fsdecode(b"".join(change.content(source)))
            if path in above_guarded or _may_lead_out(top, change.path, target):
                held.add(change.path)
    new_rules = {
        change.path: _new_rules_of(change, source)
        for change in changes
        if folded(change.path.rpartition("/")[2]) == ".gitignore" and change.path not in held
    }
    if new_rules and _uncovers(selection, Selection(top, private, _by_usual_name(new_rules))):
        held.update(new_rules)
    return sorted(held)


def _is_out_of_bounds(change: Change, selection: Selection) -> bool:
    names = folded(change.path).split("/")
    if not can_be_written(change.path) or any(map(_SELF_RUNNING.fullmatch, names)):
        return True
    if selection.is_in_git_folder(change.path):
        return True
    # With a HEAD, a folder could pass for a repository, whose settings name programs.
    return change.old is None and (names[-1] == "head" or selection.leaves_out(change.path))


def _guarded_paths(top: Path, private: Collection[Path], selection: Selection) -> set[str]:
    """What runs by itself or is private, and all that its links lead through."""
    programs = [path for each in selection.repositories.values() for path in each.programs()]
    programs += [path for path in top.iterdir() if _SELF_RUNNING.fullmatch(folded(path.name))]
    inside = [path for folder in programs if folder != top for path in _links_in(folder)]
    places = [place for path in (*programs, *inside, *private) for place in _places_of(path)]
    return {folded(str(place.relative_to(top))) for place in places if top in place.parents}


def _links_in(top: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(top):
        yield from filter(os.path.islink, (Path(folder, name) for name in (*folders, *files)))
        # A repository's objects are many, and none of them runs.
        folders[:] = [name for name in folders if name != "objects"]


def _places_of(path: Path, depth: int = 0) -> Iterator[Path]:
    """Where the path ends, and each link that it goes through."""
    yield Path(os.path.realpath(path))
    for step in (path, *path.parents):
        if depth < _MAX_LINK_DEPTH and os.path.islink(step):
            link = Path(os.path.realpath(step.parent), step.name)
            yield link
            rest = path.relative_to(step)
            yield from _places_of(link.parent / os.readlink(link) / rest, depth + 1)


def _may_lead_out(top: Path, path: str, target: str) -> bool:
    """Out of the folder, or into `.git`."""
    names = [name for name in target.split("/") if name not in ("", ".")]
    # After any other name, which may become a link, there is no telling where `..` leads.
    downwards = list(dropwhile("..".__eq__, names))
    climbs_out = len(names) - len(downwards) > path.count("/")
    if target.startswith("/") or climbs_out or not all(map(can_be_written, downwards)):
        return True
    # The host may have a link out of its own.
    destination = os.path.normpath((top / path).parent / target)
    return not Path(os.path.realpath(destination)).is_relative_to(top)


def _new_rules_of(change: Change, source: BinaryIO) -> str:
    if change.new is None or stat.S_ISLNK(change.new.mode):
        return ""
    source.seek(change.offset)
    return rules_in(source, change.size)


def _by_usual_name(rules: dict[str, str]) -> dict[str, str]:
    return {path[: path.rfind("/") + 1] + ".gitignore": text for path, text in rules.items()}


def _uncovers(before: Selection, after: Selection) -> bool:
    """Whether a later guest would get, and so could change, what the host now has and ignores."""
    known = {member.path for member in before.members(with_history=False)}
    return any(member.path not in known for member in after.members(with_history=False))

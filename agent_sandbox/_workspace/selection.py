"""Decides which of a host folder's files a guest gets. Blocks."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._files.packing import Member
from agent_sandbox._protocol.ignoring import Rules, read_rules
from agent_sandbox._workspace.repositories import Repository

_CREDENTIALS = re.compile(
    r"\.env(rc|\.(?!example$|sample$|template$).*)?|\.(netrc|npmrc|pypirc|pgpass|git-credentials)"
    r"|\.(ssh|aws|azure|gnupg|kube|docker)|id_(rsa|dsa|ecdsa|ed25519)",
    re.IGNORECASE,
)


class _Folder(NamedTuple):
    """`path` is empty or ends in a slash. It has no `rules` if it is left out as a whole."""

    path: str
    rules: Rules | None


def is_credential(name: str) -> bool:
    return _CREDENTIALS.fullmatch(name) is not None


class Selection:
    """What git tracks, and what else it does not ignore, but for credentials.

    Attributes:
        outer_rules: The rules from a repository that the folder is only a part of.
        repositories: Those that have been met so far.
        left_out: The credentials and special files that have been met so far.
    """

    def __init__(self, top: Path, private: Collection[Path]) -> None:
        self.outer_rules: list[tuple[str, str]] = []
        self.repositories: list[Repository] = []
        self.left_out: list[str] = []
        self._top = top
        self._private = set(map(str, private))
        self._tracked: set[str] = set()
        self._folders: dict[str, _Folder] = {}
        tops = (path for path in (top, *top.parents) if os.path.lexists(path / ".git"))
        if (outer := next(tops, top)) != top:
            self._enter_from(Repository(outer))

    def members(self) -> Iterator[Member]:
        """Each folder comes before what it holds."""
        pending = [self._folder("")]
        while pending:
            folder = pending.pop()
            for entry in os.scandir(self._top / folder.path):
                path = folder.path + entry.name
                if entry.name == ".git":
                    yield from self._repository_at(folder.path).members(folder.path)
                elif entry.path not in self._private and self._takes(folder, path, entry):
                    yield Member(path, entry.path, entry.stat(follow_symlinks=False))
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(self._folder(path))

    def leaves_out(self, path: str) -> bool:
        """Whether a new file there would not be copied."""
        folder = self._folder(path.rpartition("/")[0])
        return path not in self._tracked and not _is_wanted(folder, path, is_folder=False)

    def _takes(self, folder: _Folder, path: str, entry: os.DirEntry[str]) -> bool:
        mode = entry.stat(follow_symlinks=False).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            self.left_out.append(path)
            return False
        if path in self._tracked or _is_wanted(folder, path, is_folder=stat.S_ISDIR(mode)):
            return True
        if is_credential(entry.name):
            self.left_out.append(path)
        return False

    def _folder(self, path: str) -> _Folder:
        if path not in self._folders:
            self._folders[path] = self._read_folder(path)
        return self._folders[path]

    def _read_folder(self, path: str) -> _Folder:
        prefix = f"{path}/" if path else ""
        if path:
            parent = self._folder(path.rpartition("/")[0])
            rules = parent.rules if _is_wanted(parent, path, is_folder=True) else None
        else:
            rules = Rules.from_outside(self.outer_rules)
        if rules is None and path not in self._tracked:
            return _Folder(prefix, None)
        location = self._top / path
        if os.path.lexists(location / ".git") and location.resolve() == location:
            repository = self._repository_at(prefix)
            self._track([prefix + name for name in repository.tracked])
            rules = Rules().with_text(prefix, repository.excludes)
        if rules is not None:
            rules = rules.with_text(prefix, read_rules(f"{location}/.gitignore"))
        return _Folder(prefix, rules)

    def _repository_at(self, prefix: str) -> Repository:
        top = self._top / prefix
        known = next((each for each in self.repositories if each.top == top), None)
        if known is None:
            known = Repository(top)
            self.repositories.append(known)
        return known

    def _enter_from(self, repository: Repository) -> None:
        """A folder that the repository ignores as a whole is none of its business."""
        names = self._top.relative_to(repository.top).parts
        way = "/".join(names) + "/"
        texts = [(way, repository.excludes)]
        rules = Rules().with_text("", repository.excludes)
        folder = ""
        for name in names:
            text = read_rules(f"{repository.top}/{folder}.gitignore")
            texts.append((way.removeprefix(folder), text))
            rules = rules.with_text(folder, text)
            if rules.ignores(folder + name, is_folder=True):
                return
            folder += f"{name}/"
        self.outer_rules = texts
        self.repositories.append(repository)
        self._track([path[len(way) :] for path in repository.tracked if path.startswith(way)])

    def _track(self, paths: list[str]) -> None:
        for path in paths:
            while path and path not in self._tracked:
                self._tracked.add(path)
                path = path.rpartition("/")[0]


def _is_wanted(folder: _Folder, path: str, *, is_folder: bool) -> bool:
    if folder.rules is None or is_credential(path[len(folder.path) :]):
        return False
    return not folder.rules.ignores(path, is_folder=is_folder)

"""Decides which of a host folder's files a guest gets. Blocks."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._files.packing import Member
from agent_sandbox._protocol.ignoring import Rules, read_rules
from agent_sandbox._workspace.folder import folders_of
from agent_sandbox._workspace.repositories import Repository

_OF_REPOSITORY = ("HEAD", "objects", "refs")
_CREDENTIALS = re.compile(
    r"\.env(rc|\.(?!example$|sample$|template$).*)?|\.(netrc|npmrc|pypirc|pgpass|git-credentials)"
    r"|\.(ssh|aws|azure|gnupg|kube|docker)|id_(rsa|dsa|ecdsa|ed25519)",
    re.IGNORECASE,
)


class _Folder(NamedTuple):
    """`path` is empty or ends in a slash. It has no `rules` if it is left out as a whole.

    `is_in_git_folder` is for git's own folders that are not named `.git`, such as a bare clone.
    """

    path: str
    rules: Rules | None
    is_in_git_folder: bool = False


def _is_credential(name: str) -> bool:
    return _CREDENTIALS.fullmatch(name) is not None


class Selection:
    """What git tracks, and what else it does not ignore, but for credentials.

    Attributes:
        outer_rules: The rules from a repository that the folder is only a part of.
        repositories: Those that have been met so far, by the paths of their folders.
        left_out: The credentials and special files that have been met so far.
    """

    def __init__(
        self, top: Path, private: Collection[Path], new_rules: Mapping[str, str] | None = None
    ) -> None:
        """`new_rules` has texts to use in place of those of some `.gitignore` files."""
        self.outer_rules: list[tuple[str, str]] = []
        self.repositories: dict[str, Repository] = {}
        self.left_out: list[str] = []
        self._top = top
        self._private = set(map(str, private))
        self._new_rules = new_rules or {}
        self._tracked: set[str] = set()
        self._folders: dict[str, _Folder] = {}
        self._top_rules = Rules()
        if not os.path.lexists(top / ".git"):
            outer = next(filter(None, map(Repository.at, top.parents)), None)
            if outer is not None:
                self._enter_from(outer)

    def members(self, *, with_history: bool = True) -> Iterator[Member]:
        """Each folder comes before what it holds."""
        pending = [self._folder("")]
        while pending:
            folder = pending.pop()
            if with_history and folder.path in self.repositories:
                yield from self.repositories[folder.path].members(folder.path)
            for entry in list(os.scandir(self._top / folder.path)):
                path = folder.path + entry.name
                is_private = entry.name == ".git" or entry.path in self._private
                if not is_private and self._takes(folder, path, entry):
                    yield Member(path, entry.path, entry.stat(follow_symlinks=False))
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(self._folder(path))

    def leaves_out(self, path: str) -> bool:
        """Whether a new file there would not be copied."""
        folder = self._folder(path.rpartition("/")[0])
        return path not in self._tracked and not _is_wanted(folder, path, is_folder=False)

    def is_in_git_folder(self, path: str) -> bool:
        return self._folder(path.rpartition("/")[0]).is_in_git_folder

    def _takes(self, folder: _Folder, path: str, entry: os.DirEntry[str]) -> bool:
        mode = entry.stat(follow_symlinks=False).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            self.left_out.append(path)
            return False
        if path in self._tracked or _is_wanted(folder, path, is_folder=stat.S_ISDIR(mode)):
            return True
        if _is_credential(entry.name):
            self.left_out.append(path)
        return False

    def _folder(self, path: str) -> _Folder:
        if path not in self._folders:
            self._folders[path] = self._read_folder(path)
        return self._folders[path]

    def _read_folder(self, path: str) -> _Folder:
        prefix = f"{path}/" if path else ""
        location = self._top / path
        rules: Rules | None = self._top_rules
        if path:
            parent = self._folder(path.rpartition("/")[0])
            if parent.is_in_git_folder or all(
                os.path.lexists(location / name) for name in _OF_REPOSITORY
            ):
                return _Folder(prefix, None, is_in_git_folder=True)
            rules = parent.rules if _is_wanted(parent, path, is_folder=True) else None
        if rules is None and path not in self._tracked:
            return _Folder(prefix, None)
        if os.path.realpath(location) == str(location) and (repository := Repository.at(location)):
            self.repositories[prefix] = repository
            self._track([prefix + name for name in repository.tracked])
            excludes = f"{repository.private_excludes}\n{repository.excludes}"
            rules = Rules(ignores_case=repository.ignores_case).with_text(prefix, excludes)
        if rules is not None:
            text = read_rules(f"{location}/.gitignore")
            rules = rules.with_text(prefix, self._new_rules.get(f"{prefix}.gitignore", text))
        return _Folder(prefix, rules)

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
        own_texts = [(way, repository.private_excludes), *texts]
        self._top_rules = Rules.from_outside(own_texts, repository.ignores_case)
        self.repositories["../"] = repository
        self._track([path[len(way) :] for path in repository.tracked if path.startswith(way)])

    def _track(self, paths: list[str]) -> None:
        for path in paths:
            self._tracked.update((path, *folders_of(path)))


def _is_wanted(folder: _Folder, path: str, *, is_folder: bool) -> bool:
    if folder.rules is None or _is_credential(path[len(folder.path) :]):
        return False
    return not folder.rules.ignores(path, is_folder=is_folder)

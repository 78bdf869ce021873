"""What a guest gets of a git repository: its history, and no hook or credential. Blocks."""

import errno
import logging
import os
import re
import stat
import subprocess
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

from agent_sandbox._files.packing import Member
from agent_sandbox._protocol.ignoring import read_rules

logger = logging.getLogger("agent_sandbox")

COPIED_TIPS = ".git/copied-tips"
"""In the guest, the commits that the host has. A bundle leaves them out."""
_GIT_SECONDS = 300
_SHARED = ("objects", "refs", "packed-refs", "reftable", "shallow")
_OWN = ("HEAD", "index", "sharedindex.*")
_NOT_COPIED = (".lock", "/objects/info/alternates", "/objects/info/http-alternates")
_SETTINGS = re.compile(
    r"core\.(repositoryformatversion|filemode|autocrlf|eol)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email)"
)
_COMMANDS = re.compile(r"(filter|diff|merge|alias|credential)\.|core\.(fsmonitor|sshcommand|pager)")


class Repository:
    """The one whose working tree begins at `top`."""

    def __init__(self, top: Path) -> None:
        self.top = top

    @classmethod
    def at(cls, top: Path) -> Self | None:
        """None if there is no `.git`, or one that is empty or leads nowhere."""
        if not os.path.lexists(top / ".git"):
            return None
        repository = cls(top)
        try:
            repository.tracked  # noqa: B018
        except OSError as error:
            if "not a git repository" not in str(error):
                raise
            logger.warning("%s is no repository, so it is passed over.", top / ".git")
            return None
        return repository

    @property
    def ignores_case(self) -> bool:
        return self._settings.get("core.ignorecase", "").lower() in ("true", "yes", "on", "1")

    @property
    def private_excludes(self) -> str:
        """No guest is shown these, since a stranger's repository could name any file for them."""
        named = os.path.expanduser(self._settings.get("core.excludesfile", ""))
        return read_rules(os.path.realpath(self.top / named))

    @cached_property
    def tracked(self) -> list[str]:
        return self._git("ls-files", "-z").split("\0")[:-1]

    @cached_property
    def excludes(self) -> str:
        """The rules of the user and of this clone, which no `.gitignore` holds."""
        own = self._folders[1] / "info/exclude"
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
        named = self._git("config", "--global", "--includes", "--default=", "core.excludesfile")
        users = os.path.realpath(os.path.expanduser(named.strip() or usual))
        return f"{read_rules(users)}\n{read_rules(str(own))}"

    def programs(self) -> list[Path]:
        """What git is set to run, or to read its settings from."""
        hooks = self._settings.get("core.hookspath")
        includes = [
            self._folders[1] / os.path.expanduser(value)
            for name, value in self._listed_settings
            if name.startswith("include") and name.endswith(".path")
        ]
        hooks_folder = self.top / os.path.expanduser(hooks) if hooks else self._folders[1] / "hooks"
        commands = " ".join(value for name, value in self._listed_settings if _COMMANDS.match(name))
        words = (self.top / word for word in re.findall(r"[^\s\"'!;&|()]+", commands))
        return [*self._folders, hooks_folder, *includes, *filter(os.path.isfile, words)]

    def members(self, prefix: str) -> Iterator[Member]:
        """A `.git` that stands alone, also for a linked worktree or a submodule."""
        own, shared = self._folders
        if not self._owns_its_history():
            logger.warning("%s keeps its git history elsewhere, so that is left out.", self.top)
            return
        if (shared / "objects/info/alternates").exists():
            logger.warning(
                "%s borrows commits from another repository, and they are left out. "
                "`git repack -a` copies them in.",
                self.top,
            )
        folder = own.stat()
        for name in (".git", ".git/info"):
            yield Member(prefix + name, str(own), folder)
        for top, patterns in ((shared, _SHARED), (own, _OWN)):
            for path in (path for pattern in patterns for path in top.glob(pattern)):
                yield from _members_below(str(path), f"{prefix}.git/{path.name}")
        texts = {
            ".git/config": self._settings_for_guest(),
            ".git/info/exclude": self.excludes,
            COPIED_TIPS: self._git("rev-parse", "--branches", "--revs-only", "HEAD"),
        }
        file = (own / "HEAD").stat()
        for name, text in texts.items():
            yield Member(prefix + name, "", file, os.fsencode(text))

    def _owns_its_history(self) -> bool:
        """A folder from a stranger could point at any repository of the host's."""
        own, shared = self._folders
        if self.top in own.parents:
            return self.top in shared.parents
        if own == shared:
            worktree = self._settings.get("core.worktree")
            return worktree is not None and (own / worktree).resolve() == self.top
        pointer = read_rules(str(own / "gitdir")).rstrip("\n")
        return own.parent.parent == shared and (own / pointer).resolve() == self.top / ".git"

    @cached_property
    def _folders(self) -> tuple[Path, Path]:
        """That of this working tree, and that which all of the repository's share."""
        own, shared = self._git("rev-parse", "--git-dir", "--git-common-dir").splitlines()
        return (self.top / own).resolve(), (self.top / shared).resolve()

    @cached_property
    def _listed_settings(self) -> list[tuple[str, str]]:
        lines = (line.partition("\n") for line in self._git("config", "-z", "-l").split("\0"))
        return [(name, value if has_value else "true") for name, has_value, value in lines]

    @cached_property
    def _settings(self) -> dict[str, str]:
        return dict(self._listed_settings)

    def _settings_for_guest(self) -> str:
        lines = []
        for name, value in self._settings.items():
            if _SETTINGS.fullmatch(name):
                section, key = name.split(".")
                quoted = re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", " ")
                lines.append(f'[{section}]\n\t{key} = "{quoted}"\n')
        return "".join(lines)

    def _git(self, *arguments: str) -> str:
        # A hook that starts the application has these set for its own repository.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
        }
        # Of all that a repository can set, only this would run a program here.
        command = ["git", "-c", "core.fsmonitor=", "-C", str(self.top), *arguments]
        try:
            ended = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment | {"LC_ALL": "C", "GIT_CEILING_DIRECTORIES": str(self.top.parent)},
                timeout=_GIT_SECONDS,
            )
        except FileNotFoundError:
            raise OSError(errno.ENOENT, "it is a git repository, and git is missing") from None
        except subprocess.TimeoutExpired:
            raise OSError(errno.ETIMEDOUT, "git did not answer", str(self.top)) from None
        if ended.returncode:
            problem = " ".join(os.fsdecode(ended.stderr).split())
            raise OSError(errno.EIO, f"git says: {problem}", str(self.top))
        return os.fsdecode(ended.stdout)


def _members_below(source: str, path: str) -> Iterator[Member]:
    """No link is followed or copied."""
    status = os.lstat(source)
    if stat.S_ISDIR(status.st_mode):
        yield Member(path, source, status)
        for name in os.listdir(source):
            yield from _members_below(f"{source}/{name}", f"{path}/{name}")
    elif stat.S_ISREG(status.st_mode) and not path.endswith(_NOT_COPIED):
        yield Member(path, source, status)

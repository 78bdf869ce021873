"""`sandbox.changes()`: what the code has done to its workspace, and the way back to the host."""

import errno
import logging
import os
import shutil
import weakref
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from agent_sandbox._bridge import arun, in_thread, run, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._client import transfers
from agent_sandbox._config import arguments
from agent_sandbox._config.arguments import StrPath
from agent_sandbox._errors import (
    InvalidArgumentError,
    SandboxError,
    SandboxLostError,
    file_error,
    host_files,
)
from agent_sandbox._protocol.messages import PackChanges, Remove
from agent_sandbox._sandbox.copying import download
from agent_sandbox._sandbox.execution import exec_command
from agent_sandbox._sandbox.handle import Handle
from agent_sandbox._supervisor.client import new_private_folder
from agent_sandbox._workspace import applier, holding, patches, sending
from agent_sandbox._workspace.reading import Change, read_changes
from agent_sandbox._workspace.repositories import COPIED_TIPS

logger = logging.getLogger("agent_sandbox")

_BUNDLE = f"""
[ -e {COPIED_TIPS} ] || {{ echo "the workspace came without a git repository" >&2; exit 1; }}
git bundle create -q "$1" --branches HEAD --not $(< {COPIED_TIPS})
"""


class FileChange(NamedTuple):
    """One file or link that differs.

    Attributes:
        path: Its path within the workspace, with forward slashes.
        kind: What has happened to it.
    """

    path: str
    kind: Literal["added", "modified", "deleted"]


class Changes:
    """How a sandbox's workspace differed when `changes()` was called. It outlives the sandbox.

    Attributes:
        files: A `FileChange` for each file or link that differs, sorted by path.

    As in git, the changes are those to files and links, and to whether a file is executable. Empty
    folders, and new files that git ignores, are not among them. So a file that the code moves into
    an ignored folder counts as deleted.

    The workspace is copied once, at the start, with its links, modes, times and git history. It
    counts towards `disk_mb`. `$HOME` is then `/tmp/.home`, so that installs and caches stay out of
    the tree. The copy leaves out:

    - what git ignores, unless git tracks it;
    - git's hooks, remotes, reflogs and settings, except your name, email address and line endings;
    - untracked files that usually hold credentials, such as `.env`, `.npmrc` and `.ssh`, which a
      warning names;
    - this sandbox's store, outputs and audit file, the library's cache, and the application's own
      virtual environment.

    To copy a repository, the host needs git. A linked worktree or a submodule gets a `.git` of its
    own. A subfolder of a repository follows that repository's rules, and has no history. Git LFS
    and other filters are not set up in the guest, so git shows their files as modified.

    The record of the copy is in the guest's `/tmp/.workspace-base`, so it follows a fork, a save
    and a checkpoint. Give `workspace` to `load` again. The record is signed with the same key as
    saves. A sandbox that was lost starts again from the host's folder, and its next `changes()`
    raises `SandboxLostError`, once.
    """

    files: list[FileChange]

    def __init__(self, handle: Handle, top: Path, file: Path, changes: list[Change]) -> None:
        self.files = [FileChange(change.path, _kind_of(change)) for change in changes]
        self._handle = handle
        self._top = top
        self._file = file
        self._changes = changes
        self._old_texts: dict[str, bytes] | None = None
        self._start_count = handle.session.lifecycle.start_count
        weakref.finalize(self, _remove, file.parent, os.getpid()).atexit = False

    def __repr__(self) -> str:
        return f"<Changes to {len(self.files)} files of {self._top}>"

    @property
    def patch(self) -> bytes:
        """The changes as `git apply` takes them. It also has those that `apply` holds back."""
        return self._patch_of(self._changes)

    def apply(self) -> list[str]:
        """Make these changes in the host's folder: all of them, or none.

        Returns:
            The paths that were held back, since they could act on the host by themselves.

        Raises:
            ConflictError: Some of the files have changed on the host too.
            FileError: The folder cannot be written.

        It never writes through a link, outside the folder or under `.git`. It holds back these,
        which stay in `files` and `patch` for you to read:

        - what git, an editor, an agent or a shell runs by itself, such as `.gitmodules`, `.husky`,
          your `core.hooksPath`, `.vscode`, `.idea`, `.mcp.json`, `.claude`, `.envrc`, `.bashrc` and
          a file named `HEAD`;
        - a new file in a place that is not copied, such as `.env` or your ignored `.venv`;
        - a `.gitignore` that would uncover a file which the host has and ignores;
        - a link that could lead out of the folder, or into `.git`.

        It runs in a process of its own, which finishes even if your application is killed. If that
        process is killed too, a folder `.agent-sandbox-apply` stays behind, and the next copy or
        `apply` undoes the partial change.
        """
        return run(self._apply())

    def bundle(self, path: StrPath) -> None:
        """Write the commits that the sandbox has made since the copy, for `git fetch` or `pull`.

        Args:
            path: The file on the host to create or replace.

        Raises:
            FileError: There is no new commit, the image has no git, or the gate refused to run it.
        """
        run(self._bundle(path))

    async def aapply(self) -> list[str]:
        """The async form of `apply`."""
        return await arun(self._apply())

    async def abundle(self, path: StrPath) -> None:
        """The async form of `bundle`."""
        await arun(self._bundle(path))

    def _patch_of(self, changes: list[Change]) -> bytes:
        with host_files(f"read the workspace {self._top}"), self._file.open("rb") as source:
            if os.fstat(source.fileno()).st_size > self._handle.session.max_read_bytes:
                raise file_error(errno.EFBIG, "These changes are too large for a patch in memory.")
            return patches.patch_of(changes, self._read_old_texts(), source)

    def _sorted_out(self) -> tuple[list[Change], list[str]]:
        """Those that `apply` makes, and the paths that it holds back."""
        private = sending.private_paths(self._handle.session.config)
        with host_files(f"read the workspace {self._top}"), self._file.open("rb") as source:
            held = holding.held_back(self._top, private, self._changes, source)
        skipped = set(held)
        return [change for change in self._changes if change.path not in skipped], held

    def _read_old_texts(self) -> dict[str, bytes]:
        if self._old_texts is None:
            self._old_texts = patches.old_texts(self._top, self._changes)
        return self._old_texts

    async def _apply(self) -> list[str]:
        # The guest must learn of whatever the host has got, even if the caller gives up.
        return await run_to_completion(self._apply_and_mark())

    async def _apply_and_mark(self) -> list[str]:
        session = self._handle.session
        audit_log = session.audit_log
        async with audit_log.operation("transfer", kind="apply", host_path=str(self._top)) as event:
            with host_files(f"apply the changes to {self._top}"):
                applied, held = await in_thread(self._apply_on_the_host)
            event["count"] = len(applied)
        if applied and self._has_its_guest():
            try:
                await self._handle.change("the application's apply", partial(self._mark, applied))
            except SandboxError as error:
                logger.warning(
                    "The changes are applied, but the sandbox may list them again. %s", error
                )
        return held

    def _apply_on_the_host(self) -> tuple[list[Change], list[str]]:
        applied, held = self._sorted_out()
        if applied:
            # Without them, a patch that is read later could not show lines.
            self._read_old_texts()
            applier.apply(self._top, applied, self._file)
        return applied, held

    async def _mark(self, applied: list[Change]) -> None:
        async with self._handle.session.use() as guest:
            if self._has_its_guest():
                await sending.mark_applied(guest, applied)

    def _has_its_guest(self) -> bool:
        """A later guest does not have these changes, and would seem to have undone them."""
        session = self._handle.session
        return not session.is_closed and session.lifecycle.start_count == self._start_count

    async def _bundle(self, given_path: StrPath) -> None:
        path = arguments.host_path("path", given_path)
        session = self._handle.session
        in_guest = f"/tmp/.bundle-{os.urandom(8).hex()}"
        command = ["/bin/bash", "-c", _BUNDLE, "bundle", in_guest]
        work = partial(exec_command, session, command, provisions=self._handle.provisions)
        result = await self._handle.change("the application's command", work)
        if result.state_lost:
            raise SandboxLostError("The sandbox has lost its state, and its commits with it.")
        if not result.ok:
            problem = result.error.message if result.error else result.stderr.strip()[-500:]
            if "empty bundle" in problem:
                problem = "there is no new commit"
            raise file_error(errno.EIO, f"Cannot make a bundle: {problem!r}.")
        async with session.use() as guest:
            try:
                await download(session, in_guest, path)
            finally:
                await transfers.perform(guest, Remove(path=in_guest))


async def collect(handle: Handle) -> Changes:
    session = handle.session
    top = session.config.workspace
    if top is None:
        raise InvalidArgumentError("This sandbox has no workspace. Make it with `workspace=`.")
    max_bytes = session.max_transfer_bytes
    request = PackChanges(max_entries=transfers.MAX_ENTRIES, max_bytes=max_bytes)
    async with (
        session.use() as guest,
        session.audit_log.operation("transfer", kind="changes", host_path=str(top)) as event,
    ):
        session.state_loss.refuse_changes()
        file = new_private_folder() / "changes"
        try:
            with writing_cache(), file.open("wb") as into:
                event["bytes"] = await transfers.pull(guest, request, into, max_bytes)
            changes = await run_to_completion(in_thread(read_changes, file))
        except BaseException:
            shutil.rmtree(file.parent, ignore_errors=True)
            raise
        return Changes(handle, top, file, changes)


def _kind_of(change: Change) -> Literal["added", "modified", "deleted"]:
    if change.old is None:
        return "added"
    return "deleted" if change.new is None else "modified"


def _remove(folder: Path, owner: int) -> None:
    """A forked child has the same object, but the folder is still its parent's."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)

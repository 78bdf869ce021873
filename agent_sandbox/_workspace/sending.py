"""What a guest is sent of a workspace: the copy, and later which of its changes were applied."""

import stat
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._bridge import in_thread
from agent_sandbox._checkpoints.keys import key_path
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._errors import host_files, some_of
from agent_sandbox._files import packing
from agent_sandbox._files.packing import Member
from agent_sandbox._protocol import trees
from agent_sandbox._protocol.messages import MarkApplied, UnpackWorkspace
from agent_sandbox._protocol.trees import Blob, Entry
from agent_sandbox._warnings import warn_once
from agent_sandbox._workspace import journal
from agent_sandbox._workspace.reading import Change
from agent_sandbox._workspace.selection import Selection
from agent_sandbox._workspace.versions import Signer


def private_paths(config: SandboxConfig) -> list[Path]:
    """What no guest may read or change, though it may lie in the folder. Blocks."""
    paths = [_settings.home(), key_path().parent, Path(sys.prefix), config.outputs]
    if isinstance(config.audit, Path):
        paths.append(config.audit)
    if config.store is not None:
        paths.append(Path(config.store.location))
    return [path.resolve() for path in paths if path is not None]


async def copy_in(guest: Guest, top: Path, config: SandboxConfig, audit_log: AuditLog) -> None:
    async with audit_log.operation("transfer", kind="workspace", host_path=str(top)) as recorded:
        with host_files(f"copy the workspace {top}"):
            selection = await in_thread(lambda: Selection(top, private_paths(config)))
            request = UnpackWorkspace(outer_rules=selection.outer_rules)
            with closing(_pieces(top, selection)) as pieces:
                recorded["bytes"] = await transfers.push_pieces(guest, request, pieces)
    if selection.left_out:
        warn_once(
            f"The copy of {top} leaves out what looks like a credential, or is no file: "
            f"{some_of(sorted(selection.left_out))}."
        )


async def mark_applied(guest: Guest, changes: list[Change]) -> None:
    await transfers.push_pieces(guest, MarkApplied(), _new_versions(changes))


def _pieces(top: Path, selection: Selection) -> Generator[bytes, None, None]:
    with journal.settled(top):
        yield from packing.in_pieces(selection.members(), partial(_with_version, Signer()))


def _with_version(signer: Signer, member: Member) -> Iterator[bytes]:
    """The version is of the very bytes that are sent."""
    if stat.S_ISDIR(member.status.st_mode) or "/.git/" in f"/{member.path}":
        yield from packing.packed(member)
        return
    entry, content = packing.parts_of(member)
    digest = trees.new_digest(entry.size)
    yield trees.header(entry)
    for data in content:
        digest.update(data)
        yield data
    blob = Blob(trees.git_mode(entry.mode), digest.hexdigest())
    yield trees.trailer(signer.version_of(entry.path, blob))


def _new_versions(changes: list[Change]) -> Iterator[bytes]:
    signer = Signer()

    def pack(change: Change) -> list[bytes]:
        version = signer.version_of(change.path, change.new) if change.new else ""
        return [trees.header(Entry(change.path, mode=0)), trees.trailer(version)]

    yield from packing.in_pieces(changes, pack)

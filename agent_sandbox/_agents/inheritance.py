"""`inherit=True`: a sub-agent starts as a copy of its parent, and sends its outputs back."""

import io
import posixpath
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from agent_sandbox._agents.loans import Loan
from agent_sandbox._agents.narrowing import EffectivePolicy
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._checkpoints.compatibility import MemoryUnusable, check_limits
from agent_sandbox._client import transfers
from agent_sandbox._errors import InvalidArgumentError, SandboxError
from agent_sandbox._files.names import available_name
from agent_sandbox._policy import MIB, is_strong_enough
from agent_sandbox._protocol.messages import ReadFile, WriteFile
from agent_sandbox._result import OutputFile, Result
from agent_sandbox._sandbox.session import Session

NOT_INHERITED = (
    "This interpreter is new. It is not a copy of your parent agent's, which was not available."
)
_MAX_FILES = 1000
_MAX_NAMED = 10


class _Heir:
    def __init__(self, parent: Loan) -> None:
        self.parent = parent
        self.paths: dict[str, str] = {}
        """For each of its files that the parent has been given, its path there."""
        self.bytes_left = parent.session.config.policy.max_outputs_mb * MIB


_heirs: WeakKeyDictionary[Session, _Heir] = WeakKeyDictionary()


async def inherit(
    child: Session, policy: EffectivePolicy, keys: tuple[str, ...], parent: Loan
) -> None:
    """Start a new sandbox as a copy. Raises if that would show it more than its policy does."""
    source = parent.session
    if keys != parent.keys:
        raise _refusal("its scope has another key than its parent's")
    lock = source.interpreter_lock
    if source.is_closed or lock.is_held_for_caller():
        child.notices.append(NOT_INHERITED)
        return
    async with lock, source.use():
        _check_compatible(child, policy, source)
        async with source.audit_log.operation("fork", fork=child.id):
            snapshot = await source.lifecycle.snapshot()
            await child.start_over(
                "it became a copy of its parent",
                snapshot=snapshot,
                inputs=(source.inputs.folder, source.inputs.versions),
                provenance={"forked_from": source.id},
            )
    child.continue_from(source)
    child.is_inherited = True
    _heirs[child] = _Heir(parent)
    await child.guest()


async def send_outputs_back(child: Session, result: Result) -> None:
    """The parent gets each at the same path, or beside it if that is taken."""
    heir = _heirs.get(child)
    if heir is None or not result.files:
        return
    try:
        copy = partial(_copy_all, child, heir, result.files)
        await heir.parent.change("receive a sub-agent's outputs", copy)
    except SandboxError as error:
        result.notes.append(f"Not all of these files reached your parent agent: {error}")


def _check_compatible(child: Session, policy: EffectivePolicy, source: Session) -> None:
    source.require(Capability.SNAPSHOTS)
    config = child.config
    if not all(map(policy.shows, source.inputs.versions)):
        raise _refusal("its policy hides an input that its parent has seen")
    if config.workspace not in (None, source.config.workspace):
        raise _refusal("it has another workspace than its parent")
    if config.image != source.config.image:
        raise _refusal("it has another image than its parent")
    if config.backend not in ("auto", source.lifecycle.template.backend.name):
        raise _refusal("it has another backend than its parent")
    if not is_strong_enough(source.lifecycle.isolation, config.policy.min_isolation):
        raise _refusal("its min_isolation is stronger than its parent's isolation")
    if config.policy.allow_root != source.config.policy.allow_root:
        raise _refusal("it has another allow_root than its parent")
    # The inputs have been compared one by one.
    same_inputs = {"visible_inputs": config.policy.visible_inputs}
    try:
        check_limits(source.config.policy.model_copy(update=same_inputs), config.policy)
    except MemoryUnusable:
        raise _refusal("a running copy cannot take its limits on resources or programs") from None


def _refusal(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"This agent cannot have inherit=True: {reason}.")


async def _copy_all(child: Session, heir: _Heir, files: list[OutputFile]) -> None:
    paths = []
    try:
        for file in files:
            paths.append(await _copy(child, heir, file.path))
    finally:
        if paths:
            others = f", and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else ""
            names = ", ".join(paths[:_MAX_NAMED])
            heir.parent.session.notices.append(f"A sub-agent has saved {names}{others}.")


async def _copy(child: Session, heir: _Heir, path: str) -> str:
    if path not in heir.paths and len(heir.paths) >= _MAX_FILES:
        raise InvalidArgumentError(f"It takes at most {_MAX_FILES} files, so pack them.")
    content = io.BytesIO()
    async with child.use() as guest:
        heir.bytes_left -= await transfers.pull(
            guest, ReadFile(path=path), content, heir.bytes_left
        )
    content.seek(0)
    parent = heir.parent.session
    # Several sub-agents may want one name at the same time.
    async with parent.interpreter_lock, parent.use() as guest:
        if path not in heir.paths:
            folder, name = posixpath.split(path)
            taken: set[str] = set()
            with suppress(FileNotFoundError):
                taken.update(await transfers.list_folder(guest, folder, recursive=False))
            heir.paths[path] = posixpath.join(folder, available_name(name, taken.__contains__))
        target = heir.paths[path]
        async with parent.audit_log.operation("transfer", kind="write", path=target):
            await transfers.push(guest, WriteFile(path=target, is_delivered=True), content)
    return target

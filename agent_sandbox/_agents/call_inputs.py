"""Gives a lent sandbox the inputs of its caller, and tells the model of those that it lacks."""

import shutil
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from agent_sandbox._agents import scope_memory
from agent_sandbox._agents.narrowing import EffectivePolicy
from agent_sandbox._agents.scope import ScopeEntry
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._pool.lease import Lease
from agent_sandbox._rendering.notices import NEW_INPUTS
from agent_sandbox._supervisor.client import new_private_folder

if TYPE_CHECKING:
    from agent_sandbox._agents.stored_scopes import Settings

_MAX_INPUTS_NAMED = 10
_OUTPUTS_LOST = (
    "Files in /outputs do not reach the user: this conversation's folder is no longer known."
)
_INPUTS_LOST = (
    "Files that were given only in earlier turns are no longer in /inputs. "
    "Ask for them again if you need them."
)


async def bring_up_to_date(
    lease: Lease,
    inputs: NamedInputs,
    entry: ScopeEntry | None,
    invocation_id: str | None,
    policy: EffectivePolicy,
    stored: "Settings | None",
) -> None:
    scopes = stored or entry
    if scopes is not None and scopes.removed:
        await lease.inputs.remove(scopes.removed)
    known = set(lease.session.inputs.versions)
    is_new = await _update_inputs(lease, inputs, entry, invocation_id, has_store=bool(stored))
    if is_new and scopes is not None and scopes.outputs_are_lost:
        lease.session.notices.append(_OUTPUTS_LOST)
    if stored is not None:
        await _add_stored_inputs(lease, inputs, stored, policy)
    if is_new and entry is not None:
        given = {name for outer in entry.outwards() for name in outer.given.inputs}
        _tell_of_inputs(lease, sorted(given.intersection(inputs) - known))


def _tell_of_inputs(lease: Lease, names: list[str]) -> None:
    if names:
        more = len(names) - _MAX_INPUTS_NAMED
        others = f", and {more} more" if more > 0 else ""
        lease.session.notices.append(
            f"{NEW_INPUTS} {', '.join(names[:_MAX_INPUTS_NAMED])}{others}."
        )


async def _update_inputs(
    lease: Lease,
    inputs: NamedInputs,
    entry: ScopeEntry | None,
    invocation_id: str | None,
    *,
    has_store: bool,
) -> bool:
    """The host's files are examined once for each entry of a scope, and once for each run.

    Returns whether they were examined now.
    """
    revision = (entry.id if entry else None, invocation_id)
    if lease.inputs.is_current(inputs, revision):
        return False
    given_in = entry.given_in if entry else {}
    current_turns = {outer.id for outer in entry.outwards()} if entry else set()
    await lease.inputs.update(inputs, revision, given_in, current_turns)
    notices = lease.session.notices
    if lease.inputs.missing:
        names = ", ".join(lease.inputs.missing)
        notices.append(f"These inputs were deleted, and are not in /inputs: {names}.")
    if lease.inputs.outdated:
        names = ", ".join(lease.inputs.outdated)
        notices.append(f"/inputs has older versions of these deleted inputs: {names}.")
    if entry is not None and entry.inputs_are_lost and not has_store:
        notices.append(_INPUTS_LOST)
        for outer in entry.outwards():
            scope_memory.mark_input_loss_reported(outer.path)
    return True


async def _add_stored_inputs(
    lease: Lease, inputs: NamedInputs, settings: "Settings", policy: EffectivePolicy
) -> None:
    """Fetch those of earlier turns that the sandbox lacks. It already has this turn's `inputs`."""
    wanted = {name: tree for name, tree in settings.stored_inputs.items() if policy.shows(name)}
    session = lease.session
    versions = session.inputs.versions
    for name in inputs.keys() & wanted.keys():
        if versions.get(name) != wanted[name] and lease.inputs.has_copied(name, inputs[name]):
            versions[name] = wanted[name]
    lacking = {name: tree for name, tree in wanted.items() if versions.get(name) != tree}
    if not lacking:
        return
    async with AsyncExitStack() as stack:
        folder = new_private_folder()
        stack.push_async_callback(in_thread, shutil.rmtree, folder, True)
        fetched: NamedInputs = {}
        for number, (name, tree) in enumerate(lacking.items()):
            path = await run_to_completion(in_thread(settings.fetch, tree, folder / str(number)))
            if path is None:
                session.notices.append(f"The stored input {name} is damaged, and was not copied.")
            else:
                fetched[name] = path
        if not await lease.inputs.add_fetched(fetched):
            return
        # A new sandbox copies its inputs as it starts, and these are about to be removed.
        await session.guest()
    versions |= {name: lacking[name] for name in fetched}

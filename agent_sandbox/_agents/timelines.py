"""Each lent sandbox's timeline, for as long as the sandbox lasts. This runs on the core."""

from functools import partial
from typing import TYPE_CHECKING

from agent_sandbox._agents import scope_memory
from agent_sandbox._agents.routing import SandboxKey, stored_name
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.timeline import Timeline
from agent_sandbox._bridge import after_fork
from agent_sandbox._pool.lease import Lease
from agent_sandbox._store.store import Store

if TYPE_CHECKING:
    from agent_sandbox._agents.stored_timeline import StoredTimeline

_timelines: dict[Lease, "Timeline | StoredTimeline"] = {}
after_fork(_timelines.clear)


def timeline_of(
    lease: Lease, key: SandboxKey, caller: Caller, store: Store | None
) -> "Timeline | StoredTimeline":
    if lease not in _timelines:
        lease.session.check_open()
        _timelines[lease] = _new_timeline(lease, key, caller, store)
        lease.session.on_close(partial(_timelines.pop, lease))
    return _timelines[lease]


def _new_timeline(
    lease: Lease, key: SandboxKey, caller: Caller, store: Store | None
) -> "Timeline | StoredTimeline":
    name = stored_name(key, caller.thread, caller.durable_id)
    if store is None or name is None or lease.is_detached:
        return Timeline(lease)
    # A program without a store does not pay for this import.
    from agent_sandbox._agents.stored_timeline import StoredTimeline

    return StoredTimeline(lease, store, name, partial(scope_memory.forget_inputs, key.scope[:1]))

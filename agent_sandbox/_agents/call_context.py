"""The way from a caller to its sandbox: gather the facts, route, and borrow from the pool."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

from agent_sandbox._agents.call_inputs import add_stored_inputs, update_inputs
from agent_sandbox._agents.history import History
from agent_sandbox._agents.narrowing import EffectivePolicy, narrowed, without_secret_values
from agent_sandbox._agents.routing import (
    AgentFacts,
    CallFacts,
    Problem,
    SandboxKey,
    is_keyed,
    route,
)
from agent_sandbox._agents.runs import Caller, new_id
from agent_sandbox._agents.scope import ScopeEntry, current_entry
from agent_sandbox._agents.timeline import Access
from agent_sandbox._agents.timelines import timeline_of
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor
from agent_sandbox._bridge import run
from agent_sandbox._errors import DeniedError
from agent_sandbox._gate import Allow, Decision, Deny, GateRequest
from agent_sandbox._pool.lease import Lease
from agent_sandbox._pool.request import LeaseRequest
from agent_sandbox._result import Result
from agent_sandbox._sandbox.gatekeeper import Gatekeeper
from agent_sandbox._sandbox.session import Session
from agent_sandbox._store.store import Store
from agent_sandbox._warnings import warn_once

if TYPE_CHECKING:
    from agent_sandbox._agents.stored_scopes import Settings

T = TypeVar("T")
_Use = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]

_AUDITED_RUN_ID_LENGTH = 16
_PROBLEMS: dict[Problem, str] = {
    "no scope": "A tool with per='scope' was called outside any scope()",
    "unknown agent": "A sandbox tool cannot tell which agent called it",
}
_POLICY_LOST = (
    "the policy of this conversation is no longer known. "
    "The application must pass `policy` to scope() again, or close() the scope."
)
_OUTPUTS_LOST = (
    "Files in /outputs do not reach the user: this conversation's folder is no longer known."
)


class CallContext:
    """One caller at one tool, with the scope as it was where the call was made."""

    def __init__(
        self, tool: ToolConfig, caller: Caller, fallback_entry: ScopeEntry | None = None
    ) -> None:
        """`fallback_entry` is the scope for a thread that did not inherit the context."""
        self.tool = tool
        self.caller = caller
        self.entry = current_entry() or fallback_entry
        self.actor = _actor(self.entry.keys if self.entry else (), caller)

    @property
    def path(self) -> tuple[str, ...]:
        """The scopes' keys, then the agents' names."""
        return self.actor.scope

    @cached_property
    def audit_log(self) -> AuditLog:
        """The log for what happens before a sandbox is chosen."""
        return AuditLog(None, self.tool.sandbox.audit, self.actor)

    def decide(self, request: GateRequest) -> Decision:
        if self.tool.sandbox.gate is None:
            return Allow()
        return run(self.adecide(request))

    async def adecide(self, request: GateRequest) -> Decision:
        """Ask the gate. This works on the core loop and on the caller's."""
        if self.tool.sandbox.gate is None:
            return Allow()
        return await self._gatekeeper.decide(request)

    async def enforce(self, request: GateRequest, decision: Decision) -> str | None:
        """Record the final decision. Returns why the request is refused, or None."""
        if self._policy_is_lost:
            decision = Deny(_POLICY_LOST)
        elif self.tool.sandbox.gate is None and isinstance(decision, Allow):
            return None
        return await self._gatekeeper.enforce(request, decision)

    async def perform(
        self, work: Callable[[Session], Awaitable[T]], change: str | None = None
    ) -> T:
        """On the core, do something in the caller's sandbox. `change` describes what it changes."""
        async with self._borrow(change, gives_result=False) as (lease, use):
            outcome: T = await use(partial(work, lease.session))
        return outcome

    async def call(self, work: Callable[[Session], Awaitable[Result]], code: str) -> Result:
        """Like `perform`, for work that gives a Result, which the enclosing scopes then list."""
        async with self._borrow(code, gives_result=True) as (lease, use):
            result: Result = await use(partial(work, lease.session))
        changes: dict[str, object] = {"scope": self.path}
        if lease.close_after_use:
            changes["output_path"] = None
        return self.record(result.model_copy(update=changes))

    def record(self, result: Result) -> Result:
        if self.entry is not None:
            for scope in {entry.scope for entry in self.entry.outwards()}:
                scope._record(result)
        return result

    @property
    def _gatekeeper(self) -> Gatekeeper:
        return Gatekeeper(self.tool.sandbox.gate, self.audit_log)

    @property
    def _policy_is_lost(self) -> bool:
        return self.entry is not None and self.entry.policy_is_lost

    @property
    def _store(self) -> Store | None:
        return store_of(self.tool, self.entry)

    @asynccontextmanager
    async def _borrow(
        self, summary: str | None, *, gives_result: bool
    ) -> AsyncIterator[tuple[Lease, _Use]]:
        """Yields the lease, and what runs work in it once it is in the conversation's state."""
        if self._policy_is_lost:
            raise DeniedError(f"Denied: {_POLICY_LOST}")
        key = self._route()
        stored = await self._stored_settings()
        policy = self._policy(stored)
        request = self._lease_request(key, policy, stored)
        access = self._access(key, policy, request.generation, summary, gives_result)
        async with self.tool.pool._leases.borrow(request) as lease:
            try:
                with lease.session.audit_log.used_by(self.actor, request.config.audit):
                    lease.session.set_outputs_folder(request.config.outputs)
                    timeline = timeline_of(lease, key, self.caller, self._store)
                    prepare = partial(self._update_inputs, lease, request, policy, stored)
                    yield lease, partial(timeline.run, access, prepare)
            finally:
                if self._holder_is_gone(key):
                    lease.close_after_use = True

    async def _stored_settings(self) -> "Settings | None":
        store = self._store
        if store is None or self.entry is None or not is_keyed(self.entry.path[:1]):
            return None
        # A program without a store does not pay for this import.
        from agent_sandbox._agents.stored_scopes import settings_of

        return await settings_of(self.entry, store)

    def _policy(self, stored: "Settings | None") -> EffectivePolicy:
        policy = narrowed(self.entry.policy if self.entry else None, self.tool.sandbox.policy)
        return policy if stored is None else stored.restrict(policy)

    def _access(
        self,
        key: SandboxKey,
        policy: EffectivePolicy,
        turn: str,
        summary: str | None,
        gives_result: bool,
    ) -> Access:
        agent_run = self.caller.run
        agent = self.caller.path[-1] if self.caller.path else ""
        history = self.caller.history
        if key.kind == "call":
            history = History()
        elif key.kind == "scope":
            # Agents share this sandbox, and no one's history shows the others' calls.
            is_top = agent_run is not None and agent_run.is_top
            history = replace(history, source=f"{agent}/{history.source}") if is_top else History()
            agent = ""
        invocation = agent_run.invocation_id if agent_run else None
        tool = self.tool
        return Access(
            history, agent, tool.name, tool.digest, turn, invocation, policy, summary, gives_result
        )

    def _route(self) -> SandboxKey:
        """Route the call, and note the choice where it bears on later calls."""
        key, problem = route(self._facts())
        if problem is not None:
            warn_once(
                f"{_PROBLEMS[problem]}, so each such call gets a fresh sandbox. To keep state, "
                "make the tool with per='scope' and run the agent inside `with scope():`."
            )
        for entry in self.entry.outwards() if self.entry else ():
            entry.has_sandboxes = True
        agent_run = self.caller.run
        if agent_run is not None:
            if key.kind == "run":
                agent_run.agents.add(self.caller.path[-1])
            elif key.kind == "conversation" and self.entry is not None:
                self.entry.conversation_runs[self.caller.path[-1]] = agent_run
        return key

    def _facts(self) -> CallFacts:
        entry = self.entry
        return CallFacts(
            call_id=new_id(),
            tool=self.tool.digest,
            per=self.tool.per,
            scope=entry.path if entry else (),
            scope_has_ended=entry is not None and entry.has_ended(),
            agent=self._agent_facts(),
            is_unknown=self.caller.is_unknown,
        )

    def _agent_facts(self) -> AgentFacts | None:
        agent_run = self.caller.run
        if agent_run is None:
            return None
        name = self.caller.path[-1]
        holder = self.entry.conversation_runs.get(name, agent_run) if self.entry else agent_run
        return AgentFacts(
            name=name,
            run_id=agent_run.id,
            thread=self.caller.thread,
            is_top=agent_run.is_top,
            run_has_ended=agent_run.has_ended,
            has_run_sandbox=name in agent_run.agents,
            conversation_is_taken=holder is not agent_run and holder.is_active,
        )

    def _lease_request(
        self, key: SandboxKey, policy: EffectivePolicy, stored: "Settings | None"
    ) -> LeaseRequest:
        entry = self.entry
        own = self.tool.sandbox
        inputs = own.inputs
        outputs = own.outputs
        if stored is not None:
            inputs = {name: inputs[name] for name in inputs if name not in stored.stored_inputs}
        if (scopes := stored or entry) is not None:
            inputs = inputs | scopes.inputs
            # The tool's folder is common to all users, so it never stands in for a lost one.
            if scopes.outputs is not None or scopes.outputs_are_lost:
                outputs = scopes.outputs
        # The tool asks the gate itself, because only the tool can pause for approval.
        config = replace(
            own,
            policy=policy.policy,
            inputs=policy.visible_inputs(inputs),
            outputs=outputs,
            gate=None,
            store=self._store,
        )
        # A key holds nothing of a secret's value, yet tools whose values differ must not share.
        secrets = own.policy.secrets
        request = LeaseRequest(
            key=(key, secrets, config.store and config.store.location),
            config=config,
            policy=without_secret_values(policy),
            loss_key=(key.loss_key(), secrets),
            outlives_groups=not key.is_held_by_scope,
            # To a model, a tool of the same name in a later turn is the same tool.
            family=(key.scope, key.kind, key.holder, self.tool.name),
            role=(key.loss_key(), self.caller.path[-1:], self.tool.name) if secrets else None,
            made_at=self.tool.made_at,
        )
        agent_run = self.caller.run
        if agent_run is not None:
            request.holder = agent_run
            request.generation = agent_run.invocation_id
            request.loss_reason = agent_run.loss_reason
            agent_run.loss_reason = None
            if key.kind == "run":
                request.groups = (agent_run.group,)
        if entry is not None:
            request.generation = entry.id
            request.groups += entry.groups
            request.keep_alive = entry.records
        return request

    async def _update_inputs(
        self,
        lease: Lease,
        request: LeaseRequest,
        policy: EffectivePolicy,
        stored: "Settings | None",
    ) -> None:
        invocation_id = self.caller.run.invocation_id if self.caller.run else None
        inputs = request.config.inputs
        if await update_inputs(lease, inputs, self.entry, invocation_id, has_store=bool(stored)):
            scopes = stored or self.entry
            if scopes is not None and scopes.outputs_are_lost:
                lease.session.notices.append(_OUTPUTS_LOST)
        if stored is not None:
            await add_stored_inputs(lease, inputs, stored, policy)

    def _holder_is_gone(self, key: SandboxKey) -> bool:
        """The run or the scope may have ended while the call was waiting or running."""
        if key.kind == "call":
            return True
        if key.kind == "run" and self.caller.run is not None and self.caller.run.has_ended:
            return True
        return self.entry is not None and self.entry.has_ended()


def store_of(tool: ToolConfig, entry: ScopeEntry | None) -> Store | None:
    return (entry.store if entry else None) or tool.sandbox.store


def _actor(keys: tuple[str, ...], caller: Caller) -> Actor:
    run_ids: tuple[str | None, ...] = (None,) * len(caller.path)
    if caller.run_ids:
        run_ids = tuple(run_id[:_AUDITED_RUN_ID_LENGTH] for run_id in caller.run_ids)
    return Actor(keys + caller.path, (None,) * len(keys) + run_ids)

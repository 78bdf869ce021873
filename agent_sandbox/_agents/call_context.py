"""The way from a caller to its sandbox: gather the facts, route, and borrow from the pool."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from agent_sandbox._agents import scope_memory
from agent_sandbox._agents.narrowing import narrowed, without_secret_values
from agent_sandbox._agents.routing import AgentFacts, CallFacts, Problem, SandboxKey, route
from agent_sandbox._agents.runs import Caller, new_id
from agent_sandbox._agents.scope import ScopeEntry, current_entry
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor
from agent_sandbox._bridge import run
from agent_sandbox._config.inputs import NamedInputs
from agent_sandbox._errors import DeniedError
from agent_sandbox._gate import Allow, Decision, Deny, GateRequest
from agent_sandbox._pool.input_sync import InputSync
from agent_sandbox._pool.leases import Lease
from agent_sandbox._pool.request import LeaseRequest
from agent_sandbox._result import Result
from agent_sandbox._sandbox.gatekeeper import Gatekeeper
from agent_sandbox._sandbox.session import Session
from agent_sandbox._warnings import warn_once

T = TypeVar("T")

_AUDITED_RUN_ID_LENGTH = 16
_PROBLEMS: dict[Problem, str] = {
    "no scope": "A tool with per='scope' was called outside any scope()",
    "unknown agent": "A sandbox tool cannot tell which agent called it",
}
_POLICY_LOST = (
    "the policy of this conversation is no longer known. "
    "The application must pass `policy` to scope() again, or close() the scope."
)
_INPUTS_LOST = (
    "Files that were given only in earlier turns are no longer in /inputs. "
    "Ask for them again if you need them."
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

    async def perform(self, work: Callable[[Session], Awaitable[T]]) -> T:
        """On the core, do something in the caller's sandbox."""
        async with self._borrow() as lease:
            return await work(lease.session)

    async def call(self, work: Callable[[Session], Awaitable[Result]]) -> Result:
        """Like `perform`, for work that gives a Result, which the enclosing scopes then list."""
        async with self._borrow() as lease:
            result = await work(lease.session)
            changes: dict[str, object] = {"scope": self.path}
            if lease.notices:
                changes["notes"] = [*result.notes, *lease.notices]
                lease.notices = []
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

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[Lease]:
        if self._policy_is_lost:
            raise DeniedError(f"Denied: {_POLICY_LOST}")
        key = self._route()
        request = self._lease_request(key)
        async with self.tool.pool._leases.borrow(request) as lease:
            try:
                with lease.session.audit_log.used_by(self.actor, request.config.audit):
                    lease.session.set_outputs_folder(request.config.outputs)
                    await self._update_inputs(lease, request.config.inputs)
                    yield lease
            finally:
                if self._holder_is_gone(key):
                    lease.close_after_use = True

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

    def _lease_request(self, key: SandboxKey) -> LeaseRequest:
        entry = self.entry
        own = self.tool.sandbox
        policy = narrowed(entry.policy if entry else None, own.policy)
        inputs = own.inputs
        outputs = own.outputs
        if entry is not None:
            inputs = inputs | entry.inputs
            # The tool's folder is common to all users, so it never stands in for a lost one.
            if entry.outputs is not None or entry.outputs_are_lost:
                outputs = entry.outputs
        # The tool asks the gate itself, because only the tool can pause for approval.
        config = replace(
            own,
            policy=policy.policy,
            inputs=policy.visible_inputs(inputs),
            outputs=outputs,
            gate=None,
        )
        # A key holds nothing of a secret's value, yet tools whose values differ must not share.
        secrets = own.policy.secrets
        request = LeaseRequest(
            key=(key, secrets),
            config=config,
            policy=without_secret_values(policy),
            loss_key=(key.loss_key(), secrets),
            outlives_groups=not key.is_held_by_scope,
            # To a model, a tool of the same name in a later turn is the same tool.
            lineage=(key.scope, key.kind, key.holder, self.tool.name),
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

    async def _update_inputs(self, lease: Lease, inputs: NamedInputs) -> None:
        """The host's files are examined once for each entry of a scope, and once for each run."""
        entry = self.entry
        entry_id = entry.id if entry else None
        invocation_id = self.caller.run.invocation_id if self.caller.run else None
        revision = (entry_id, invocation_id)
        if lease.inputs.is_current(inputs, revision):
            return
        given_in = entry.given_in if entry else {}
        current_turns = {outer.id for outer in entry.outwards()} if entry else set()
        await lease.inputs.update(inputs, revision, given_in, current_turns)
        lease.notices = self._notices(lease.inputs)

    def _notices(self, inputs: InputSync) -> list[str]:
        notices = []
        if inputs.missing:
            names = ", ".join(inputs.missing)
            notices.append(f"These inputs were deleted, and are not in /inputs: {names}.")
        if inputs.outdated:
            names = ", ".join(inputs.outdated)
            notices.append(f"/inputs has older versions of these deleted inputs: {names}.")
        if self.entry is not None and self.entry.inputs_are_lost:
            notices.append(_INPUTS_LOST)
            for entry in self.entry.outwards():
                scope_memory.mark_input_loss_reported(entry.path)
        if self.entry is not None and self.entry.outputs_are_lost:
            notices.append(_OUTPUTS_LOST)
        return notices

    def _holder_is_gone(self, key: SandboxKey) -> bool:
        """The run or the scope may have ended while the call was waiting or running."""
        if key.kind == "call":
            return True
        if key.kind == "run" and self.caller.run is not None and self.caller.run.has_ended:
            return True
        return self.entry is not None and self.entry.has_ended()


def _actor(keys: tuple[str, ...], caller: Caller) -> Actor:
    run_ids: tuple[str | None, ...] = (None,) * len(caller.path)
    if caller.run_ids:
        run_ids = tuple(run_id[:_AUDITED_RUN_ID_LENGTH] for run_id in caller.run_ids)
    return Actor(keys + caller.path, (None,) * len(keys) + run_ids)

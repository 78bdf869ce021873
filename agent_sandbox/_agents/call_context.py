"""The way from a caller to its sandbox: gather the facts, route, and borrow from the pool."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from agent_sandbox._agents import call_inputs, holders, inheritance, own_sandboxes, parents
from agent_sandbox._agents.additions import Additions, pass_to_all
from agent_sandbox._agents.lease_requests import access_for, lease_request, store_of
from agent_sandbox._agents.loans import Loan
from agent_sandbox._agents.narrowing import (
    LIMITS_ON_TOOLS,
    EffectivePolicy,
    narrowed,
    restricted,
)
from agent_sandbox._agents.routing import (
    SandboxKey,
    is_keyed,
)
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.scope import ScopeEntry, current_entry
from agent_sandbox._agents.timeline import Access
from agent_sandbox._agents.timelines import timeline_of
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor
from agent_sandbox._bridge import run
from agent_sandbox._client.capture import OnOutput
from agent_sandbox._errors import DeniedError, InvalidArgumentError
from agent_sandbox._gate import READ, Allow, Decision, Deny, GateRequest
from agent_sandbox._pool.lease import Lease
from agent_sandbox._pool.request import LeaseRequest
from agent_sandbox._result import OutputChunk, Result
from agent_sandbox._sandbox.execution import start_and_set_up
from agent_sandbox._sandbox.gatekeeper import Gatekeeper
from agent_sandbox._sandbox.provisions import Provisions
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.states import State
from agent_sandbox._store.store import Store

if TYPE_CHECKING:
    from agent_sandbox._agents.stored_scopes import Settings

T = TypeVar("T")

_AUDITED_RUN_ID_LENGTH = 16
_POLICY_LOST = (
    "the policy of this conversation is no longer known. "
    "The application must pass `policy` to scope() again, or close() the scope."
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
        self.actor = _actor(self._keys, caller)
        self.lease: Lease | None = None
        """That of its latest use of a sandbox."""
        self._is_top = caller.run is None or caller.run.is_top
        self._given_sandbox = (self.entry.own_sandbox if self.entry else None) or tool.own_sandbox
        self._scopes = {entry.scope for entry in self.entry.outwards()} if self.entry else set()
        additions = tool.additions.then(self.entry.additions) if self.entry else tool.additions
        configs = [tool.sandbox]
        if self._given_sandbox is not None and self._is_top:
            configs.append(self._given_sandbox._session.config)
            additions = Additions.of(configs[-1]).then(additions)
        self._on_output = additions.on_output
        gates = tuple(config.gate for config in configs if config.gate is not None)
        self.provisions = Provisions(
            tool.sandbox.policy, additions.env, additions.setup, additions.tools, gates
        )
        """Its policy is the one in force only once the sandbox has been borrowed."""

    @property
    def on_output(self) -> OnOutput | None:
        # Whoever resumes a paused program may listen, though its first caller did not.
        return self._pass_on if self._on_output or self.provisions.ask else None

    def stream_to(self, callback: OnOutput) -> None:
        """Pass the output to a framework's own channel too, in the caller's context."""
        self._on_output += (callback,)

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
        if self.tool.sandbox.gate is None or request.kind == READ:
            return Allow()
        return await self._gatekeeper.decide(request)

    async def enforce(self, request: GateRequest, decision: Decision) -> str | None:
        """Record the final decision. Returns why the request is refused, or None."""
        if self._policy_is_lost:
            decision = Deny(_POLICY_LOST)
        elif isinstance(decision, Allow) and (
            self.tool.sandbox.gate is None or request.kind == READ
        ):
            return None
        return await self._gatekeeper.enforce(request, decision)

    async def perform(
        self, work: Callable[[Session], Awaitable[T]], change: str | None = None
    ) -> T:
        """On the core, do something in the caller's sandbox. `change` describes what it changes."""
        return await self._use(self._route(), lambda loan: work(loan.session), change)

    async def call(self, work: Callable[[Session], Awaitable[Result]], code: str) -> Result:
        """Like `perform`, for work that gives a Result, which the enclosing scopes then list."""

        async def work_and_send_back(loan: Loan) -> Result:
            result = await work(loan.session)
            await inheritance.send_outputs_back(loan.session, result)
            return result

        result = await self._use(self._route(), work_and_send_back, code, gives_result=True)
        changes: dict[str, object] = {"scope": self.path}
        if self.lease is not None and self.lease.close_after_use:
            changes["output_path"] = None
        return self.record(result.model_copy(update=changes))

    async def lend(self) -> Sandbox:
        """The caller's sandbox, started, for the application."""
        key = self._route()
        if key.kind == "call":
            raise InvalidArgumentError(
                "A call here would get a temporary sandbox. Ask for the current one from a tool "
                "of a running agent, or inside `with scope():`."
            )
        loan = await self._use(key, _started)
        return self._own_sandbox(key) or Sandbox._with(loan)

    def record(self, result: Result) -> Result:
        for scope in self._scopes:
            scope._record(result)
        return result

    def is_continued_by(self, other: "CallContext") -> bool:
        """Whether a call there may resume a program that began here."""
        return (self.tool.digest, self.path) == (other.tool.digest, other.path)

    def continue_as(self, other: "CallContext") -> None:
        """For a paused program: its tools, its output and its result are now that caller's."""
        own = self.provisions
        limits = {name: getattr(own.policy, name) for name in LIMITS_ON_TOOLS}
        policy = restricted(other._policy(None), limits).policy
        own.policy = own.policy.model_copy(update={name: getattr(policy, name) for name in limits})
        own.tools = other.provisions.tools
        own.gates = other.provisions.gates
        self._scopes = other._scopes
        self._on_output = other._on_output

    def _pass_on(self, chunk: OutputChunk) -> object:
        return pass_to_all(self._on_output, chunk)

    @property
    def _gatekeeper(self) -> Gatekeeper:
        return Gatekeeper(self.tool.sandbox.gate, self.audit_log)

    @property
    def _policy_is_lost(self) -> bool:
        return self.entry is not None and self.entry.policy_is_lost

    @property
    def _store(self) -> Store | None:
        return store_of(self.tool, self.entry)

    @property
    def _keys(self) -> tuple[str, ...]:
        return self.entry.keys if self.entry else ()

    async def _use(
        self,
        key: SandboxKey,
        work: Callable[[Loan], Awaitable[T]],
        summary: str | None = None,
        *,
        gives_result: bool = False,
    ) -> T:
        """Run work in the key's sandbox, once that is in the conversation's state."""
        if self._policy_is_lost:
            raise DeniedError(f"Denied: {_POLICY_LOST}")
        stored = await self._stored_settings()
        policy = self._policy(stored)
        request = lease_request(self.tool, self.caller, self.entry, key, policy, stored)
        access = access_for(
            self.tool, self.caller, key, policy, request.generation, summary, gives_result
        )
        async with self._borrow(key, request, policy) as lease:
            session = lease.session
            timeline = timeline_of(lease, key, self.caller, self._store)
            agent = self.caller.path[-1] if self.caller.path else ""
            leases = self.tool.pool._leases
            loan = Loan(leases, lease, timeline, access, self.provisions, agent, self._keys)
            if summary is None and session.interpreter_lock.is_held_for_caller():
                return await work(loan)
            session.interpreter_lock.refuse_own_tool()
            if (paused := session.interpreter_lock.paused_program) is not None:
                await paused.abandon()
            may_inherit = session.state is State.NEW and session.state_loss.pending is None

            async def prepare() -> None:
                if self.tool.inherits and may_inherit and session.state is State.NEW:
                    await self._inherit(session, access)
                await call_inputs.bring_up_to_date(
                    lease, request.config.inputs, self.entry, access.invocation, policy, stored
                )
                self._note_use(key, loan)

            return await timeline.run(access, prepare, partial(work, loan))

    @asynccontextmanager
    async def _borrow(
        self, key: SandboxKey, request: LeaseRequest, policy: EffectivePolicy
    ) -> AsyncIterator[Lease]:
        leases = self.tool.pool._leases
        own = self._own_sandbox(key)
        outputs = request.config.outputs
        sink = request.config.audit
        if own is None:
            self.provisions.policy = policy.policy
            borrowing = leases.borrow(request)
        else:
            config = own._session.config
            self.provisions.policy = await own_sandboxes.policy_for_call(own._session, policy)
            outputs = outputs or config.outputs
            sink = config.audit or sink
            borrowing = leases.hold(own_sandboxes.lease_of(own._session))
        async with borrowing as lease:
            self.lease = lease
            try:
                with lease.session.audit_log.used_by(self.actor, sink):
                    lease.session.set_outputs_folder(outputs)
                    yield lease
            finally:
                if own is None and holders.holder_is_gone(key, self.caller, self.entry):
                    lease.close_after_use = True

    def _own_sandbox(self, key: SandboxKey) -> Sandbox | None:
        return self._given_sandbox if self._is_top and key.kind != "call" else None

    def _note_use(self, key: SandboxKey, loan: Loan) -> None:
        if self.caller.run is not None:
            parents.note_use(self.caller.run, loan)
        if self._is_top:
            for scope in self._scopes:
                scope._note_use(loan, self._own_sandbox(key))

    async def _inherit(self, session: Session, access: Access) -> None:
        if self.caller.run is None or access.recorded_in(access.history.marks) is not None:
            return
        parent = parents.latest_loan(self.caller)
        name = parents.top_agent_before(self.caller)
        if parent is None and name is not None:
            parent = await self._loan_of_top_agent(name)
        if parent is not None:
            await inheritance.inherit(session, access.policy, self._keys, parent)

    async def _loan_of_top_agent(self, name: str) -> Loan | None:
        """For one that has made no call in this run, and may have an earlier turn's sandbox."""
        thread = self.caller.thread
        context = CallContext(self.tool, Caller(path=(name,), thread=thread), self.entry)
        context._scopes = set()
        key = holders.key_of_top_agent(self.tool, context.caller, self.entry)
        if key.kind == "run" and context._given_sandbox is None:
            return None
        return await context._use(key, _started)

    def _route(self) -> SandboxKey:
        return holders.key_for(self.tool, self.caller, self.entry)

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


async def _started(loan: Loan) -> Loan:
    if not loan.session.interpreter_lock.is_held_for_caller():
        await start_and_set_up(loan.session, loan.provisions)
    return loan


def _actor(keys: tuple[str, ...], caller: Caller) -> Actor:
    run_ids: tuple[str | None, ...] = (None,) * len(caller.path)
    if caller.run_ids:
        run_ids = tuple(run_id[:_AUDITED_RUN_ID_LENGTH] for run_id in caller.run_ids)
    return Actor(keys + caller.path, (None,) * len(keys) + run_ids)

"""One command or transfer of the deepagents backend, which a gate may want a person to approve."""

import hashlib
from collections.abc import Callable, Coroutine, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from agent_sandbox._agents import operations, pauses
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.pauses import Program
from agent_sandbox._agents.replies import Reply
from agent_sandbox._bridge import arun, run
from agent_sandbox._gate import Allow, Decision, GateRequest
from agent_sandbox._result import Result
from agent_sandbox.integrations._langchain.calls import CallSite
from agent_sandbox.integrations._langchain.jobs import Job


@dataclass
class Action:
    """What a person is asked about.

    deepagents makes a file operation of several scripts and transfers, some of them with random
    names. So the person is shown the operation, and their one answer is for all of its parts.

    Attributes:
        key: Names it in every replay. It is set when its first part begins.
    """

    name: str
    arguments: dict[str, object]
    key: Hashable = None


file_operation: ContextVar[Action | None] = ContextVar("agent_sandbox.file_operation", default=None)


@dataclass(frozen=True)
class BackendCall:
    """Use it once.

    Attributes:
        request: Makes what the gate sees, from the caller's path. None if the gate is not asked.
        work: It runs on the core. A Result is returned as a Reply.
        content: What it writes, if anything.
    """

    action: Action
    request: Callable[[tuple[str, ...]], GateRequest] | None
    work: Callable[[CallContext, Decision], Coroutine[Any, Any, Any]]
    content: bytes = b""

    def perform(self, site: CallSite, context: CallContext) -> Any:
        """It returns a failed Reply if an earlier attempt at it was cut short."""
        with site.in_turn(may_ask=_may_ask(site, context)):
            job = self._job(site, context)

            def decide() -> Decision:
                return context.decide(self.request(context.path)) if self.request else Allow()

            def start(decision: Decision) -> object:
                return run(self._start(context, decision, job))

            if job is None:
                site.pause_with_earlier_calls()
                return start(decide())
            return job.carry_out(decide, start, lambda *given: run(_resume(context, *given)))

    async def aperform(self, site: CallSite, context: CallContext) -> Any:
        async with site.ain_turn(may_ask=_may_ask(site, context)):
            job = self._job(site, context)

            async def decide() -> Decision:
                if self.request is None:
                    return Allow()
                return await context.adecide(self.request(context.path))

            async def start(decision: Decision) -> object:
                return await arun(self._start(context, decision, job))

            async def resume(*given: object) -> object:
                return await arun(_resume(context, *given))

            if job is None:
                site.pause_with_earlier_calls()
                return await start(await decide())
            return await job.acarry_out(decide, start, resume)

    def _job(self, site: CallSite, context: CallContext) -> Job | None:
        """None where nobody can be asked."""
        operation = file_operation.get()
        # The output of a file operation's script is not for people.
        site.connect(context, self.action.name, streams=operation is None)
        if not _may_ask(site, context):
            return None
        approvals = site.approvals()
        if not approvals.can_pause:
            return None
        digest = hashlib.sha256(self.content).hexdigest()

        def key_of(action: Action, *more: str) -> Hashable:
            call = (site.call_id, action.name, ascii(action.arguments), *more)
            return approvals.key_of(call, attempt=approvals.attempt)

        self.action.key = key_of(self.action, digest)
        shown = operation or self.action
        shown.key = shown.key or key_of(shown)
        payload = {"tool_call_id": site.call_id, "name": shown.name, "args": shown.arguments}
        return Job(site, approvals, self.action.key, shown.key, dict(payload))

    async def _start(self, context: CallContext, decision: Decision, job: Job | None) -> object:
        work = self.work(context, decision)
        if job is not None and context.provisions.tools and self.action.name == "execute":
            return _presented(await Program(context).start(work))
        return _presented(await work)


def _may_ask(site: CallSite, context: CallContext) -> bool:
    """Outside a tool the caller may be deepagents' middleware, which would catch an interrupt."""
    provisions = context.provisions
    return site.tool_name is not None and bool(provisions.gates or provisions.tools)


async def _resume(
    context: CallContext, token: object, answer: object, calls_made: object
) -> object:
    return _presented(await pauses.resume(context, token, answer, calls_made))


def _presented(outcome: object) -> object:
    if not isinstance(outcome, Result):
        return outcome
    return Reply(outcome.text + operations.format_notices(outcome), outcome)

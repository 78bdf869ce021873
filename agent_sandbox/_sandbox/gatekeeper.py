"""The one place that asks the application's gate, and records what came of it."""

import logging

from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import request_fields
from agent_sandbox._bridge import call_on_caller
from agent_sandbox._errors import DeniedError
from agent_sandbox._gate import Allow, Approved, Ask, Decision, Deny, Gate, GateRequest, Rejected

logger = logging.getLogger("agent_sandbox")


class Gatekeeper:
    """Works on any event loop.

    A tool calls `decide`, lets a person answer an `Ask`, and passes the answer to `enforce`.
    """

    def __init__(self, gate: Gate | None, audit_log: AuditLog) -> None:
        self._gate = gate
        self._audit_log = audit_log

    async def decide(self, request: GateRequest) -> Decision:
        """Ask the gate, on the caller's thread or loop."""
        if self._gate is None:
            return Allow()
        decision = await _ask(self._gate, request)
        self._audit_log.note_caller()
        await self._audit_log.record_decision(request, decision)
        return decision

    async def enforce(self, request: GateRequest, decision: Decision) -> str | None:
        """Record the final decision. Returns what the model reads of a refusal, or None."""
        if isinstance(decision, Approved | Rejected):
            approved = isinstance(decision, Approved)
            await self._audit_log.record("approval", approved=approved, **request_fields(request))
        if isinstance(decision, Allow):
            return None
        refusal = _describe(decision)
        await self._audit_log.record("denial", reason=refusal, **request_fields(request))
        return refusal

    async def refusal(self, request: GateRequest) -> str | None:
        """Both steps, where there is no person to ask."""
        if self._gate is None:
            return None
        return await self.enforce(request, await self.decide(request))

    async def require(self, request: GateRequest) -> None:
        """Like `refusal`, for an operation that returns no Result."""
        refusal = await self.refusal(request)
        if refusal is not None:
            raise DeniedError(refusal)


async def _ask(gate: Gate, request: GateRequest) -> Decision:
    """A gate that raises, or answers anything but a decision, denies."""
    try:
        decision: object = await call_on_caller(gate, request)
    except Exception as error:
        logger.exception("The gate raised, so the operation is denied.")
        return Deny(f"the gate raised {type(error).__name__}")
    if isinstance(decision, Decision):
        return decision
    return Deny(f"the gate returned {type(decision).__name__}, not Allow(), Deny() or Ask()")


def _describe(decision: Deny | Ask) -> str:
    if isinstance(decision, Deny):
        summary = "Denied"
    else:
        summary = "It needs approval, and there is nobody to ask"
    return f"{summary}: {decision.reason}" if decision.reason else f"{summary}."

"""The checkpoint that an application may put before each operation that a model can cause."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

logger = logging.getLogger("agent_sandbox")


@dataclass(frozen=True)
class GateRequest:
    """An operation that is about to happen."""

    kind: str
    code: str | None = None
    language: str | None = None
    path: str | None = None
    stdin: str | bytes | None = None
    env: Mapping[str, str] | None = None
    scope: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allow:
    """Let the operation happen."""


@dataclass(frozen=True)
class Deny:
    """Refuse the operation. The model reads the reason."""

    reason: str = ""


@dataclass(frozen=True)
class Ask:
    """Pause for a person's approval. With nobody to ask, this is a denial."""

    reason: str = ""


Decision = Allow | Deny | Ask
Gate = Callable[[GateRequest], Decision | Awaitable[Decision]]


async def decide(gate: Gate, request: GateRequest) -> Decision:
    """Ask the gate. One that raises, or answers anything but a decision, denies."""
    try:
        decision: object = gate(request)
        if inspect.isawaitable(decision):
            decision = await decision
    except Exception as error:
        logger.exception("The gate raised, so the operation is denied.")
        return Deny(f"the gate raised {type(error).__name__}")
    if isinstance(decision, Decision):
        return decision
    return Deny(f"the gate returned {type(decision).__name__}, not Allow(), Deny() or Ask()")


def refusal_of(decision: Deny | Ask) -> str:
    """What a model reads of a decision that stopped its operation."""
    why = (
        "Denied" if isinstance(decision, Deny) else "It needs approval, and there is nobody to ask"
    )
    return f"{why}: {decision.reason}" if decision.reason else f"{why}."

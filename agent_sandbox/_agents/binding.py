"""What every tool and backend shares: its arguments, and the way from a caller to a sandbox."""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypedDict, TypeVar, get_args

from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.scope import Terms, Turn, current_turn
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor, request_fields
from agent_sandbox._audit.sinks import Audit
from agent_sandbox._bridge import call_on_caller, run
from agent_sandbox._config.arguments import SandboxConfig, StrPath, of_type
from agent_sandbox._config.inputs import Inputs
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import Allow, Decision, Deny, Gate, GateRequest, decide, refusal_of
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._pool.claim import Claim, Key
from agent_sandbox._pool.narrowing import narrowed
from agent_sandbox._pool.pool import Pool, default_pool
from agent_sandbox._result import Result
from agent_sandbox._sandbox.session import Session

logger = logging.getLogger("agent_sandbox")

T = TypeVar("T")
Per = Literal["agent", "call", "scope"]
_NO_TERMS = Terms()


class Approved(Allow):
    """A person's yes to an `Ask`."""


class Rejected(Deny):
    """A person's no."""


class SandboxOptions(TypedDict, total=False):
    """The keywords that every integration passes on to a Binding."""

    image: Image | None
    backend: str
    inputs: Inputs | None
    outputs: StrPath | None
    gate: Gate | None
    audit: Audit | None
    pool: Pool | None
    per: Per


class Binding:
    def __init__(
        self,
        policy: Policy | None,
        name: str,
        *,
        pool: Pool | None = None,
        per: Per = "agent",
        **arguments: Any,
    ) -> None:
        if unknown := arguments.keys() - SandboxOptions.__optional_keys__:
            raise TypeError(f"There is no option {min(unknown)!r}. docs/tools.md lists them.")
        settings = SandboxConfig.of(policy, **arguments)
        if per not in get_args(Per):
            raise InvalidArgumentError(f"per must be 'agent', 'call' or 'scope', not {per!r}.")
        self.settings, self.per, self.name = settings, per, name
        self.pool = None if pool is None else of_type("pool", pool, Pool)
        # By value, so that a tool which is made anew for each turn finds the conversation again.
        inputs = frozenset(
            (name, hashlib.sha256(source).digest() if isinstance(source, bytes) else source)
            for name, source in settings.inputs.items()
        )
        self._recipe = (settings.policy, settings.image, settings.backend, inputs, settings.outputs)

    def __deepcopy__(self, _: object) -> "Binding":
        return self  # frameworks copy agents with their tools, and a pool cannot be copied

    def visit(self, caller: Caller, turn: Turn | None = None) -> "Visit":
        """`turn` stands in for the current scope on a thread that did not inherit the context."""
        turn = current_turn() or turn
        keys = turn.path if turn else ()
        runs: Sequence[str | None] = [run_id[:16] for run_id in caller.run_ids] or [None] * len(
            caller.path
        )
        actor = Actor((*keys, *caller.path), (*(None for _ in keys), *runs))
        return Visit(self, caller, turn, actor)

    def claim(self, caller: Caller, turn: Turn | None) -> Claim:
        terms = turn.terms if turn else _NO_TERMS
        limits = narrowed(turn.limits if turn else None, self.settings.policy)
        settings = replace(
            self.settings,
            policy=limits.policy,
            inputs=limits.visible(self.settings.inputs | terms.inputs),
            outputs=terms.outputs or self.settings.outputs,
            gate=None,  # the tool asks it, since only the tool can pause for approval
        )
        holder, owner = self._holder(caller, turn)
        for outer in turn.outwards() if turn else ():
            outer.used = True
        key = Key(turn.id if turn else (), holder or object(), self._recipe)
        claim = Claim(key, limits, settings, terms.versions, owner.id if owner else None, self.name)
        claim.turn = turn or caller.run
        claim.is_over = lambda: (
            holder is None or bool(owner and owner.ended) or bool(turn and turn.is_closed())
        )
        if turn and holder in (("scope", turn.id), ("application", turn.id)):
            claim.can_come_back = lambda: not turn.is_closed()
        if caller.run is not None:
            claim.is_working = caller.run.is_working
            claim.loss, caller.run.loss = caller.run.loss, None
        return claim

    def _holder(self, caller: Caller, turn: Turn | None) -> tuple[Hashable, Run | None]:
        """Whose sandbox it is, or None for this call's alone; and the run that it ends with."""
        if self.per == "call" or (turn and turn.is_closed()):
            return None, None
        if self.per == "scope":
            if turn is None:
                _warn_once("A tool with per='scope' was called outside any scope()")
            return turn and ("scope", turn.id), None
        if caller.unknown:
            _warn_once("A sandbox tool cannot tell which agent called it")
            return None, None
        if (run := caller.run) is None:
            return turn and ("application", turn.id), None
        if run.ended:
            return None, None
        name = caller.path[-1]
        if run.is_top and name not in run.agents:
            if turn and turn.scope.key is not None:
                if _has_the_floor(run, name, turn):
                    return ("conversation", name), None
            elif caller.thread is not None:
                return ("thread", caller.thread, name), None
        run.agents.add(name)
        return ("run", run.id, name), run


def _has_the_floor(run: Run, name: str, turn: Turn) -> bool:
    """Of runs of one agent that overlap within a turn, only the first is the conversation's."""
    first = turn.top_runs.setdefault(name, run)
    if first is not run and isinstance(first, Run) and first.is_working():
        return False
    turn.top_runs[name] = run
    return True


@cache
def _warn_once(problem: str) -> None:
    logger.warning(
        "%s, so each such call gets a fresh sandbox. To keep state, make the tool with "
        "per='scope' and run the agent inside `with scope():`.",
        problem,
    )


@dataclass(frozen=True)
class Visit:
    """One caller at one binding, with the scope as it was where the call was made."""

    binding: Binding
    caller: Caller
    turn: Turn | None
    actor: Actor

    @property
    def path(self) -> tuple[str, ...]:
        return self.actor.scope

    @property
    def audit_log(self) -> AuditLog:
        """For what happens before a sandbox is chosen."""
        return AuditLog(None, self.binding.settings.audit, self.actor)

    @property
    def pool(self) -> Pool:
        return self.binding.pool or default_pool()

    def decide(self, request: GateRequest) -> Decision:
        gate = self.binding.settings.gate
        return Allow() if gate is None else run(self.decide_from_core(request))

    async def decide_from_core(self, request: GateRequest) -> Decision:
        if (gate := self.binding.settings.gate) is None:
            return Allow()
        return await self._ask(lambda asked: call_on_caller(gate, asked), request)

    async def adecide(self, request: GateRequest) -> Decision:
        gate = self.binding.settings.gate
        return Allow() if gate is None else await self._ask(gate, request)

    async def refusal(self, request: GateRequest, decision: Decision) -> str | None:
        """Why the last word on a request stops it, or None."""
        if isinstance(decision, Approved | Rejected):
            approved = isinstance(decision, Approved)
            await self.audit_log.record("approval", approved=approved, **request_fields(request))
        if isinstance(decision, Allow):
            return None
        await self.audit_log.record(
            "denial", reason=refusal_of(decision), **request_fields(request)
        )
        return refusal_of(decision)

    async def perform(self, work: Callable[[Session], Awaitable[T]]) -> T:
        """On the core, do something in the caller's sandbox."""
        return await self._perform(self.binding.claim(self.caller, self.turn), work)

    async def call(self, work: Callable[[Session], Awaitable[Result]]) -> Result:
        """Like `perform`, for work that gives a Result, which the scopes above then list."""
        result = await self._perform(claim := self.binding.claim(self.caller, self.turn), work)
        kept = None if claim.is_over() else result.output_path
        return self.record(result.model_copy(update={"scope": self.path, "output_path": kept}))

    def record(self, result: Result) -> Result:
        for scope in {turn.scope for turn in self.turn.outwards()} if self.turn else ():
            scope._record(result)
        return result

    async def _ask(self, gate: Gate, request: GateRequest) -> Decision:
        await self.audit_log.record_decision(request, decision := await decide(gate, request))
        return decision

    async def _perform(self, claim: Claim, work: Callable[[Session], Awaitable[T]]) -> T:
        async with self.pool._leases.use(claim, self.actor) as session:
            return await work(session)

"""A model's call of one of the tools, and what each of those tools must provide."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from agent_sandbox._agents import pauses
from agent_sandbox._agents.approvals import Edited
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.operations import call_if_allowed
from agent_sandbox._agents.pauses import Paused, Program
from agent_sandbox._agents.replies import Presenter, Reply
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.scope import ScopeEntry
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import arun, run
from agent_sandbox._gate import Approved, Decision, Deny, GateRequest, Rejected
from agent_sandbox._result import Result
from agent_sandbox._sandbox.session import Session


class Tool(ABC):
    """A tool without any framework.

    Attributes:
        description: The text where there is no scope.
    """

    name: str
    description: str
    config: ToolConfig
    presenter: Presenter
    wants_images: bool

    @property
    def has_gate(self) -> bool:
        return self.config.sandbox.gate is not None

    def describe(self) -> str:
        """The text for a model that is about to be called."""
        return self.description

    @abstractmethod
    def schema(self) -> type[BaseModel]: ...

    def parse(
        self, arguments: object, caller: Caller, fallback_entry: ScopeEntry | None = None
    ) -> "Call | Reply":
        """The call that the arguments ask for, or the reply that says what is wrong with them."""
        return self.parse_in(CallContext(self.config, caller, fallback_entry), arguments)

    @abstractmethod
    def parse_in(self, context: CallContext, arguments: object) -> "Call | Reply": ...

    @abstractmethod
    async def run(self, call: "Call", session: Session) -> Result:
        """On the core."""

    def present(self, call: "Call", result: Result, images: bool) -> Reply:
        return self.presenter.present(result, images=images)

    async def apresent(self, call: "Call", result: Result, images: bool) -> Reply:
        return await self.presenter.apresent(result, images=images)


@dataclass(frozen=True)
class Call:
    """A model's call, parsed. The gate sees `request` and a person `arguments`, and that is run."""

    tool: Tool
    context: CallContext
    request: GateRequest
    arguments: Mapping[str, Any]
    notes: tuple[str, ...] = ()

    @property
    def identity(self) -> tuple[str | None, str | None]:
        """Equal for two calls that do the same. Stored approvals are bound to it."""
        if self.request.kind == "code":
            return self.request.code, self.request.language
        return json.dumps(self.arguments, sort_keys=True), self.tool.name

    @property
    def text(self) -> str:
        """What a person reads of it."""
        if self.request.code is not None:
            return self.request.code
        lines = [f"{name}: {value}" for name, value in self.arguments.items()]
        return "\n".join([self.tool.name, *lines])

    def decide(self) -> Decision:
        return self.context.decide(self.request)

    async def adecide(self) -> Decision:
        return await self.context.adecide(self.request)

    def finish(self, decision: Decision, *, images: bool = True) -> Reply:
        """Run the code, or a person's edit of it, if the decision allows that. Make the reply."""
        result = run(self._carry_out(decision))
        return self.tool.present(self, result, images)

    async def afinish(self, decision: Decision, *, images: bool = True) -> Reply:
        result = await arun(self._carry_out(decision))
        return await self.tool.apresent(self, result, images)

    def start(self, decision: Decision, *, images: bool = True) -> Reply | Paused:
        """Like `finish`, for a caller that can ask a person about the code's calls of tools."""
        return self._present(run(self._start(decision)), images)

    async def astart(self, decision: Decision, *, images: bool = True) -> Reply | Paused:
        return await self._apresent(await arun(self._start(decision)), images)

    def resume(
        self, token: object, answer: object, calls_made: object, *, images: bool = True
    ) -> Reply | Paused:
        """Go on with the program that an earlier attempt at this call left paused.

        It never starts the code again. If the program is gone, the reply has `calls_made`.
        """
        return self._present(run(pauses.resume(self.context, token, answer, calls_made)), images)

    async def aresume(
        self, token: object, answer: object, calls_made: object, *, images: bool = True
    ) -> Reply | Paused:
        outcome = await arun(pauses.resume(self.context, token, answer, calls_made))
        return await self._apresent(outcome, images)

    def _present(self, outcome: Result | Paused, images: bool) -> Reply | Paused:
        if isinstance(outcome, Paused):
            return outcome
        return self.tool.present(self, outcome, images)

    async def _apresent(self, outcome: Result | Paused, images: bool) -> Reply | Paused:
        if isinstance(outcome, Paused):
            return outcome
        return await self.tool.apresent(self, outcome, images)

    async def _start(self, decision: Decision) -> Result | Paused:
        if not self.context.provisions.tools:
            return await self._carry_out(decision)
        return await Program(self.context).start(self._carry_out(decision))

    async def _carry_out(self, decision: Decision) -> Result:
        if not isinstance(decision, Edited):
            return await call_if_allowed(self.context, self.request, decision, self._run)
        edited = self._apply(decision)
        if isinstance(edited, Rejected):
            return await self._carry_out(edited)
        # This records that the code which was shown has not been approved.
        await self.context.enforce(self.request, decision)
        verdict = await edited.adecide()
        # The person who wrote the code need not be asked about it.
        return await edited._carry_out(verdict if isinstance(verdict, Deny) else Approved())

    def _apply(self, edit: Edited) -> "Call | Rejected":
        if edit.tool not in (None, self.tool.name):
            return Rejected("a person edited it into a call of another tool")
        edited = self.tool.parse_in(self.context, {**self.arguments, **edit.arguments})
        if isinstance(edited, Reply):
            return Rejected(f"a person's edit of it is invalid: {edited.text}")
        note = f"A person edited your code. This ran in its place:\n{edited.text}"
        return replace(edited, notes=(note,))

    async def _run(self, session: Session) -> Result:
        result = await self.tool.run(self, session)
        result.notes.extend(self.notes)
        return result

"""The code tool without any framework: its options, its schema, and a model's arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack

from pydantic import BaseModel, Field, create_model

from agent_sandbox._agents import pauses
from agent_sandbox._agents.approvals import Edited
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.description import Description
from agent_sandbox._agents.operations import call_if_allowed
from agent_sandbox._agents.options import ToolOptions, with_defaults
from agent_sandbox._agents.pauses import Paused, Program
from agent_sandbox._agents.replies import Presenter, Reply, failure
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.scope import ScopeEntry
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import arun, run
from agent_sandbox._config.arguments import of_type
from agent_sandbox._config.options import reject_unknown
from agent_sandbox._config.source import language_named, plain_code
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import Approved, Decision, Deny, GateRequest, Rejected
from agent_sandbox._policy import Policy
from agent_sandbox._result import Result
from agent_sandbox._sandbox.execution import run_code
from agent_sandbox._sandbox.session import Session

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ARGUMENTS = {"code", "language"}
_EXTRA_ARGUMENTS = "Arguments other than `code` and `language` were ignored."
_MAX_FENCE_DEPTH = 8
# The default is given in words too, because some servers drop a schema's defaults.
_LANGUAGE = "The language that `code` is written in. The default is python."


@dataclass(frozen=True)
class Call:
    """A model's call, parsed. The gate sees `request`, and exactly that is run."""

    tool: "CodeTool"
    context: CallContext
    request: GateRequest
    notes: tuple[str, ...] = ()

    def decide(self) -> Decision:
        return self.context.decide(self.request)

    async def adecide(self) -> Decision:
        return await self.context.adecide(self.request)

    def finish(self, decision: Decision, *, images: bool = True) -> Reply:
        """Run the code, or a person's edit of it, if the decision allows that. Make the reply."""
        result = run(self._carry_out(decision))
        return self.tool.presenter.present(result, images=images)

    async def afinish(self, decision: Decision, *, images: bool = True) -> Reply:
        result = await arun(self._carry_out(decision))
        return await self.tool.presenter.apresent(result, images=images)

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
        return self.tool.presenter.present(outcome, images=images)

    async def _apresent(self, outcome: Result | Paused, images: bool) -> Reply | Paused:
        if isinstance(outcome, Paused):
            return outcome
        return await self.tool.presenter.apresent(outcome, images=images)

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
        arguments = {"language": self.request.language, **edit.arguments}
        edited = self.tool.parse_in(self.context, arguments)
        if isinstance(edited, Reply):
            return Rejected(f"a person's edit of it is invalid: {edited.text}")
        note = f"A person edited your code. This ran in its place:\n{edited.request.code}"
        return replace(edited, notes=(note,))

    async def _run(self, session: Session) -> Result:
        context = self.context
        result = await run_code(
            session,
            self.request.code or "",
            self.request.language or "",
            timeout=context.provisions.policy.timeout,
            on_output=context.on_output,
            provisions=context.provisions,
        )
        if context.caller.run is not None:
            result.notes.extend(self.tool.descriptions.notes_for(context.entry, session))
        result.notes.extend(self.notes)
        return result


class CodeTool:
    def __init__(self, policy: Policy | None = None, **options: Unpack[ToolOptions]) -> None:
        reject_unknown(options, ToolOptions)
        given = with_defaults(options)
        self.name = given["name"]
        if not isinstance(self.name, str) or not _TOOL_NAME.fullmatch(self.name):
            raise InvalidArgumentError(
                f"name must be up to 64 letters, digits, '_' or '-', not {self.name!r}."
            )
        self.config = ToolConfig(self.name, policy, options)
        description = _optional_text("description", given["description"])
        instructions = _optional_text("instructions", given["instructions"])
        self.descriptions = Description(self.config, description, instructions)
        self.description = self.descriptions.outside_scopes
        self.languages = self.config.sandbox.image.languages
        self.has_gate = self.config.sandbox.gate is not None
        self.wants_images = given["images"]
        self.presenter = Presenter(given["max_tokens"], given["model"], given["images"])

    def schema(self) -> type[BaseModel]:
        languages: Any = Literal[self.languages]
        return create_model(
            self.name,
            code=(str, Field(description="The source code to run.")),
            language=(languages, Field(default="python", description=_LANGUAGE)),
        )

    def parse(
        self, arguments: object, caller: Caller, fallback_entry: ScopeEntry | None = None
    ) -> Call | Reply:
        """The call that the arguments ask for, or the reply that says what is wrong with them."""
        return self.parse_in(CallContext(self.config, caller, fallback_entry), arguments)

    def parse_in(self, context: CallContext, arguments: object) -> Call | Reply:
        if not isinstance(arguments, Mapping):
            return self._invalid("The arguments are not an object.", context)
        code = arguments.get("code")
        if not isinstance(code, str):
            problem = "is not a string" if "code" in arguments else "is missing"
            return self._invalid(f"`code` {problem}.", context)
        named = arguments.get("language")
        try:
            language = language_named("python" if named in (None, "") else named, self.languages)
        except InvalidArgumentError:
            return self._invalid("There is no such `language` here.", context)
        # run_code strips fences again, and that must not change what the gate has seen.
        for _ in range(_MAX_FENCE_DEPTH):
            stripped = plain_code(code, language, self.languages)
            if stripped == (code, language):
                request = GateRequest("code", code=code, language=language, scope=context.path)
                notes = (_EXTRA_ARGUMENTS,) if arguments.keys() - _ARGUMENTS else ()
                return Call(self, context, request, notes)
            code, language = stripped
        return self._invalid("`code` is wrapped in too many Markdown fences.", context)

    def _invalid(self, problem: str, context: CallContext) -> Reply:
        choices = " | ".join(map(json.dumps, self.languages))
        text = (
            f'{problem} Call {self.name} with {{"code": "<source code>"}}, '
            f'and optionally "language": {choices}.'
        )
        return failure("InvalidArguments", text, context.path)


def _optional_text(name: str, value: str | None) -> str | None:
    return None if value is None else of_type(name, value, str)

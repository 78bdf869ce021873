"""The code tool without any framework: its options, its schema, and a model's arguments."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from pydantic import BaseModel, Field, create_model

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.calls import Call, Tool
from agent_sandbox._agents.description import Description
from agent_sandbox._agents.options import ToolOptions, with_defaults
from agent_sandbox._agents.replies import Presenter, Reply, failure
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._config.arguments import of_type
from agent_sandbox._config.options import reject_unknown
from agent_sandbox._config.source import language_named, plain_code
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import GateRequest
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


class CodeTool(Tool):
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
        self.wants_images = given["images"]
        self.presenter = Presenter(given["max_tokens"], given["model"], given["images"])

    def describe(self) -> str:
        return self.descriptions.here()

    def schema(self) -> type[BaseModel]:
        languages: Any = Literal[self.languages]
        return create_model(
            self.name,
            code=(str, Field(description="The source code to run.")),
            language=(languages, Field(default="python", description=_LANGUAGE)),
        )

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
                return Call(self, context, request, {"code": code, "language": language}, notes)
            code, language = stripped
        return self._invalid("`code` is wrapped in too many Markdown fences.", context)

    async def run(self, call: Call, session: Session) -> Result:
        context = call.context
        result = await run_code(
            session,
            call.arguments["code"],
            call.arguments["language"],
            timeout=context.provisions.policy.timeout,
            on_output=context.on_output,
            provisions=context.provisions,
        )
        if context.caller.run is not None:
            result.notes.extend(self.descriptions.notes_for(context.entry, session))
        return result

    def _invalid(self, problem: str, context: CallContext) -> Reply:
        choices = " | ".join(map(json.dumps, self.languages))
        text = (
            f'{problem} Call {self.name} with {{"code": "<source code>"}}, '
            f'and optionally "language": {choices}.'
        )
        return failure("InvalidArguments", text, context.path)


def _optional_text(name: str, value: str | None) -> str | None:
    return None if value is None else of_type(name, value, str)

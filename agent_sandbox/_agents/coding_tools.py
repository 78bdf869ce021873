"""The tools that `sandbox_tools` adds to the code tool: commands, jobs and files."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Unpack

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from agent_sandbox._agents import operations, pages
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.calls import Call, Tool
from agent_sandbox._agents.options import ToolOptions
from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._config.arguments import guest_path
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import READ, GateRequest
from agent_sandbox._policy import Policy
from agent_sandbox._result import Result
from agent_sandbox._sandbox.execution import run_builtin
from agent_sandbox._sandbox.session import Session

INVALID = "The arguments are not valid"
# No tokenizer makes tokens this long of ordinary text, so the guest need send no more.
_MAX_CHARACTERS_PER_TOKEN = 8
# A wait takes at most this share of a call's time, so that there is time left to report.
_WAIT_SHARE = 0.8


def _checked_command(text: str) -> str:
    if "\0" in text:
        raise ValueError("it has a NUL character")
    text.encode()
    return text


_Path = Annotated[
    str,
    Field(description="An absolute path, or one relative to /workspace."),
    AfterValidator(guest_path),
]


class _Arguments(BaseModel):
    model_config = ConfigDict(defer_build=True, allow_inf_nan=False)


class _CodingTool(Tool):
    """It shares the code tool's configuration, and with that each agent's sandbox."""

    Arguments: ClassVar[type[_Arguments]]

    def __init__(self, code_tool: CodeTool) -> None:
        self.config = code_tool.config
        self.presenter = code_tool.presenter
        self.wants_images = False

    def schema(self) -> type[BaseModel]:
        return self.Arguments

    def parse_in(self, context: CallContext, arguments: object) -> Call | Reply:
        problem = "they are not an object"
        try:
            if isinstance(arguments, Mapping):
                # Under a strict schema, a model gives null for what it would leave out.
                given = {name: value for name, value in arguments.items() if value is not None}
                checked = self.Arguments.model_validate(given).model_dump()
                return Call(self, context, self._request(checked, context.path), checked)
        except ValidationError as error:
            problem = "; ".join(f"`{each['loc'][0]}`: {each['msg']}" for each in error.errors())
        takes = ", ".join(self.Arguments.model_fields)
        text = f"{INVALID}: {problem}. {self.name} takes {takes}."
        return failure("InvalidArguments", text, context.path)

    async def run(self, call: Call, session: Session) -> Result:
        return await self._builtin(self.name, call.arguments, call, session)

    @abstractmethod
    def _request(self, arguments: dict[str, Any], scope: tuple[str, ...]) -> GateRequest: ...

    async def _builtin(
        self, name: str, arguments: Mapping[str, object], call: Call, session: Session
    ) -> Result:
        return await run_builtin(session, name, arguments, call.request, call.context.provisions)


class _PagedTool(_CodingTool):
    """What does not fit is cut from its end, at a line, and the model is told how to go on."""

    def _request(self, arguments: dict[str, Any], scope: tuple[str, ...]) -> GateRequest:
        return GateRequest(READ, path=arguments["path"], scope=scope)

    async def run(self, call: Call, session: Session) -> Result:
        room = {"max_characters": self.presenter.max_tokens * _MAX_CHARACTERS_PER_TOKEN}
        return await self._builtin(self.name, {**call.arguments, **room}, call, session)

    def present(self, call: Call, result: Result, images: bool) -> Reply:
        return pages.present(
            self.presenter, result, lambda shown, total: self._note(call, shown, total)
        )

    async def apresent(self, call: Call, result: Result, images: bool) -> Reply:
        return await asyncio.to_thread(self.present, call, result, images)

    @abstractmethod
    def _note(self, call: Call, shown: int, total: int) -> str | None: ...


class _RunCommand(_CodingTool):
    name = "run_command"
    description = (
        "Run a command in a fresh bash in the sandbox, in /workspace. Returns its output and exit "
        "code. It has no input. Run a server or a long job in the background."
    )

    class Arguments(_Arguments):
        command: Annotated[str, Field(description="The command."), AfterValidator(_checked_command)]
        timeout: float | None = Field(None, description="Seconds after which it is killed.")
        background: bool = Field(False, description="Start it as a job, and return at once.")

    def _request(self, arguments: dict[str, Any], scope: tuple[str, ...]) -> GateRequest:
        kind = "spawn" if arguments["background"] else "exec"
        return GateRequest(kind, arguments["command"], "bash", scope=scope)

    async def run(self, call: Call, session: Session) -> Result:
        command = call.arguments["command"]
        if call.arguments["background"]:
            return await self._builtin("start_job", {"command": command}, call, session)
        timeout = call.arguments["timeout"]
        return await operations.run_command(call.context, command, timeout, None, session)


class _JobOutput(_CodingTool):
    name = "job_output"
    description = "Return what a background job has printed since you last asked, and its state."

    class Arguments(_Arguments):
        job: int = Field(description="The job's number.")
        wait: float = Field(0, description="The most seconds to wait for it to end.")
        stop: bool = Field(False, description="End the job, after any wait.")

    def _request(self, arguments: dict[str, Any], scope: tuple[str, ...]) -> GateRequest:
        return GateRequest(READ, path=f"/tmp/.jobs/{arguments['job']}", scope=scope)

    async def run(self, call: Call, session: Session) -> Result:
        wait = min(call.arguments["wait"], call.context.provisions.policy.timeout * _WAIT_SHARE)
        return await self._builtin(self.name, {**call.arguments, "wait": wait}, call, session)


class _ReadFile(_PagedTool):
    name = "read_file"
    description = "Read a text file in the sandbox. Each line comes after its number and a tab."

    class Arguments(_Arguments):
        path: _Path
        offset: int = Field(1, ge=0, description="The number of the first line to read.")
        limit: int | None = Field(None, ge=1, description="The most lines to read.")

    def _note(self, call: Call, shown: int, total: int) -> str | None:
        first = max(call.arguments["offset"], 1)
        if first > total:
            return f"The file has {total} lines." if total else "The file is empty."
        if first + shown > total:
            return None
        return f"The file has {total} lines. Go on with offset={first + shown}."


class _WriteFile(_CodingTool):
    name = "write_file"
    description = "Create or replace a text file in the sandbox, and any folders above it."

    class Arguments(_Arguments):
        path: _Path
        content: str = Field(description="All of the file's text.")

    def _request(self, arguments: dict[str, Any], scope: tuple[str, ...]) -> GateRequest:
        return operations.write_request(arguments["path"], scope)


class _EditFile(_CodingTool):
    name = "edit_file"
    description = "Replace an exact piece of text in a file in the sandbox."

    class Arguments(_Arguments):
        path: _Path
        old_text: str = Field(min_length=1, description="The text. It must occur exactly once.")
        new_text: str = Field(description="What takes its place.")
        replace_all: bool = Field(False, description="Replace it wherever it occurs.")

    def _request(self, arguments: dict[str, Any], scope: tuple[str, ...]) -> GateRequest:
        return operations.write_request(arguments["path"], scope)


class _Search(_PagedTool):
    name = "search"
    description = (
        "Find lines in the sandbox's text files, as path:number:line. It skips what git ignores."
    )

    class Arguments(_Arguments):
        pattern: str = Field(description="A regular expression, as Python reads it.")
        path: _Path = "/workspace"
        glob: str | None = Field(None, description="Only files like this, such as *.py.")

    def _note(self, call: Call, shown: int, total: int) -> str | None:
        if not total:
            return "Nothing matches."
        return f"{total - shown} more lines match. Narrow the search." if shown < total else None


def all_tools(policy: Policy | None, **options: Unpack[ToolOptions]) -> list[Tool]:
    code_tool = CodeTool(policy, **options)
    kinds = (_RunCommand, _ReadFile, _WriteFile, _EditFile, _Search, _JobOutput)
    others = [kind(code_tool) for kind in kinds]
    if any(tool.name == code_tool.name for tool in others):
        raise InvalidArgumentError(f"name is for the code tool, and {code_tool.name!r} is taken.")
    return [code_tool, *others]

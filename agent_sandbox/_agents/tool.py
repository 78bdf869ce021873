"""The code tool without any framework: its options, its schema, and a model's arguments."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

from pydantic import BaseModel, Field, create_model

from agent_sandbox._agents.binding import Binding, Per, SandboxOptions, Visit
from agent_sandbox._agents.description import describe
from agent_sandbox._agents.operations import outcome
from agent_sandbox._agents.replies import Presenter, Reply, failure
from agent_sandbox._audit.sinks import Audit
from agent_sandbox._bridge import arun, run
from agent_sandbox._config.arguments import StrPath, of_type
from agent_sandbox._config.inputs import Inputs
from agent_sandbox._config.source import language_named, plain_code
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import Decision, Gate, GateRequest
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._pool.pool import Pool
from agent_sandbox._rendering.counting import Model
from agent_sandbox._result import Result
from agent_sandbox._sandbox.execution import run_code
from agent_sandbox._sandbox.session import Session

P = ParamSpec("P")
T = TypeVar("T")

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ARGUMENTS = {"code", "language"}
# In words too, because some servers drop a schema's defaults.
_LANGUAGE = "The language that `code` is written in. The default is python."


class TextOptions(SandboxOptions, total=False):
    max_tokens: int
    model: Model


@dataclass(frozen=True)
class Call:
    """A model's call, understood. The gate sees `request`, and exactly that is run."""

    visit: Visit
    request: GateRequest
    presenter: Presenter
    has_stray_arguments: bool

    def finish(self, decision: Decision, *, images: bool = True) -> Reply:
        result = run(outcome(self.visit, self.request, decision, self._run))
        return self.presenter.present(result, images=images)

    async def afinish(self, decision: Decision, *, images: bool = True) -> Reply:
        result = await arun(outcome(self.visit, self.request, decision, self._run))
        return await self.presenter.apresent(result, images=images)

    async def _run(self, session: Session) -> Result:
        code, language = self.request.code or "", self.request.language or ""
        result = await run_code(session, code, language, None, None)
        if self.has_stray_arguments:
            result.notes.append("Arguments other than `code` and `language` were ignored.")
        return result


class CodeTool:
    def __init__(
        self,
        policy: Policy | None = None,
        *,
        image: Image | None = None,
        backend: str = "auto",
        inputs: Inputs | None = None,
        outputs: StrPath | None = None,
        gate: Gate | None = None,
        audit: Audit | None = None,
        pool: Pool | None = None,
        per: Per = "agent",
        max_tokens: int = 2000,
        model: Model = None,
        images: bool = True,
        name: str = "run_code",
        description: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise InvalidArgumentError(
                f"name must be up to 64 letters, digits, '_' or '-', not {name!r}."
            )
        self.name = name
        self.binding = Binding(
            policy,
            name,
            image=image,
            backend=backend,
            inputs=inputs,
            outputs=outputs,
            gate=gate,
            audit=audit,
            pool=pool,
            per=per,
        )
        self.description = (
            describe(self.binding)
            if description is None
            else of_type("description", description, str)
        )
        self.languages = self.binding.settings.image.languages
        self.has_gate, self.wants_images = self.binding.settings.gate is not None, images
        self.presenter = Presenter(max_tokens, model, images)

    def schema(self) -> type[BaseModel]:
        languages: Any = Literal[self.languages]
        return create_model(
            self.name,
            code=(str, Field(description="The source code to run.")),
            language=(languages, Field(default="python", description=_LANGUAGE)),
        )

    def read(self, arguments: object, visit: Visit) -> Call | Reply:
        """The call that the arguments ask for, or the reply that says what is wrong with them."""
        if not isinstance(arguments, Mapping):
            return self._misshapen("The arguments are not an object.", visit)
        if not isinstance(code := arguments.get("code"), str):
            problem = "is not a string" if "code" in arguments else "is missing"
            return self._misshapen(f"`code` {problem}.", visit)
        try:
            named = arguments.get("language")
            language = language_named("python" if named in (None, "") else named, self.languages)
        except InvalidArgumentError:
            return self._misshapen("There is no such `language` here.", visit)
        # run_code cleans its code again, which must then change nothing that the gate has seen.
        for _ in range(8):
            if (plain := plain_code(code, language, self.languages)) == (code, language):
                request = GateRequest("code", code=code, language=language, scope=visit.path)
                return Call(visit, request, self.presenter, bool(arguments.keys() - _ARGUMENTS))
            code, language = plain
        return self._misshapen("`code` is wrapped in too many Markdown fences.", visit)

    def _misshapen(self, problem: str, visit: Visit) -> Reply:
        choices = " | ".join(map(json.dumps, self.languages))
        text = (
            f'{problem} Call {self.name} with {{"code": "<source code>"}}, '
            f'and optionally "language": {choices}.'
        )
        return failure("InvalidArguments", text, visit.path)


def made_from(
    kind: Callable[P, CodeTool],
) -> Callable[[Callable[[CodeTool], T]], Callable[P, T]]:
    """Gives each framework's `sandbox_tool` the one signature, for `help()` and type checkers."""

    def decorate(translate: Callable[[CodeTool], T]) -> Callable[P, T]:
        @wraps(translate, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def make(*args: P.args, **kwargs: P.kwargs) -> T:
            return translate(kind(*args, **kwargs))

        returns = inspect.signature(translate).return_annotation
        vars(make)["__signature__"] = inspect.signature(kind).replace(return_annotation=returns)
        return make

    return decorate

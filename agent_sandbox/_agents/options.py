"""The options that tools and the frameworks' slots take, besides those of a sandbox."""

from typing import Annotated, cast, get_args

from agent_sandbox._agents.routing import Per
from agent_sandbox._client.capture import OnOutput
from agent_sandbox._config.options import Option, SandboxOptions
from agent_sandbox._pool.pool import Pool
from agent_sandbox._rendering.counting import Model
from agent_sandbox._sandbox.sandbox import Sandbox


class SlotOptions(SandboxOptions, total=False):
    """The options that every integration takes."""

    pool: Annotated[
        Pool | None, Option(None, "Where the sandboxes come from. By default, `default_pool()`.")
    ]
    per: Annotated[
        Per, Option("agent", 'Whether each "agent", each "call" or each "scope" has a sandbox.')
    ]
    on_output: Annotated[
        OnOutput | None, Option(None, "A function that gets each `OutputChunk` as the code runs.")
    ]
    sandbox: Annotated[
        Sandbox | None,
        Option(None, "Your own sandbox, for the top agent. It stays yours to close."),
    ]
    inherit: Annotated[
        bool, Option(False, "Whether a sub-agent starts from a copy of its parent's sandbox.")
    ]


class TextOptions(SlotOptions, total=False):
    """The options of an integration that renders results for a model."""

    max_tokens: Annotated[int, Option(2000, "The token budget of each reply.")]
    model: Annotated[
        Model, Option(None, "The name of the model to count tokens for, or a function that counts.")
    ]


class ToolOptions(TextOptions, total=False):
    """All of a tool's options."""

    images: Annotated[bool, Option(True, "Whether plots are sent to the model.")]
    name: Annotated[str, Option("run_code", "The name by which the model calls the tool.")]
    description: Annotated[
        str | None, Option(None, "What the model reads of the tool. By default it is generated.")
    ]
    instructions: Annotated[str | None, Option(None, "Text to add to the description.")]


_DEFAULTS = {
    name: get_args(annotated)[1].default for name, annotated in ToolOptions.__annotations__.items()
}


def with_defaults(options: SlotOptions) -> ToolOptions:
    return cast(ToolOptions, {**_DEFAULTS, **options})


def sandbox_options(options: SlotOptions) -> SandboxOptions:
    """Only the options that are passed on to the sandbox."""
    names = SandboxOptions.__annotations__
    return cast(SandboxOptions, {name: value for name, value in options.items() if name in names})

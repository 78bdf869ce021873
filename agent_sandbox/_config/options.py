"""The one list of a sandbox's options. `Sandbox`, the pool, the tools and `load` all take it.

To add an option, declare it here, and give `SandboxConfig` a field for its checked value.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import (
    Annotated,
    Any,
    NamedTuple,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
)

from agent_sandbox._audit.sinks import Audit, Sink
from agent_sandbox._backends.registry import backend_names
from agent_sandbox._config import arguments
from agent_sandbox._config.arguments import StrPath
from agent_sandbox._config.inputs import Inputs, NamedInputs, named_inputs
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import Gate
from agent_sandbox._host_tools.definition import Tools
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._store.store import Store

F = TypeVar("F", bound=Callable[..., Any])


class Option(NamedTuple):
    """An option's default and its line in a docstring. It goes in the option's `Annotated`."""

    default: object
    doc: str


class TemplateOptions(TypedDict, total=False):
    """The options that decide which template a sandbox starts from."""

    image: Annotated[Image | None, Option(None, "What is in the guest. By default, `Image()`.")]
    backend: Annotated[
        str, Option("auto", 'A backend\'s name. "auto" takes the strongest that this host can run.')
    ]


class _FileOptions(TemplateOptions, total=False):
    inputs: Annotated[
        Inputs | None,
        Option(None, "Paths, or a mapping of name to path or bytes, to show under /inputs."),
    ]
    outputs: Annotated[
        StrPath | None, Option(None, "A host folder that receives the files saved under /outputs.")
    ]
    workspace: Annotated[
        StrPath | None, Option(None, "A host folder to copy to /workspace. See `changes`.")
    ]


class _EnvOption(TypedDict, total=False):
    env: Annotated[Mapping[str, str] | None, Option(None, "Environment variables for the code.")]


class _CodeOptions(TypedDict, total=False):
    setup: Annotated[
        str | None, Option(None, "Python source that each new interpreter runs before any call.")
    ]
    tools: Annotated[
        Iterable[object] | None,
        Option(None, "Functions, or a framework's tools, that the code may call on the host."),
    ]


class _OversightOptions(TypedDict, total=False):
    gate: Annotated[
        Gate | None, Option(None, "A function that allows or denies each operation beforehand.")
    ]
    audit: Annotated[
        Audit | None, Option(None, "A file, or a function, that records each event as it happens.")
    ]


class _StoreOption(TypedDict, total=False):
    store: Annotated[
        Store | StrPath | None,
        Option(None, "A `Store` or its location, where checkpoints outlast this process."),
    ]


class SandboxOptions(_FileOptions, _EnvOption, _OversightOptions, _StoreOption, _CodeOptions):
    """All of a sandbox's options. A tool takes them too."""


@dataclass(frozen=True)
class SandboxConfig:
    """A sandbox's policy and options, checked."""

    policy: Policy
    image: Image
    backend: str
    inputs: NamedInputs
    outputs: Path | None
    workspace: Path | None
    env: dict[str, str]
    gate: Gate | None
    audit: Sink | None
    store: Store | None
    setup: tuple[str, ...]
    tools: Tools

    @classmethod
    def of(cls, policy: Policy | None = None, **options: Unpack[SandboxOptions]) -> Self:
        reject_unknown(options, SandboxOptions)
        policy = Policy() if policy is None else arguments.of_type("policy", policy, Policy)
        return cls(
            policy=policy,
            image=_image(options.get("image")),
            backend=_backend(options.get("backend", "auto")),
            inputs=named_inputs(options.get("inputs")),
            outputs=_outputs_folder(options.get("outputs")),
            workspace=_workspace(options.get("workspace")),
            env=arguments.environment(options.get("env"), policy),
            gate=arguments.callback("gate", options.get("gate")),
            audit=_audit_sink(options.get("audit")),
            store=_store(options.get("store")),
            setup=_setup(options.get("setup")),
            tools=_tools(options.get("tools")),
        )


def reject_unknown(options: Mapping[str, object], declared: type) -> None:
    """Raise what Python raises for an unknown keyword, which `**options` would let through."""
    unknown = options.keys() - declared.__annotations__.keys()
    if unknown:
        known = ", ".join(declared.__annotations__)
        raise TypeError(f"There is no option {min(unknown)!r}. The options are: {known}.")


def lists_options(function: F) -> F:
    """Spell out a function's `**options: Unpack[...]` in its signature and in its docstring.

    The docstring marks the place with a line that holds only `**options`.
    """
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    assert get_origin(options.annotation) is Unpack
    (declared,) = get_args(options.annotation)
    doc_lines = []
    for name, annotated in declared.__annotations__.items():
        annotation, option = get_args(annotated)
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(name, kind, default=option.default, annotation=annotation)
        )
        doc_lines.append(f"    {name}: {option.doc}")
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    if function.__doc__ is not None:
        doc = inspect.cleandoc(function.__doc__)
        function.__doc__ = doc.replace("    **options", "\n".join(doc_lines))
    return function


def _image(image: Image | None) -> Image:
    return Image() if image is None else arguments.of_type("image", image, Image)


def _backend(name: str) -> str:
    names = ("auto", *backend_names())
    if name not in names:
        choices = ", ".join(map(repr, names))
        raise InvalidArgumentError(f"There is no backend {name!r}. Choose from {choices}.")
    return name


def _outputs_folder(outputs: StrPath | None) -> Path | None:
    if outputs is None:
        return None
    folder = arguments.host_path("outputs", outputs)
    if folder.exists() and not folder.is_dir():
        raise InvalidArgumentError(f"outputs must be a folder, and {folder} is a file.")
    return folder


def _workspace(workspace: StrPath | None) -> Path | None:
    if workspace is None:
        return None
    if os.name != "posix":
        raise InvalidArgumentError("workspace does not work on Windows. Use WSL, or files.upload.")
    folder = Path(os.path.realpath(arguments.host_path("workspace", workspace)))
    if not os.path.isdir(folder):
        raise InvalidArgumentError(f"workspace must be a folder, and {folder} is not one.")
    return folder


def _store(store: Store | StrPath | None) -> Store | None:
    return store if store is None or isinstance(store, Store) else Store(store)


def _setup(source: str | None) -> tuple[str, ...]:
    return () if source is None else (arguments.of_type("setup", source, str),)


def _tools(given: object) -> Tools:
    if given is None:
        return {}
    # A program without tools does not pay for this import.
    from agent_sandbox._host_tools.collection import host_tools

    return host_tools(given)


def _audit_sink(audit: Audit | None) -> Sink | None:
    if audit is None or callable(audit):
        return audit
    if not isinstance(audit, str | os.PathLike):
        raise InvalidArgumentError(
            f"audit must be a path, or a function that takes an event, not {type(audit).__name__}."
        )
    path = arguments.host_path("audit", audit)
    if os.path.isdir(path):
        raise InvalidArgumentError(f"audit must be a file, and {path} is a folder.")
    return path

"""What a model is told of its sandbox, so that it need not find things out by failing."""

import re
from collections.abc import Callable, Iterable

from agent_sandbox._agents.narrowing import narrowed
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._images.origins import OciFile, OciReference
from agent_sandbox._policy import effective_disk_mb

# LlamaIndex refuses a description of more than 1,024 characters, so its lists shrink to fit.
_MAX_CHARACTERS = 1024
_LIST_WIDTHS = (400, 200, 140, 100, 70, 40, 20, 0)
_HTTP_CLIENT = re.compile(r"(requests|httpx|aiohttp)(?![\w.-])", re.IGNORECASE)


def _languages(tool: ToolConfig, width: int) -> str:
    first, *others = tool.sandbox.image.languages
    return (
        f"Run code in an isolated Linux sandbox: {first} (the default) or {' or '.join(others)}. "
        "Returns what it prints and the value of a final expression."
    )


def _state(tool: ToolConfig, width: int) -> str:
    if tool.per == "call":
        return "Each call starts afresh: no variable or file is kept."
    return "Variables, imports and files are kept between your calls."


def _packages(tool: ToolConfig, width: int) -> str:
    image = tool.sandbox.image
    from_oci = isinstance(image._origin, OciFile | OciReference)
    has_its_own = from_oci or any(name.startswith("python3-") for name in image._apt)
    if image.packages:
        given = "the image's packages" if has_its_own else "its standard library"
        return f"Python has {given} and {_listed(image.packages, width)}."
    if has_its_own:
        return "Python has the packages of the image."
    return "Python has only its standard library."


def _programs(tool: ToolConfig, width: int) -> str:
    image = tool.sandbox.image
    names = [*image._apt, *(program.rpartition("/")[2] for program in image.programs)]
    match image._origin:
        case None:
            return f"Extra programs: {_listed(names, width)}." if names else ""
        case OciReference(text):
            without_digest = text.partition("@")[0]
            short_name = without_digest.rpartition("/")[2]
            system = f"The image is {short_name[:60]}"
        case OciFile():
            system = "The image is a custom one"
        case _:
            system = "The image is Debian"
    return f"{system}, with {_listed(names, width)}." if names else f"{system}."


def _folders(tool: ToolConfig, width: int) -> str:
    inputs = narrowed(None, tool.sandbox.policy).visible_inputs(tool.sandbox.inputs)
    given = f", among them {_listed(inputs, width)}" if inputs else ""
    return (
        f"Work in /workspace. Any files given to you are in /inputs (read-only){given}. "
        "Save files for the user in /outputs."
    )


def _network(tool: ToolConfig, width: int) -> str:
    policy = tool.sandbox.policy
    hosts = _listed(policy.network, width)
    if not hosts:
        return "There is no network."
    # Models reach for `requests` unless they are told of something else.
    has_client = any(map(_HTTP_CLIENT.match, tool.sandbox.image.packages))
    advice = "" if has_client else " For HTTP, use urllib."
    return f"The network reaches only: {hosts}.{advice}"


def _secrets(tool: ToolConfig, width: int) -> str:
    secrets = tool.sandbox.policy.secrets.items()
    uses = _listed((f"{name} ({s.header}, {s.hosts[0]})" for name, s in secrets), width)
    if not uses:
        return ""
    return f"Keys are in environment variables; send each in its header: {uses}."


def _installs(tool: ToolConfig, width: int) -> str:
    allowed = tool.sandbox.policy.allow_install
    if "*" in allowed:
        return "`pip install` works."
    names = _listed(allowed, width)
    return f"`pip install` works only for {names}." if names else "Packages cannot be installed."


def _allowed_programs(tool: ToolConfig, width: int) -> str:
    allowed = tool.sandbox.policy.allow_programs
    if allowed is None:
        return ""
    if not allowed:
        return "No program can start."
    return f"The only programs are {_listed(allowed, width)}."


def _limits(tool: ToolConfig, width: int) -> str:
    policy = tool.sandbox.policy
    return (
        f"Limits: {policy.timeout:g} s a call, {policy.memory_mb} MiB of memory, "
        f"{effective_disk_mb(policy)} MiB of files."
    )


_SENTENCES: tuple[Callable[[ToolConfig, int], str], ...] = (
    _languages,
    _state,
    _packages,
    _programs,
    _allowed_programs,
    _folders,
    _network,
    _secrets,
    _installs,
    _limits,
)


def describe(tool: ToolConfig) -> str:
    for width in _LIST_WIDTHS:
        sentences = [sentence(tool, width) for sentence in _SENTENCES]
        text = " ".join(filter(None, sentences))
        if len(text) <= _MAX_CHARACTERS:
            break
    return text


def _listed(names: Iterable[str], width: int) -> str:
    """As many names as fit in `width` characters, and a count of the others."""
    every = list(names)
    shown: list[str] = []
    for name in every:
        if len(", ".join([*shown, name])) <= width:
            shown.append(name)
    more = len(every) - len(shown)
    if more:
        shown.append(f"{more} more")
    return ", ".join(shown)

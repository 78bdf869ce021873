"""What a model is told of its sandbox, so that it need not find things out by failing."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from agent_sandbox._agents.additions import Additions
from agent_sandbox._agents.narrowing import narrowed
from agent_sandbox._agents.routing import Per
from agent_sandbox._agents.scope import ScopeEntry, current_entry
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._config.inputs import without
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._host_tools.signatures import listing
from agent_sandbox._images.origins import OciFile, OciReference
from agent_sandbox._images.versions import packages_with_versions
from agent_sandbox._policy import installs
from agent_sandbox._policy.network import ANY_PUBLIC_HOST
from agent_sandbox._protocol.messages import Installer
from agent_sandbox._sandbox.provisions import allowed_tools
from agent_sandbox._sandbox.session import Session
from agent_sandbox._templates.selection import disk_mb_on

_INSTALL_COMMANDS: dict[Installer, str] = {
    "pip": "pip install",
    "npm": "npm install",
    "apt": "sudo apt-get update && sudo apt-get install -y",
}
# LlamaIndex refuses a description of more than 1,024 characters, so its lists shrink to fit.
_MAX_CHARACTERS = 1024
_LIST_WIDTHS = (400, 200, 140, 100, 70, 40, 20, 0)
_HTTP_CLIENT = re.compile(r"(requests|httpx|aiohttp)(?![\w.-])", re.IGNORECASE)


@dataclass(frozen=True)
class _Described:
    """A tool as it is inside a scope. `sandbox` has only the inputs and tools that it shows."""

    sandbox: SandboxConfig
    per: Per
    inherits: bool


def _languages(tool: _Described, width: int) -> str:
    first, *others = tool.sandbox.image.languages
    return (
        f"Run code in an isolated Linux sandbox: {first} (the default) or {' or '.join(others)}. "
        "Returns what it prints and the value of a final expression."
    )


def _state(tool: _Described, width: int) -> str:
    if tool.per == "call":
        return "Each call starts afresh: no variable or file is kept."
    kept = "Variables, imports and files are kept between your calls."
    if not tool.inherits:
        return kept
    return f"{kept} A sub-agent starts with a copy of its parent's, and returns only its /outputs."


def _packages(tool: _Described, width: int) -> str:
    image = tool.sandbox.image
    from_oci = isinstance(image._origin, OciFile | OciReference)
    has_its_own = from_oci or any(name.startswith("python3-") for name in image._apt)
    if image.packages:
        given = "the image's packages" if has_its_own else "its standard library"
        return f"Python has {given} and {_listed(packages_with_versions(image), width)}."
    if has_its_own:
        return "Python has the packages of the image."
    return "Python has only its standard library."


def _programs(tool: _Described, width: int) -> str:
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


def _folders(tool: _Described, width: int) -> str:
    inputs = tool.sandbox.inputs
    given = f", among them {_listed(inputs, width)}" if inputs else ""
    project = ", which holds the user's project" if tool.sandbox.workspace else ""
    return (
        f"Work in /workspace{project}. Any files given to you are in /inputs (read-only){given}. "
        "Save files for the user in /outputs."
    )


def _network(tool: _Described, width: int) -> str:
    policy = tool.sandbox.policy
    hosts = _listed(policy.network, width)
    if not hosts:
        return "There is no network."
    # Models reach for `requests` unless they are told of something else.
    has_client = any(map(_HTTP_CLIENT.match, tool.sandbox.image.packages))
    advice = "" if has_client else " For HTTP, use urllib."
    if ANY_PUBLIC_HOST in policy.network:
        return f"The network reaches public hosts, by name.{advice}"
    return f"The network reaches only: {hosts}.{advice}"


def _secrets(tool: _Described, width: int) -> str:
    secrets = tool.sandbox.policy.secrets.items()
    uses = _listed((f"{name} ({s.header}, {s.hosts[0]})" for name, s in secrets), width)
    if not uses:
        return ""
    return f"Keys are in environment variables; send each in its header: {uses}."


def _variables(tool: _Described, width: int) -> str:
    names = _listed(tool.sandbox.env, width)
    return f"These environment variables are set: {names}." if names else ""


def _installs(tool: _Described, width: int) -> str:
    sentences = []
    for installer, command in _INSTALL_COMMANDS.items():
        allowed = installs.entries_for(installer, tool.sandbox.policy.allow_install)
        if "*" in allowed:
            sentences.append(f"`{command}` works.")
        elif allowed:
            sentences.append(f"`{command}` works only for {_listed(allowed, width)}.")
    return " ".join(sentences) or "Packages cannot be installed."


def _root(tool: _Described, width: int) -> str:
    return "`sudo` works." if tool.sandbox.policy.allow_root else ""


def _allowed_programs(tool: _Described, width: int) -> str:
    allowed = tool.sandbox.policy.allow_programs
    if allowed is None:
        return ""
    if not allowed:
        return "No program can start."
    return f"The only programs are {_listed(allowed, width)}."


def _limits(tool: _Described, width: int) -> str:
    policy = tool.sandbox.policy
    return (
        f"Limits: {policy.timeout:g} s a call, {policy.memory_mb} MiB of memory, "
        f"{disk_mb_on(tool.sandbox.backend, policy)} MiB of files."
    )


_SENTENCES: tuple[Callable[[_Described, int], str], ...] = (
    _languages,
    _state,
    _packages,
    _programs,
    _allowed_programs,
    _folders,
    _network,
    _secrets,
    _variables,
    _installs,
    _root,
    _limits,
)


class Description:
    """One tool's description. Inside a scope, it shows what that adds and leaves out what it hides.

    Attributes:
        outside_scopes: The text where there is no scope.
    """

    def __init__(self, tool: ToolConfig, given: str | None, instructions: str | None) -> None:
        self._tool = tool
        self._given = given
        self._instructions = instructions
        self._unscoped = _described(tool, None)
        self._told: WeakKeyDictionary[Session, list[str]] = WeakKeyDictionary()
        self.outside_scopes = self._text(self._unscoped)

    def here(self) -> str:
        """The text for a model that is about to be called."""
        entry = current_entry()
        if entry is None:
            # The packages' versions are known only once the image has been built.
            return self._text(self._unscoped)
        if self not in entry.descriptions:
            entry.descriptions[self] = self._text(_described(self._tool, entry))
        return entry.descriptions[self]

    def notes_for(self, entry: ScopeEntry | None, session: Session) -> list[str]:
        """What a scope changes, once, for a model that was given the text outside scopes."""
        if entry is None or self in entry.descriptions:
            return []
        scoped = _described(self._tool, entry)
        # By now any stored policy has been applied, so the sandbox knows best what is visible.
        hidden = scoped.sandbox.inputs.keys() - session.inputs.versions.keys()
        inputs = without(scoped.sandbox.inputs, hidden)
        scoped = replace(scoped, sandbox=replace(scoped.sandbox, inputs=inputs))
        notes = self._changes(scoped)
        if scoped.sandbox.tools.keys() != self._unscoped.sandbox.tools.keys():
            names = _listed(scoped.sandbox.tools, _LIST_WIDTHS[0]) or "none"
            notes.append(f"The functions that Python can call here (see `help`) are: {names}.")
        if self._told.get(session, []) == notes:
            return []
        self._told[session] = notes
        return [" ".join(notes)] if notes else []

    def _text(self, tool: _Described) -> str:
        sentences = _sentences(tool) if self._given is None else [self._given, *self._changes(tool)]
        parts = [" ".join(sentences), listing(tool.sandbox.tools), self._instructions]
        return "\n\n".join(filter(None, parts))

    def _changes(self, tool: _Described) -> list[str]:
        unscoped = _sentences(self._unscoped)
        return [sentence for sentence in _sentences(tool) if sentence not in unscoped]


def _described(tool: ToolConfig, entry: ScopeEntry | None) -> _Described:
    config = tool.sandbox
    policy = narrowed(entry.policy if entry else None, config.policy)
    inputs = config.inputs
    additions = tool.additions
    own_sandbox = (entry.own_sandbox if entry else None) or tool.own_sandbox
    if own_sandbox is not None:
        config = own_sandbox._session.config
        policy = narrowed(policy, config.policy)
        inputs = config.inputs | inputs
        additions = Additions.of(config).then(additions)
    if entry is not None:
        additions = additions.then(entry.additions)
        inputs = without(inputs, entry.removed) | entry.inputs
        if _may_have_unknown_policy(tool, entry):
            inputs = entry.given.inputs
    shown = replace(
        config,
        policy=policy.policy,
        inputs=policy.visible_inputs(inputs),
        env=additions.env,
        tools=allowed_tools(additions.tools, policy.policy),
    )
    return _Described(shown, tool.per, tool.inherits)


def _may_have_unknown_policy(tool: ToolConfig, entry: ScopeEntry) -> bool:
    """An earlier turn on another worker may have stored a policy, which only a call reads."""
    has_store = entry.store is not None or tool.sandbox.store is not None
    keyed = [outer for outer in entry.outwards() if outer.scope.key is not None]
    return entry.policy_is_lost or (has_store and not all(e.given_policies for e in keyed))


def _sentences(tool: _Described) -> list[str]:
    for width in _LIST_WIDTHS:
        sentences = list(filter(None, (sentence(tool, width) for sentence in _SENTENCES)))
        if len(" ".join(sentences)) <= _MAX_CHARACTERS:
            break
    return sentences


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

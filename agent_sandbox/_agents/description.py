"""What a model is told of its sandbox, so that it need not find things out by failing."""

import re
from collections.abc import Callable, Iterable

from agent_sandbox._agents.binding import Binding
from agent_sandbox._images.origins import OciFile, OciReference
from agent_sandbox._policy import effective_disk_mb
from agent_sandbox._pool.narrowing import narrowed

# LlamaIndex refuses a description of more than 1,024 characters, so its lists shrink to fit.
_LONGEST = 1024
_ROOM_FOR_EACH_LIST = (400, 200, 140, 100, 70, 40, 20, 0)
_HTTP_CLIENT = re.compile(r"(requests|httpx|aiohttp)(?![\w.-])", re.IGNORECASE)


def _languages(binding: Binding, room: int) -> str:
    first, *others = binding.settings.image.languages
    return (
        f"Run code in an isolated Linux sandbox: {first} (the default) or {' or '.join(others)}. "
        "Returns what it prints and the value of a final expression."
    )


def _state(binding: Binding, room: int) -> str:
    if binding.per == "call":
        return "Each call starts afresh: no variable or file is kept."
    return "Variables, imports and files are kept between your calls."


def _packages(binding: Binding, room: int) -> str:
    image = binding.settings.image
    from_oci = isinstance(image._origin, OciFile | OciReference)
    has_its_own = from_oci or any(name.startswith("python3-") for name in image._apt)
    if image.packages:
        given = "the image's packages" if has_its_own else "its standard library"
        return f"Python has {given} and {_listed(image.packages, room)}."
    return (
        f"Python has {'the packages of the image' if has_its_own else 'only its standard library'}."
    )


def _programs(binding: Binding, room: int) -> str:
    image = binding.settings.image
    names = [*image._apt, *(program.rpartition("/")[2] for program in image.programs)]
    match image._origin:
        case None:
            return f"Extra programs: {_listed(names, room)}." if names else ""
        case OciReference(text):
            system = f"The image is {text.partition('@')[0].rpartition('/')[2][:60]}"
        case OciFile():
            system = "The image is a custom one"
        case _:
            system = "The image is Debian"
    return f"{system}, with {_listed(names, room)}." if names else f"{system}."


def _folders(binding: Binding, room: int) -> str:
    inputs = narrowed(None, binding.settings.policy).visible(binding.settings.inputs)
    given = f", among them {_listed(inputs, room)}" if inputs else ""
    return (
        f"Work in /workspace. Any files given to you are in /inputs (read-only){given}. "
        "Save files for the user in /outputs."
    )


def _network(binding: Binding, room: int) -> str:
    policy = binding.settings.policy
    hosts = _listed(policy.network, room)
    if not hosts:
        return "There is no network."
    # Models reach for `requests` unless they are told of something else.
    has_client = any(map(_HTTP_CLIENT.match, binding.settings.image.packages))
    return f"The network reaches only: {hosts}.{'' if has_client else ' For HTTP, use urllib.'}"


def _secrets(binding: Binding, room: int) -> str:
    secrets = binding.settings.policy.secrets.items()
    uses = _listed((f"{name} ({s.header}, {s.hosts[0]})" for name, s in secrets), room)
    return uses and f"Keys are in environment variables; send each in its header: {uses}."


def _installs(binding: Binding, room: int) -> str:
    if "*" in (allowed := binding.settings.policy.allow_install):
        return "`pip install` works."
    names = _listed(allowed, room)
    return f"`pip install` works only for {names}." if names else "Packages cannot be installed."


def _allowed_programs(binding: Binding, room: int) -> str:
    if (allowed := binding.settings.policy.allow_programs) is None:
        return ""
    return (
        f"The only programs are {_listed(allowed, room)}." if allowed else "No program can start."
    )


def _limits(binding: Binding, room: int) -> str:
    policy = binding.settings.policy
    return (
        f"Limits: {policy.timeout:g} s a call, {policy.memory_mb} MiB of memory, "
        f"{effective_disk_mb(policy)} MiB of files."
    )


_SENTENCES: tuple[Callable[[Binding, int], str], ...] = (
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


def describe(binding: Binding) -> str:
    for room in _ROOM_FOR_EACH_LIST:
        text = " ".join(filter(None, (sentence(binding, room) for sentence in _SENTENCES)))
        if len(text) <= _LONGEST:
            break
    return text


def _listed(names: Iterable[str], room: int) -> str:
    every = list(names)
    shown: list[str] = []
    for name in every:
        if len(", ".join([*shown, name])) <= room:
            shown.append(name)
    if more := len(every) - len(shown):
        shown.append(f"{more} more")
    return ", ".join(shown)

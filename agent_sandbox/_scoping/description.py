"""What a model is told of its sandbox, so that it need not find things out by failing."""

from collections.abc import Callable, Iterable

from agent_sandbox._images.origins import OciFile, OciReference
from agent_sandbox._policy import effective_disk_mb
from agent_sandbox._scoping.binding import Binding
from agent_sandbox._scoping.narrowing import narrowed

# LlamaIndex refuses a description of more than 1,024 characters, so each list has a bound.
_LIST_CHARACTERS = 140


def _languages(binding: Binding) -> str:
    first, *others = binding.settings.image.languages
    return (
        f"Run code in an isolated Linux sandbox: {first} (the default) or {' or '.join(others)}. "
        "Returns what it prints and the value of a final expression."
    )


def _state(binding: Binding) -> str:
    if binding.per == "call":
        return "Each call starts afresh: no variable or file is kept."
    return "Variables, imports and files are kept between your calls."


def _packages(binding: Binding) -> str:
    image = binding.settings.image
    from_oci = isinstance(image._origin, OciFile | OciReference)
    has_its_own = from_oci or any(name.startswith("python3-") for name in image._apt)
    if image.packages:
        given = "the image's packages" if has_its_own else "its standard library"
        return f"Python has {given} and {_listed(image.packages)}."
    return (
        f"Python has {'the packages of the image' if has_its_own else 'only its standard library'}."
    )


def _programs(binding: Binding) -> str:
    image = binding.settings.image
    names = [*image._apt, *(program.rpartition("/")[2] for program in image.programs)]
    match image._origin:
        case None:
            return f"Extra programs: {_listed(names)}." if names else ""
        case OciReference(text):
            system = f"The image is {text.partition('@')[0].rpartition('/')[2][:60]}"
        case OciFile():
            system = "The image is a custom one"
        case _:
            system = "The image is Debian"
    return f"{system}, with {_listed(names, less=len(system))}." if names else f"{system}."


def _folders(binding: Binding) -> str:
    inputs = narrowed(None, binding.settings.policy).visible(binding.settings.inputs)
    given = f", among them {_listed(inputs)}" if inputs else ""
    return (
        f"Work in /workspace. Any files given to you are in /inputs (read-only){given}. "
        "Save files for the user in /outputs."
    )


def _network(binding: Binding) -> str:
    return "There is no network, and packages cannot be installed."


def _limits(binding: Binding) -> str:
    policy = binding.settings.policy
    return (
        f"Limits: {policy.timeout:g} s a call, {policy.memory_mb} MiB of memory, "
        f"{effective_disk_mb(policy)} MiB of files."
    )


_SENTENCES: tuple[Callable[[Binding], str], ...] = (
    _languages,
    _state,
    _packages,
    _programs,
    _folders,
    _network,
    _limits,
)


def describe(binding: Binding) -> str:
    return " ".join(filter(None, (sentence(binding) for sentence in _SENTENCES)))


def _listed(names: Iterable[str], *, less: int = 0) -> str:
    every = list(names)
    shown: list[str] = []
    for name in every:
        if len(", ".join([*shown, name])) <= _LIST_CHARACTERS - less:
            shown.append(name)
    if more := len(every) - len(shown):
        shown.append(f"{more} more")
    return ", ".join(shown)

"""What a model reads of the tools: in the description, and from `help(name)`."""

from collections.abc import Callable

from agent_sandbox._host_tools.definition import HostTool, Parameter, Tools, python_name

# That is about 1,000 tokens. Bytes are counted so that making a tool loads no vocabulary.
MAX_LISTING_BYTES = 4000
_INTRODUCTION = (
    "Python code can call these functions, which run outside the sandbox. They are already "
    "defined (in a script: `from host_tools import …`), they block, and threads can call them in "
    "parallel. A failure or a denial raises ToolError. Print only what you need of their results."
)
_HELP = "`help(name)` describes one in full."


def signature(name: str, tool: HostTool) -> str:
    parameters = list(map(_parameter, tool.parameters))
    if tool.takes_other_keywords:
        parameters.append("**others")
    returns = f" -> {tool.returns}" if tool.returns else ""
    return f"{name}({', '.join(parameters)}){returns}"


def docstring(name: str, tool: HostTool) -> str:
    notes = [f"{python_name(p.name)}: {p.description}" for p in tool.parameters if p.description]
    return "\n\n".join(filter(None, [signature(name, tool), tool.description, "\n".join(notes)]))


def listing(tools: Tools) -> str:
    """As much of each tool as fits, down to its name alone."""
    if not tools:
        return ""
    forms: tuple[Callable[[str, HostTool], str], ...] = (_in_full, _with_summary, signature)
    for form in forms:
        text = "\n".join(form(name, tool) for name, tool in tools.items())
        if len(text.encode()) <= MAX_LISTING_BYTES:
            introduction = _INTRODUCTION if form is _in_full else f"{_INTRODUCTION} {_HELP}"
            return f"{introduction}\n{text}"
    return f"{_INTRODUCTION} {_HELP}\n{_names(list(tools))}"


def _parameter(parameter: Parameter) -> str:
    text = python_name(parameter.name)
    if parameter.type:
        text += f": {parameter.type}"
    if parameter.is_variadic:
        return f"*{text}"
    return text if parameter.is_required else f"{text} = {parameter.default or '...'}"


def _in_full(name: str, tool: HostTool) -> str:
    return "\n    ".join(filter(str.strip, docstring(name, tool).splitlines()))


def _with_summary(name: str, tool: HostTool) -> str:
    summary = tool.description.strip().partition("\n")[0].partition(". ")[0]
    return f"{signature(name, tool)}  # {summary}" if summary else signature(name, tool)


def _names(names: list[str]) -> str:
    text = ", ".join(names).encode()
    if len(text) <= MAX_LISTING_BYTES:
        return text.decode()
    shown = text[:MAX_LISTING_BYTES].split(b", ")[:-1]
    others = len(names) - len(shown)
    return f"{b', '.join(shown).decode()}, and {others} more in `dir(__import__('host_tools'))`"

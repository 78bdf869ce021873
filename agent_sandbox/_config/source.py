"""Takes code and language names as models really write them."""

import re
import textwrap

from agent_sandbox._errors import InvalidArgumentError

_ALIASES = {
    **dict.fromkeys(("python", "py", "python3", "ipython"), "python"),
    **dict.fromkeys(("bash", "sh", "shell", "zsh"), "bash"),
    **dict.fromkeys(("javascript", "js", "node", "nodejs"), "javascript"),
    **dict.fromkeys(("r", "rscript"), "r"),
}
_OPENING_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*([\w+-]*)[ \t]*\n")


def language_named(name: object, available: tuple[str, ...]) -> str:
    language = _ALIASES.get(name.strip().lower()) if isinstance(name, str) else None
    if language is None or language not in available:
        raise InvalidArgumentError(
            f"There is no language {name!r:.50} in this sandbox. It has: {', '.join(available)}."
        )
    return language


def plain_code(code: str, language: str, available: tuple[str, ...]) -> tuple[str, str]:
    """The code without a Markdown fence, CRLF or an indent of the whole; and its language."""
    code = code.removeprefix("\ufeff").replace("\r\n", "\n")
    stripped = code.strip()
    fence = _OPENING_FENCE.match(stripped)
    if fence and stripped.endswith(fence[1]):
        code = stripped[fence.end() : -len(fence[1])].rstrip(" \t")
        # Python is what a caller gets by saying nothing, so a fence that says more wins.
        if language == "python" and _ALIASES.get(fence[2].lower()) in available:
            language = _ALIASES[fence[2].lower()]
    if code.lstrip("\n").startswith((" ", "\t")):
        code = textwrap.dedent(code)
    if language != "python":
        # Neither a shell nor R can hold a NUL in a string.
        code = code.replace("\0", "\ufffd")
    return code, language

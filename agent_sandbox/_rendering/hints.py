"""Advice for failures that a model can fix. Each hint must be true under every policy."""

import re

_SHELL_COMMAND = r"(?:cat|cd|curl|echo|git|grep|head|ls|mkdir|pip3?|python3?|rm|wget)"

# The first match wins, so the more specific patterns come first.
_HINTS = (
    (
        r"No module named '(?:requests|httpx|aiohttp|urllib3)'",
        "That module is not installed. For HTTP, use urllib.request from the standard library.",
    ),
    (
        r"bash: [^\n]{0,40}(?:syntax error near unexpected token|: (?:import|from): command not)",
        "That ran as bash. If it is Python, run it as python.",
    ),
    (
        rf'File "<cell \d+>", line \d+\n +{_SHELL_COMMAND} [^=\n][^\n]*\n[ ^]*\nSyntaxError',
        "That line is a shell command, and none of the code ran. Write the line in Python, or "
        "run it alone as bash.",
    ),
    (
        r"ModuleNotFoundError|No module named|Cannot find module|there is no package called",
        "That module is not installed. Use the packages in the tool's description, or install "
        "it if that allows installs.",
    ),
    (
        r"NameError: name '(?:pd|np|plt)' is not defined",
        "Nothing is imported for you. Import the module first.",
    ),
    (
        r"command not found|sh: (?:\d{1,9}: )?[^\s:]{1,100}: not found",
        "That program is not installed. Use another, or do the job in Python.",
    ),
    (
        r"Temporary failure in name resolution|Name or service not known|Could not resolve host"
        r"|Network is unreachable|NameResolutionError|gaierror|EAI_AGAIN|ENOTFOUND|ENETUNREACH",
        "The sandbox reaches no hosts but those in the tool's description, if it lists any. "
        "Retrying another host will not help.",
    ),
    (
        r"Read-only file system|EROFS",
        "That path is read-only. Write under /workspace, /outputs or /tmp.",
    ),
    (
        r"No space left on device|Disk quota exceeded|ENOSPC",
        "The disk is full. Delete files under /workspace, /outputs or /tmp, or write less.",
    ),
    (
        r"can't start new thread|fork: (?:retry: )?Resource temporarily unavailable|Cannot fork"
        r"|BlockingIOError: \[Errno 11\] Resource temporarily unavailable",
        "The limit on processes and threads may have been reached. End some, or use fewer workers.",
    ),
    (
        r"EOFError: EOF when reading a line",
        "Nobody can answer input() here. Put the values in the code.",
    ),
)


def hint_for(evidence: str) -> str | None:
    return next((hint for pattern, hint in _HINTS if re.search(pattern, evidence)), None)

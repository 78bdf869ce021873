"""Advice for failures that a model can mend. Each must be true under every policy."""

import re

_HINTS = (
    (
        r"ModuleNotFoundError|No module named|Cannot find module|there is no package called",
        "That module is not installed. Use the packages in the tool's description, or install "
        "it if that allows installs.",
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
    return next((hint for sign, hint in _HINTS if re.search(sign, evidence)), None)

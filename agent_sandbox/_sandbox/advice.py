"""Notes for a model that need to know the sandbox: its inputs, its image and its policy."""

import os
import posixpath
import re
from itertools import islice
from pathlib import Path

from agent_sandbox._bridge import in_thread
from agent_sandbox._policy import installs
from agent_sandbox._rendering.cleaning import label
from agent_sandbox._rendering.notices import ONLY_OUTPUTS
from agent_sandbox._result import Result
from agent_sandbox._sandbox.session import Session

_EVIDENCE_CHARS = 1000
_MISSING_FILE = re.compile(
    r"(?:No such file or directory(?::|, open)|cannot open file|[Ff]ile) '([^'\n]+)'"
    r"|([^\s:'\"]+)'?: No such file"
)
_MISSING_MODULE = re.compile(
    r"(?:No module named|Missing optional dependency|`Import) '?(\w+(?:\.\w+)*)"
)
_HTTP_CLIENTS = ("requests", "httpx", "aiohttp", "urllib3")
_MAX_FOLDERS_SEARCHED = 200
_MAX_PACKAGES_NAMED = 20


async def notes_on(session: Session, result: Result, documents: list[str]) -> list[str]:
    notes = []
    if (
        documents
        and not result.files
        and session.outputs.has_folder
        and session.config.workspace is None
    ):
        names = ", ".join(label(name, 100) for name in documents)
        notes.append(f"{ONLY_OUTPUTS}, and this is in /workspace: {names}.")
    if result.status != "error":
        return notes
    error = result.error
    evidence = error.message[:_EVIDENCE_CHARS] if error else result.text[-_EVIDENCE_CHARS:]
    if module := _MISSING_MODULE.search(evidence):
        notes.append(_on_missing_module(session, module[1]))
    elif file := _MISSING_FILE.search(evidence):
        notes += await _on_missing_file(session, file[1] or file[2])
    return notes


async def _on_missing_file(session: Session, wanted: str) -> list[str]:
    # A path in /outputs was to be written, and lacks only its folder.
    if session.inputs.folder is None or wanted.startswith("/outputs/"):
        return []
    found = await in_thread(_find, session.inputs.folder, posixpath.basename(wanted))
    return [] if found in (None, wanted) else [f"Hint: that file is at {found}."]


def _on_missing_module(session: Session, module: str) -> str:
    package, _, part = label(module, 60).rpartition(".")
    if package:
        return f"Hint: {package} is there, but has no module {part}."
    image = session.config.image
    sentences = [f"Hint: {part} is not installed, and not in a folder of sys.path."]
    if image.packages:
        sentences.append(f"There is {', '.join(image.packages[:_MAX_PACKAGES_NAMED])}.")
    if module in _HTTP_CLIENTS:
        sentences.append("For HTTP, use urllib.request from the standard library.")
    allowed = installs.entries_for("pip", session.config.policy.allow_install)
    if "*" in allowed:
        sentences.append("`pip install` works.")
    elif allowed:
        sentences.append(
            f"`pip install` works only for {', '.join(allowed[:_MAX_PACKAGES_NAMED])}."
        )
    else:
        sentences.append("Packages cannot be installed.")
    return " ".join(sentences)


def _find(inputs: Path, name: str) -> str | None:
    for folder, _, files in islice(os.walk(inputs), _MAX_FOLDERS_SEARCHED):
        for file in files:
            if file.casefold() == name.casefold():
                return f"/inputs/{Path(folder, file).relative_to(inputs).as_posix()}"
    return None

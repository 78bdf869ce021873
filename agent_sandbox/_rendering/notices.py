"""What the sandbox itself tells the model. Each notice is a list of wordings, the longest first."""

from collections import Counter

from agent_sandbox._rendering.cleaning import label
from agent_sandbox._rendering.hints import hint_for
from agent_sandbox._rendering.protocols import ResultLike

DIVERGED = "The sandbox is not in the state that this conversation shows."
"""Starts the note of a sandbox that has variables, though not the ones that the model expects."""

NEW_INPUTS = "New in /inputs:"
ONLY_OUTPUTS = "Only files in /outputs reach the user"

# If the error has this name, it already tells the model the status.
_ERROR_OF_STATUS = {
    "timeout": "Timeout",
    "out_of_memory": "OutOfMemory",
    "lost": "SandboxLost",
    "denied": "Denied",
}
# These errors say only that something else failed. The real cause is in the output.
_INDIRECT_ERRORS = ("CalledProcessError", "SystemExit")
_CHART = "interactive chart"
_EVIDENCE_CHARS = 1000
_MAX_NOTES = 20
_MAX_FILES = 10


def status(result: ResultLike, *, silent: bool) -> list[str]:
    error = result.error
    code = result.exit_code
    if result.ok:
        return ["[The code ran and gave no output.]", "[No output.]"] if silent else []
    if result.status != "error":
        if error and error.name == _ERROR_OF_STATUS.get(result.status):
            return []
        name = label(result.status, 40)
        return [f"[Status: {name}]", f"[{name}]"]
    if error and error.traceback:
        return []
    if code:
        ending = ", and no output" if silent and not error else ""
        return [f"[Failed with exit code {code}{ending}.]", f"[Exit code {code}]"]
    return [] if error else ["[The call failed.]", "[Failed]"]


def state(result: ResultLike) -> list[str]:
    if not result.state_lost:
        return []
    if any(note.startswith(DIVERGED) for note in result.notes):
        # The note says more, but a small budget may have no room for it.
        return ["[Variables and files may not be as you left them.]", "[State differs]"]
    return [
        "[The interpreter was restarted: earlier variables and imports are gone. "
        "Define again what you need.]",
        "[Earlier variables and imports are gone.]",
        "[Variables lost]",
    ]


def notes(result: ResultLike) -> str:
    """Return one text instead of wordings, since part of a note is better than none."""
    distinct = list(dict.fromkeys(result.notes))
    lines = [f"[{label(note, 1000)}]" for note in distinct[:_MAX_NOTES]]
    if len(distinct) > _MAX_NOTES:
        lines.append(f"[And {_pluralize(len(distinct) - _MAX_NOTES, 'more note')}.]")
    return "\n".join(lines)


def hint(result: ResultLike, output_end: str) -> list[str]:
    # Most notes state the real cause, such as which host was blocked. A hint is only a guess.
    causes = [note for note in result.notes if not note.startswith((NEW_INPUTS, ONLY_OUTPUTS))]
    if result.status != "error" or causes:
        return []
    evidence = output_end[-_EVIDENCE_CHARS:]
    error = result.error
    if error and not error.name.endswith(_INDIRECT_ERRORS):
        message = error.message
        evidence = f"{error.name[-100:]}: {message[:_EVIDENCE_CHARS]}\n{message[-_EVIDENCE_CHARS:]}"
        if error.name == "SyntaxError":  # Only the traceback shows the offending line.
            evidence = error.traceback[-_EVIDENCE_CHARS:]
    advice = hint_for(evidence)
    return [f"[Hint: {advice}]"] if advice else []


def files(result: ResultLike) -> list[str]:
    if not result.files:
        return []
    total = len(result.files)
    named = [
        f"{label(f.path, 200)} ({_pluralize(f.size, 'byte')})" for f in result.files[:_MAX_FILES]
    ]
    wordings = []
    for shown in (_MAX_FILES, 3, 1):
        others = f" and {total - shown:,} more" if total > shown else ""
        wordings.append(f"[Saved {', '.join(named[:shown])}{others}.]")
    return [*wordings, f"[Saved {_pluralize(total, 'file')} in /outputs.]"]


def displays(result: ResultLike) -> list[str]:
    kinds = Counter(_kind(display.mime) for display in result.displays)
    if not kinds:
        return []
    shown = f"Displayed {', '.join(_pluralize(n, kind) for kind, n in kinds.items())}."
    if _CHART in kinds:
        advice = "You cannot see such a chart. To give it to the user, write_html it to /outputs."
        return [f"[{shown} {advice}]", f"[{shown}]"]
    return [f"[{shown}]"]


def _kind(mime: str) -> str:
    if mime.startswith(("application/vnd.plotly", "application/vnd.vega")):
        return _CHART
    if mime.startswith("image/"):
        return "image"
    return "HTML output" if mime == "text/html" else "rich output"


def _pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

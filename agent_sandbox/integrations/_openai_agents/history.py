"""Reads a conversation's items. They cannot hold marks, so each call in them gets a label."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from agents import Session

from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox.integrations._sharing import shares_sandbox

SHELL = "shell"
HELD_UP = (
    "Nothing ran: another call of this message had paused the sandbox for approval. "
    "Make this call again."
)

_LABEL_LENGTH = 32
# How the replies begin that the tool, or the SDK, gives to a call which never reached a sandbox.
# A program that was lost while it was paused is not among them, since part of it has run.
_DID_NOT_RUN = re.compile(
    r"Denied[:.]|Tool execution was not approved\.|(Busy: )?No sandbox is free, "
    r"|(Closed: )?The sandbox was closed before |Nothing ran: another call "
    r"|The arguments are not (an object\.|valid:) |`code` is |There is no such `language` "
)


@dataclass(frozen=True)
class Transcript:
    """The items from before a run.

    Attributes:
        items: The items, oldest first.
        is_whole: Whether they are known to reach back to the conversation's start.
    """

    items: Sequence[Mapping[str, Any]]
    is_whole: bool = False

    def labels(self, tool: ToolConfig) -> list[str]:
        """The labels of the calls that ran in the tool's sandbox, as far as the items tell."""
        unanswered = {}
        labels: list[str] = []
        for item in self.items:
            kind = item.get("type")
            call_id = str(item.get("call_id"))
            if kind == "function_call" and shares_sandbox(tool, str(item.get("name"))):
                unanswered[call_id] = (len(labels), label(call_id, item.get("arguments")))
                labels.append("")
            elif kind == "shell_call" and shares_sandbox(tool, SHELL):
                commands = _mapping(item.get("action")).get("commands")
                unanswered[call_id] = (len(labels), label(call_id, commands))
                labels.append("")
            elif kind in ("function_call_output", "shell_call_output") and call_id in unanswered:
                place, name = unanswered.pop(call_id)
                if _has_run(item.get("output")):
                    labels[place] = name
        return [name for name in labels if name]


def label(call_id: str, arguments: object) -> str:
    text = json.dumps([call_id, arguments], default=list)
    return hashlib.sha256(text.encode()).hexdigest()[:_LABEL_LENGTH]


def unmistakable(reply: Reply) -> Reply:
    """Keep what the code printed from being read later as a sign that the code did not run."""
    if reply.failed or not _DID_NOT_RUN.match(reply.text):
        return reply
    return replace(reply, text="\n" + reply.text)


def of(shown: Iterable[object]) -> Transcript:
    return Transcript([_mapping(item) for item in shown])


async def read(tool: ToolConfig, shown: Iterable[object], session: Session | None) -> Transcript:
    """What the model was shown, or the whole session if that shows no call of the tool."""
    transcript = of(shown)
    if session is None or transcript.labels(tool):
        return transcript
    if not type(session).__module__.startswith("agents."):
        # The application's own kind of session may drop old turns without a trace.
        return replace(transcript, is_whole=len(transcript.items) == 1 and _is_plain(transcript))
    stored = of(await session.get_items())
    limit = getattr(getattr(session, "session_settings", None), "limit", None)
    is_cut = limit is not None and len(stored.items) >= limit
    return replace(stored, is_whole=not is_cut and _is_plain(stored))


def _is_plain(transcript: Transcript) -> bool:
    """Whether a user and a model took turns, with nothing between that could be a summary."""
    for item in transcript.items:
        if item.get("type") == "compaction" or item.get("role") in ("system", "developer"):
            return False
        # The model's own messages have a status, and those that an application writes have none.
        if item.get("role") == "assistant" and "status" not in item:
            return False
    roles = [item.get("role") for item in transcript.items]
    return ("user", "user") not in pairwise(roles)


def _has_run(output: object) -> bool:
    if isinstance(output, str):
        return not _DID_NOT_RUN.match(output)
    if not isinstance(output, list):
        return True
    # A shell call has one part for each command, and a reply with images has several too.
    parts = map(_mapping, output)
    return any(_has_run(part.get("stdout") or part.get("stderr") or "") for part in parts)


def _mapping(item: object) -> Mapping[str, Any]:
    return item if isinstance(item, Mapping) else {}

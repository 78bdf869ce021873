"""How far the programs of one step have got, in a form that an interrupt can carry."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply
from agent_sandbox._rendering.values import recorded
from agent_sandbox._result import Result

RECORDS = "begun_calls"
Record = dict[str, Any]


@dataclass(frozen=True)
class Waiting:
    """A paused program. `payload` is what a person is shown, or None if another process has it."""

    token: str
    calls_made: str
    is_tools_own: bool
    payload: dict[str, object] | None = None


def waiting_for(paused: Paused, call_id: object) -> Waiting:
    question = paused.question
    arguments = recorded(question.request.arguments or {}, math.inf)
    call = {"tool_call_id": call_id, "name": question.request.tool, "args": arguments}
    if not question.is_tools_own:
        payload = {"type": "tool_approval", **call, "description": question.reason}
    elif isinstance(question.content, Mapping):
        # A client that knows the tool's question finds each key where it always is.
        payload = dict(question.content)
    else:
        payload = {"type": "tool_question", **call, "question": question.content}
    return Waiting(paused.token, paused.calls_made, question.is_tools_own, payload)


def to_record(progress: Waiting | Reply) -> Record:
    if isinstance(progress, Waiting):
        return {name: getattr(progress, name) for name in ("token", "calls_made", "is_tools_own")}
    result = progress.result.model_dump(mode="json", include={"status", "exit_code"})
    return {"text": progress.text, "result": result}


def from_record(record: Record) -> Waiting | Reply:
    if "token" in record:
        return Waiting(record["token"], record["calls_made"], record["is_tools_own"])
    return Reply(record["text"], Result.model_validate(record["result"]))


def shows_a_paused_program(payload: object) -> bool:
    records = payload.get(RECORDS, {}) if isinstance(payload, dict) else {}
    return any("token" in record for record in records.values())

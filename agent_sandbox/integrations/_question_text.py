"""What a person reads of a request that they are asked to approve."""

import json
import math
from typing import Any

from agent_sandbox._agents.calls import Call
from agent_sandbox._gate import GateRequest
from agent_sandbox._rendering.values import recorded


def whole_arguments(request: GateRequest) -> dict[str, Any]:
    return recorded(request.arguments or {}, math.inf)


def call_text(call: Call, reason: str) -> str:
    language = call.request.language
    subject = f"The code is in {language}:\n{call.text}" if language else call.text
    return question(reason, subject)


def request_text(request: GateRequest, reason: str) -> str:
    """For the code's call of a host tool."""
    arguments = json.dumps(whole_arguments(request), ensure_ascii=False)
    return question(reason, f"The code wants to call {request.tool} with {arguments}")


def question(reason: str, subject: str) -> str:
    """Control codes are spelled out, since they could make a screen show another request."""
    return "".join(map(_visible, f"{reason or 'Approval is needed'}\n{subject}"))


def _visible(character: str) -> str:
    is_safe = character.isprintable() or character in "\n\t"
    return character if is_safe else ascii(character)[1:-1]

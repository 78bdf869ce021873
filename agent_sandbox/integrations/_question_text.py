"""What a person reads of a request that they are asked to approve."""

import json
import math
from typing import Any

from agent_sandbox._gate import GateRequest
from agent_sandbox._rendering.values import recorded


def whole_arguments(request: GateRequest) -> dict[str, Any]:
    return recorded(request.arguments or {}, math.inf)


def request_text(request: GateRequest, reason: str) -> str:
    """Control codes are spelled out, since they could make a screen show another request."""
    if request.kind == "tool":
        arguments = json.dumps(whole_arguments(request), ensure_ascii=False)
        subject = f"The code wants to call {request.tool} with {arguments}"
    else:
        subject = f"The code is in {request.language}:\n{request.code}"
    return "".join(map(_visible, f"{reason or 'Approval is needed'}\n{subject}"))


def _visible(character: str) -> str:
    is_safe = character.isprintable() or character in "\n\t"
    return character if is_safe else ascii(character)[1:-1]

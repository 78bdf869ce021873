"""Events as OpenTelemetry spans, once the application has set a tracer provider."""

import json
import logging
import os
import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from agent_sandbox._audit.events import Event

logger = logging.getLogger("agent_sandbox")

LANE = "spans"
_SETTING = "AGENT_SANDBOX_OTEL"
# Traces often go to another company, so what a user or a model wrote stays out unless asked for.
_CONTENT = {"code", "path", "host_path", "files", "reason", "problem"}
_IN_THE_SPAN_ITSELF = {"time", "event"}


@dataclass
class Slot:
    """An operation's span. Only the lane's thread touches it."""

    span: Any = None


def are_on() -> bool:
    """Imports nothing: an application that has set a provider has imported the API."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):
        return False
    idle = trace.ProxyTracerProvider, trace.NoOpTracerProvider
    return not isinstance(trace.get_tracer_provider(), idle) and os.environ.get(_SETTING) != "0"


def current() -> Any:
    """The caller's span, if any. Its context follows each call to the core."""
    from opentelemetry import trace

    span = trace.get_current_span()
    return span if span.get_span_context().is_valid else None


def emit(event: Event, parent: Any, slot: Slot | None, *, opens: bool) -> None:
    """On the lane, because span processors are the application's code and may block."""
    try:
        _emit(event, parent, slot, opens)
    except Exception:
        logger.exception("An OpenTelemetry span could not be made.")


def _emit(event: Event, parent: Any, slot: Slot | None, opens: bool) -> None:
    from opentelemetry import trace

    at = round(datetime.fromisoformat(event["time"]).timestamp() * 1e6) * 1000
    around = slot.span if slot else None
    if event["event"] == "result":
        if around is None:
            return
        span = around
        span.set_attributes(_attributes(event))
        if event["status"] != "ok":
            span.set_status(trace.StatusCode.ERROR, event["status"])
    else:
        span = trace.get_tracer("agent_sandbox").start_span(
            f"agent_sandbox.{event['event']}",
            trace.set_span_in_context(around or parent or trace.INVALID_SPAN),
            attributes=_attributes(event),
            start_time=at,
        )
    if slot and opens:
        slot.span = span
    else:
        span.end(at)


def _attributes(event: Event) -> dict[str, Any]:
    left_out = _IN_THE_SPAN_ITSELF | (set() if os.environ.get(_SETTING) == "content" else _CONTENT)
    return {
        f"agent_sandbox.{name}": _attribute(value)
        for name, value in event.items()
        if value is not None and name not in left_out
    }


def _attribute(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return [item or "" for item in value]
    return json.dumps(value) if isinstance(value, list | dict) else value

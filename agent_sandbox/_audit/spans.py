"""Turns events into OpenTelemetry spans, once the application has set a tracer provider."""

import json
import logging
import os
import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from agent_sandbox._audit.events import Event

logger = logging.getLogger("agent_sandbox")

WORKER_KEY = "spans"
_SETTING = "AGENT_SANDBOX_OTEL"
# Traces often go to another company, so what a user or a model wrote stays out unless asked for.
_CONTENT = {"code", "arguments", "path", "host_path", "files", "reason", "problem"}
_NOT_ATTRIBUTES = {"time", "event"}


@dataclass
class SpanSlot:
    """Holds an operation's open span. Only the spans' worker thread touches it."""

    span: Any = None
    parent: "SpanSlot | None" = None


def are_enabled() -> bool:
    """This imports nothing, because an application that set a provider has imported the API."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):
        return False
    if isinstance(
        trace.get_tracer_provider(), (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    ):
        return False
    return os.environ.get(_SETTING) != "0"


def current() -> Any:
    """Return the caller's span, if any. A call carries its context onto the library's loop."""
    from opentelemetry import trace

    span = trace.get_current_span()
    return span if span.get_span_context().is_valid else None


def emit(event: Event, parent: Any, slot: SpanSlot | None, *, opens_span: bool) -> None:
    """Call this on the worker, because span processors are the application's code and may block."""
    try:
        _emit(event, parent, slot, opens_span)
    except Exception:
        logger.exception("An OpenTelemetry span could not be made.")


def _emit(event: Event, parent: Any, slot: SpanSlot | None, opens_span: bool) -> None:
    from opentelemetry import trace

    seconds = datetime.fromisoformat(event["time"]).timestamp()
    time_ns = round(seconds * 1e6) * 1000
    operation_span = slot.span if slot else None
    if event["event"] == "result":
        if operation_span is None:
            return
        span = operation_span
        span.set_attributes(_attributes(event))
        if event["status"] != "ok":
            span.set_status(trace.StatusCode.ERROR, event["status"])
    else:
        if slot is not None and slot.parent is not None:
            parent = slot.parent.span or parent
        span = trace.get_tracer("agent_sandbox").start_span(
            f"agent_sandbox.{event['event']}",
            trace.set_span_in_context(operation_span or parent or trace.INVALID_SPAN),
            attributes=_attributes(event),
            start_time=time_ns,
        )
    if slot and opens_span:
        slot.span = span
    else:
        span.end(time_ns)


def _attributes(event: Event) -> dict[str, Any]:
    left_out = _NOT_ATTRIBUTES
    if os.environ.get(_SETTING) != "content":
        left_out = left_out | _CONTENT
    return {
        f"agent_sandbox.{name}": _attribute(value)
        for name, value in event.items()
        if value is not None and name not in left_out
    }


def _attribute(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str | None) for item in value):
        return [item or "" for item in value]
    return json.dumps(value) if isinstance(value, list | dict) else value

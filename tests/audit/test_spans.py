import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.trace import StatusCode

from agent_sandbox import Deny, FileError
from agent_sandbox._bridge import in_background, run


def test_each_event_is_a_span_under_the_callers(audited, traces):
    with traces.span("app"), audited(None, gate=lambda request: Deny("confidential")) as sandbox:
        sandbox.run_code("confidential = 1")
        sandbox.files.list("/tmp")
    assert traces.family() == [
        (kind, "app") for kind in ("start", "gate", "denial", "transfer", "end")
    ]
    assert {span.attributes["agent_sandbox.sandbox"] for span in traces.ours()} == {sandbox.id}
    everything = str([dict(span.attributes) for span in traces.ours()])
    assert "confidential" not in everything and "/tmp" not in everything


async def test_async_callers_of_one_sandbox_each_get_their_own_calls(audited, traces):
    sandbox = audited(None)
    for name in ("first", "second"):
        with traces.span(name):
            await sandbox.arun_code("1")
    await sandbox.arun_code("1")
    assert traces.family() == [
        ("start", "first"),
        ("call", "first"),
        ("call", "second"),
        ("call", None),
    ]


def test_a_call_s_span_covers_it_and_holds_its_result_and_requests(audited, traces, log):
    sandbox = audited(log)

    async def request():
        await in_background(sandbox._session.audit_log.record("request", host="a.example"))

    result = sandbox.run_code(
        "print(flush=True)\nwhile True: pass", timeout=2, on_output=lambda _: run(request())
    )
    assert set(traces.family()) == {
        ("start", None),
        ("request", "call"),
        ("limit", "call"),
        ("call", None),
    }
    call = traces.ours()[-1]
    assert (call.status.status_code, call.attributes["agent_sandbox.status"]) == (
        StatusCode.ERROR,
        "timeout",
    )
    assert call.attributes["agent_sandbox.operation"] == log.events("call")[0]["operation"]
    assert call.end_time - call.start_time >= result.duration * 1e9


def test_a_call_that_the_log_refuses_still_ends_its_span(audited, traces):
    sandbox = audited(lambda event: 1 / (event["event"] != "call"))
    with pytest.raises(FileError):
        sandbox.run_code("1")
    sandbox.close()
    assert traces.ours()[1].attributes["agent_sandbox.status"] == "failed"


def test_a_setting_adds_the_content_or_turns_spans_off(audited, traces, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_OTEL", "0")
    sandbox = audited(None)
    sandbox.run_code("1")
    monkeypatch.setenv("AGENT_SANDBOX_OTEL", "content")
    sandbox.run_code("2")
    assert [span.attributes["agent_sandbox.code"] for span in traces.ours()] == ["2"]


def test_a_processor_runs_away_from_the_core_and_cannot_stop_the_code(audited, traces):
    threads = set()

    class Broken(SpanProcessor):
        def on_start(self, span, parent_context=None):
            threads.add(threading.current_thread().name)
            raise ConnectionError

    traces.provider.add_span_processor(Broken())
    assert audited(None).run_code("1").value == "1"
    assert threads == {"agent-sandbox-audit"}

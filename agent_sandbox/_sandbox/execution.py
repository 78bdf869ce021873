"""`run_code` and `exec`, from the application's arguments to the Result."""

import asyncio
import shlex
from collections.abc import Coroutine
from contextlib import nullcontext
from typing import Any

from agent_sandbox._audit.events import request_fields, result_fields
from agent_sandbox._client.calls import Call, Pipes
from agent_sandbox._client.capture import LiveOutput, OnOutput
from agent_sandbox._client.guest import Guest
from agent_sandbox._config import arguments
from agent_sandbox._config.source import language_named, plain_code
from agent_sandbox._gate import GateRequest
from agent_sandbox._protocol.messages import Command, Exec, RunCode
from agent_sandbox._result import ErrorInfo, Result
from agent_sandbox._sandbox.session import Session


async def run_code(
    session: Session,
    code: str,
    language: str,
    *,
    timeout: float | None = None,
    on_output: OnOutput | None = None,
    pipes: Pipes | None = None,
) -> Result:
    languages = session.config.image.languages
    code = arguments.of_type("code", code, str)
    code, language = plain_code(code, language_named(language, languages), languages)
    seconds = arguments.seconds(timeout, session.config.policy.timeout)
    request = RunCode(language=language, code=code, timeout=seconds)
    gate_request = GateRequest("code", code=code, language=language, scope=session.scope)
    return await _call(session, request, gate_request, None, on_output, pipes)


async def exec_command(
    session: Session,
    command: object,
    *,
    cwd: object = None,
    env: object = None,
    stdin: str | bytes | None = None,
    timeout: float | None = None,
    on_output: OnOutput | None = None,
    pipes: Pipes | None = None,
) -> Result:
    checked = checked_command(session, command, cwd, env)
    content = b"" if stdin is None else arguments.content("stdin", stdin)
    seconds = arguments.seconds(timeout, session.config.policy.timeout)
    request = Exec(command=checked, timeout=seconds)
    gate_request = gate_request_for(session, "exec", checked, stdin)
    return await _call(session, request, gate_request, content, on_output, pipes)


def checked_command(session: Session, command: object, cwd: object, env: object) -> Command:
    return Command(
        args=arguments.command(command),
        env=arguments.environment(env, session.config.policy),
        cwd=None if cwd is None else arguments.path_text("cwd", cwd),
    )


def gate_request_for(
    session: Session, kind: str, command: Command, stdin: str | bytes | None = None
) -> GateRequest:
    code = command.args if isinstance(command.args, str) else shlex.join(command.args)
    # The gate gets a copy, so that it cannot change what runs.
    env = dict(command.env) or None
    return GateRequest(kind, code, "bash", command.cwd, stdin, env, session.scope)


def denied_result(reason: str, *, sandbox_id: str = "", scope: tuple[str, ...] = ()) -> Result:
    error = ErrorInfo(name="Denied", message=reason)
    return Result(status="denied", error=error, exit_code=None, sandbox_id=sandbox_id, scope=scope)


async def _call(
    session: Session,
    request: RunCode | Exec,
    gate_request: GateRequest,
    stdin: bytes | None,
    on_output: OnOutput | None,
    pipes: Pipes | None,
) -> Result:
    policy = session.config.policy
    live = None
    if on_output is not None:
        live = LiveOutput(arguments.callback("on_output", on_output), policy.max_output_bytes)
    session.check_open()
    if refusal := await session.gatekeeper.refusal(gate_request):
        return denied_result(refusal, sandbox_id=session.id, scope=session.scope)
    call = Call(policy, live, pipes, session.state_loss.next_call)
    work = _run(session, call, request, gate_request, stdin)
    if live is None:
        return await work
    return await _run_with_live_output(work, live)


async def _run_with_live_output(work: Coroutine[Any, Any, Result], live: LiveOutput) -> Result:
    running = asyncio.create_task(work)
    running.add_done_callback(lambda _: live.end())
    try:
        await live.deliver()
        return await running
    finally:
        # If the callback raised, the code stops too.
        running.cancel()


async def _run(
    session: Session,
    call: Call,
    request: RunCode | Exec,
    gate_request: GateRequest,
    stdin: bytes | None,
) -> Result:
    audit_log = session.audit_log
    lock = session.interpreter_lock if isinstance(request, RunCode) else nullcontext()
    with session.activity:
        async with lock:
            guest = await session.guest()
            fields = request_fields(gate_request)
            async with audit_log.operation("call", timeout=request.timeout, **fields) as recorded:
                await _send(session, guest, call, request, stdin)
                result = await _complete_result(session, guest, call)
                if audit_log.is_on:
                    recorded |= result_fields(result)
                    _audit_limits(session, guest, call, result, request.timeout)
                return result


async def _send(
    session: Session, guest: Guest, call: Call, request: RunCode | Exec, stdin: bytes | None
) -> None:
    await session.outputs.recover_unread_reports(guest)
    try:
        await call.run(guest, request, stdin)
    except BaseException:
        session.outputs.note_unread_report(call.stream_id)
        raise


async def _complete_result(session: Session, guest: Guest, call: Call) -> Result:
    """Deliver the call's output files, and add what only the sandbox knows."""
    result = call.result(session.id, session.scope)
    files, copy_notes = await session.outputs.deliver(
        guest, call.changed_outputs, session.audit_log
    )
    result.files.extend(files)
    result.notes.extend(copy_notes)
    result.notes.extend(session.gateway.notes(result.text))
    result.notes.extend(dict.fromkeys(session.notices))
    session.notices.clear()
    if guest.lost:
        session.state_loss.mark_reported(guest)
    notice = session.state_loss.take_notice()
    if notice is not None:
        result.notes.append(notice)
    if guest.lost or notice is not None:
        return result.model_copy(update={"state_lost": True})
    return result


def _audit_limits(
    session: Session, guest: Guest, call: Call, result: Result, timeout: float
) -> None:
    policy = session.config.policy
    if result.status == "timeout":
        session.audit_log.emit_limit("timeout", timeout)
    # A guest that was ended for its memory says so with its end, since it may have been idle.
    if (result.status == "out_of_memory" or call.memory_ran_out) and not guest.ran_out_of_memory:
        session.audit_log.emit_limit("memory_mb", policy.memory_mb)
    if result.dropped_bytes:
        session.audit_log.emit_limit("max_output_bytes", policy.max_output_bytes)

"""Calls and files in a caller's sandbox, for the tool and the frameworks' slots. On the core."""

import posixpath
import shlex
from collections.abc import Awaitable, Callable, Mapping

from agent_sandbox._agents.binding import Approved, Visit
from agent_sandbox._agents.replies import failure
from agent_sandbox._errors import DeniedError, SandboxClosedError, SandboxTimeoutError
from agent_sandbox._gate import Ask, Decision, GateRequest
from agent_sandbox._result import Result
from agent_sandbox._sandbox import files
from agent_sandbox._sandbox.execution import denial, exec_command
from agent_sandbox._sandbox.session import Session


async def outcome(
    visit: Visit,
    request: GateRequest,
    decision: Decision,
    work: Callable[[Session], Awaitable[Result]],
) -> Result:
    """What a model can outwait is a Result; a fault of the host's is raised."""
    if refusal := await visit.refusal(request, decision):
        return visit.record(denial(refusal, scope=visit.path))
    pool = visit.pool
    try:
        return await visit.call(work)
    except SandboxTimeoutError:
        await visit.audit_log.record("limit", limit="max_live")
        problem = "Busy", "No sandbox is free, so nothing ran. Try again."
    except SandboxClosedError:
        pool._leases.check_open()
        problem = "Closed", "The sandbox was closed before the code ran."
    return visit.record(failure(*problem, visit.path).result)


async def execute(
    visit: Visit,
    command: str | list[str],
    timeout: float | None,
    *,
    env: Mapping[str, str] | None = None,
    approved: bool = False,
) -> Result:
    """A model chooses `timeout`, so it can only shorten the policy's."""
    shown = command if isinstance(command, str) else shlex.join(command)
    request = GateRequest("exec", shown, "bash", env=env or None, scope=visit.path)
    decision = await visit.decide_from_core(request)

    async def work(session: Session) -> Result:
        most = session.config.policy.timeout
        seconds = min(timeout, most) if timeout and timeout > 0 else most
        return await exec_command(session, command, None, env, None, seconds, None)

    return await outcome(
        visit, request, Approved() if approved and isinstance(decision, Ask) else decision, work
    )


def remarks(result: Result) -> str:
    """What the sandbox itself has to say, for a slot that passes output on as it is."""
    said = [result.error.message] if result.error and result.error.message else []
    return "".join(f"\n[{remark}]" for remark in (*said, *result.notes))


async def read_file(visit: Visit, path: str) -> bytes:
    return await visit.perform(lambda session: files.read_file(session, path))


async def write_file(visit: Visit, path: str, content: bytes) -> None:
    path = "/" + posixpath.normpath(path).lstrip("/")  # the gate sees the path that is used
    request = GateRequest("write", path=path, scope=visit.path)
    if refusal := await visit.refusal(request, await visit.decide_from_core(request)):
        raise DeniedError(refusal)
    await visit.perform(lambda session: files.write_file(session, path, content))

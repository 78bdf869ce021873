"""`pause` and `resume`."""

from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._sandbox.session import Session


async def pause(session: Session) -> None:
    session.check_open()
    async with session.interpreter_lock, session.use() as guest:
        session.require(Capability.PAUSE)
        async with session.audit_log.operation("pause"):
            await guest.pause()


async def resume(session: Session) -> None:
    async with session.use() as guest:
        if guest.is_paused:
            async with session.audit_log.operation("resume"):
                await guest.resume()

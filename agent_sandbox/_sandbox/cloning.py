"""`pause`, `resume` and `fork`."""

from dataclasses import replace

from agent_sandbox._backends import features
from agent_sandbox._sandbox.session import Session


async def pause(session: Session) -> None:
    session.check_open()
    async with session.code_turn:
        guest, backend = await session.guest(), session.template.backend
        features.require(["pause"], backend.lacks, backend.title)
        async with session.audit_log.operation("pause"):
            await guest.pause()


async def resume(session: Session) -> None:
    guest = await session.guest()
    if guest.is_paused:
        async with session.audit_log.operation("resume"):
            await guest.resume()


async def fork(parent: Session) -> Session:
    parent.check_open()
    child = Session(replace(parent.config, inputs={}), scope=parent.scope)
    try:
        async with parent.code_turn:
            await parent.guest()
            async with parent.audit_log.operation("fork", fork=child.id):
                child.origin = await parent.snapshot()
        # Clients that are already running trust the parent's.
        child.gateway.authority = parent.gateway.authority
        child.loss_untold, child.provenance = parent.loss_untold, {"forked_from": parent.id}
        await child.inputs.share(parent.inputs)
        parent.check_open()  # or some of those may have been removed meanwhile
        await child.guest()
    except BaseException:
        await child.close()
        raise
    return child

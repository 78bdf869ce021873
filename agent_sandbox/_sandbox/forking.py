"""`fork`."""

from dataclasses import replace

from agent_sandbox._sandbox.session import Session


async def fork(parent: Session) -> Session:
    parent.check_open()
    child = Session(replace(parent.config, inputs={}), scope=parent.scope)
    try:
        async with (
            parent.interpreter_lock,
            parent.use(),
            parent.audit_log.operation("fork", fork=child.id),
        ):
            snapshot = await parent.lifecycle.snapshot()
            child.lifecycle.start_as_copy(snapshot, {"forked_from": parent.id})
        child.continue_from(parent)
        await child.inputs.share(parent.inputs)
        # A parent that has closed meanwhile may have removed some of those inputs.
        parent.check_open()
        await child.guest()
    except BaseException:
        await child.close()
        raise
    return child

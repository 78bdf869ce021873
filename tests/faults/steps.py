"""Makes a fault strike at the nth await of an operation, in whichever of its tasks that is."""

import asyncio
from collections.abc import Coroutine
from itertools import count

from agent_sandbox._bridge import core_loop


class _Counted(Coroutine):
    def __init__(self, work, on_await):
        self._work, self._on_await = work, on_await

    def send(self, value):
        awaited = self._work.send(value)
        self._on_await()
        return awaited

    def throw(self, *error):
        return self._work.throw(*error)

    def __await__(self):
        raise NotImplementedError("only a task drives it")


def strike(operation, step, fault):
    """Returns the caller's finished task, and whether it lasted until `fault(task)` was called."""

    async def drive():
        loop, awaits, struck, callers = asyncio.get_running_loop(), count(1), [], []

        def on_await():
            if next(awaits) == step and callers and not callers[0].done():
                struck.append(fault(callers[0]))

        loop.set_task_factory(lambda _, work, **how: asyncio.Task(_Counted(work, on_await), **how))
        try:
            callers.append(loop.create_task(operation()))
            await asyncio.wait(callers)
        finally:
            loop.set_task_factory(None)
        return callers.pop(), bool(struck)  # tasks that outlive it must not keep its result

    return asyncio.run_coroutine_threadsafe(drive(), core_loop()).result()


def steps(backend, stride=1):
    """An emulated host has time for only a few, so there they grow apart."""
    return count(1, stride) if backend == "gvisor" else (3 * 4**n for n in count())

import asyncio
import signal
import threading

import pytest

from agent_sandbox._bridge import run


def test_ctrl_c_stops_a_blocking_call_whichever_thread_gets_the_signal():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_over = []

    async def work():
        await asyncio.sleep(0.1)  # so that the caller is in its wait
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        await asyncio.sleep(30)
        is_over.append(True)

    with pytest.raises(KeyboardInterrupt):
        run(work())
    assert not is_over

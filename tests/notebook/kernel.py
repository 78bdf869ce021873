"""Runs in a guest: gives cells to a real ipykernel, and prints what each one caused, as JSON."""

import json
import os
import sys

from jupyter_client.manager import KernelManager

os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
manager = KernelManager(transport="ipc", ip="/tmp/kernel")
manager.start_kernel()
client = manager.blocking_client()
client.start_channels()
client.wait_for_ready(120)


def messages_of(cell):
    messages = []
    client.execute_interactive(cell, allow_stdin=False, timeout=120, output_hook=messages.append)
    return [(message["msg_type"], message["content"]) for message in messages]


with open(sys.argv[1]) as cells, open(sys.argv[2], "w") as answers:
    json.dump([messages_of(cell) for cell in json.load(cells)], answers)
manager.shutdown_kernel(now=True)

"""Finds out what the pod was really given: which kernel, and whether a network."""

import ctypes
import ipaddress
import os
import select
import socket
import time
from contextlib import ExitStack, suppress
from typing import Literal

_KUBELET_PORT = 10250
# This is long enough for a lost first packet to be sent again.
_CONNECT_SECONDS = 2.0
# A network plugin may apply its policy a little after the pod has started.
_SETTLE_SECONDS = 10.0
_SYSLOG_READ_ALL = 3
_SYSLOG_BYTES = 4096

_Address = tuple[str, int]


def kernel() -> Literal["gvisor", "kata", "unknown"]:
    log = ctypes.create_string_buffer(_SYSLOG_BYTES)
    ctypes.CDLL(None).klogctl(_SYSLOG_READ_ALL, log, _SYSLOG_BYTES)
    if log.value.partition(b"\n")[0].endswith(b"] Starting gVisor..."):
        return "gvisor"
    with open("/proc/cmdline") as command_line, open("/proc/mounts") as mounts:
        if "kata-containers.target" in command_line.read() or "kataShared /" in mounts.read():
            return "kata"
    return "unknown"


def reachable_address() -> str | None:
    """Try the two addresses that every cluster has: its API server's and the node's."""
    addresses = [(os.environ["NODE_ADDRESS"], _KUBELET_PORT)]
    # Some clusters put a name here, which a pod without DNS cannot look up.
    with suppress(ValueError):
        api_server = str(ipaddress.ip_address(os.environ["KUBERNETES_SERVICE_HOST"]))
        addresses.insert(0, (api_server, int(os.environ["KUBERNETES_SERVICE_PORT"])))
    settled_at = time.monotonic() + _SETTLE_SECONDS
    while True:
        reached = _first_to_accept(addresses)
        if reached is None:
            return None
        if time.monotonic() > settled_at:
            return f"{reached[0]} on port {reached[1]}"
        time.sleep(_CONNECT_SECONDS)


def _first_to_accept(addresses: list[_Address]) -> _Address | None:
    """A refusal counts as no network, since some plugins enforce a policy by refusing."""
    with ExitStack() as stack:
        attempts = {}
        for address in addresses:
            attempt = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
            stack.enter_context(attempt)
            attempt.setblocking(False)
            attempt.connect_ex(address)
            attempts[attempt] = address
        give_up_at = time.monotonic() + _CONNECT_SECONDS
        for attempt, address in attempts.items():
            select.select([], [attempt], [], max(0.0, give_up_at - time.monotonic()))
            with suppress(OSError):
                attempt.getpeername()
                return address
    return None

"""The link container: holds the guest's channel while the host's exec streams come and go.

It is the pod's main container, so when it ends, the kubelet ends the guest and all of the code.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial

from agent_sandbox._protocol.codec import decode_message, encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Decoder, Frame, Kind, encode
from agent_sandbox._protocol.pod_link import (
    WINDOW_BYTES,
    InputChange,
    LinkHello,
    LinkReady,
    ReplayBuffer,
)

from . import GUEST_ADDRESS, LINK_ADDRESS, MANIFEST, survey
from .inputs import InputWriter

_GUEST_START_SECONDS = 300
_POLL_SECONDS = 5.0


class _Exec:
    """One exec stream: the standard input and output of an `attach` process."""

    def __init__(self, attached: socket.socket) -> None:
        self._attached = attached
        _, (self.input, self.output), _, _ = socket.recv_fds(attached, 1, 2)
        os.set_blocking(self.input, False)
        os.set_blocking(self.output, False)
        self.decoder = Decoder()
        self.outbox = bytearray()
        self.is_greeted = False

    def close(self) -> None:
        os.close(self.input)
        os.close(self.output)
        self._attached.close()


class Link:
    def __init__(
        self, guest: socket.socket, ready: partial[LinkReady], lease_seconds: float
    ) -> None:
        self._guest: socket.socket | None = guest
        self._ready = ready
        self._lease_seconds = lease_seconds
        self._heard_at = time.monotonic()
        self._session: str | None = None
        self._exec: _Exec | None = None
        self._replay = ReplayBuffer()
        self._last_acknowledgement = b""
        self._to_guest = bytearray()
        self._inputs = InputWriter()
        self._listener = socket.create_server(LINK_ADDRESS, family=socket.AF_UNIX)
        guest.setblocking(False)

    def run(self) -> None:
        while time.monotonic() - self._heard_at < self._lease_seconds:
            readable = self._wait()
            if self._exec is not None and self._exec.input in readable:
                self._read_from_host(self._exec)
            if self._guest is not None and self._guest.fileno() in readable:
                self._read_from_guest(self._guest)
            if self._listener.fileno() in readable:
                self._accept()
            self._write_to_guest()
            self._write_to_host()

    def _wait(self) -> list[int]:
        readers = [self._listener.fileno()]
        writers = []
        if self._exec is not None:
            readers.append(self._exec.input)
            if self._exec.outbox:
                writers.append(self._exec.output)
        if self._guest is not None:
            if self._replay.has_room:
                readers.append(self._guest.fileno())
            if self._to_guest:
                writers.append(self._guest.fileno())
        return select.select(readers, writers, [], _POLL_SECONDS)[0]

    def _accept(self) -> None:
        """The newest exec wins, since an older one may be dead without a sign of it."""
        attached, _ = self._listener.accept()
        try:
            newest = _Exec(attached)
        except ValueError:
            # The process was killed before it had sent its streams.
            attached.close()
            return
        self._drop_exec()
        self._exec = newest

    def _drop_exec(self) -> None:
        if self._exec is not None:
            self._exec.close()
            self._exec = None

    def _read_from_host(self, host: _Exec) -> None:
        try:
            data = os.read(host.input, MAX_PAYLOAD)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop_exec()
            return
        self._heard_at = time.monotonic()
        for frame in host.decoder.feed(data):
            self._take(host, frame)

    def _take(self, host: _Exec, frame: Frame) -> None:
        if frame.kind is Kind.HELLO:
            self._greet(host, decode_message(frame.payload, LinkHello))
            return
        if frame.kind is Kind.CREDIT:
            self._replay.take_acknowledgement(frame)
            self._acknowledge(host)
            return
        self._replay.count(frame)
        if frame.kind is Kind.DATA:
            self._to_guest += frame.payload
        elif frame.kind is Kind.BLOB:
            self._inputs.add_content(frame.payload)
        elif reply := self._inputs.change(decode_message(frame.payload, InputChange)):
            self._send(Kind.MESSAGE, encode_message(reply))

    def _greet(self, host: _Exec, hello: LinkHello) -> None:
        if self._session not in (None, hello.session):
            raise SystemExit("another host has attached, and a pod serves only one")
        self._session = hello.session
        self._lease_seconds = hello.lease_seconds
        ready = self._ready(received=self._replay.received)
        host.outbox += encode(Kind.HELLO, 0, encode_message(ready))
        host.outbox += self._replay.resume(hello.received)
        host.is_greeted = True
        self._last_acknowledgement = self._replay.acknowledgement()

    def _acknowledge(self, host: _Exec) -> None:
        """A guest that does not read gets no more sent, but the host must see that we live."""
        if len(self._to_guest) < WINDOW_BYTES:
            self._last_acknowledgement = self._replay.acknowledgement()
        host.outbox += self._last_acknowledgement

    def _read_from_guest(self, guest: socket.socket) -> None:
        try:
            data = guest.recv(MAX_PAYLOAD)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._send(Kind.DATA, data)
            return
        if self._session is None:
            raise SystemExit("the guest program has ended")
        self._guest = None
        self._send(Kind.CLOSE, b"")

    def _send(self, kind: Kind, payload: bytes) -> None:
        frame = encode(kind, 0, payload)
        self._replay.keep(frame)
        if self._exec is not None and self._exec.is_greeted:
            self._exec.outbox += frame

    def _write_to_guest(self) -> None:
        if self._guest is not None and self._to_guest:
            # If the guest has gone, the next read says so.
            with suppress(OSError):
                del self._to_guest[: self._guest.send(self._to_guest)]

    def _write_to_host(self) -> None:
        host = self._exec
        if host is None:
            return
        has_room = len(self._to_guest) < WINDOW_BYTES
        if host.is_greeted and has_room and self._replay.owes_acknowledgement:
            self._acknowledge(host)
        try:
            while host.outbox:
                del host.outbox[: os.write(host.output, host.outbox)]
        except BlockingIOError:
            return
        except OSError:
            self._drop_exec()


def _connect_to_guest() -> socket.socket:
    give_up_at = time.monotonic() + _GUEST_START_SECONDS
    guest = socket.socket(socket.AF_UNIX)
    while guest.connect_ex(GUEST_ADDRESS):
        if time.monotonic() > give_up_at:
            raise SystemExit("the guest program did not start")
        time.sleep(0.05)
    return guest


def main(unclaimed_seconds: float) -> None:
    """`unclaimed_seconds` is how long to wait for a first host."""
    # Process 1 gets only the signals that it handles.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.umask(0o022)
    reachable = survey.reachable_address()
    guest = _connect_to_guest()
    with guest.makefile("rb") as lines:
        greeting = lines.readline()
    if not greeting:
        raise SystemExit("the guest program has ended")
    with open(MANIFEST, "rb") as file:
        tag = json.load(file)["tag"]
    ready = partial(
        LinkReady,
        tag=tag,
        kernel=survey.kernel(),
        reachable=reachable,
        problem=json.loads(greeting),
    )
    Link(guest, ready, unclaimed_seconds).run()

"""256 MB into a guest and out again, on gVisor."""

import os
import tempfile
import threading
from pathlib import Path

import peers
from bare_runsc import BareRunsc, piped
from measure import Row, expect, interleaved, timed

from agent_sandbox import Image, Sandbox

_BYTES = 256_000_000


def _echo(cat, data):
    """Read the echo into new memory each time, as `files.read` does."""
    sending = threading.Thread(target=cat.input.sendall, args=(data,))
    sending.start()
    with cat.output.makefile("rb") as echo:
        expect(echo.read(len(data)) == data, True)
    sending.join()


def rows():
    data = os.urandom(_BYTES)
    with (
        tempfile.TemporaryDirectory() as scratch,
        BareRunsc(Image.minimal(), Path(scratch)).run("/bin/cat") as cat,
        Sandbox(image=Image.minimal(), backend="gvisor") as sandbox,
        piped(peers.bubblewrap("cat"), Path(scratch)) as peer,
    ):

        def through_files():
            sandbox.files.write("data", data)
            expect(sandbox.files.read("data") == data, True)

        def files():
            taken = timed(through_files)()
            sandbox.files.remove("data")
            return taken

        pipes = timed(lambda: _echo(cat, data)), timed(lambda: _echo(peer, data))
        moved, echoed, *rest = interleaved(files, *pipes, rounds=7)
    what = "256 MB in and out through `files`"
    yield Row(what, moved, "`cat` in bare runsc", echoed, 3, peers.named(rest))

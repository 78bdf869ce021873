"""The request loop."""

from __future__ import annotations

import builtins
import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback
from typing import Any

from . import displays, libraries, seeds, user_site
from .cells import Cells
from .streams import Streams


class Driver:
    def __init__(self, requests: str, replies: str) -> None:
        self._requests = open(requests, "rb")  # noqa: SIM115
        self._replies = open(replies, "wb")  # noqa: SIM115
        self._pid = os.getpid()
        self._streams = Streams()
        self._cells = Cells()
        self._displays = displays.install(self._send, self._streams.is_current)
        builtins.display = self._displays.display  # type: ignore[attr-defined]
        libraries.install()
        seeds.watch()
        user_site.watch()

    def serve(self) -> None:
        self._send({})
        while header := self._requests.readline().decode().split():
            verb, *paths, size = header
            body = self._requests.read(int(size)).decode()
            if verb == "run":
                self._run(body, *paths)
            elif verb == "preload":
                self._send(self._preload(_loads(body)))
            elif verb == "wake":
                self._send(_settle_in(_loads(body), is_new=False))
            else:
                self._cells.forget_warm_up()
                self._send(_settle_in(_loads(body), is_new=True))

    def _run(self, code: str, stdout: str, stderr: str) -> None:
        self._streams.attach(stdout, stderr)
        self._displays.begin()
        reply = self._cells.run(code, self._displays)
        self._streams.flush()
        if os.getpid() != self._pid:  # the code forked, and this copy has reached its end
            os._exit(reply["exit_code"])
        self._write(reply)
        # After the reply, so that the caller does not wait for it.
        self._streams.repair()
        self._cells.listen_for_interrupts()

    def _preload(self, modules: list[str]) -> dict[str, Any]:
        for name in modules:
            try:
                importlib.import_module(name)
            except BaseException as error:
                reason = "".join(traceback.format_exception_only(type(error), error)).strip()
                return {"problem": f"importing {name} failed with {reason}"}
        self._cells.warm_up(self._displays)
        gc.collect()
        gc.freeze()  # a collection would copy every page that the clones could share
        return {}

    def _send(self, message: dict[str, Any]) -> None:
        if os.getpid() == self._pid:
            self._write(message)

    def _write(self, message: dict[str, Any]) -> None:
        self._replies.write(f"\n{_dumps(message)}\n".encode())
        self._replies.flush()


# Taken now, since the code may patch the module.
_dumps, _loads = json.dumps, json.loads


def _settle_in(environment: dict[str, str], *, is_new: bool) -> dict[str, Any]:
    if is_new:
        os.chdir(os.environ["HOME"])  # a fresh mount may cover the folder that we started in
    os.environ.update(environment)
    if "TZ" in environment:
        time.tzset()
    seeds.reseed(keep_chosen=not is_new)
    return {}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    driver = Driver(*sys.argv[1:3])
    sys.argv[:] = [""]
    sys.path.insert(0, "")
    driver.serve()

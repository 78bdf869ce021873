"""The request loop."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
import time
import traceback
from types import ModuleType

from .. import messages
from . import displays, event_loop, import_hooks, jobs, libraries, seeds, user_site
from .cells import Cells, run_scratch_cell
from .streams import Streams

_READY: messages.Ready = {"type": "ready"}


class Driver:
    def __init__(self, requests_path: str, replies_path: str) -> None:
        self._requests = open(requests_path, "rb")  # noqa: SIM115
        self._replies = open(replies_path, "wb")  # noqa: SIM115
        self._pid = os.getpid()
        self._streams = Streams()
        self._host_tools: ModuleType | None = None
        self._displays = displays.install(self._send, self._streams.is_current)
        import_hooks.install()
        event_loop.install()
        libraries.install()
        seeds.watch()
        user_site.watch()
        self._cells = Cells()

    def serve(self) -> None:
        self._send(_READY)
        while True:
            request = messages.read_request(self._requests)
            if request is None:
                return
            if isinstance(request, messages.Run):
                self._run(request)
            elif isinstance(request, messages.Preload):
                self._send(self._preload(request))
            elif isinstance(request, messages.Configure):
                self._send(self._configure(request))
            elif isinstance(request, messages.Reconfigure):
                self._send(self._reconfigure(request))
            elif isinstance(request, messages.LoadTools):
                self._send(self._load_tools(request))
            elif isinstance(request, messages.CheckThreads):
                self._send({"type": "threads", "are_working": jobs.has_working_threads()})
            elif isinstance(request, messages.WarmUp):
                self._warm_up()

    def _run(self, request: messages.Run) -> None:
        self._streams.attach(request.stdout_path, request.stderr_path)
        self._displays.begin()
        result = self._cells.run(request.code.decode(), self._displays)
        self._streams.flush()
        if os.getpid() != self._pid:
            # The code forked, and this copy has reached its end.
            os._exit(result["exit_code"])
        self._write(result)
        # These come after the reply, so that the caller does not wait for them.
        self._streams.repair()
        self._cells.listen_for_interrupts()

    def _warm_up(self) -> None:
        """Take those steps of `_run` that change nothing when they are repeated."""
        run_scratch_cell()
        self._streams.flush()
        self._streams.repair()
        self._cells.listen_for_interrupts()
        self._send(_READY)

    def _preload(self, request: messages.Preload) -> messages.Ready | messages.Problem:
        for name in request.modules:
            try:
                importlib.import_module(name)
            except BaseException as error:
                reason = "".join(traceback.format_exception_only(type(error), error)).strip()
                return {"type": "problem", "message": f"importing {name} failed with {reason}"}
        self._cells.warm_up(self._displays)
        gc.collect()
        gc.freeze()  # A collection would copy every page that the clones could share.
        return _READY

    def _configure(self, request: messages.Configure) -> messages.Ready:
        self._cells.forget_warm_up()
        _update_environment(request.environment)
        if "HOME" in request.environment:
            user_site.follow_home()
        seeds.reseed(keep_explicit_seeds=False)
        return _READY

    def _reconfigure(self, request: messages.Reconfigure) -> messages.Ready:
        _update_environment(request.environment)
        seeds.reseed(keep_explicit_seeds=True)
        return _READY

    def _load_tools(self, request: messages.LoadTools) -> messages.Ready:
        if self._host_tools is None:
            # The code's own folder comes first on the path, and must not shadow these imports.
            own_path = sys.path
            sys.path = [request.folder, *filter(None, own_path)]
            try:
                sys.modules.pop("host_tools", None)
                self._host_tools = importlib.import_module("host_tools")
            finally:
                sys.path = own_path
        self._host_tools._load(self._cells.namespace)
        return _READY

    def _send(self, reply: messages.Reply) -> None:
        """Write a reply, unless this process is a copy that the code forked."""
        if os.getpid() == self._pid:
            self._write(reply)

    def _write(self, reply: messages.Reply) -> None:
        self._replies.write(messages.encode_reply(reply))
        self._replies.flush()


def _update_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    if "TZ" in environment:
        time.tzset()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    driver = Driver(requests_path=sys.argv[1], replies_path=sys.argv[2])
    sys.argv[:] = [""]
    sys.path[:] = ["", *filter(None, sys.path)]
    driver.serve()

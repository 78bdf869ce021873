"""Runs one piece of code in the namespace that all calls share."""

from __future__ import annotations

import ast
import importlib
import inspect
import linecache
import os
import re
import signal
import sys
import types
from contextlib import suppress
from typing import Any, Protocol

from ..messages import Error, Result
from . import event_loop, installs, tracebacks
from .displays import Displays
from .plain_shell import FLAGS, PlainShell
from .truncation import truncate

_SCRATCH_CELL = (
    ("rows = {'a': 1.5}; n = rows.get('b', 0) + len(globals())", "exec"),
    ("[n, f'{n}'.splitlines(), sorted(rows)]", "eval"),
)


class Shell(Protocol):
    def evaluate(self, source: str, name: str) -> object:
        """Return the value of the last expression, or raise what the code raised."""

    def present(self, value: object) -> str | None:
        """Send a value's rich forms, and return its plain one, unless it has displayed itself."""


class Cells:
    def __init__(self) -> None:
        # A real __main__, so that pickle, dataclasses and multiprocessing find what is defined.
        self._main = types.ModuleType("__main__")
        sys.modules["__main__"] = self._main
        self._count = 0
        self._shell = _best_shell(self._main)
        self._interruptible = False
        self.listen_for_interrupts()
        _find_classes_in_cells()

    @property
    def namespace(self) -> dict[str, Any]:
        return self._main.__dict__

    def run(self, source: str, displays: Displays) -> Result:
        result: Result = {"type": "result", "exit_code": 0}
        try:
            try:
                self._interruptible = True
                value = self._evaluate(source)
                if value is not None:
                    self._main.__dict__["_"] = value
                    text = self._shell.present(value)
                    if text is not None:
                        result["value"] = truncate(text)
                displays.finish()
            finally:
                self._interruptible = False
        except SystemExit as request:
            result = _result_of_exit(request)
            self._show_figures_after_failure(displays)
        except BaseException as error:
            result = {"type": "result", "exit_code": 1, "error": tracebacks.describe(error)}
            if isinstance(error, Exception) and not isinstance(error, MemoryError):
                self._show_figures_after_failure(displays)
        displays.discard_figures()
        return result

    def listen_for_interrupts(self) -> None:
        """Repeated after each call. If one ignores SIGINT, the next must still be interruptible."""
        signal.signal(signal.SIGINT, self._on_interrupt)

    def warm_up(self, displays: Displays) -> None:
        """Import what running and failing need, before there is a snapshot or a user's module."""
        for source in ("1", "1 / 0", "1 +"):
            self.run(source, displays)

    def forget_warm_up(self) -> None:
        self._count = 0
        self._main.__dict__.pop("_", None)

    def _on_interrupt(self, *_: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt

    def _show_figures_after_failure(self, displays: Displays) -> None:
        try:
            self._interruptible = True
            displays.finish()
        except BaseException:
            pass  # The code's own failure is the one to report.
        finally:
            self._interruptible = False

    def _evaluate(self, source: str) -> object:
        self._count += 1
        name = f"<cell {self._count}>"
        self._main.__dict__.pop("__warningregistry__", None)  # Every cell has a line 1.
        if "import" in source:
            importlib.invalidate_caches()  # A module written a moment ago could be missed.
            installs.catch_up(source)
        if "asyncio" in source:
            event_loop.make_current()
        try:
            return self._shell.evaluate(source, name)
        finally:
            if "pip" in source:
                installs.catch_up("")


def _best_shell(main: types.ModuleType) -> Shell:
    try:
        from .ipython_shell import IPythonShell
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "IPython":
            raise
        return PlainShell(main)
    return IPythonShell(main)


def run_scratch_cell() -> None:
    """Touch the pages of the parser and the compiler, away from the code's own namespace."""
    # The code may have replaced any of these names.
    with suppress(Exception):
        namespace: dict[str, object] = {}
        for source, mode in _SCRATCH_CELL:
            tree: Any = ast.parse(source, "<scratch>", mode)
            code = compile(tree, "<scratch>", mode, FLAGS, dont_inherit=True)
            truncate(repr(eval(code, namespace)))


def _find_classes_in_cells() -> None:
    """`inspect` looks for a class in its module's file, and __main__ has one for each cell."""
    original_getfile = inspect.getfile

    def getfile(object: Any) -> str:
        if isinstance(object, type) and object.__module__ == "__main__":
            definition = re.compile(rf"\s*class\s+{re.escape(object.__name__)}\b")
            for name in reversed(linecache.cache):
                if not name.startswith("<cell"):
                    continue
                if any(definition.match(line) for line in linecache.getlines(name)):
                    return name
        return original_getfile(object)

    inspect.getfile = getfile


def _result_of_exit(request: SystemExit) -> Result:
    code = request.code
    if code is None or code == 0:
        return {"type": "result", "exit_code": 0}
    if isinstance(code, int):
        exit_code = code % 256 or 1
    else:
        exit_code = 1
        os.write(2, f"{code}\n".encode(errors="replace"))
    error: Error = {"name": "SystemExit", "message": truncate(str(code))}
    return {"type": "result", "exit_code": exit_code, "error": error}

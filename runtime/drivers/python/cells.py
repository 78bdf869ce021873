"""Runs one piece of code in the namespace that all calls share."""

from __future__ import annotations

import ast
import importlib
import inspect
import io
import linecache
import os
import re
import signal
import sys
import tokenize
import types
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from ..messages import Error, Result
from . import magics, tracebacks, user_site
from .displays import Displays
from .truncation import truncate

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_SCRATCH_CELL = (
    ("rows = {'a': 1.5}; n = rows.get('b', 0) + len(globals())", "exec"),
    ("[n, f'{n}'.splitlines(), sorted(rows)]", "eval"),
)


class Cells:
    def __init__(self) -> None:
        # A real __main__, so that pickle, dataclasses and multiprocessing find what is defined.
        self._main = types.ModuleType("__main__")
        sys.modules["__main__"] = self._main
        self._count = 0
        self._loop: Any = None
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
                    result["value"] = truncate(displays.present(value))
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
        # No modification time, so that linecache keeps the lines for tracebacks and `inspect`.
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        self._main.__dict__.pop("__warningregistry__", None)  # Every cell has a line 1.
        if "import" in source:
            importlib.invalidate_caches()  # A module written a moment ago could be missed.
            user_site.read_new_path_files()
        tree = _parse(source, name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr):
            return self._execute(tree, name, "exec")
        tree.body.pop()
        if tree.body:
            self._execute(tree, name, "exec")
        value = self._execute(ast.Expression(last.value), name, "eval")
        return None if ";" in source and _ends_in_semicolon(source) else value

    def _execute(self, tree: ast.Module | ast.Expression, name: str, mode: str) -> object:
        code = compile(tree, name, mode, _FLAGS, dont_inherit=True)
        result = eval(code, self._main.__dict__)
        return self._await(result) if code.co_flags & inspect.CO_COROUTINE else result

    def _await(self, coroutine: Coroutine[Any, Any, object]) -> object:
        """The loop runs only for code that awaits, so `asyncio.run` works in all other code."""
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            if task.cancel():  # Otherwise it would carry on during the next call that awaits.
                self._loop.run_until_complete(asyncio.wait([task], timeout=0.2))
            else:
                task.exception()  # Retrieve it, so that asyncio does not log it later.
            raise


def run_scratch_cell() -> None:
    """Touch the pages of the parser and the compiler, away from the code's own namespace."""
    # The code may have replaced any of these names.
    with suppress(Exception):
        namespace: dict[str, object] = {}
        for source, mode in _SCRATCH_CELL:
            tree: Any = ast.parse(source, "<scratch>", mode)
            code = compile(tree, "<scratch>", mode, _FLAGS, dont_inherit=True)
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


def _parse(source: str, name: str) -> ast.Module:
    try:
        return ast.parse(source, name)
    except SyntaxError:
        translated = magics.translate(source)
        if translated == source:
            raise
    return ast.parse(translated, name)


def _ends_in_semicolon(source: str) -> bool:
    ignored = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.DEDENT, tokenize.ENDMARKER)
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    significant = [token.string for token in tokens if token.type not in ignored]
    return significant[-1:] == [";"]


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

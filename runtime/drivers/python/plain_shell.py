"""Runs a cell in an image that has no IPython."""

from __future__ import annotations

import ast
import builtins
import inspect
import io
import linecache
import tokenize
from types import CodeType, ModuleType

from . import displays, event_loop, magics

FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class PlainShell:
    def __init__(self, main: ModuleType) -> None:
        self._namespace = main.__dict__
        builtins.display = displays.current().display  # type: ignore[attr-defined]

    def evaluate(self, source: str, name: str) -> object:
        """Return the value of the last expression, or raise what the code raised."""
        # No modification time, so that linecache keeps the lines for tracebacks and `inspect`.
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree = _parse(source, name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [compile(tree, name, "exec", FLAGS, dont_inherit=True)] if tree.body else []
        if isinstance(last, ast.Expr):
            expression = ast.Expression(last.value)
            parts.append(compile(expression, name, "eval", FLAGS, dont_inherit=True))
        value = None
        if any(map(_awaits, parts)):
            value = event_loop.run(self._await_all(parts))
        else:
            for part in parts:
                value = eval(part, self._namespace)
        return None if ";" in source and _ends_in_semicolon(source) else value

    def present(self, value: object) -> str | None:
        return displays.current().present(value)

    async def _await_all(self, parts: list[CodeType]) -> object:
        value = None
        for part in parts:
            value = eval(part, self._namespace)
            if _awaits(part):
                value = await value
        return value


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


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

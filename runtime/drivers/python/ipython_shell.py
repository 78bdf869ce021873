"""Runs a cell on IPython's own shell, with no kernel. Importing this needs IPython."""

# Much of IPython has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import builtins
import re
import sys
import warnings
from contextlib import nullcontext
from types import FrameType, ModuleType
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.inputtransformer2 import TransformerManager, leading_empty_lines
from IPython.core.interactiveshell import InteractiveShell
from IPython.lib.pretty import pretty
from IPython.utils.text import LSString, SList
from traitlets.config import Config

from . import displays, event_loop, figures, magics, tracebacks

# The magics need these. The other names would hide Python's own, or keep old values in memory.
_KEPT_NAMES = ("_dh", "_ih", "_oh", "In", "Out")
_REPORTED_BY = ("run_code", "run_ast_nodes", "run_cell_async", "_run_cell")
_SCRIPT_RUNNERS = ("safe_execfile", "safe_execfile_ipy", "safe_run_module")
_CLEAN_UPS = TransformerManager().cleanup_transforms
_STARTS_PASTED = re.compile(r"\s*(?:>>>|In \[\d+\]:)|\n*[ \t]+\S")
# Otherwise an undefined name such as `history` would run a magic, and raise no NameError.
_COMMAND_WITHOUT_SIGIL = re.compile(r"(?:pip|cd|cat|mkdir|ls) +[^\s=]|(?:ls|pwd)\s*$")


class _Compiler(CachingCompiler):
    name = "<cell>"

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        """A magic such as %%capture runs a cell within the cell, which needs a name of its own."""
        name = self.name
        self.name = f"{name[:-1]}+>"
        return name


class _ValueHook(DisplayHook):
    def __call__(self, result: object = None) -> None:
        shell: Any = self.shell
        if ";" not in shell.source or not self.semicolon_at_end_of_expression(shell.source):
            shell.value = result


class _Publisher(DisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *_: Any, **__: Any) -> None:
        displays.current().show(data)

    def clear_output(self, wait: bool = False) -> None:
        """What has been sent cannot be taken back."""


class _Shell(InteractiveShell):
    source = ""
    value: object = None
    error: BaseException | None = None

    def transform_cell(self, raw_cell: str) -> str:
        """IPython's clean-ups would also strip prompts and blanks from the cell's strings."""
        clean_ups = _CLEAN_UPS if _STARTS_PASTED.match(raw_cell) else [leading_empty_lines]
        self.input_transformer_manager.cleanup_transforms = clean_ups
        self.automagic = bool(_COMMAND_WITHOUT_SIGIL.match(raw_cell))
        return str(super().transform_cell(raw_cell))

    def system(self, cmd: str) -> None:
        command = self._expanded(cmd, sys._getframe(1))
        self.user_ns["_exit_code"] = magics.run_in_bash(command)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        """IPython's own would swallow the interrupt of a timeout."""
        output = magics.output_of(self._expanded(cmd, sys._getframe(1)))
        return SList(output.splitlines()) if split else LSString(output)

    def _expanded(self, command: str, caller: FrameType) -> str:
        """IPython expands nothing if one name is the shell's, so `$dir/*` would become `/*`."""
        expanded = self.var_expand(command, depth=2)
        return magics.expand(command, caller) if expanded == command else str(expanded)

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """A cell's error is the call's, even in %%capture or %run. A formatter's is printed."""
        error = sys.exc_info()[1]
        caller = sys._getframe(1).f_code.co_name
        if error is None:
            return
        if caller in _SCRIPT_RUNNERS:
            raise error
        if caller in _REPORTED_BY:
            self.error = error
        else:
            print(tracebacks.describe(error)["traceback"], file=sys.stderr)

    showsyntaxerror = showtraceback
    showindentationerror = showtraceback

    def init_virtualenv(self) -> None:
        """It would add the packages of a variable's virtual environment to this Python's."""

    def enable_gui(self, gui: Any = None) -> None:
        """There is no screen."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, str]:
        return None, "inline"

    def _tee(self, channel: str) -> Any:
        """It would keep all that is ever printed."""
        return nullcontext()


class IPythonShell:
    def __init__(self, main: ModuleType) -> None:
        own_names = {*vars(main), "__builtins__"}
        self._shell: Any = _Shell.instance(
            config=_configuration(),
            user_module=main,
            ipython_dir="/tmp/.ipython",
            compiler_class=_Compiler,
            displayhook_class=_ValueHook,
            display_pub_class=_Publisher,
        )
        shell = self._shell
        for name in vars(main).keys() - own_names - set(_KEPT_NAMES):
            del vars(main)[name]
        for name in ("exit", "quit"):
            shell.builtin_trap.auto_builtins.pop(name, None)
        builtins.get_ipython = shell.get_ipython  # type: ignore[attr-defined]
        shell.loop_runner = event_loop.run
        shell.set_hook("show_in_pager", lambda _, data, *__, **___: print(_text_in(data)))
        self._use_our_formats()
        self._replace_magics()
        warnings.filterwarnings("ignore", "To exit: use 'exit'")

    def evaluate(self, source: str, name: str) -> object:
        shell = self._shell
        shell.compile.name = name
        shell.source = source
        try:
            shell.run_cell(source).raise_error()
            if shell.error is not None:
                raise shell.error
            return shell.value
        finally:
            # Otherwise a value, or the frames of a failure, would stay in memory.
            shell.value = shell.error = None
            shell.last_execution_result = shell.displayhook.exec_result = None

    def present(self, value: object) -> str | None:
        forms, _ = self._shell.display_formatter.format(value)
        displays.current().send(forms)
        return displays.text_of(forms) if forms else None

    def _use_our_formats(self) -> None:
        formatter = self._shell.display_formatter
        original = formatter.format

        def format_value(value: Any, include: Any = None, exclude: Any = None) -> tuple[Any, Any]:
            if type(value).__module__ == "builtins" or figures.is_picture(value):
                return displays.current().forms_of(value), {}
            if hasattr(type(value), "_ipython_display_"):
                return original(value, include, exclude)  # type: ignore[no-any-return]
            forms, metadata = original(value, include, [*(exclude or ()), "text/plain"])
            # Pretty-printing would put each item of a list on its own line, at a cost in tokens.
            text = pretty(value) if hasattr(type(value), "_repr_pretty_") else repr(value)
            return {"text/plain": text, **forms}, metadata

        formatter.format = format_value

    def _replace_magics(self) -> None:
        shell = self._shell
        for name in ("bash", "sh"):
            shell.register_magic_function(
                _script_magic(name, shell.find_cell_magic(name)), "cell", name
            )
        shell.register_magic_function(lambda line: None, "line", "matplotlib")
        shell.register_magic_function(self._load_autoreload, "line", "autoreload")

    def _load_autoreload(self, line: str) -> None:
        """Models often leave out the %load_ext, which then puts the real magic in this place."""
        self._shell.extension_manager.reload_extension("autoreload")
        self._shell.run_line_magic("autoreload", line)


def _script_magic(program: str, original: Any) -> Any:
    """IPython's own leaves a thread behind, with which the sandbox would never seem idle."""

    def run(line: str, cell: str) -> Any:
        if line.strip():
            return original(line, cell)
        magics.script(cell, f"/bin/{program}")
        return None

    return run


def _text_in(page: Any) -> str:
    return str(page["text/plain"] if isinstance(page, dict) else page)


def _configuration() -> Config:
    configuration = Config()
    configuration.HistoryManager.enabled = False  # It would need a thread and a database.
    configuration.InteractiveShell.colors = "nocolor"
    return configuration

"""A little of the notebook syntax, for an image without IPython. The rest is an error."""

from __future__ import annotations

import codeop
import os
import re
import shlex
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from . import displays

_THIS_MODULE = f"__import__('sys').modules[{__name__!r}]"
_LINE = re.compile(r"(\s*)(?:([A-Za-z_]\w*)\s*=\s*(?=!))?([!%])(?!=)(.*)")
_IGNORED_MAGICS = {"matplotlib", "config", "xmode"}
_SHELL_MAGICS = {"pip", "ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir", "pwd"}


def translate(source: str) -> str:
    """Return plain Python with the same line numbers."""
    first, _, body = source.lstrip("\n").partition("\n")
    if first.startswith("%%"):
        name, argument = _split(first[2:])
        return _cell_magic(name, argument, body)
    lines: list[str] = []
    for line in source.split("\n"):
        match = _LINE.fullmatch(line)
        if match and _starts_a_statement(lines, match[1]):
            indent, target, sigil, rest = match.groups()
            if target:
                line = f"{indent}{target} = {_THIS_MODULE}.shell({rest!r}, capture=True)"
            elif sigil == "!":
                line = f"{indent}{_THIS_MODULE}.shell({rest!r})"
            else:
                name, argument = _split(rest)
                line = indent + _line_magic(name, argument)
        lines.append(line)
    return "\n".join(lines)


def _split(magic: str) -> tuple[str, str]:
    name, _, argument = magic.strip().partition(" ")
    return name, argument.strip()


def _starts_a_statement(earlier: list[str], indent: str) -> bool:
    """False inside a string or brackets, where `%` and `!` mean something else."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            codeop.compile_command("\n".join([*earlier, f"{indent}del _"]), symbol="exec")
        except SyntaxError as error:
            return (error.lineno or 0) <= len(earlier) and "await" in error.msg
        try:  # Within a triple-quoted string even nonsense is merely incomplete.
            codeop.compile_command("\n".join([*earlier, f"{indent}$"]), symbol="exec")
        except SyntaxError:
            return True
    return False


def _line_magic(name: str, argument: str) -> str:
    if name in _IGNORED_MAGICS:
        return "pass"
    if name in _SHELL_MAGICS:
        return f"{_THIS_MODULE}.shell({f'{name} {argument}'!r})"
    if name == "time":
        return f"with {_THIS_MODULE}.timed(): {argument}"
    if name in ("cd", "env", "run", "timeit"):
        return f"{_THIS_MODULE}.magic_{name}({argument!r})"
    return _refusal(f"%{name}")


def _cell_magic(name: str, argument: str, body: str) -> str:
    if name in ("bash", "sh"):
        return f"{_THIS_MODULE}.script({body!r})"
    if name == "writefile":
        return f"{_THIS_MODULE}.write_file({argument!r}, {body!r})"
    if name == "timeit":
        return f"{_THIS_MODULE}.magic_timeit({body!r})"
    if name == "time":
        return f"{_THIS_MODULE}.time_until_call_ends()\n{translate(body)}"
    if name == "capture" and not argument:
        return f"\n{translate(body)}"
    return _refusal(f"%%{name} {argument}".strip())


def _refusal(magic: str) -> str:
    return f"raise SyntaxError({f'{magic} is not available here: write plain Python'!r})"


def _namespace() -> dict[str, object]:
    return sys.modules["__main__"].__dict__


def shell(command: str, *, capture: bool = False) -> list[str] | None:
    command = expand(command, sys._getframe(1))
    if capture:
        return output_of(command).splitlines()
    run_in_bash(command)
    return None


def expand(command: str, caller: FrameType) -> str:
    def variable(match: re.Match[str]) -> str:
        try:
            value = eval(match[1] or match[2], caller.f_globals, caller.f_locals)
        except Exception:
            return match[0]  # It is a variable of the shell's, or of awk's.
        return match[0] if callable(value) else str(value)

    if caller.f_globals is not _namespace():
        return command
    return re.sub(r"(?<!\$)\{([A-Za-z_][^{}]*)\}|\$([A-Za-z_]\w*)", variable, command)


def output_of(command: str) -> str:
    argv = ["/bin/bash", "-c", command]
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.stdout.decode(errors="replace")


def run_in_bash(command: str) -> int:
    status = subprocess.run(["/bin/bash", "-c", command]).returncode
    if status:
        print(f"[the command exited with code {status}]", file=sys.stderr)
    return status


def script(body: str, program: str = "/bin/bash") -> None:
    status = subprocess.run([program, "-c", body]).returncode
    if status:
        raise subprocess.CalledProcessError(status, body.encode(errors="replace"))


def write_file(argument: str, body: str) -> None:
    *flags, path = shlex.split(argument)
    with open(path, "a" if "-a" in flags else "w") as file:
        file.write(body if body.endswith("\n") else f"{body}\n")
    print(f"Writing {path}")


@contextmanager
def timed() -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"Wall time: {time.perf_counter() - start:.3g} s")


def time_until_call_ends() -> None:
    timer = timed()
    timer.__enter__()
    displays.current().on_call_end(lambda: timer.__exit__(None, None, None))


def magic_cd(argument: str) -> None:
    os.chdir(os.path.expanduser(argument.strip("'\"") or "~"))
    print(os.getcwd())


def magic_env(argument: str) -> object:
    name, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
    if value:
        os.environ[name] = value[0]
        return None
    return os.environ[name] if name else dict(os.environ)


def magic_run(argument: str) -> None:
    original_argv = sys.argv
    sys.argv = shlex.split(argument)
    try:
        with open(sys.argv[0], "rb") as script:
            exec(compile(script.read(), sys.argv[0], "exec"), _namespace())
    finally:
        sys.argv = original_argv


def magic_timeit(statement: str) -> None:
    statement = re.sub(r"^(-[nr]\s*\d+\s+)+", "", statement)
    loops, seconds = timeit.Timer(statement, globals=_namespace()).autorange()
    print(f"{seconds / loops:.3g} s per loop (mean of {loops} loops)")

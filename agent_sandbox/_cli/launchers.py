"""Translates an MCP client's server command into a guest's command, without running any of it."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from agent_sandbox._cli import installed, scripts
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import Policy

_PYTHON = re.compile(r"python[0-9.]*")
_WINDOWS_SUFFIX = re.compile(r"\.(exe|cmd)$", re.IGNORECASE)
_PYTHON_FLAGS = re.compile(r"-[BEIOPqsSu]+|-[WX].+")
# `--with` takes a list. A comma within extras, or between two versions, does not separate items.
_BETWEEN_REQUIREMENTS = re.compile(r",(?=[A-Za-z])(?![^\[]*\])")
_FLAGS_WITHOUT_EFFECT = {
    "-q",
    "--quiet",
    "-n",
    "--no-cache",
    "--refresh",
    "--isolated",
    "--no-progress",
    "--no-project",
    "--script",
    "--native-tls",
}
_FOR_A_PROJECT = (
    "For a project in a folder, pass --input DIR and a --package for each of its dependencies, "
    "with the command `python DIR/server.py`."
)
_FOR_NPM = (
    "would fetch the server and run its install scripts, and the sandbox has no npm. Fetch it with "
    "`npm install --ignore-scripts --prefix DIR PACKAGE`, then pass --input DIR with the command "
    "`node DIR/node_modules/.bin/PROGRAM`."
)
_FOR_CONTAINERS = (
    "cannot run in a sandbox. Give the command that the container runs, such as `uvx PACKAGE`."
)
_REFUSED = {
    **dict.fromkeys(("npx", "npm", "pnpm", "pnpx", "yarn", "bunx"), _FOR_NPM),
    **dict.fromkeys(("docker", "podman"), _FOR_CONTAINERS),
    **dict.fromkeys(("poetry", "pdm", "hatch", "conda"), f"is not in a sandbox. {_FOR_A_PROJECT}"),
    "env": "hides the server's own command. Leave it out, and pass --env NAME=VALUE.",
}


class Launch:
    """The guest's `argv`, and the `packages`, `programs` and `inputs` that it needs."""

    def __init__(
        self, command: list[str], packages: list[str], inputs: list[Path], policy: Policy
    ) -> None:
        self.packages = list(packages)
        self.inputs = list(inputs)
        self.programs: list[str] = []
        self.paths_left_out: list[str] = []
        self._policy = policy
        self._has_explicit_sources = bool(packages or inputs)
        self.argv = self._translate(*command)

    def _translate(self, program: str, *words: str) -> list[str]:
        name = _WINDOWS_SUFFIX.sub("", os.path.basename(program))
        if name in _REFUSED:
            raise InvalidArgumentError(f"`{name}` {_REFUSED[name]}")
        match (name, *words):
            case ("uvx", *rest) | ("uv", "tool", "run", *rest) | ("pipx", "run", *rest):
                return self._tool(name, rest)
            case ("uv", "run", *rest):
                return self._uv_run(rest)
            case ("uv", *_):
                raise InvalidArgumentError(f"This use of uv cannot be followed. {_FOR_A_PROJECT}")
        if _PYTHON.fullmatch(name):
            return self._python(program, list(words))
        if name in ("node", "bash", "sh"):
            if name == "node":
                self.programs.append("node")
            if words and os.path.isfile(words[0]):
                return [name, self._script(Path(words[0])), *self._arguments(words[1:])]
            return [name, *self._arguments(words)]
        return [*self._program(program), *self._arguments(words)]

    def _tool(self, launcher: str, words: list[str]) -> list[str]:
        source = self._take_options(launcher, words)
        if _PYTHON.fullmatch(words[0]):
            if source:
                self.packages.append(_requirement(source))
            return ["python", *self._arguments(words[1:])]
        self.packages.append(_requirement(source or words[0]))
        # With --from, the first word is only a command's name, which need not be a requirement.
        command = re.split(r"[\[@=<>~!]", words[0])[0]
        return [command, *self._arguments(words[1:])]

    def _uv_run(self, words: list[str]) -> list[str]:
        self._take_options("uv run", words)
        self._has_explicit_sources |= bool(self.packages)
        return self._translate(*words)

    def _take_options(self, launcher: str, words: list[str]) -> str | None:
        """Remove the launcher's options from `words`, and return the package if one names it."""
        source = None
        while words and words[0].startswith("-"):
            option, has_value, value = words.pop(0).partition("=")
            if option in ("--from", "--spec", "--with", "-w"):
                if words and not has_value:
                    value = words.pop(0)
                if option in ("--from", "--spec"):
                    source = value
                else:
                    self.packages += map(_requirement, _BETWEEN_REQUIREMENTS.split(value))
            elif option in ("--directory", "--project"):
                raise InvalidArgumentError(f"{option} cannot be followed. {_FOR_A_PROJECT}")
            elif option not in _FLAGS_WITHOUT_EFFECT and option != "--":
                raise InvalidArgumentError(
                    f"{launcher}'s {option} cannot be followed. Leave it out: the sandbox has this "
                    "command's Python, and wheels come from the index that uv or pip is set to use."
                )
        if not words:
            raise InvalidArgumentError(f"`{launcher}` is given nothing to run. Name the server.")
        return source

    def _python(self, program: str, words: list[str]) -> list[str]:
        argv = ["python"]
        while words and _PYTHON_FLAGS.fullmatch(words[0]):
            argv.append(words.pop(0))
        match words:
            case ["-m", module, *rest]:
                self._add_module(program, module)
                return [*argv, "-m", module, *self._arguments(rest)]
            case [script, *rest] if not script.startswith("-"):
                return [*argv, self._script(Path(script)), *self._arguments(rest)]
        return [*argv, *self._arguments(words)]

    def _add_module(self, python: str, module: str) -> None:
        if self._has_explicit_sources and self.packages:
            return
        if module.split(".")[0] in sys.stdlib_module_names:
            return
        found = shutil.which(python)
        requirement = installed.with_module(Path(found), module) if found else None
        if requirement:
            self.packages.append(requirement)
        elif not self._has_explicit_sources:
            raise InvalidArgumentError(
                f"{found or python} has no package from an index with the module {module}. Pass "
                "--package NAME; or for code in a folder, --input DIR --env PYTHONPATH=/inputs/DIR."
            )

    def _program(self, program: str) -> list[str]:
        found = program if _has_folder(program) else shutil.which(program)
        if not _has_folder(program) and self.packages:
            return [program]
        if found is None or not os.path.isfile(found):
            raise InvalidArgumentError(
                f"There is no program {program!r} here. If a Python package has it, pass "
                "--package NAME. The command and each of its arguments are separate words."
            )
        path = Path(found)
        requirement = installed.with_command(path.resolve())
        if requirement:
            self.packages.append(requirement)
            return [path.resolve().name]
        language = scripts.detect_language(path)
        if language:
            self.programs += scripts.programs_for(language)
            return [scripts.INTERPRETERS[language], self._script(path)]
        # It is copied as an input, since Image(programs=...) would run the host's loader on it.
        return [scripts.add_as_input(path, self.inputs, self._policy)]

    def _script(self, path: Path) -> str:
        if not path.is_file():
            if path.is_relative_to("/inputs"):
                return path.as_posix()
            raise InvalidArgumentError(f"There is no script {path}. Give its absolute path.")
        self.packages += scripts.dependencies_of(path)
        return scripts.add_as_input(path, self.inputs, self._policy)

    def _arguments(self, words: tuple[str, ...] | list[str]) -> list[str]:
        return [self._argument(word) for word in words]

    def _argument(self, word: str) -> str:
        """Translate a host path to the guest's. A bare name could mean anything, so it is kept."""
        option = ""
        path = word
        if word.startswith("-"):
            name, equals, path = word.partition("=")
            option = name + equals
        if not ((_has_folder(path) or path == ".") and os.path.exists(path)):
            return word
        place = scripts.guest_path_among(Path(path), self.inputs)
        if place:
            return option + place
        if path not in ("/", "/tmp", "/workspace") and not path.startswith("/dev/"):
            self.paths_left_out.append(path)
        return word


def _has_folder(path: str) -> bool:
    return bool(os.path.dirname(path))


def _requirement(source: str) -> str:
    """Turn a launcher's argument, such as `tool[extra]@1.2`, into a requirement."""
    from packaging.requirements import Requirement

    text = source.replace(" ", "").removesuffix("@latest").replace("@", "==")
    if "/" not in text and not text.endswith(".whl"):
        # Deeply nested markers exhaust the parser's stack.
        with suppress(ValueError, RecursionError):
            Requirement(text)
            return text
    raise InvalidArgumentError(
        f"{source!r} is not a package in an index, and building it would run its code on the "
        f"host. {_FOR_A_PROJECT}"
    )

"""The languages, and how each one's driver is started. drivers/messages.py has the protocol."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from typing import NamedTuple

from .. import drivers
from ..layout import PROGRAMS

_DRIVERS = os.path.dirname(drivers.__file__)
_START_PYTHON = (
    f"import sys; sys.path[0] = {sys.path[0]!r}; "
    f"from {drivers.__name__}.python.main import main; del sys.path[0]; main()"
)
# The loop runs from line 1 of no file, so that errors give line numbers within the code.
_START_BASH = 'source "$0"; set --; eval "$__sandbox_loop"'
_NODE_OPTIONS = (
    "--expose-internals",  # The driver uses Node's own parser.
    "--experimental-vm-modules",  # The code may use `import()`.
    "--max-old-space-size=1048576",  # The heap's only limit is the sandbox's.
)


class Language(NamedTuple):
    argv: tuple[str, ...]
    exits_by_design: bool = False
    """Its code may end the process. The driver then saves its state in a file, named by a third
    argument, whose first line is `# complete`. The next process loads that file."""
    interrupted_by_request: bool = False
    """It is sent an `Interrupt` request instead of SIGINT."""


LANGUAGES = {
    "python": Language((PROGRAMS["python"], "-c", _START_PYTHON)),
    "bash": Language(("/bin/bash", "-c", _START_BASH, f"{_DRIVERS}/bash.sh"), exits_by_design=True),
    "javascript": Language(
        (PROGRAMS["node"], *_NODE_OPTIONS, f"{_DRIVERS}/node.js"), interrupted_by_request=True
    ),
    "r": Language((PROGRAMS["Rscript"], "--no-init-file", f"{_DRIVERS}/r.R")),
}


def _r_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


# For each language, code that changes to a folder and defines no name.
CHANGE_FOLDER: dict[str, Callable[[str], str]] = {
    "python": lambda path: f"__import__('os').chdir({path!r})",
    "bash": lambda path: (
        f"__sandbox_back=$OLDPWD; builtin cd -- {shlex.quote(path)}; OLDPWD=$__sandbox_back"
    ),
    "javascript": lambda path: f"process.chdir({json.dumps(path)})",
    "r": lambda path: f"invisible(base::setwd({_r_string(path)}))",
}

# For each language but Python, whose driver has a request for it: code that sets a variable.
SET_VARIABLE: dict[str, Callable[[str, str], str]] = {
    "bash": lambda name, value: f"export {shlex.quote(f'{name}={value}')};",
    "javascript": lambda name, value: f"process.env[{json.dumps(name)}] = {json.dumps(value)};",
    "r": lambda name, value: (
        f"invisible(base::Sys.setenv({_r_string(name)} = {_r_string(value)}));"
    ),
}

"""What importing the library costs, each time in a new process."""

import subprocess
import sys

from measure import Row, interleaved

_OURS = "from agent_sandbox import Sandbox, Policy"
_THEIRS = "import asyncio, httpx, pydantic\nclass Model(pydantic.BaseModel): field: int"


def _importing(code):
    program = f"import time; t = time.perf_counter()\n{code}\nprint(time.perf_counter() - t)"
    # Bytecode is kept, as it is in any installation.
    command = [sys.executable, "-c", f"import sys; sys.dont_write_bytecode = False; {program}"]
    return lambda: float(subprocess.check_output(command))


def rows():
    ours, theirs = interleaved(_importing(_OURS), _importing(_THEIRS), rounds=20)
    yield Row("importing `Sandbox` and `Policy`", ours, "asyncio, httpx, a model", theirs, 1.25)

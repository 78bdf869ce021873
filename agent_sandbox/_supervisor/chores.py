"""The janitor's process. Each line of its input maps names to commands, or to null."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from typing import Any

_SECONDS_FOR_EACH = 60


def main(folder: str) -> None:
    chores: dict[str, Any] = {}
    for line in sys.stdin:
        with suppress(ValueError):  # the owner died in the middle of it
            chores = {name: chore for name, chore in (chores | json.loads(line)).items() if chore}
    running = []
    for chore in chores.values():
        with suppress(OSError):
            quiet = subprocess.DEVNULL
            running.append(subprocess.Popen(chore["argv"], env=chore["env"], stderr=quiet))
    for process in running:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_FOR_EACH)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])

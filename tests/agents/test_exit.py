import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# The exit comes at its worst moment: just as a VMM has started to restore the pool's next guest.
PROGRAM = """
import pytest
from agent_sandbox import Image, Policy, Pool, SandboxError
from agent_sandbox._cache import cache
from agent_sandbox._supervisor import client

guest = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}
with Pool(warm=1) as pool:
    pool.prewarm(**guest)

def spawn_and_exit(*arguments, spawn=client.Supervisor.spawn, **options):
    process = spawn(*arguments, **options)
    client._stop_all()
    return process

client.Supervisor.spawn = spawn_and_exit
cache.discard = lambda entry: print("discarded", entry)
with pytest.raises(SandboxError):
    Pool(warm=1).prewarm(**guest)
"""


def test_a_restore_that_the_programs_exit_cuts_short_is_not_blamed_on_the_snapshot():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

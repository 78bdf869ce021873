import os
import shutil
import subprocess
import sys

import pytest
from leaks import Leaks, adopting_orphans

from agent_sandbox import Sandbox, _settings
from agent_sandbox._bridge import run
from agent_sandbox._cache.cache import Record
from agent_sandbox._cache.integrity import Checksums
from agent_sandbox._supervisor.client import supervisor

OWNER = """
import os, signal, sys
from agent_sandbox import *
small = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": sys.argv[1]}
"""


@pytest.fixture(scope="session")
def template(small):
    """Built in the usual cache, whose supervisor is then running."""
    with Sandbox(**small) as sandbox:
        return sandbox._session.lifecycle.template


@pytest.fixture
def leaks(template):
    """Watches this process's own sandboxes. The test fails if it leaves anything."""

    async def owners_folder():
        return supervisor().folder

    with adopting_orphans():
        yield (leaks := Leaks(run(owners_folder())))
        assert leaks.found() == []


@pytest.fixture
def own_cache(template, tmp_path):
    """Makes a cache with what the small sandbox needs. Only what is `copied` may be changed."""
    home, entries = tmp_path / "cache", [build.path for build in template.builds]

    def make(*, copied=(), without=()):
        home.mkdir(mode=0o700)
        (home / "run").mkdir(mode=0o700)
        for entry in entries:
            if (kind := entry.parent.name) not in without:
                (home / kind).mkdir(mode=0o700, exist_ok=True)
                if kind in copied:
                    subprocess.run(["cp", "-a", entry, home / kind], check=True)
                    checksums = Checksums.of(
                        copy := home / kind / entry.name, with_content=kind != "snapshots"
                    )
                    Record(checksums=checksums).save(copy)
                else:
                    (home / kind / entry.name).symlink_to(entry)
        return home

    yield make
    assert _settings.home() != home
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture
def start_owner(backend):
    """Starts another Python, in which `small` holds the arguments for a sandbox."""
    owners = []

    def start(code, home, *wrapper):
        argv = [*wrapper, sys.executable, "-u", "-c", OWNER + code, backend]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"AGENT_SANDBOX_HOME": str(home)}
        owners.append(subprocess.Popen(argv, env=environment, text=True, **pipes))
        return owners[-1]

    yield start
    for owner in owners:
        with owner:
            owner.kill()


@pytest.fixture
def run_owner(start_owner):
    """Runs one to its end, and sees that it leaves nothing."""

    def run_to_the_end(code, home, *wrapper, status=0):
        with adopting_orphans():
            leaks = Leaks(home / "run")
            owner = start_owner(code, home, *wrapper)
            stdout, stderr = owner.communicate()
            assert owner.returncode == status, stdout + stderr
            assert leaks.found() == []
        return subprocess.CompletedProcess(owner.args, status, stdout, stderr)

    return run_to_the_end

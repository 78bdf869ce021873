"""The supervisor's own check of a guest's disk."""

import os
from types import SimpleNamespace

import pytest

from agent_sandbox._backends.firecracker import disk
from agent_sandbox._supervisor.disks import DiskLimit

MIB = 1024 * 1024


@pytest.fixture
def grow(tmp_path):
    def grow(megabytes):
        with (tmp_path / "disk").open("ab") as file:
            os.posix_fallocate(file.fileno(), file.tell(), megabytes * MIB)

    grow(1)
    return grow


def test_a_disk_that_outgrows_its_size_is_a_violation(tmp_path, grow):
    limit = DiskLimit(str(tmp_path / "disk"), 4)
    grow(3)
    assert limit.violation() is None
    grow(20)
    assert limit.violation() == "it wrote more than its disk_mb"


def test_on_a_host_that_is_nearly_full_only_a_growing_disk_is(tmp_path, grow, monkeypatch):
    limit = DiskLimit(str(tmp_path / "disk"), 4096)
    grow(20)
    assert limit.violation() is None
    nearly_full = SimpleNamespace(f_frsize=MIB, f_blocks=100_000, f_bavail=2000)
    monkeypatch.setattr(os, "fstatvfs", lambda fd: nearly_full)
    assert limit.violation() is None
    grow(10)
    assert limit.violation() is None
    grow(10)
    assert limit.violation() == "it kept writing while the host's disk was nearly full"


def test_a_snapshot_of_a_microvms_disk_holds_only_what_was_written(tmp_path):
    with (tmp_path / "before").open("wb") as file:
        for start, content in [(4096, b"first"), (3000 * MIB, b"second"), (5000 * MIB, b"beyond")]:
            file.seek(start)
            file.write(content)
    (tmp_path / "snapshot").mkdir()
    disk.save(tmp_path / "before", 4096, tmp_path / "snapshot")
    assert sum(path.stat().st_size for path in (tmp_path / "snapshot").iterdir()) < MIB
    disk.restore(tmp_path / "snapshot", tmp_path / "after", 4096)
    with (tmp_path / "after").open("rb") as file:
        assert os.pread(file.fileno(), 6, 4095) == b"\0first"
        assert os.pread(file.fileno(), 7, 3000 * MIB) == b"second\0"
        assert file.seek(0, os.SEEK_END) == 4096 * MIB

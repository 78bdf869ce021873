"""A free name on the host costs little, however many are taken, and holds no other sandbox up."""

import os
import threading

import pytest

from agent_sandbox._files.exports import Exporter
from agent_sandbox._files.names import available_name


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 8, 100_000])
def test_the_next_name_is_found_in_a_few_checks(count):
    taken = {"plot.png", *(f"plot-{n}.png" for n in range(1, count + 1))}
    checked = []

    def is_taken(name):
        checked.append(name)
        return name in taken

    assert available_name("plot.png", is_taken) == f"plot-{count + 1}.png"
    assert len(checked) <= 36


def test_names_that_are_chosen_to_mislead_the_search_do_not_lengthen_it():
    taken = {"a", *(f"a-{2**n}" for n in range(1000))}
    checked = []

    def is_taken(name):
        checked.append(name)
        return name in taken

    assert available_name("a", is_taken) not in taken
    assert len(checked) <= 36


async def test_files_and_folders_are_named_off_the_event_loop(tmp_path, monkeypatch):
    for name in ("charts", *(f"charts-{n}" for n in range(1, 500))):
        (tmp_path / name).touch()
    threads = []
    lstat = os.lstat

    def watched_lstat(*arguments, **options):
        threads.append(threading.current_thread())
        return lstat(*arguments, **options)

    monkeypatch.setattr(os, "lstat", watched_lstat)
    async with Exporter().file(tmp_path, "charts/a.png") as export:
        export.file.write(b"picture")
    assert export.path == tmp_path / "charts-500/a.png"
    assert 0 < len(threads) < 40
    assert threading.current_thread() not in threads

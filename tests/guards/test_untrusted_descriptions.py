"""Saves, layers, packages and folders that a stranger made. Each aims only at its test's folder."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
from contextlib import suppress

import pytest

from agent_sandbox import ImageError, InvalidArgumentError
from agent_sandbox._checkpoints import archive, trees
from agent_sandbox._files.input_copies import copy_inputs
from agent_sandbox._images import packages
from agent_sandbox._images.python import Python
from agent_sandbox._images.unpacking import Unpacker
from tests.images.samples import file, folder, layer, symlink


def test_a_saves_inputs_stay_in_their_folder(tmp_path):
    (own := tmp_path / "own").mkdir()
    with suppress(ValueError):
        trees.unpack(io.BytesIO(layer(file("../out"))), own, links=False)
    assert os.listdir(tmp_path) == ["own"]


def test_a_layer_is_not_written_through_its_link(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    members = layer(symlink("a", outside), file("a/planted"))
    Unpacker(tmp_path / "tree").apply(io.BufferedReader(io.BytesIO(members)))
    assert os.listdir(outside) == []
    assert (tmp_path / "tree" / outside.relative_to("/") / "planted").exists()


def test_building_an_image_runs_no_packages_code(tmp_path, monkeypatch):
    project = b"[build-system]\nrequires = []\nbuild-backend = 'own'\nbackend-path = ['.']"
    builder = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    source = layer(file("a-1.0/pyproject.toml", project), file("a-1.0/own.py", builder))
    (page := tmp_path / "index/a").mkdir(parents=True)
    (page / "a-1.0.tar.gz").write_bytes(gzip.compress(source))
    (page / "index.html").write_text('<a href="a-1.0.tar.gz">a-1.0.tar.gz</a>')
    settings = {"UV_INDEX_URL": page.parent.as_uri(), "UV_NO_CACHE": "1", "UV_NO_CONFIG": "1"}
    monkeypatch.setattr(packages, "_uv_environment", lambda: settings | {"UV_OFFLINE": "1"})
    with pytest.raises(ImageError, match="a wheel"):
        packages.install(("a",), Python(), tmp_path / "target")
    assert not (tmp_path / "ran").exists()


def test_no_package_name_can_hang_the_host():
    """In a process of its own, since a regular expression cannot be interrupted."""
    program = """
import resource
from agent_sandbox import Image, InvalidArgumentError
Image(["a[b, c] >= 1!2.0, != 3.*, <4"])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
for name in ("a" + "!" * 200 + "(", "a" + ">1 " * 200 + "("):
    try: Image([name])
    except InvalidArgumentError: print("refused")"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["refused"] * 2, done.stderr


def test_a_save_cannot_nest_folders_too_deep_to_remove(tmp_path):
    nested = layer(*(folder("/".join("d" * depth)) for depth in range(1, 300)))
    with pytest.raises(ValueError, match="too deep"):
        trees.unpack(io.BytesIO(nested), tmp_path, links=False)


def test_nor_can_an_input(tmp_path):
    (tmp_path / "upload" / "/".join("d" * 200)).mkdir(parents=True)
    for given in ({"a": tmp_path / "upload"}, {"/".join("d" * 200): b""}):
        with pytest.raises(OSError, match="more than 128 folders deep"):
            copy_inputs(given, tmp_path / "cache/staged")


@pytest.mark.parametrize("kind", ["script", "gzip", "tar"])
def test_a_file_that_only_names_a_saves_first_part_is_not_replaced(tmp_path, kind):
    with gzip.GzipFile("files.tar", "wb", fileobj=(packed := io.BytesIO())):
        pass
    contents = {
        "script": b"tar xf files.tar",
        "gzip": packed.getvalue(),
        "tar": tarfile.TarInfo("files.tar").tobuf(),
    }
    (tmp_path / "mine").write_bytes(contents[kind])
    with pytest.raises(InvalidArgumentError, match="not replaced"):
        archive.check_replaceable(tmp_path / "mine")

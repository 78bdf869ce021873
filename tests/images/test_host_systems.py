"""Images that are made from the tools and the Python of other distributions, which are imitated."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sandbox._images import host_python, host_tools, packages, survey
from agent_sandbox._images.confinement import run_confined
from agent_sandbox._images.patchelf import patchelf
from agent_sandbox._images.programs import program_layers
from agent_sandbox._images.python import Python, wheel_platform
from agent_sandbox._images.tree import PYTHON_NAME, Tree, system_libraries

BASH = Path("/bin/bash")


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "tree")


@pytest.fixture
def host_bin(tmp_path, monkeypatch):
    """The only folder of tools on an imitated host, which has no git and no time zones."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setattr("agent_sandbox._provision.tools.SYSTEM_PATH", str(folder))
    monkeypatch.setattr(host_tools, "_GIT_HELPERS", ())
    monkeypatch.setattr(host_tools, "_DATA_FOLDERS", ())
    return folder


def write_script(path, line):
    path.write_text(f"{line}\n")
    path.chmod(0o755)


def shebang_to(program, path):
    write_script(path, f"#!{program} --coreutils-prog-shebang={path.name}")


def name_seen_by(program):
    """bash stands in for a multi-call program, since it can print both of its names."""
    command = [program, "-c", 'echo "${0##*/}"; exe=$(readlink /proc/$$/exe); echo "${exe##*/}"']
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("add_name", [shebang_to, os.link, os.symlink])
def test_a_multi_call_program_is_copied_once_and_runs_under_each_name(tree, host_bin, add_name):
    coreutils = shutil.copy(BASH, host_bin / "coreutils")
    for name in ("cat", "ls", "wc"):
        add_name(coreutils, host_bin / name)
    host_tools.add_tools(tree, host_tools.find_tools())
    os.unlink(coreutils)
    copies = sorted(tree.resolve("/usr/bin").iterdir())
    assert [name_seen_by(copy) for copy in copies] == [["cat"] * 2, ["ls"] * 2, ["wc"] * 2]
    assert len({copy.stat().st_ino for copy in copies}) == 1


@pytest.mark.guest
def test_a_named_program_may_be_a_script_for_coreutils(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    shebang_to(BASH, tmp_path / "shred")
    (layer,) = program_layers([str(tmp_path / "shred")])
    assert name_seen_by(layer / "usr/bin/shred") == ["shred", "shred"]


def test_a_tool_whose_interpreter_images_lack_is_left_out_with_a_warning(tree, host_bin, caplog):
    (host_bin / "sh").symlink_to(BASH)
    write_script(host_bin / "zcat", "#!/usr/bin/sh")
    write_script(host_bin / "rev", "#!/usr/bin/env perl")
    host_tools.add_tools(tree, host_tools.find_tools())
    assert tree.names_in("/usr/bin") == ["sh", "zcat"]
    assert "lack `rev`, which on this host is a script for perl" in caplog.text


@pytest.fixture
def other_libtinfo(tmp_path):
    """Another build of a library that bash needs, in a prefix such as conda's."""
    (system,) = [path for name, path in system_libraries([BASH]).items() if "tinfo" in name]
    other = tmp_path / "conda/lib" / system.name
    other.parent.mkdir(parents=True)
    other.write_bytes(system.read_bytes() + b"another build")
    return other


@pytest.mark.guest
@pytest.mark.parametrize("found_by", ["$ORIGIN/../lib", "{prefix}/lib", "LD_LIBRARY_PATH"])
def test_pythons_own_libraries_serve_python_alone(tree, other_libtinfo, monkeypatch, found_by):
    prefix = other_libtinfo.parent.parent
    (prefix / "bin").mkdir()
    python = Path(shutil.copy(BASH, prefix / "bin/python"))
    if found_by == "LD_LIBRARY_PATH":
        monkeypatch.setenv(found_by, str(prefix / "lib"))
    else:
        patchelf("--set-rpath", found_by.format(prefix=prefix), python)
    monkeypatch.setattr(host_python, "host_interpreter", lambda: python)
    monkeypatch.setattr(host_python, "host_stdlib", lambda: prefix / "lib/python")
    host_python.add_python(tree)
    tree.copy(BASH)
    tree.copy_libraries(system_libraries([BASH]))
    for name in ("lib", "lib64"):
        (tree.root / name).symlink_to(f"usr/{name}")

    def loads_the_other(program):
        maps = run_confined(tree.root, program, "-c", 'echo "$(</proc/$$/maps)"').decode()
        (loaded,) = {line.split()[-1] for line in maps.splitlines() if "tinfo" in line}
        return tree.read(loaded).endswith(b"another build")

    assert loads_the_other(f"/usr/local/bin/{PYTHON_NAME}")
    assert not loads_the_other("/usr/bin/bash")


@pytest.mark.slow
@pytest.mark.parametrize(("gil_disabled", "suffix"), [(0, ""), (1, "t")])
def test_the_standard_library_goes_where_python_looks_for_it(gil_disabled, suffix):
    code = (
        f"import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = {gil_disabled}\n"
        "from agent_sandbox._images.tree import STDLIB; print(STDLIB)"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stdout.endswith(f"/python3.{sys.version_info.minor}{suffix}\n")


@pytest.mark.parametrize("program", ["python3.14t", "python3.14"])
def test_an_images_free_threaded_python_is_recognized(tree, program):
    tree.write(f"/opt/bin/{program}", b"\x7fELF", executable=True)
    tree.link("/opt/bin/python3", program)
    tree.write("/opt/lib/python3.14t/asyncio/__init__.py", "")
    found = survey.examine_python(tree, "/opt/bin/python3")
    assert (found.free_threaded, found.site) == (True, "/opt/lib/python3.14t/site-packages")


@pytest.mark.slow
@pytest.mark.parametrize("abi", ["cp313", "cp313t"])
def test_wheels_suit_the_images_python_whichever_kind_the_host_has(tmp_path, index, add_wheel, abi):
    machine = os.uname().machine
    for offered in ("cp313", "cp313t"):
        add_wheel(index, f"cp313-{offered}-manylinux_2_17_{machine}", offered)
    python = Python(minor=13, platform=wheel_platform(machine, 36), free_threaded=abi == "cp313t")
    packages.install((index.name,), python, tmp_path / "target")
    assert (tmp_path / "target" / f"{index.name}.py").read_text() == abi
    assert sys.executable in (tmp_path / "target/bin" / index.name).read_text()

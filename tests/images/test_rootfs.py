import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import pip
import pytest

from agent_sandbox import Image, ImageError, Policy, Sandbox
from agent_sandbox._images.rootfs import build_rootfs
from agent_sandbox._images.runtime import runtime_folder
from agent_sandbox._images.tree import SITE_PACKAGES

pytestmark = pytest.mark.guest


def test_nothing_of_the_hosts_home_etc_or_packages_gets_in():
    tree = build_rootfs(Image.minimal()).tree
    assert not {"home", "root"} & set(os.listdir(tree))
    packages = {path.name for path in tree.glob("usr/local/lib*/python*/*-packages/*")}
    assert packages == {"pip", f"pip-{version('pip')}.dist-info"}
    ours = {
        str(p.relative_to(runtime_folder() / "recipes"))
        for p in runtime_folder().glob("recipes/etc/*")
    }
    in_etc = {
        str(path.relative_to(tree)) for path in (tree / "etc").rglob("*") if not path.is_dir()
    }
    assert in_etc == ours | {
        "etc/mtab",
        "etc/sandbox-programs.json",
        "etc/ssl/certs/ca-certificates.crt",
    }
    links = [os.readlink(path) for path in tree.rglob("*") if path.is_symlink()]
    assert not [link for link in links if link.startswith(("/etc", str(Path.home())))]
    assert not [path for path in tree.rglob("*") if path.lstat().st_mode & 0o6000]


@pytest.mark.slow
def test_an_image_is_cached_by_its_content(tmp_path):
    (tmp_path / "a").write_text("1")
    image = Image(packages=(), files={"/opt/a": tmp_path / "a"})
    first = build_rootfs(image)
    assert build_rootfs(Image([], files={"/opt/a": str(tmp_path / "a")})) == first
    (tmp_path / "a").write_text("2")
    assert (build_rootfs(image).tree / "opt/a").read_text() == "2"
    assert (first.tree / "opt/a").read_text() == "1"


@pytest.mark.slow
def test_packages_come_from_pips_index_and_leave_no_trace_of_it(index):
    image = Image([index.name], preload=[index.name], files={"/opt/note": b"note"})
    with Sandbox(Policy(memory_mb=256), image=image, backend="gvisor") as sandbox:
        assert sandbox.run_code(f"import sys; {index.name!r} in sys.modules").value == "True"
        assert sandbox.exec(f"{index.name}; cat /opt/note").stdout == "from the wheel\nnote"
    search = subprocess.run(["grep", "-rl", "index-password", build_rootfs(image).tree])
    assert search.returncode == 1


@pytest.mark.slow
def test_the_minimal_image_has_a_pip_that_installs_and_names_no_host_path(index):
    (wheel,) = index.glob("*.whl")
    policy = Policy(memory_mb=256)
    image = Image.minimal()
    with Sandbox(policy, image=image, backend="gvisor", inputs=[wheel]) as sandbox:
        said = sandbox.exec("pip -V; pip3 -V; python -m pip -V").stdout
        assert said.count(f"pip {version('pip')} from {SITE_PACKAGES}/pip ") == 3
        result = sandbox.exec(f"pip install -q --user --no-index /inputs/*.whl && {index.name}")
        assert result.stdout == "from the wheel\n"
    site = build_rootfs(image).tree / SITE_PACKAGES.lstrip("/")
    assert subprocess.run(["grep", "-rlF", Path(pip.__file__).parent, site]).returncode == 1


@pytest.mark.slow
def test_building_does_not_count_against_a_calls_timeout():
    never_cached = f"import time; time.sleep(2)  # {os.urandom(4).hex()}".encode()
    image = Image([], preload=["slow"], files={f"{SITE_PACKAGES}/slow.py": never_cached})
    sandbox = Sandbox(Policy(memory_mb=256), image=image, backend="gvisor")
    assert sandbox.run_code("1", timeout=1.5).status == "ok"
    sandbox.close()


def test_a_source_package_is_never_built_on_the_host(index):
    (index / f"{index.name}-1.0.tar.gz").write_bytes(b"")
    (index / "index.html").write_text(f'<a href="{index.name}-1.0.tar.gz">source</a>')
    with pytest.raises(ImageError, match=r"(?s)Image\.minimal\(\) needs no network.*wheels"):
        build_rootfs(Image([index.name]))


def test_a_preload_that_fails_is_named(running_guests):
    before = set(running_guests())
    with pytest.raises(ImageError, match="No module named 'nosuch'"):
        Sandbox(image=Image([], preload=["nosuch"]), backend="gvisor").run_code("1")
    assert set(running_guests()) <= before


@pytest.mark.parametrize(
    ("place", "complaint"),
    [("/var/tmp/a", "would hide it"), ("/etc", "has a folder"), ("/etc/hosts/a", "has a file")],
)
def test_a_file_with_no_room_in_the_image_is_refused(place, complaint):
    with pytest.raises(ImageError, match=complaint):
        build_rootfs(Image([], files={place: b""}))

"""Sandboxes that run on Debian and OCI images."""

import subprocess
import tarfile

import pytest

from agent_sandbox import Allow, Image, ImageError, Policy, Pool, Sandbox
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._images.base import base_layer
from agent_sandbox._images.rootfs import build_rootfs
from agent_sandbox._images.runtime import runtime_folder
from agent_sandbox._images.tree import PYTHON_NAME

from .samples import TOOLCHAIN, Layout, busybox_image, file, layer, symlink

pytestmark = pytest.mark.slow

PROJECT = {
    "Makefile": "test: check\n\t./check\ncheck: check.c mean.c\n\t$(CC) -o $@ $^\n",
    "mean.c": "int mean(int a, int b) { return a + b / 2; }\n",
    "check.c": "int mean(int, int);\nint main(void) { return mean(2, 4) != 3; }\n",
}


def on_gvisor(image):
    return Sandbox(Policy(memory_mb=256), image=image, backend="gvisor")


def test_an_oci_image_with_no_python_bash_or_usable_libc_runs(make_sandbox, tmp_path):
    sandbox = make_sandbox(image=busybox_image(tmp_path), memory_mb=256)
    code = "import os, sqlite3, ssl, sys; x = os.popen('greet').read(); (x, sys.executable)"
    assert sandbox.run_code(code).value == repr(
        ("hello=there\n", f"/.sandbox/host/bin/{PYTHON_NAME}")
    )
    sandbox.run_code("words=(a café)", language="bash")
    assert sandbox.run_code("echo ${#words[1]} $HOME", language="bash").text == "4 /workspace\n"
    result = sandbox.exec("id -un; id -u daemon; ls /opt; python3 -c 'print(1)'; touch /opt/x")
    assert result.stdout.split() == ["agent", "1", "bin", "lib", "note", "1"]
    assert "Read-only file system" in result.stderr or "Permission denied" in result.stderr
    assert sandbox.files.read("/etc/hosts") == (runtime_folder() / "recipes/etc/hosts").read_bytes()


def test_an_agent_builds_a_repository_mends_it_and_returns_a_patch(backend, tmp_path):
    def git(*arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        subprocess.run(["git", *identity, *arguments], cwd=project, check=True)

    project = tmp_path / "project"
    project.mkdir()
    for name, text in PROJECT.items():
        (project / name).write_text(text)
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")

    with Pool(warm=0) as pool:
        folders = {"inputs": [project], "outputs": tmp_path / "out"}
        policy = Policy(memory_mb=256, timeout=300)
        tool = CodeTool(policy, image=TOOLCHAIN, backend=backend, pool=pool, **folders)
        agent = Caller(Run("tests", nested=False), ("coder",))

        def bash(code):
            call = tool.parse({"code": code, "language": "bash"}, agent)
            return call.finish(Allow()).result

        assert "Debian, with gcc, libc6-dev, make, git." in tool.description
        failed = bash("git clone -q /inputs/project && cd project && make test")
        assert (failed.exit_code, "[Makefile:2: test] Error 1" in failed.stderr) == (2, True)
        assert bash("sed -i 's|a + b|(a + b)|' mean.c && make test").ok
        (patch,) = bash("git diff > /outputs/mean.patch").files
    git("apply", patch.host_path)
    assert "(a + b) / 2" in (project / "mean.c").read_text()


def test_a_debian_image_tells_nothing_of_the_host_and_has_no_set_uid_file():
    tree = build_rootfs(TOOLCHAIN).tree
    assert not [
        path for path in tree.glob("etc/apt/**/*.*") if path.suffix in (".list", ".sources")
    ]
    assert not list(tree.glob("var/lib/apt/lists/*_*"))
    assert (tree / "etc/hostname").read_text() == "sandbox\n"
    assert b"Debian" in (tree / "usr/lib/os-release").read_bytes()
    assert (tree / "usr/bin/su").stat().st_mode & 0o7777 == 0o755


def test_a_package_that_debian_lacks_is_named():
    with pytest.raises(ImageError, match=r"(?s)from Debian: Check that.*no-such-package"):
        build_rootfs(Image.debian(["no-such-package"]))


def test_an_images_own_python_runs_the_code_with_its_packages_and_ours(tmp_path, index, add_wheel):
    another = tmp_path / "another"
    another.mkdir()
    add_wheel(another, "py3-none-any", "")
    with tarfile.open(tmp_path / "system.tar", "w") as archive:
        archive.add(base_layer(), ".")
    site = f"opt/venv/lib/{PYTHON_NAME}/site-packages"
    environment = layer(
        *(symlink(name, f"usr/{name}") for name in ("bin", "lib", "lib64")),
        symlink("opt/venv/bin/python3", "/usr/local/bin/python3"),
        file("opt/venv/pyvenv.cfg", b"home = /usr/local/bin\n"),
        file(f"{site}/theirs.py", b"answer = 42"),
        file(f"{site}/{index.name}.py", b"raise ImportError('an older release')"),
    )
    system = (tmp_path / "system.tar").read_bytes()
    path = Layout(tmp_path / "oci").of(system, environment, env=["PATH=/opt/venv/bin:/usr/bin"])
    with on_gvisor(Image.from_oci(path, packages=[index.name])) as sandbox:
        code = f"import sys, theirs, {index.name}; sys.executable, theirs.answer"
        assert sandbox.run_code(code).value == "('/opt/venv/bin/python3', 42)"
        assert sandbox.exec(index.name).text == "from the wheel\n"
        assert index.name in sandbox.exec("pip list").stdout
        wheel = next(another.glob("*.whl"))
        sandbox.files.upload(wheel, wheel.name)
        assert sandbox.exec("pip install --no-index *.whl && python3 -c 'import another'").ok


def test_packages_and_pip_serve_the_python_that_is_brought(tmp_path, index):
    image = Image.from_oci(Layout(tmp_path / "oci").of(), packages=[index.name])
    with on_gvisor(image) as sandbox:
        assert sandbox.run_code(f"import {index.name}").ok
        assert sandbox.exec(index.name).text == "from the wheel\n"
        assert index.name in sandbox.exec("pip list").stdout

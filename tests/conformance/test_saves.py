"""`save` and `load`. Tests share one save, since writing it is slow on an emulated host."""

import hashlib
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import closing

import pytest

from agent_sandbox import (
    Image,
    InvalidArgumentError,
    Policy,
    Sandbox,
    SandboxLostError,
    Secret,
)
from agent_sandbox._checkpoints import archive, compatibility, keys, trees
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._sandbox.states import State

pytestmark = pytest.mark.needs("snapshots")
on_gvisor = pytest.mark.only_on("gvisor")

SETUP = """
import os, random, subprocess
x = 21; random.seed(7); held = open("/inputs/data/a")
os.makedirs("deep/er"); open("deep/er/é x", "w").write("kept"); os.chmod("deep/er/é x", 0o750)
os.symlink("deep/er", "link"); open("/tmp/t", "w").write("t"); open("/outputs/o", "w").write("o")
sleeper = subprocess.Popen(["sleep", "1000"])
"""
FILES = "cat link/é* /tmp/t /outputs/o /inputs/data/a; stat -c ' %a %U' deep/er/*; echo $MODE"
FILES_SAY = "kepttoin 750 agent\nfast\n"


@pytest.fixture(scope="module")
def saved(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    (folder / "a").write_text("in")
    policy = Policy(memory_mb=256, timeout=77, network=["api.example.com"], allow_install=["*"])
    options = {
        "inputs": {"data/a": folder / "a"},
        "outputs": folder / "out",
        "env": {"MODE": "fast"},
    }
    with Sandbox(**small | {"policy": policy}, **options) as sandbox:
        assert sandbox.run_code(SETUP).ok
        sandbox.run_code("y=2", language="bash")
        sandbox.save(folder / "one.save")
        assert sandbox.run_code("x").value == "21"
    (folder / "a").unlink()
    yield folder / "one.save"
    shutil.rmtree(folder)


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def with_manifest(source, target, edit):
    def change(name, data):
        if name == "manifest.json":
            edit(manifest := json.loads(data))
            return json.dumps(manifest)
        return b"" if name.endswith(".runs") else data

    return rewritten(source, target, change)


@pytest.mark.contract
@pytest.mark.uses_curl
def test_a_loaded_sandbox_goes_on_as_it_was_but_is_granted_nothing(saved, backend):
    policy = Policy(secrets={"KEY": Secret("value", ["api.example.com"])})
    with Sandbox.load(saved, policy, backend=backend, inputs={"more": b"!"}) as loaded:
        result = loaded.run_code("x, held.read(), sleeper.poll(), random.random()")
        assert result.value == "(21, 'in', None, 0.32383276483316237)"
        assert loaded.exec(f"{FILES}; cat /inputs/more").text == f"{FILES_SAY}!"
        assert loaded.run_code("echo $y $KEY", language="bash").text.startswith("2 sandbox-secret")
        assert abs(float(loaded.run_code("import time; time.time()").value) - time.time()) < 2
        refused = loaded.exec("touch /outputs/new; curl -s api.example.com ${PIP_INDEX_URL}a/")
        assert [note.split(":")[0] for note in refused.notes] == [
            "The sandbox blocked api.example.com",
            "The sandbox blocked the package a",
        ]
        assert loaded._session.config.policy.timeout == 77
    assert os.listdir(saved.parent / "out") == ["o"]
    assert saved.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_it_loads_in_another_process_whose_cache_has_no_image(saved, backend, tmp_path):
    from agent_sandbox._settings import home

    (cache := tmp_path / "cache").mkdir(mode=0o700)
    for kept in {"programs", "kernels"} & set(os.listdir(home())):
        shutil.copytree(home() / kept, cache / kept, symlinks=True)
    program = f"""
from agent_sandbox import Sandbox
with Sandbox.load({str(saved)!r}, backend={backend!r}) as loaded:
    print(loaded.run_code("import decimal; decimal.Decimal(x) * 2").text, loaded.exec({FILES!r}).text, end="")
"""
    environment = os.environ | {"AGENT_SANDBOX_HOME": str(cache)}
    said = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert said == f"Decimal('42') {FILES_SAY}"
    shutil.rmtree(cache)


def test_someone_elses_save_gives_only_its_files(saved, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(InvalidArgumentError, match=r"does not vouch.*files_only=True"):
        Sandbox.load(saved, backend=backend)
    with Sandbox.load(saved, backend=backend, files_only=True) as loaded:
        result = loaded.exec(FILES)
        assert (result.text, result.files) == (FILES_SAY, [])
        assert loaded.run_code("x").error.name == "NameError"
        assert loaded._session.config.policy.timeout == 60


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"policy": Policy(memory_mb=512)}, "memory_mb=256"),
        ({"policy": Policy(disk_mb=8)}, "disk_mb=4096"),
        ({"policy": Policy(allow_programs=[])}, "allow_programs=None"),
        ({"policy": Policy(visible_inputs=[])}, "visible_inputs"),
        ({"image": Image()}, "another image"),
        ({"backend": "bubblewrap"}, "saved on the backend"),
    ],
)
def test_memory_is_refused_on_terms_that_it_cannot_keep(saved, backend, options, reason):
    with pytest.raises(InvalidArgumentError, match=f"{reason}.*files_only=True"):
        Sandbox.load(saved, **{"backend": backend} | options)


@pytest.mark.contract
def test_memory_is_refused_where_the_host_the_vmm_or_the_release_differs(
    saved, backend, monkeypatch
):
    from agent_sandbox._backends.registry import backend_named

    here = compatibility.conditions_of(backend_named(backend))
    assert len(here) == 4
    for name in here:
        monkeypatch.setattr(
            compatibility, "conditions_of", lambda _, name=name: here | {name: "other"}
        )
        with pytest.raises(InvalidArgumentError, match=f"{name} is not the one.*files_only=True"):
            Sandbox.load(saved, backend=backend)


@on_gvisor
def test_a_changed_memory_image_is_never_run(saved, backend, tmp_path, running_guests):
    def flip(name, data):
        return data.replace(b"sandbox-init", b"sandbox-evil") if name == archive.MEMORY else data

    before = running_guests()
    with pytest.raises(InvalidArgumentError, match=r"damaged.*files_only=True"):
        Sandbox.load(rewritten(saved, tmp_path / "changed", flip), backend=backend)
    assert set(running_guests()) <= set(before)


@on_gvisor
def test_a_forged_manifest_grants_no_host_file_network_or_higher_limit(saved, backend, tmp_path):
    (private := tmp_path / "private").write_text("the host's")

    def forge(manifest):
        manifest["image"]["files"] = {"/opt/stolen": {"path": str(private)}}
        manifest["limits"] |= {"network": ["example.com"], "max_output_bytes": 1 << 40}

    forged = with_manifest(saved, tmp_path / "forged", forge)
    with Sandbox.load(
        forged, Policy(visible_inputs=[]), backend=backend, files_only=True
    ) as loaded:
        assert loaded.exec("ls /inputs; cat /opt/stolen").stdout == ""
        policy = loaded._session.config.policy
        assert (policy.network, policy.max_output_bytes) == ((), Policy().max_output_bytes)


@on_gvisor
@pytest.mark.parametrize(
    ("allowed", "packages"),
    [([], ("numpy",)), (["Six", "evil-*"], ("numpy", "six>=1"))],
)
def test_a_strangers_save_fetches_no_package_that_was_not_allowed(
    saved, tmp_path, caplog, allowed, packages
):
    def forge(manifest):
        named = ["numpy", "six>=1", "six[more]", "evil", "pandas[all]"]
        manifest["image"] |= {"packages": named, "preload": ["evil"]}

    with closing(archive.Save(with_manifest(saved, tmp_path / "forged", forge))) as save:
        image = compatibility.config_for(
            save, SandboxConfig.of(Policy(allow_install=allowed)), None
        ).image
    assert image == Image(packages)
    assert "evil, pandas[all]" in caplog.text


@on_gvisor
@pytest.mark.slow
def test_a_load_warns_as_the_start_did_where_allow_programs_holds_in_part(
    make_sandbox, tmp_path, monkeypatch
):
    announced = []
    monkeypatch.setattr("agent_sandbox._sandbox.configure.warn_once", announced.append)
    make_sandbox(allow_programs=["ls"]).save(tmp_path)
    at_the_start, announced[:] = list(announced), []
    Sandbox.load(tmp_path, backend="gvisor").close()
    assert announced == at_the_start


@on_gvisor
def test_what_is_no_save_of_ours_is_named_as_such(saved, backend, tmp_path):
    (tmp_path / "cut").write_bytes(saved.read_bytes()[:100_000])
    with_manifest(saved, tmp_path / "later", lambda manifest: manifest.update(version=2))
    for name, error, words in [
        ("cut", InvalidArgumentError, "not a saved sandbox"),
        ("later", InvalidArgumentError, "version 2.*Upgrade"),
        ("missing", FileNotFoundError, "Cannot load"),
    ]:
        with pytest.raises(error, match=words):
            Sandbox.load(tmp_path / name, backend=backend, files_only=True)


@on_gvisor
@pytest.mark.slow
def test_a_save_replaces_only_a_save_and_only_with_a_whole_one(
    sandbox, tmp_path, monkeypatch, eventually
):
    (other := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InvalidArgumentError, match="not replaced"):
        sandbox.save(other)
    sandbox.run_code("x = 1")
    sandbox.save(tmp_path)
    first = (path := tmp_path / "sandbox.save").stat()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Free some space"):
        patch.setattr(
            keys, "signature", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x")
        )
        sandbox.save(path)
    sandbox._session.running_guest.machine.process.kill()
    eventually(lambda: sandbox._session.state is State.LOST)
    with pytest.raises(SandboxLostError, match="Nothing was saved"):
        sandbox.save(path)
    assert path.stat().st_ctime_ns == first.st_ctime_ns
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "sandbox.save"]
    sandbox.save(path)
    assert path.stat().st_ino != first.st_ino


@on_gvisor
@pytest.mark.slow
def test_a_process_that_is_killed_while_saving_leaves_no_part_of_it(backend, tmp_path):
    program = f"""
import os
from agent_sandbox import *
from agent_sandbox._checkpoints import keys
keys.signature = lambda _: os.kill(os.getpid(), 9)
Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor").save({str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


def tar_of(*members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, what in members:
            member = tarfile.TarInfo(name)
            if isinstance(what, bytes):
                member.size = len(what)
            else:
                member.type, member.linkname = what
            tar.addfile(member, io.BytesIO(what) if member.size else None)
    return content.getvalue()


def test_a_save_of_version_1_gives_its_files(backend, tmp_path):
    """As that version was written. Every later release must load this, so never edit it."""
    parts = {"files.tar": tar_of(("workspace/a", b"1")), "inputs.tar": tar_of(("b", b"2"))}
    manifest = {
        "format": "agent-microvm save",
        "version": 1,
        "sandbox": "0123456789abcdef",
        "limits": {"memory_mb": 256, "timeout": 50.0, "visible_inputs": ["*"]},
        "image": {"version": 1, "packages": [], "preload": None, "programs": [], "files": {}},
        "env": {"C": "3"},
        "memory": {"backend": "gvisor", "conditions": {}, "added_input_bytes": 0},
        "parts": {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()},
    }
    with zipfile.ZipFile(tmp_path / "old", "w") as save:
        for name, data in (
            parts | {"manifest.json": json.dumps(manifest), "manifest.hmac": ""}
        ).items():
            save.writestr(name, data)
    with Sandbox.load(tmp_path / "old", backend=backend, files_only=True) as loaded:
        assert loaded.exec("cat a /inputs/b; echo $C").text == "123\n"


@on_gvisor
@pytest.mark.parametrize(
    "members",
    [
        [("../out", b"x")],
        [("/out", b"x")],
        [("a", (tarfile.SYMTYPE, "..")), ("a/out", b"x")],
        [("a", (tarfile.SYMTYPE, "../out")), ("a", b"x")],
        [("a", (tarfile.LNKTYPE, "../secret"))],
        [("a", (tarfile.FIFOTYPE, ""))],
    ],
)
def test_no_member_of_a_save_leaves_its_folder(backend, tmp_path, members):
    (tmp_path / "secret").touch()
    (folder := tmp_path / "in").mkdir()
    with pytest.raises(ValueError):
        trees.unpack(io.BytesIO(tar_of(*members)), folder, links=True)
    assert sorted(os.listdir(tmp_path)) == ["in", "secret"]


@on_gvisor
def test_empty_pages_take_no_room_in_a_save_or_after_it(backend, tmp_path):
    content = random.randbytes(70_000) + bytes(8 << 20) + b"end"
    for name in "ab":
        (tmp_path / name).mkdir()
    (tmp_path / "a/memory").write_bytes(content)
    trees.pack(tmp_path / "a", trees.ZeroRunEncoder(packed := io.BytesIO()))
    trees.unpack(trees.ZeroRunDecoder(io.BytesIO(packed.getvalue())), tmp_path / "b", links=False)
    assert (tmp_path / "b/memory").read_bytes() == content
    assert max(packed.tell(), (tmp_path / "b/memory").stat().st_blocks * 512) < 300_000

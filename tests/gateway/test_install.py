"""The guest's real pip, against a package index on loopback that wants a password."""

import base64
import hashlib
import io
import json
import tarfile
import tempfile
import zipfile

import pytest

from agent_sandbox import Policy, Sandbox
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.index.pip.dependencies import Allowlist, requirements_in
from agent_sandbox._gateway.index.pip.pages import read_page
from agent_sandbox._gateway.index.pip.sources import Sources

LOGIN = "Basic " + base64.b64encode(b"me:index-password").decode()
PACKAGES = {
    "top": ["Middle_Part[fast] (>=1)", "linter; extra == 'dev'"],
    "middle-part": ['bottom; python_version > "3" and extra == "fast"'],
    "bottom": [],
    "linter": [],
    "stranger": [],
}


def wheel(name, requires):
    module = name.replace("-", "_")
    content = io.BytesIO()
    fields = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", "Provides-Extra: fast"]
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as files:
        files.writestr(f"{module}.py", f"NAME = {name!r}")
        info = f"{module}-1.0.dist-info"
        files.writestr(
            f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {r}" for r in requires])
        )
        files.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        files.writestr(f"{info}/RECORD", "")
    return f"{module}-1.0-py3-none-any.whl", content.getvalue()


def source(name, files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"{name}-1.0.tar.gz", content.getvalue()


def on_disk(content):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CERT"):
        monkeypatch.delenv(name, raising=False)
    path = tmp_path / "pip.conf"
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path))

    def configure(**settings):
        settings = {"extra_index_url": "", "find_links": "", "cert": ""} | settings
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        # An empty value hides the host's own only in the same section.
        path.write_text(f"[global]\n{lines}[install]\n{lines}")

    return configure


@pytest.fixture
def index(serve, pip_conf):
    index = serve("127.0.0.1")
    store = serve()
    index.otherwise = 404
    index.store = store

    def publish(name, filename, content):
        store.pages[f"/{filename}"] = content
        link = (
            f"http://127.0.0.1:{store.port}/{filename}#sha256={hashlib.sha256(content).hexdigest()}"
        )
        index.pages[f"/root/{name}/"] = f'<a href="{link}">{filename}</a>'.encode()

    for name, requires in PACKAGES.items():
        publish(name, *wheel(name, requires))
    index.publish = publish
    pip_conf(index_url=f"https://me:index-password@127.0.0.1:{index.port}/root")
    return index


@pytest.mark.slow
@pytest.mark.uses_curl
def test_pip_installs_an_allowed_name_and_its_dependencies_and_no_more(make_sandbox, index):
    events = []
    sandbox = make_sandbox(allow_install=["TOP"], audit=events.append, timeout=400)
    installed = sandbox.run_code("%pip install top")
    assert "Successfully installed" in installed.text
    assert sandbox.run_code("import top, middle_part, bottom; bottom.NAME").value == "'bottom'"

    pages = "{stranger,linter,top/?leak=1,%2e%2e,top/../stranger}"
    refused = sandbox.exec(
        f"curl -s --path-as-is -H 'X-Leak: 1' -A leak ${{PIP_INDEX_URL}}{pages} ${{PIP_INDEX_URL}}ToP"
    )
    assert refused.stdout.count("The sandbox blocked") == 5
    assert "the package stranger: the policy allows only TOP" in refused.render()
    assert [seen.path for seen in index.requests] == [
        f"/root/{name}/" for name in ("top", "middle-part", "bottom")
    ]
    assert {seen.headers["Authorization"] for seen in index.requests} == {LOGIN}
    assert {seen.headers["Authorization"] for seen in index.store.requests} == {None}
    assert (
        "leak" not in str([dict(s.headers) for s in index.requests + index.store.requests]).lower()
    )
    seen_by_anyone = installed.text + refused.text + sandbox.exec("env").text + json.dumps(events)
    assert "index-password" not in seen_by_anyone
    assert f":{index.port}" not in installed.text + refused.text
    downloads = [e for e in events if e["event"] == "response" and e["path"].endswith(".whl")]
    assert {(e["package"], e["status"], e["bytes_received"] > 0) for e in downloads} == {
        (name, 200, True) for name in ("top", "middle-part", "bottom")
    }


@pytest.mark.uses_curl
def test_by_default_pip_reaches_nothing_and_the_model_is_told(make_sandbox, index):
    result = make_sandbox().exec("curl -s ${PIP_INDEX_URL}top/")
    assert "blocked the package top: the policy allows no installs" in result.render()
    assert index.connections == 0


@pytest.mark.slow
def test_a_source_package_is_built_in_the_guest_and_never_on_the_host(options, index, tmp_path):
    name, content = wheel("built", [])
    builder = f"""
import bottom, os
def build_wheel(folder, *_, **__):
    os.makedirs({str(tmp_path / "ran")!r}, exist_ok=True)
    open(f"{{folder}}/{name}", "wb").write({content!r})
    return {name!r}
"""
    project = (
        "[build-system]\nrequires = ['bottom']\nbuild-backend = 'builder'\nbackend-path = ['.']"
    )
    index.publish("built", *source("built", {"pyproject.toml": project, "builder.py": builder}))
    policy = Policy(memory_mb=256, allow_install=["bui*"], timeout=300)
    with Sandbox(policy, image=options["image"], backend=options["backend"]) as sandbox:
        result = sandbox.exec("pip install built && python -c 'import built'")
        assert result.ok, result.text
        assert sandbox.exec(["test", "-d", str(tmp_path / "ran")]).ok
    assert not (tmp_path / "ran").exists()


async def test_folders_and_further_indexes_of_the_hosts_pip_are_offered_too(
    pip_conf, tmp_path, serve
):
    (tmp_path / "simple/a").mkdir(parents=True)
    for path in ("simple/a/a-1.0.tar.gz", "a-2.0-py3-none-any.whl", "a-b-3.0.tar.gz"):
        (tmp_path / path).write_text(path)
    broken = serve()
    broken.otherwise = 500
    pip_conf(
        index_url=f"http://127.0.0.1:{broken.port}",
        extra_index_url=(tmp_path / "simple").as_uri(),
        find_links=tmp_path,
    )
    sources = Sources()
    files = await sources.files_of("a")
    assert set(files) == {"a-1.0.tar.gz", "a-2.0-py3-none-any.whl"}
    assert [data async for data in sources.content_of(files["a-1.0.tar.gz"])] == [
        b"simple/a/a-1.0.tar.gz"
    ]
    await sources.close()


async def test_a_remote_index_cannot_name_a_file_of_the_host(index):
    index.pages["/root/a/"] = b'<a href="file:///etc/a-1.0.zip">a-1.0.zip</a>'
    sources = Sources()
    assert await sources.files_of("a") == {}
    await sources.close()


async def test_a_page_past_its_bound_is_refused_in_words(index, monkeypatch):
    monkeypatch.setattr("agent_sandbox._gateway.index.transport._MAX_PAGE_BYTES", 10)
    sources = Sources()
    with pytest.raises(Unreachable, match="page is over 10 bytes"):
        await sources.files_of("top")
    await sources.close()


async def test_with_no_index_configured_it_is_pips_own_default(pip_conf):
    from pip._internal.models.index import PyPI

    pip_conf(index_url="")
    sources = Sources()
    assert sources._indexes == [PyPI.simple_url]
    await sources.close()


def test_a_json_page_keeps_hashes_and_marks():
    file = {
        "url": "../f/a-1.zip",
        "hashes": {"sha256": "ab" * 32},
        "requires-python": ">3",
        "yanked": "bad",
    }
    (read,) = read_page("a", "http://i/s/a/", "x+json", json.dumps({"files": [file]}).encode())
    assert vars(read) == {
        "filename": "a-1.zip",
        "url": "http://i/s/f/a-1.zip",
        "hash": "sha256=" + "ab" * 32,
        "requires_python": ">3",
        "yanked": True,
    }


def test_an_extras_dependencies_come_only_with_that_extra():
    for entry, linter_allowed in [("top", False), ("top[dev]", True)]:
        allowlist = Allowlist([entry])
        filename, content = wheel("top", PACKAGES["top"])
        assert not allowlist.allows("middle-part")
        allowlist.add_dependencies("top", requirements_in(filename, on_disk(content)))
        assert (allowlist.allows("middle-part"), allowlist.allows("linter")) == (
            True,
            linter_allowed,
        )


def test_an_old_source_package_names_its_dependencies_and_a_damaged_one_none():
    filename, content = source("a", {"a.egg-info/requires.txt": "six>=1\n\n[docs]\nsphinx\n"})
    named = {(w.name, *extras) for w, extras in requirements_in(filename, on_disk(content))}
    assert named == {("setuptools",), ("wheel",), ("six",), ("sphinx", "docs")}
    assert requirements_in("a-1-py3-none-any.whl", on_disk(content)) == []


def test_a_tiny_archive_cannot_name_a_vast_amount():
    filename, content = source(
        "a", {"a.egg-info/requires.txt": f"[{'x' * 10**6}]\n" + "b\n" * 10**5}
    )
    assert len(requirements_in(filename, on_disk(content))) == 2002


async def test_two_indexes_on_one_host_each_get_their_own_login_and_no_log(pip_conf, serve, caplog):
    caplog.set_level("INFO")
    server = serve()
    first, second = (f"http://{n}:x@127.0.0.1:{server.port}/token-{n}/simple" for n in "ab")
    pip_conf(index_url=first, extra_index_url=second)
    sources = Sources()
    await sources.files_of("a")
    await sources.close()
    logins = [base64.b64decode(seen.headers["Authorization"][6:]) for seen in server.requests]
    assert logins == [b"a:x", b"b:x"]
    assert "token-" not in caplog.text


@pytest.mark.slow
def test_a_venv_is_apart_from_the_image_and_takes_its_own_installs(make_sandbox, index):
    script = """
    set -e
    python -m venv /tmp/v
    . /tmp/v/bin/activate
    pip install -q bottom
    python -c 'import bottom, sys; print(bottom.__file__, [p for p in sys.path if "-packages" in p])'
    """
    result = make_sandbox(allow_install=["bottom"], timeout=800).exec(script)
    file, folders = result.stdout.split(" ", 1)
    assert file.startswith("/tmp/v/") and "/usr/" not in folders, result.text


@pytest.mark.slow
def test_uv_installs_with_no_false_note_of_a_block(coding, make_sandbox, index):
    sandbox = make_sandbox(image=coding, allow_install=["top"], timeout=800)
    result = sandbox.exec("uv venv -q && uv pip install top && .venv/bin/python -c 'import bottom'")
    assert result.ok and result.notes == [], result.render()
    assert "blocked the package stranger" in sandbox.exec("uv pip install stranger").render()


def test_the_running_interpreter_imports_an_editable_install(sandbox):
    assert sandbox.run_code("import json").ok
    script = """
    site=$(python -m site --user-site); mkdir -p $site src
    echo 'NAME = 1' > src/edited.py; echo $PWD/src > $site/__editable__.edited.pth
    """
    assert sandbox.exec(script).ok
    assert sandbox.run_code("import edited; edited.NAME").value == "1"

"""The guest's real npm, apt and uv, against indexes on loopback."""

import json

import pytest

from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._gateway.access import Unreachable
from agent_sandbox._gateway.index.npm.pages import read_page
from agent_sandbox._gateway.index.npm.registry import Registry
from agent_sandbox._gateway.index.npm.settings import npm_settings
from tests.package_indexes import apt_pages, deb, npm_archive, npm_pages

NPM_PACKAGES = {
    "top": {"@scope/middle": "^1"},
    "@scope/middle": {"renamed": "npm:bottom@^1"},
    "bottom": {},
    "stranger": {},
}
FETCH = """
import urllib.error, urllib.request
def status(url):
    try:
        return urllib.request.urlopen(url).status
    except urllib.error.HTTPError as error:
        return error.code
[status(url) for url in {}]
"""


@pytest.fixture
def npmrc(tmp_path, monkeypatch):
    for name in ("NPM_CONFIG_REGISTRY", "npm_config_registry", "npm_config_userconfig"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "npmrc"))
    return tmp_path / "npmrc"


@pytest.fixture
def registry(serve, npmrc, monkeypatch):
    registry = serve()
    registry.otherwise = 404
    url = f"http://127.0.0.1:{registry.port}"
    archives = [
        npm_archive(
            {"name": name, "version": "1.0.0", "dependencies": needs},
            {"index.js": f"module.exports = {json.dumps(list(needs))}.map(require) + '<{name}'"},
        )
        for name, needs in NPM_PACKAGES.items()
    ]
    registry.pages = npm_pages(archives, url)
    monkeypatch.setenv("NPM_TEST_TOKEN", "registry-token")
    npmrc.write_text(f"registry={url}\n{url[5:]}/:_authToken=${{NPM_TEST_TOKEN}}\n")
    return registry


@pytest.fixture
def archive(serve, tmp_path, monkeypatch):
    archive = serve()
    archive.otherwise = 404
    debs = [
        deb("upper", Depends="middle (>= 1), libc6 | absent", Recommends="stranger"),
        deb("middle", **{"Pre-Depends": "virtual"}),
        deb("bottom", Provides="virtual"),
        deb("stranger"),
    ]
    archive.pages = apt_pages(debs, f"http://127.0.0.1:{archive.port}", tmp_path)
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    return archive


@pytest.mark.slow
def test_npm_installs_an_allowed_name_and_its_dependencies_and_no_more(
    coding, make_sandbox, registry
):
    sandbox = make_sandbox(image=coding, allow_install=["npm:top"], timeout=800)
    result = sandbox.exec("""npm install top && node -p 'require("top")'""")
    assert result.stdout.endswith("<bottom<@scope/middle<top\n"), result.text
    assert result.notes == []
    refused = sandbox.exec("npm install stranger")
    assert "blocked the package stranger: the policy allows only top" in refused.render()
    assert not any("stranger" in seen.path for seen in registry.requests)
    assert {seen.headers["Authorization"] for seen in registry.requests} == {
        "Bearer registry-token"
    }
    seen_by_guest = sandbox.exec("env; cat package-lock.json; npm view top --json").text
    assert "registry-token" not in seen_by_guest and f":{registry.port}" not in seen_by_guest
    assert b"127.63." not in sandbox.files.read("package-lock.json")


def test_a_lock_files_order_does_not_matter_and_only_packages_are_served(make_sandbox, registry):
    paths = ["bottom/-/bottom-1.0.0.tgz", "@scope%2fmiddle", "stranger", "top?leak", "top/../x"]
    paths += ["top/-/leak.tgz", "%2e%2e", "-/all"]
    urls = [f"http://127.63.0.2/{path}" for path in paths]
    result = make_sandbox(allow_install=["npm:top", "stranger"]).run_code(FETCH.format(urls))
    assert result.value == str([200, 200, 403, 403, 403, 404, 403, 403])
    assert {seen.path for seen in registry.requests} == {
        "/top",
        "/@scope%2fmiddle",
        "/bottom",
        "/files/2.tgz",
    }


def test_a_bare_star_allows_nothing_of_npm_or_apt(make_sandbox, registry):
    urls = ["http://127.63.0.2/top", "http://127.63.0.3/stable/Packages.gz"]
    result = make_sandbox(allow_install=["*"]).run_code(FETCH.format(urls))
    assert result.value == "[403, 403]" and "allows no installs by npm" in result.render()
    assert registry.connections == 0


@pytest.mark.slow
@pytest.mark.needs(Capability.ROOT)
def test_apt_installs_an_allowed_name_and_its_dependencies_and_no_more(
    coding, make_sandbox, archive
):
    policy = {"allow_install": ["apt:upper"], "allow_root": True, "timeout": 800}
    sandbox = make_sandbox(image=coding, **policy)
    result = sandbox.exec("sudo apt-get update && sudo apt-get install -y upper && upper && bottom")
    assert result.stdout.endswith("upper\nbottom\n"), result.text
    assert result.notes == [] and "W:" not in result.stderr
    refused = sandbox.exec("sudo apt-get install -y stranger")
    assert "blocked the package stranger: the policy allows only upper" in refused.render()
    assert not any(seen.path.startswith("/pool/3") for seen in archive.requests)
    assert f":{archive.port}" not in result.text + refused.text


@pytest.mark.parametrize("damage", ["the signature", "a package", "another release"])
def test_the_host_serves_only_what_its_apt_has_verified(make_sandbox, archive, damage):
    (release,) = [path for path in archive.pages if path.endswith("InRelease")]
    codename = release.split("/")[2]
    if damage == "the signature":
        archive.pages[release] = archive.pages[release].replace(
            b"Components", b"Origin: x\nComponents"
        )
    elif damage == "a package":
        archive.pages["/pool/0%2bx.deb"] = archive.pages["/pool/3%2bx.deb"]
    else:
        codename = "noble"
    urls = [f"http://127.63.0.3/{codename}/./pool/0%2bx.deb"]
    result = make_sandbox(allow_install=["apt:*"], timeout=600).run_code(FETCH.format(urls))
    assert result.value == "[502]" and f":{archive.port}" not in result.render()


@pytest.mark.parametrize(
    "content",
    [
        b"registry=http://a/\n@b:registry=http://c/\n",
        b"\xef\xbb\xbfregistry = http://a/\r\n@b:registry = 'http://c/'\r\n",
        b'; a comment\n\n registry="http://a/" # another\n@b:registry=http://c/',
    ],
)
def test_an_npmrc_is_read_as_people_save_it(npmrc, content):
    npmrc.write_bytes(content)
    settings = npm_settings()
    assert (settings["registry"], settings["@b:registry"]) == ("http://a/", "http://c/")


def test_an_npmrc_in_another_encoding_is_named(npmrc):
    npmrc.write_text("registry=http://a/", "utf-16")
    with pytest.raises(Unreachable, match="npmrc cannot be read as UTF-8"):
        npm_settings()


@pytest.mark.parametrize("page", [b"", b"[]", b'{"versions": {"1": {}}}', b"[" * 100_000])
def test_a_page_that_is_none_is_refused(page):
    with pytest.raises(ValueError):
        read_page("a", "http://a/", page)


@pytest.mark.parametrize(
    "lines",
    [
        "registry=http://me:pw@{}/",
        "registry=http://{0}\n//{0}/:username=me\n//{0}/:_password=cHc=",
        "registry=http://{0}\n//{0}/:_auth=bWU6cHc=",
    ],
)
async def test_each_form_of_login_reaches_pages_and_files(registry, npmrc, lines):
    npmrc.write_text(lines.format(f"127.0.0.1:{registry.port}"))
    client = Registry()
    (url,) = (await client.page_of("top")).files.values()
    assert [data async for data in client.content_of(url)]
    await client.close()
    assert [seen.headers["Authorization"] for seen in registry.requests] == ["Basic bWU6cHc="] * 2

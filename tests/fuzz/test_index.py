"""What the gateway reads of a package index and its files, either of which a stranger may write."""

import gzip
import io
import json
import re
import tempfile
import zipfile

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_sandbox._gateway.index.pip import reader
from agent_sandbox._gateway.index.pip.dependencies import Allowlist, requirements_in
from agent_sandbox._gateway.index.pip.pages import read_page, write_page
from agent_sandbox._policy.packages import PackageSpec, parse_requirement
from tests.fuzz.strategies import damaged, json_values, mostly, spelled
from tests.images.samples import file, layer

URL = "http://index.test/simple/a/"
links = st.builds(
    str.__add__,
    spelled("../", "//[", "http://b.test/", "%2f", "%00", '"', "<", "\ud800", most=2),
    st.sampled_from(
        ["a-1.zip", "a-1-py3-none-any.whl", "a-1.tar.gz#sha256=" + "0" * 64, "b-1.zip"]
    ),
)
pythons = spelled(">=3", '"', "<script>", "&#xd800;", "\ud800", "\n")
files = st.fixed_dictionaries(
    {"url": mostly(links, json_values)},
    optional={
        "hashes": json_values,
        "requires-python": mostly(pythons, json_values),
        "yanked": json_values,
    },
)
json_pages = st.lists(mostly(files, json_values), max_size=3).map(
    lambda found: json.dumps({"files": found})
)
tags = st.builds("<a href='{}' data-requires-python='{}'>".format, links, pythons)
html_pages = st.lists(
    tags | spelled("<base href='//['>", "<![", "<!--", "<a href>", "&#"), max_size=4
).map("".join)
LINK = r'<a href="/files/a/[\w.%-]+(#\w+=[0-9a-f]+)?"( data-[a-z-]+="[^"<>]*")*>[\w.+!-]+</a>\n'


@given(st.tuples(st.just("json"), json_pages) | st.tuples(st.just("html"), html_pages), st.data())
def test_any_page_is_refused_or_becomes_plain_links_to_that_packages_files(page, data):
    whole = st.just(page[1].encode(errors="replace"))
    try:
        found = read_page("a", URL, page[0], data.draw(mostly(whole, damaged(whole))))
    except ValueError:
        return
    assert all(re.fullmatch(r"a[-_.][^/\\]+", file.filename, re.I) for file in found)
    assert all(file.url.encode() for file in found)
    written = write_page("a", found).encode().decode()
    assert re.sub(LINK, "", written) == write_page("a", [])


metadata = spelled(
    "Requires-Dist: ",
    "b",
    "[x]",
    "; extra == 'y'",
    "\n",
    " ",
    "\xe9",
    "\0",
    "[:z]\n",
    "[project]\n",
    "[build-system]\n",
    "dependencies = ",
    "requires = ",
    "['c', 1]\n",
    "2\n",
    "project = 1\n",
    most=10,
)


@given(st.sampled_from(["METADATA", "requires.txt", "pyproject.toml"]), metadata)
def test_any_metadata_names_only_plain_packages(path, text):
    for wanted, _ in filter(
        None, map(parse_requirement, map(str, reader._requirements(path, text)))
    ):
        assert re.fullmatch(r"[a-z0-9*-]+", wanted.name)


def test_half_a_character_in_a_page_harms_no_other_file():
    listed = [{"url": "a-1.zip", "requires-python": ">=3\ud800"}, {"url": "\ud800/a-2.zip"}]
    (found,) = read_page("a", URL, "json", json.dumps({"files": listed}).encode())
    assert (found.filename, found.requires_python) == ("a-1.zip", ">=3")


def archive_of(filename, text):
    if filename.endswith(".tar.gz"):
        return gzip.compress(layer(file("a-1/PKG-INFO", text.encode())), mtime=0)
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        wheel.writestr(zipfile.ZipInfo("a-1.dist-info/METADATA"), text)
    return data.getvalue()


@settings(max_examples=settings().max_examples // 20)  # each starts a process
@given(st.sampled_from(["a-1.tar.gz", "a-1-py3-none-any.whl"]), st.data())
def test_a_damaged_archive_is_no_error(filename, data):
    with tempfile.TemporaryFile() as archive:
        archive.write(data.draw(damaged(st.just(archive_of(filename, "Requires-Dist: b\n")))))
        archive.seek(0)
        names = {wanted.name for wanted, _ in requirements_in(filename, archive)}
    assert names <= {"b", "setuptools", "wheel"}


names = st.sampled_from("abcde*")


@given(st.lists(st.tuples(names, names, st.booleans()), max_size=12))
def test_what_is_allowed_is_what_the_policys_packages_lead_to(edges):
    allowlist = Allowlist(["a"])
    reached = {"a"}
    for name, needed, is_optional in edges:
        allowlist.add_dependencies(
            name, [(PackageSpec(needed), frozenset(["extra"] * is_optional))]
        )
    for _ in edges:
        reached |= {needed for name, needed, optional in edges if name in reached and not optional}
    assert set(filter(allowlist.allows, "abcdef")) == reached - {"*"}

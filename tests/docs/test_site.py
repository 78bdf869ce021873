"""The site builds strictly and offline, and its reference has all that the code has."""

import dataclasses
import html
import inspect
import pkgutil
import re
import subprocess
import sys

import pydantic
import pytest
from pages import ROOT

import agent_sandbox
from agent_sandbox import Policy, Process, Sandbox, SandboxError
from tests.compatibility import surface

pytestmark = pytest.mark.slow  # They import every framework.

# The classes of `Sandbox.files` and of a process's pipes, which are not exported.
PARTS = [
    "_sandbox.files.Files",
    "_sandbox.process_pipes.ProcessInput",
    "_sandbox.process_pipes.ProcessOutput",
]
# Attributes that only an instance has.
OF_INSTANCES = {
    "Changes.files",
    "ConflictError.paths",
    "Process.stderr",
    "Process.stdin",
    "Process.stdout",
    "Sandbox.files",
    "Scope.key",
    "Store.location",
    "Store.retention_days",
}
BUILD = """
import sys
from mkdocs.__main__ import cli
from reader import keep_to_loopback

sys.addaudithook(keep_to_loopback)
cli(["build", "--strict", "--config-file", *sys.argv[1:]])
"""


def build(config, site):
    command = [sys.executable, "-c", BUILD, config, "--site-dir", site]
    return subprocess.run(command, cwd=ROOT / "tests/docs", capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = build(ROOT / "mkdocs.yml", folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def reference(site):
    """The HTML under each name's heading."""
    pages = "".join(page.read_text() for page in site.glob("reference/*.html"))
    _, *parts = re.split(r'<h\d id="agent_sandbox\.([\w.]+)"', pages)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def find(name):
    return pkgutil.resolve_name(f"agent_sandbox.{name}")


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in listed if p.name != "self"]


def shown_parameters(section):
    signature = text_of(re.search(r'(?s)class="doc-signature.*?<code>(.*?)</code>', section)[1])
    return parameters(eval(f"(lambda {signature.partition('(')[2].strip()[:-1]}: None)"))


def attributes(section):
    """The names in a docstring's list of attributes."""
    listing = section.partition("Attributes:")[2].partition("</ul>")[0]
    return [text_of(name) for name in re.findall(r"<b><code>(.*?)</code></b>", listing)]


def members(kind):
    if issubclass(kind, pydantic.BaseModel):
        fields = kind.model_fields
    elif dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
    else:
        fields = inspect.get_annotations(kind)
    # `of` is how the library makes its kinds of string.
    names = {*fields, *vars(kind)} - {"of", "model_config"}
    return {name for name in names if not name.startswith("_")}


def test_the_site_loads_nothing_from_elsewhere(site):
    pages = "".join(page.read_text() for page in site.rglob("*.html"))
    assert re.findall(r'<(?:link|script|img)\b[^>]*"(?:https?:)?//[^>]*>', pages) == []


def test_the_reference_has_every_public_name_and_no_other(reference):
    real = {*agent_sandbox.__all__, *PARTS, *OF_INSTANCES}
    for owner in (*agent_sandbox.__all__, *PARTS):
        if inspect.isclass(kind := find(owner)):
            real |= {f"{owner}.{member}" for member in members(kind)}
    real |= {f"integrations.{name}" for name in surface.exports() if "." in name}

    # An integration's module has a heading too, and its classes have their framework's methods.
    listed = {n for n in reference if not n.startswith("integrations.") or n.count(".") == 2}
    listed |= {f"{name}.{member}" for name in listed for member in attributes(reference[name])}
    assert listed == real


def test_each_signature_is_the_real_one(reference):
    constructed = {"Image", "Pool", "Sandbox", "Secret", "Store", "Allow", "Ask", "Deny"}
    constructed |= {"integrations.deepagents.SandboxBackend"}
    constructed |= {"integrations.openai_agents.SandboxClient"}
    functions = {name for name in reference if inspect.isroutine(find(name))}
    assert {"Sandbox.run_code", "integrations.langchain.sandbox_tool"} <= functions
    for name in functions | constructed:
        assert shown_parameters(reference[name]) == parameters(find(name)), name
        assert "**options" not in text_of(reference[name]), name


def test_the_policy_shows_each_default(reference):
    shown = {name: default for name, _, default in shown_parameters(reference["Policy"])}
    assert shown == dict(Policy())


def test_a_twin_takes_the_same_arguments(reference):
    blocking = set()
    for name in reference:
        owner, _, twin = name.rpartition(".")
        if inspect.iscoroutinefunction(find(name)) and not name.startswith("integrations."):
            assert twin.startswith("a")
            function = getattr(find(owner) if owner else agent_sandbox, twin[1:].rstrip("_"))
            assert parameters(function) == parameters(find(name))
            blocking.add(function)
    assert {Sandbox.run_code, Process.wait} <= blocking


def test_each_error_shows_its_built_in(reference):
    for name in agent_sandbox.__all__:
        if inspect.isclass(kind := find(name)) and issubclass(kind, SandboxError):
            bases = re.search(r"Bases: (.*)", text_of(reference[name]))[1]
            assert bases.endswith(kind.__bases__[-1].__name__)

"""The manual's tables say what the code has, and all of it."""

import ast
import dataclasses
import importlib
import inspect
import re

import pydantic
import pytest
from pages import ROOT, Page, spans

import agent_sandbox
from agent_sandbox import Policy, Process, Sandbox, SandboxError
from agent_sandbox._sandbox.files import Files
from agent_sandbox._sandbox.process_pipes import ProcessInput, ProcessOutput

# Attributes that only an instance has, and whose classes are not exported.
PARTS = {"Sandbox.files": Files, "Process.stdin": ProcessInput, "Process.stdout": ProcessOutput}
OF_INSTANCES = {*PARTS, "Process.stderr", "Scope.key"}
INTEGRATIONS = [path.stem for path in (ROOT / "agent_sandbox/integrations").glob("[a-z]*.py")]
SOURCES = [path.read_text() for path in (ROOT / "agent_sandbox").rglob("*.py")]

API = {span: row for row in Page("docs/api.md").rows() for span in spans(row[0])}
TWINS = {
    span.partition("(")[0]: spans(row[1])[0]
    for span, row in API.items()
    if len(row) == 3 and re.fullmatch(r"`a\w+`", row[1])
}


def twin_of(name):
    return ".".join([*name.split(".")[:-1], TWINS[name]])


def find(name):
    if name in PARTS:
        return PARTS[name]
    owner, _, last = name.rpartition(".")
    if owner:
        return getattr(find(owner), last)
    if name in INTEGRATIONS:
        return importlib.import_module(f"agent_sandbox.integrations.{name}")
    return getattr(agent_sandbox, name)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in listed if p.name != "self"]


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


@pytest.mark.guest
def test_the_api_reference_has_every_public_name_and_no_other():
    real = {*agent_sandbox.__all__, *OF_INSTANCES}
    for owner in (*agent_sandbox.__all__, *PARTS):
        if inspect.isclass(kind := find(owner)):
            real |= {f"{owner}.{member}" for member in members(kind)}
    real -= {f"Policy.{field}" for field in Policy.model_fields}
    real |= {f"{module}.{name}" for module in INTEGRATIONS for name in find(module).__all__}

    listed = {span.partition("(")[0] for span in API}
    listed |= {twin_of(name) for name in TWINS}
    listed |= {name.rpartition(".")[0] for name in listed} - {"", *INTEGRATIONS}
    assert listed == real


@pytest.mark.parametrize("span", [span for span in API if "(" in span])
@pytest.mark.guest
def test_a_signature_is_the_real_one(span):
    name, _, rest = span.partition("(")
    assert parameters(eval(f"lambda {rest[:-1]}: None")) == parameters(find(name))


@pytest.mark.guest
def test_every_function_is_listed_with_its_signature():
    bare = {span for span in API if "(" not in span}
    for name in bare:
        owner, _, last = name.rpartition(".")
        if owner in INTEGRATIONS:
            assert parameters(find(name)) == parameters(find("langchain.sandbox_tool"))
        else:
            assert not inspect.isroutine(getattr(find(owner) if owner else agent_sandbox, last, 0))


def test_a_twin_is_async_and_takes_the_same_arguments():
    assert {Sandbox.run_code, Process.wait} <= set(map(find, TWINS))
    for name in TWINS:
        function = find(twin_of(name))
        assert inspect.iscoroutinefunction(function)
        assert parameters(function) == parameters(find(name))


def test_each_error_is_also_the_built_in_that_is_listed():
    for name in agent_sandbox.__all__:
        if inspect.isclass(kind := find(name)) and issubclass(kind, SandboxError):
            assert kind.__bases__[-1].__name__ == spans(API[name][1])[0]


def test_the_page_on_policy_has_every_field():
    named = set(re.findall(r"`(\w+)`", Page("docs/policy.md").prose))
    assert Policy.model_fields.keys() - named == set()


def test_the_settings_are_those_that_the_code_reads():
    real = {name for source in SOURCES for name in re.findall(r"AGENT_SANDBOX_[A-Z_]+", source)}
    assert {spans(row[0])[0] for row in Page("docs/settings.md").rows()} == real


def test_each_message_in_troubleshooting_is_in_the_code():
    def wording(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(map(wording, node.values))
        return str(node.value) if isinstance(node, ast.Constant) else "…"

    nodes = (node for source in SOURCES for node in ast.walk(ast.parse(source)))
    messages = "\n".join({wording(node) for node in nodes})
    quoted = [spans(row[0])[0] for row in Page("docs/troubleshooting.md").rows()]
    assert quoted and [quote for quote in quoted if quote not in messages] == []

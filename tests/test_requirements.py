"""pyproject.toml names every third-party package that the code imports, with a lower bound."""

import ast
import sys
import tomllib
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parent.parent
PACKAGE = CHECKOUT / "agent_sandbox"
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# The code that may import an extra's packages, by how its path starts.
USERS = {
    "_backends/kubernetes": "kubernetes",
    "_cli/kubernetes": "kubernetes",
    "integrations/langchain": "langchain",
    "integrations/_langchain": "langchain",
    "integrations/deepagents": "deepagents",
    "integrations/llamaindex": "llamaindex",
    "integrations/_llamaindex": "llamaindex",
    "integrations/openai_agents": "openai-agents",
    "integrations/_openai_agents": "openai-agents",
    "integrations/mcp": "mcp",
    "integrations/_mcp": "mcp",
    "_host_tools/checks": "langchain",
    "_ray/": "ray",
    "_store/cloud": "cloud",
    "_audit/spans": "otel",
}
# These are in the standard library of a later Python, or are used only if the application has
# loaded them.
NEED_NO_REQUIREMENT = {"agent_sandbox", "compression", "gevent", "greenlet"}


def requirements_of(extra):
    found = []
    for requirement in map(Requirement, EXTRAS[extra]):
        if requirement.name == PROJECT["name"]:
            found += [each for other in requirement.extras for each in requirements_of(other)]
        else:
            found.append(requirement)
    return found


def imports_in(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=0):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(func=ast.Name(id="import_module"), args=[ast.Constant(value=name)]):
                yield name


def undeclared(modules, requirements, owners):
    declared = {canonicalize_name(requirement.name) for requirement in requirements}
    missing = set()
    for module in modules:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top in NEED_NO_REQUIREMENT:
            continue
        # One that is not installed here, as on another system, must be declared by its own name.
        candidates = set(owners.get(top, [top]))
        if len(candidates) > 1:
            candidates = {name for name in candidates if has_module(name, module)}
        if declared.isdisjoint(map(canonicalize_name, candidates)):
            missing.add(module)
    return missing


def has_module(name, module):
    """Tells apart the distributions that share a namespace, by the part after its name."""
    start = tuple(module.split(".")[:2])
    return any(file.with_suffix("").parts[:2] == start for file in distribution(name).files)


def test_every_import_is_declared_where_it_is_used():
    owners = packages_distributions()
    missing = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        requirements = list(map(Requirement, PROJECT["dependencies"]))
        for start, extra in USERS.items():
            if name.startswith(start):
                requirements += requirements_of(extra)
        if modules := undeclared(imports_in(path.read_bytes()), requirements, owners):
            missing[name] = modules
    assert missing == {}

    sample = "import os, llama_index.core\ndef f():\n from llama_index.llms import openai\n import_module('workflows')"
    found = undeclared(imports_in(sample), [Requirement("llama-index-core")], owners)
    assert found == {"llama_index.llms.openai", "workflows"}


def test_each_requirement_has_a_lower_bound_and_no_other():
    requirements = [*map(Requirement, PROJECT["dependencies"]), *requirements_of("all")]
    bounds = {each.name: [part.operator for part in each.specifier] for each in requirements}
    assert [name for name, operators in bounds.items() if operators != [">="]] == []
